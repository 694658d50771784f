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


def write_while(undo: Undo, table: list[Owners]) -> None:
    """Mark what this thread compiles. A marker's number is its owners' position in `table`."""
    scheduler_class, method = private_compiler.scheduler_hook()
    enter, thread = getattr(scheduler_class, method), threading.get_ident()
    # For each generated function, the owners that its latest marker names.
    latest: dict[object, Owners] = {}

    def write_marker(scheduler: Any, kernel: Any) -> None:
        graph = private_compiler.graph_being_written()
        # One subgraph may serve many modules, so its kernels stay with whichever calls it.
        if hasattr(graph, "parent") or type(kernel).__name__.startswith("Nop"):
            return
        code, found = graph.wrapper_code, owners.of_kernel(kernel, graph.name_to_buffer.get)
        if found == latest.get(code):
            return
        scheduler.flush()  # Loops for the CPU are otherwise written later, many to a function.
        if code not in latest:
            code.writeline(f"from {__name__} import mark as nbtime_mark")
        if found not in table:
            table.append(found)
        code.writeline(f"nbtime_mark({table.index(found)})")
        latest[code] = found

    def mark_and_enter(scheduler: Any, kernel: Any) -> None:
        if threading.get_ident() == thread:
            write_marker(scheduler, kernel)
        enter(scheduler, kernel)

    PatchSet().add_attribute(scheduler_class, method, mark_and_enter).apply(undo)
