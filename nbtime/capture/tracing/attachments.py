"""Wrappers that sit on a module between calls, and that no copy of the module inherits."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from nbtime.capture.runtime import private

Call = Callable[..., Any]
#: Given what stood there before (None for the class's own), makes what is to stand there now.
Wrap = Callable[[Call | None], Call]
_COPIERS = ("__getstate__", private.REPLICATE)


class Attachment(functools.partial[Any]):
    """An attribute in a module's own `__dict__`. Several owners may each add a layer to it."""

    module: weakref.ref[torch.nn.Module]
    name: str
    replaced: Call | None
    layers: dict[object, Wrap]

    def __reduce__(self) -> tuple[Any, ...]:
        # For classes that copy their `__dict__` by hand: the copy gets its class's attribute.
        return getattr, (self.module(), self.name)


def _place(
    module: torch.nn.Module, name: str, replaced: Call | None, layers: dict[object, Wrap]
) -> None:
    call = replaced
    for wrap in layers.values():
        call = wrap(call)
    if layers and call:
        attachment = Attachment(call)
        if hasattr(call, "__signature__"):  # Libraries read the signature of methods like generate.
            functools.update_wrapper(attachment, call)
        attachment.module, attachment.name = weakref.ref(module), name
        attachment.replaced, attachment.layers = replaced, layers
        vars(module)[name] = attachment
    elif replaced is None:
        vars(module).pop(name, None)
    else:
        vars(module)[name] = replaced


def _add_layer(module: torch.nn.Module, name: str, owner: object, wrap: Wrap) -> None:
    present = vars(module).get(name)
    if isinstance(present, Attachment):
        _place(module, name, present.replaced, {**present.layers, owner: wrap})
    else:
        _place(module, name, present, {owner: wrap})


def _without_attachments(find: weakref.ref[torch.nn.Module], name: str, inner: Call | None) -> Call:
    def copy() -> Any:
        module = find()
        made = inner() if inner else getattr(type(module), name)(module)
        state = vars(made) if isinstance(made, torch.nn.Module) else made
        if isinstance(state, dict):
            state = state.copy() if state is vars(module) else state
            for key in [key for key, value in state.items() if isinstance(value, Attachment)]:
                replaced = state.pop(key).replaced
                state.update({} if replaced is None else {key: replaced})
        return made if isinstance(made, torch.nn.Module) else state

    return copy


def attach(module: torch.nn.Module, name: str, owner: object, wrap: Wrap) -> None:
    for copier in _COPIERS:
        strip = functools.partial(_without_attachments, weakref.ref(module), copier)
        _add_layer(module, copier, owner, strip)
    _add_layer(module, name, owner, wrap)


def detach(module: torch.nn.Module, owner: object) -> None:
    for name, present in list(vars(module).items()):
        if isinstance(present, Attachment) and owner in present.layers:
            others = {key: wrap for key, wrap in present.layers.items() if key is not owner}
            _place(module, name, present.replaced, others)
