"""Which models are decorated, and what is done to all of them at once."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch

from nbtime import units
from nbtime.capture.decorate import call_sampler, instances
from nbtime.capture.decorate.decoration import Decoration
from nbtime.capture.torch_private import private
from nbtime.capture.tracing import members, nodes
from nbtime.errors import UsageError

_decorations = members.ByModule[Decoration]()


def check_every(every: Any) -> int:
    try:
        number = 0 if isinstance(every, bool) else operator.index(every)
    except TypeError:
        number = 0
    if number < 1:
        raise UsageError(
            f"every must be a whole number from 1 up, not {units.clip(repr(every), 40)}: "
            "every=50 times one call in 50."
        )
    return number


def _names(methods: Iterable[str]) -> list[str]:
    if not isinstance(methods, Iterable):
        hint = f" To time one call in {methods}, write every={methods}."
        raise UsageError(
            f"methods must be a list of names, not {methods!r}." + hint * isinstance(methods, int)
        )
    return [methods] if isinstance(methods, str) else list(methods)


def _check_methods(model: torch.nn.Module, methods: Iterable[str]) -> list[str]:
    names = _names(methods)
    paths = {node.path: module for node, module in nodes.outline(model, "")} if names else {}
    for path in names:
        owner_path, _, name = str(path).rpartition(".")
        owner = paths.get(owner_path)
        method = None if owner is None else getattr(owner, name, None)
        if not callable(method) or isinstance(method, torch.nn.Module) or name.startswith("__"):
            raise UsageError(f"{type(model).__name__} has no method {path!r} that can be timed.")
    return [path for path in names if path.rpartition(".")[2] != "forward"]


def decorate(model: torch.nn.Module, methods: Iterable[str], every: int = 1) -> None:
    private.require(private.Feature.DECORATE)
    every, names = check_every(every), _check_methods(model, methods)
    _decorations.setdefault(model, Decoration).attach(model, names, every)


def decorate_class(cls: type[torch.nn.Module], methods: Iterable[str], every: int = 1) -> None:
    """Decorate each instance of `cls` and of its later subclasses, once it is fully built."""
    private.require(private.Feature.DECORATE)
    names = _names(methods)
    every = check_every(every)
    instances.watch(cls, lambda instance: decorate(instance, names, every))


def find(model: object) -> tuple[torch.nn.Module, Decoration] | None:
    """The decorated model that `model` is, or that it wraps for compilation or parallelism."""
    parallel = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)
    while isinstance(model, torch.nn.Module):
        if decoration := _decorations.get(model):
            return model, decoration
        model = model.module if isinstance(model, parallel) else private.wrapped_module(model)
    return None


def undecorate(model: torch.nn.Module) -> None:
    if found := find(model):
        _decorations.remove(found[0])
        found[1].detach()


def _update_wrappers() -> None:
    for decoration in _decorations.values():
        decoration.update_wrappers()


def checkpoint() -> Callable[[], None]:
    """A function that takes back whatever any decorated model accumulates from now on."""
    steps = [decoration.checkpoint() for decoration in _decorations.values()]

    def restore() -> None:
        call_sampler.measurements.discard(restore)
        for step in steps:
            step()
        _update_wrappers()

    call_sampler.measurements.add(restore)
    _update_wrappers()
    return restore


def skip_gaps() -> None:
    """The time since each model's last call, as while a notebook stood idle, is not its loop's."""
    for decoration in _decorations.values():
        decoration.skip_gap()
