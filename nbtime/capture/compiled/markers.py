"""Writing marker calls between the kernels of Inductor's code, and listening to them."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from nbtime.capture.compiled import owners
from nbtime.capture.compiled.owners import Owners
from nbtime.capture.core.session import Undo
from nbtime.capture.hooks.patches import PatchSet
from nbtime.capture.torch_private import private_compiler

Listener = Callable[[int], None]


class _MarkerListener(threading.local):
    listener: Listener | None = None


_thread = _MarkerListener()


def mark(number: int) -> None:
    """Generated code calls this before the kernels of each new set of owners."""
    if listener := _thread.listener:
        listener(number)


@contextlib.contextmanager
def listening(listener: Listener | None) -> Iterator[None]:
    """Send the markers that this thread passes to `listener`."""
    outer = _thread.listener
    try:
        _thread.listener = listener
        yield
    finally:
        _thread.listener = outer


class _MarkerWriter:
    def __init__(self, table: list[Owners]) -> None:
        self._table = table
        #: For each generated function, the owners that its latest marker names.
        self._latest: dict[object, Owners] = {}

    def before(self, scheduler: Any, kernel: Any) -> None:
        graph = private_compiler.graph_being_written()
        # One subgraph may serve many modules, so its kernels stay with whichever calls it.
        if hasattr(graph, "parent") or type(kernel).__name__.startswith("Nop"):
            return
        code, found = graph.wrapper_code, owners.of_kernel(kernel, graph.name_to_buffer.get)
        if found == self._latest.get(code):
            return
        scheduler.flush()  # Loops for the CPU are otherwise written later, many to a function.
        if code not in self._latest:
            code.writeline(f"from {__name__} import mark as nbtime_mark")
        if found not in self._table:
            self._table.append(found)
        code.writeline(f"nbtime_mark({self._table.index(found)})")
        self._latest[code] = found


def write_while(undo: Undo, table: list[Owners]) -> None:
    """Mark what this thread compiles. A marker's number is its owners' position in `table`."""
    scheduler_class, method = private_compiler.scheduler_hook()
    enter = getattr(scheduler_class, method)
    writer, thread = _MarkerWriter(table), threading.get_ident()

    def mark_and_enter(scheduler: Any, kernel: Any) -> None:
        if threading.get_ident() == thread:
            writer.before(scheduler, kernel)
        enter(scheduler, kernel)

    PatchSet().add_attribute(scheduler_class, method, mark_and_enter).apply(undo)
