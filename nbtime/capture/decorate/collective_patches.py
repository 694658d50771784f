"""Patches on torch's collectives, so that decorated models see how long a rank waits.

They are applied only in a distributed job, and removed when the last model is undecorated.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling

from nbtime.capture.core import session
from nbtime.capture.distributed import peers
from nbtime.capture.hooks.patches import Call, PatchSet
from nbtime.capture.torch_private import private
from nbtime.capture.tracing import collectives

_tracers: weakref.WeakSet[Any] = weakref.WeakSet()
#: For each class and method name, the wrapper and the `Undo` that removes it.
_patched: dict[tuple[type, str], tuple[Call, session.Undo]] = {}


def add(tracer: object) -> None:
    """Call this at each timed call of the model, which may have been sharded since the last."""
    if not peers.is_distributed() or session.is_measuring():
        return
    _tracers.add(tracer)
    for cls, name in collectives.methods():
        if (cls, name) not in _patched:
            wrapper, undo = _patched[cls, name] = _timed(getattr(cls, name)), session.Undo()
            PatchSet().add_attribute(cls, name, wrapper).apply(undo)


def remove(tracer: object) -> None:
    _tracers.discard(tracer)
    if _tracers or session.is_measuring():
        return
    for (cls, name), (wrapper, undo) in list(_patched.items()):
        if vars(cls)[name] is wrapper:  # Otherwise someone else's wrapper calls it.
            undo.unwind()
            del _patched[cls, name]


def _timed(method: Call) -> Call:
    @private.never_compiled
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        call: Callable[[], Any] = functools.partial(method, *args, **kwargs)
        for tracer in () if is_dynamo_compiling() else list(_tracers):
            call = functools.partial(collectives.timed, tracer.local.thread_clock, call, (), {})
        return call()

    return functools.update_wrapper(wrapper, method)
