"""Being told of a storage just before it is written, through whichever alias and operator.

An operator's schema says which arguments it writes. Memory also changes without an operator, and a
dispatch mode holds for one thread only, so the barrier watches those ways out as well.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch

from nbtime.capture.core.session import Undo
from nbtime.capture.hooks import compiled_regions, torch_events
from nbtime.capture.hooks.threads import Threads
from nbtime.capture.state.records import memory
from nbtime.capture.torch_private import private, private_state

#: The norms write these, although their schemas do not say so.
_RUNNING_STATISTICS = ("running_mean", "running_var")


class Listener(Protocol):
    def before_write(self, storage: torch.UntypedStorage) -> None: ...
    def after_operator(self, results: list[torch.UntypedStorage]) -> None: ...
    def before_compiled_code(self) -> None: ...


@functools.cache
def _written_arguments(operator: Any) -> list[tuple[int, str]]:
    if not hasattr(operator, "overloadpacket"):  # a higher-order operator
        return []
    schema = private.schema(operator)
    arguments = list(enumerate(schema.arguments))
    written = [
        (position, argument.name)
        for position, argument in arguments
        if (argument.alias_info and argument.alias_info.is_write)
        or argument.name in _RUNNING_STATISTICS
    ]
    if not written and schema.name.startswith("c10d::"):  # Collectives do not say either.
        return [(position, argument.name) for position, argument in arguments]
    return written


@functools.cache
def _makes_new_tensors(operator: Any) -> bool:
    if not hasattr(operator, "overloadpacket"):
        return True
    schema = private.schema(operator)
    is_filled_outside = schema.name == "aten::lift_fresh"  # as by torch.tensor()
    return is_filled_outside or not any(result.alias_info for result in schema.returns)


def _storages(value: object) -> Iterator[torch.UntypedStorage]:
    if isinstance(value, torch.Tensor) and memory.is_usual(value):
        with contextlib.suppress(RuntimeError):  # Some, such as lazy ones, have no storage.
            yield value.untyped_storage()
    elif isinstance(value, torch.Tensor):
        yield from (storage for storage, _, _ in memory.all_extents(value))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _storages(item)


class WriteWatcher(private.DispatchMode):
    """Watches from now until the undo scope ends."""

    def __init__(self, undo: Undo, threads: Threads, listener: Listener) -> None:
        super().__init__()
        self._listener: Listener | None = listener
        #: What compiled code must not find, since it would compile again.
        self._in_eager_code = Undo()
        self._thread = threading.get_ident()
        undo.push_hook(self._stop)
        undo.add_to(threads.contexts, self._on_another_thread)
        torch_events.compiled_writes(undo, self._announce)
        compiled_regions.watch(undo, self._step_aside, self._come_back)
        self._come_back()

    def _stop(self) -> None:
        self._listener = None
        self.switch_off()
        self._in_eager_code.unwind()

    def _announce(self, value: object) -> None:
        if listener := self._listener:
            with private_state.no_torch_functions():
                for storage in _storages(value):
                    listener.before_write(storage)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, listener = kwargs or {}, self._listener
        if listener is None:
            self._leave_this_thread()
            return func(*args, **kwargs)
        for position, name in _written_arguments(func):
            self._announce(args[position] if position < len(args) else kwargs.get(name))
        result = func(*args, **kwargs)
        if _makes_new_tensors(func):
            with private_state.no_torch_functions():
                listener.after_operator(list(_storages(result)))
        return result

    def _leave_this_thread(self) -> None:
        """For a thread that outlives the watch. It cannot leave inside an operator."""

        def leave(*_: object) -> None:
            if self.is_on:
                sys.setprofile(None)
                self.switch_off()

        if sys.getprofile() is None and private.backward_pass_id() == -1:
            sys.setprofile(leave)

    def _step_aside(self) -> None:
        if self._listener and threading.get_ident() == self._thread:
            self._in_eager_code.unwind()
        if self._listener:
            self._listener.before_compiled_code()
        self.switch_off()

    def _come_back(self) -> None:
        if self._listener and threading.get_ident() == self._thread:
            self._watch_ways_out(self._in_eager_code)
            self.switch_on_beneath()

    def _watch_ways_out(self, undo: Undo) -> None:
        def giving_away(method: Callable[..., Any]) -> Callable[..., Any]:
            def watched(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
                self._announce(tensor)
                return method(tensor, *args, **kwargs)

            return watched

        for name in ("numpy", "__dlpack__", "data_ptr"):
            undo.set_on_class(torch.Tensor, name, giving_away(getattr(torch.Tensor, name)))
        resize = torch.UntypedStorage.resize_

        def watched_resize(storage: torch.UntypedStorage, size: int) -> Any:
            if self._listener:
                self._listener.before_write(storage)
            return resize(storage, size)

        undo.set_on_class(torch.UntypedStorage, "resize_", watched_resize)

    @contextlib.contextmanager
    def _on_another_thread(self) -> Iterator[None]:
        try:
            self.switch_on_beneath()
            yield
        finally:
            self.switch_off()
