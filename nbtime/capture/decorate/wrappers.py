"""Wrappers that sit in a module's own `__dict__`, and that no other module mistakes for its own.

Tools copy a `__dict__` by hand, and a wrapper in one cannot tell which module holds it. A module's
call learns that from the frame of `Module.__call__`. A method has no such frame, so a module with
timed methods gets a `__dict__` that leaves them out of its copies.
"""

import functools
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from nbtime.capture.core import objects
from nbtime.capture.hooks.patches import Call
from nbtime.capture.torch_private import private
from nbtime.capture.tracing import members

#: Makes what is to run now, given what ran before (None for the class's own) and the attachment.
Wrap = Callable[[Call | None, object], Call]
Layers = dict[object, Wrap]
Find = Callable[[], Any]


class TimedSlot(functools.partial[Any]):
    """The wrapper in a module's call slot. Several owners may each add a layer to it."""

    module: Find
    replaced: Call | None
    layers: Layers

    def __reduce__(self) -> tuple[Any, ...]:
        return next, (iter([self.replaced]),)  # A copy gets what stood here before.

    @private.outside_compiler
    def call_of_copy(self) -> Call | None:
        """The untimed call of the calling module, if it got this slot from another's dict."""
        frame: types.FrameType | None = sys._getframe(1)
        while frame is not None:
            caller: Any = objects.local_variables(frame).get("self")
            if objects.is_a(caller, torch.nn.Module):
                slot, find = vars(caller).get(private.CALL_SLOT), self.module
                if caller is not find() and type(slot) is TimedSlot and slot.module is find:
                    return slot.replaced or getattr(caller, private.PLAIN_CALL)
                break
            frame = frame.f_back
        return None


class TimedMethod:
    """A proxy of a bound method, which differs from it only when it is called.

    A real bound method would make a cycle, and so keep a deleted model's memory in use.
    """

    def __init__(self, module: Find, name: str, replaced: Call | None) -> None:
        self.module, self.name, self.replaced = module, name, replaced
        self.layers: Layers = {}
        self.timed: Call | None = None

    @private.never_compiled
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return (self.timed or _plain(self))(*args, **kwargs)

    # Every class has these two, so `__getattr__` is never asked for them.
    # The compiler reads a method's fields directly, and must know that this is not one.
    __class__: Any = property(
        lambda self: type(self if private.is_inside_compiler() else _plain(self))
    )
    __doc__: Any = property(lambda self: _plain(self).__doc__)

    def __getattr__(self, name: str) -> Any:
        return getattr(_plain(self), name)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return next, (iter([_plain(self)]),)

    def __eq__(self, other: object) -> bool:
        return other is self or bool(_plain(self) == other)

    def __hash__(self) -> int:
        return hash(_plain(self))

    def __repr__(self) -> str:
        return repr(_plain(self))


Attachment = TimedSlot | TimedMethod


@private.never_compiled
def _plain(method: TimedMethod) -> Any:
    if method.replaced is not None:
        return method.replaced
    return class_method(method.module(), method.name)


@private.never_compiled
def class_method(module: torch.nn.Module, name: str) -> Any:
    """What `module.<name>` is when the module's own `__dict__` has no such name."""
    cls = type(module)
    for base in cls.__mro__:
        if name in vars(base):
            member = vars(base)[name]
            return member.__get__(module, cls) if hasattr(member, "__get__") else member
    return cls.__getattr__(module, name)


class _Attributes(dict[str, Any]):
    """A module's `__dict__`, which lists and copies as it would with nothing attached."""

    module_class: type[torch.nn.Module]

    def copy(self) -> dict[str, Any]:
        plain = {}
        for name, value in super().items():
            if not objects.is_a(value, Attachment):
                plain[name] = value
            elif value.replaced is not None:
                plain[name] = value.replaced
        return plain

    def __iter__(self) -> Iterator[str]:
        return iter(self.copy())

    def keys(self) -> Any:
        return self.copy().keys()

    def values(self) -> Any:
        return self.copy().values()

    def items(self) -> Any:
        return self.copy().items()

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return dict, (self.copy(),)

    def clear(self) -> None:
        """Keep the attachments: a caller that refills the dict from a copy would lose them."""
        attached = _attached(self)
        super().clear()
        self.update(attached)

    def __del__(self) -> None:
        """Lets a method outlive its module, as in `make_model().generate(x)`."""
        plain = self.copy()
        attached = [weakref.ref(value) for value in _attached(self).values()]
        dict.clear(self)
        held = [value for find in attached if type(value := find()) is TimedMethod]
        if orphans := [method for method in held if method.module() is None]:
            stand_in = object.__new__(self.module_class)
            vars(stand_in).update(plain)
            for method in orphans:
                method.module, method.timed = lambda: stand_in, None


def _attached(own: dict[str, Any]) -> dict[str, Attachment]:
    return {name: value for name, value in dict.items(own) if objects.is_a(value, Attachment)}


def _shares_attributes(module: torch.nn.Module) -> bool:
    """Whether something else holds the module's `__dict__` itself, and would lose track of it."""
    return sys.getrefcount(vars(module)) > 2  # The module's reference, and the argument.


def _place(module: torch.nn.Module, name: str, replaced: Call | None, layers: Layers) -> None:
    if not layers and replaced is None:
        vars(module).pop(name, None)
    elif not layers:
        vars(module)[name] = replaced
    elif name == private.CALL_SLOT:
        private.keep_slot_scriptable()
        slot: Any = TimedSlot(object)  # Its layers must know it, so it gets its function last.
        slot.__setstate__((_layered(slot, replaced, layers), (), {}, None))
        slot.module, slot.replaced, slot.layers = weakref.ref(module), replaced, layers
        vars(module)[name] = slot
    else:
        if not isinstance(vars(module), _Attributes):
            own = _Attributes(vars(module))
            own.module_class = type(module)
            object.__setattr__(module, "__dict__", own)
        method = TimedMethod(weakref.ref(module), name, replaced)
        method.layers, method.timed = layers, _layered(method, replaced, layers)
        vars(module)[name] = method


def _layered(attachment: object, call: Call | None, layers: Layers) -> Call | None:
    for wrap in layers.values():
        call = wrap(call, attachment)
    return call


class WrapperSet:
    """Removes and restores many modules' call slots, far faster than attaching does.

    A slot that is out leaves None, which is what the class has. One that serves another owner too,
    or that has a call to fall back on, stays in.
    """

    def __init__(self) -> None:
        #: By key: the module, its slot, and the slot's function. That keeps the slot alive without
        #: an extra reference to it, which would look like another module's.
        self._slots: dict[object, tuple[Find, Find, Call]] = {}
        #: The keys of the slots that are to stay in.
        self.kept: set[object] = set()
        self.is_released = False
        self._is_on: bool | None = None

    def add(self, key: object, module: torch.nn.Module) -> None:
        slot = vars(module).get(private.CALL_SLOT)
        if type(slot) is TimedSlot and slot.replaced is None and len(slot.layers) == 1:
            self._slots[key] = slot.module, weakref.ref(slot), slot.func
            _switched.remove(module)
            _switched.setdefault(module, lambda: weakref.ref(slot))

    def keep_on(self, key: object) -> bool:
        """Keep this slot in from now on. Returns whether it was being switched until now."""
        is_new = key in self._slots and key not in self.kept
        if is_new:
            self.reset(self.kept | {key})
        return is_new

    def reset(self, kept: set[object]) -> None:
        """Set which slots stay in, and make the next `set_enabled` check every slot."""
        self.kept, self._is_on = set(kept), None

    def set_enabled(self, on: bool) -> None:
        if on is self._is_on or self.is_released:
            return
        self._is_on, name, kept = None, private.CALL_SLOT, self.kept
        for key, (find_module, find_slot, _) in self._slots.items():
            if (module := find_module()) is None:
                continue
            own, slot = module.__dict__, find_slot()
            if on or key in kept:
                if own.get(name, slot) is None:
                    own[name] = slot
            elif own.get(name) is slot:
                own[name] = None
        self._is_on = on

    def release(self) -> None:
        """Restore every slot, and ignore later calls of `set_enabled`."""
        self.reset(self.kept)
        self.set_enabled(True)
        self.is_released = True


#: The slot that a `WrapperSet` may have taken out of a module.
_switched: members.ByModule[Find] = members.ByModule()


def attach(module: torch.nn.Module, name: str, owner: object, wrap: Wrap) -> None:
    if name == private.CALL_SLOT and (find_slot := _switched.get(module)):
        _switched.remove(module)
        if (slot := find_slot()) and vars(module).get(name, slot) is None:
            vars(module)[name] = slot
    present: Any = vars(module).get(name)
    if not objects.is_a(present, Attachment):
        _place(module, name, present, {owner: wrap})
    elif present.module() is module:
        _place(module, name, present.replaced, {**present.layers, owner: wrap})
    else:  # It came with another module's `__dict__`.
        _place(module, name, present.replaced, {owner: wrap})


def detach(module: torch.nn.Module, owner: object) -> None:
    for name, present in _attached(vars(module)).items():
        if owner in present.layers and present.module() is module:
            others = {key: wrap for key, wrap in present.layers.items() if key is not owner}
            _place(module, name, present.replaced, others)
    has_methods = TimedMethod in map(type, dict.values(vars(module)))
    if isinstance(vars(module), _Attributes) and not has_methods and not _shares_attributes(module):
        object.__setattr__(module, "__dict__", dict(dict.items(vars(module))))
