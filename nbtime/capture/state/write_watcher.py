"""Notifying a listener just before a storage is written, through any alias or operator.

An operator's schema says which arguments it writes. Memory also changes without an operator, and a
dispatch mode holds for one thread only, so raw access and worker threads are watched as well.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch

from nbtime.capture.core.session import Undo
from nbtime.capture.core.storages import is_usual
from nbtime.capture.hooks import compiled_regions, torch_events
from nbtime.capture.hooks.patches import PatchSet
from nbtime.capture.hooks.threads import Threads
from nbtime.capture.state.records import memory
from nbtime.capture.torch_private import private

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
    if isinstance(value, torch.Tensor) and is_usual(value):
        with contextlib.suppress(RuntimeError):  # Some, such as lazy ones, have no storage.
            yield value.untyped_storage()
    elif isinstance(value, torch.Tensor):
        yield from (storage for storage, _, _ in memory.all_extents(value))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _storages(item)


class WriteWatcher(private.DispatchMode):
    """A dispatch mode that reports writes, from its creation until the undo scope ends."""

    def __init__(self, undo: Undo, threads: Threads, listener: Listener) -> None:
        super().__init__()
        self._listener: Listener | None = listener
        self._patches, self._thread = self._raw_access_patches(), threading.get_ident()
        undo.push_hook(self._stop)
        undo.add_to(threads.contexts, self.on_this_thread)
        torch_events.compiled_writes(undo, self._announce)
        self._patches.apply(undo)
        # Not `eager_only`: compiled code on another thread must leave the patches in place.
        compiled_regions.watch(undo, self._suspend, self._resume)
        self.switch_on_beneath()

    def _stop(self) -> None:
        self._listener = None
        self.switch_off()

    def _announce(self, value: object) -> None:
        if listener := self._listener:
            with private.no_torch_functions():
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
            with private.no_torch_functions():
                listener.after_operator(list(_storages(result)))
        return result

    def _leave_this_thread(self) -> None:
        """Switch off on a thread that outlives the watcher, once the running operator returns."""

        def leave(*_: object) -> None:
            if self.is_on:
                sys.setprofile(None)
                self.switch_off()

        if sys.getprofile() is None and private.backward_pass_id() == -1:
            sys.setprofile(leave)

    def _suspend(self) -> None:
        if self._listener and threading.get_ident() == self._thread:
            self._patches.suspend()
        if self._listener:
            self._listener.before_compiled_code()
        self.switch_off()

    def _resume(self) -> None:
        if self._listener and threading.get_ident() == self._thread:
            self._patches.resume()
            self.switch_on_beneath()

    def _raw_access_patches(self) -> PatchSet:
        """Patches on the methods that expose or resize memory without an operator."""

        def watching(method: Callable[..., Any]) -> Callable[..., Any]:
            def watched(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
                self._announce(tensor)
                return method(tensor, *args, **kwargs)

            return watched

        patches = PatchSet()
        for name in ("numpy", "__dlpack__", "data_ptr"):
            patches.add_attribute(torch.Tensor, name, watching(getattr(torch.Tensor, name)))
        resize = torch.UntypedStorage.resize_

        def watched_resize(storage: torch.UntypedStorage, size: int) -> Any:
            if self._listener:
                self._listener.before_write(storage)
            return resize(storage, size)

        return patches.add_attribute(torch.UntypedStorage, "resize_", watched_resize)
