"""`PatchSet`: the one way to patch torch and the standard library, and to undo it."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch.compiler import is_dynamo_compiling

from nbtime.capture.core.session import Undo
from nbtime.capture.hooks import compiled_regions
from nbtime.capture.torch_private import private

Call = Callable[..., Any]
#: A handler runs in place of a patched call. It gets the original, its args and its kwargs.
Handler = Callable[[Call, tuple[Any, ...], dict[str, Any]], Any]
#: The number of frames between a handler and the caller of the patched function.
FRAMES = 2
#: The code flags of generators and coroutines.
RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_HANDLER = "_nbtime_handler"
_ABSENT = object()


class PatchSet:
    """Patches that are built once and can be applied any number of times.

    Each `add_` method records the original as it is at that moment. With `eager_only` the patches
    are suspended inside compiled code, whose guards would otherwise fail and make it recompile.
    """

    def __init__(self, eager_only: bool = False) -> None:
        self._eager_only = eager_only
        #: Each holds a target, then its original value and its patched one.
        self._values: list[tuple[Callable[[object], None], object, object]] = []
        self._codes: list[tuple[Any, types.CodeType, types.CodeType]] = []
        self._keywords: list[tuple[Any, object, object]] = []
        #: A function's `__dict__` and its `__wrapped__`, where `inspect` looks meanwhile.
        self._wrapped: list[tuple[dict[str, Any], Call]] = []
        self._methods: dict[tuple[type, str], Handler] = {}
        self._descriptors: list[tuple[_Method, Handler]] = []

    def add_attribute(self, owner: object, name: str, value: object) -> PatchSet:
        """Replace an attribute or a class member. An inherited member is inherited again after."""
        old = vars(owner).get(name, _ABSENT) if isinstance(owner, type) else getattr(owner, name)
        self._values.append((functools.partial(_set_attribute, owner, name), old, value))
        return self

    def add_item(self, items: dict[Any, Any], key: object, value: object) -> PatchSet:
        old = items.get(key, _ABSENT)
        self._values.append((functools.partial(_set_item, items, key), old, value))
        return self

    def add_code(self, function: Any, code: types.CodeType, **keywords: object) -> PatchSet:
        """Swap a function's code. It keeps its identity, so every import of it is patched too.

        `keywords` are extra keyword defaults for `code`. They are set first and removed last, so
        another thread may call the function in the middle of a swap.
        """
        self._codes.append((function, function.__code__, code))
        if keywords:
            old = function.__kwdefaults__
            self._keywords.append((function, old, {**(old or {}), **keywords}))
        return self

    def add_functions(self, handlers: Iterable[tuple[Any, Handler]]) -> PatchSet:
        """Send eager calls of Python functions to handlers. Skips those that fail `can_patch`."""
        for function, handler in {f: handler for f, handler in handlers if can_patch(f)}.items():
            original = _copy_function(function)
            code = _forwarding_code(len(function.__code__.co_freevars))
            self.add_code(function, code, **{_HANDLER: _dispatcher(handler, original)})
            if "__wrapped__" not in vars(function):
                self._wrapped.append((vars(function), original))
        return self

    def add_methods(self, handlers: Mapping[tuple[type, str], Handler]) -> PatchSet:
        """Send eager calls of methods that are written in C to handlers."""
        self._methods.update(handlers)
        return self

    def apply(self, undo: Undo) -> None:
        """Patch until `undo` unwinds. A forked child drops the patches at once."""
        if methods := self._methods:
            prepare_methods(undo, methods)
            self._descriptors = [(vars(c)[name], handler) for (c, name), handler in methods.items()]
        undo.push_hook(self._remove)
        for attributes, original in self._wrapped:
            attributes["__wrapped__"] = original
        for function, _, keywords in self._keywords:
            function.__kwdefaults__ = keywords
        self.resume()
        if self._eager_only:
            compiled_regions.watch(undo, entered=self.suspend, left=self.resume)

    def resume(self) -> None:
        for assign, _, value in self._values:
            assign(value)
        for function, _, code in self._codes:
            function.__code__ = code
        for descriptor, handler in self._descriptors:
            descriptor.handler = handler

    def suspend(self) -> None:
        for assign, value, _ in self._values:
            assign(value)
        for function, code, _ in self._codes:
            function.__code__ = code
        for descriptor, _ in self._descriptors:
            descriptor.handler = None

    def _remove(self) -> None:
        self.suspend()
        for function, keywords, _ in self._keywords:
            function.__kwdefaults__ = keywords
        for attributes, _ in self._wrapped:
            attributes.pop("__wrapped__", None)


def _set_attribute(owner: object, name: str, value: object) -> None:
    if value is not _ABSENT:
        setattr(owner, name, value)
    elif name in vars(owner):
        delattr(owner, name)


def _set_item(items: dict[Any, Any], key: object, value: object) -> None:
    if value is _ABSENT:
        items.pop(key, None)
    else:
        items[key] = value


def can_patch(function: object) -> bool:
    """Whether it is written in Python, and is neither a generator nor a coroutine."""
    return type(function) is types.FunctionType and not function.__code__.co_flags & RESUMABLE


def _copy_function(function: Any) -> Call:
    copy = types.FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__, copy.__annotations__ = function.__kwdefaults__, function.__annotations__
    return copy


@functools.cache
def _forwarding_code(cell_count: int) -> types.CodeType:
    """Code that calls the handler. It must expect as many closure cells as its function has."""
    cells = ", ".join(f"cell_{number}" for number in range(cell_count))
    source = (
        f"def enclosing({cells}):\n"
        f"    def patched(*args, {_HANDLER}, **kwargs):\n"
        f"        return {_HANDLER}(args, kwargs)\n"
        f"        [{cells}]\n"
        f"    return patched"
    )
    names: dict[str, Any] = {}
    exec(compile(source, __file__, "exec"), names)
    patched: types.FunctionType = names["enclosing"](*range(cell_count))
    return private.never_compiled(patched).__code__


def _dispatcher(handler: Handler, original: Call) -> Call:
    @private.never_compiled
    def dispatch(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return handler(original, args, kwargs) if is_eager() else original(*args, **kwargs)

    return dispatch


@private.never_compiled
def is_eager() -> bool:
    """False while dynamo traces the caller, and when compiled code calls it."""
    if is_dynamo_compiling():
        return False
    compiler = private.swap_frame_compiler(None)
    if compiler is not None:
        private.swap_frame_compiler(compiler)
    return compiler is None


class _Method:
    """A descriptor that replaces a method written in C. The class itself still gives the original.

    Without a handler it gives the original bound method, whose type dynamo's guards check.
    """

    def __init__(self, cls: type, name: str) -> None:
        self._original, self._descriptor = getattr(cls, name), inspect.getattr_static(cls, name)
        self.handler: Handler | None = None

    @private.never_compiled
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self._original
        if self.handler is None:
            return self._descriptor.__get__(instance, owner)
        return types.MethodType(self._dispatch, instance)

    @private.never_compiled
    def _dispatch(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.handler is None or not is_eager():
            return self._original(*args, **kwargs)
        return self.handler(self._original, args, kwargs)


def prepare_methods(undo: Undo, methods: Iterable[tuple[type, str]]) -> None:
    """Install the descriptors for `PatchSet.add_methods`, without handlers.

    Do this once for many runs: Python 3.13 slows a class that is changed a thousand times.
    """
    for cls, name in methods:
        if not isinstance(vars(cls).get(name), _Method):
            PatchSet().add_attribute(cls, name, _Method(cls, name)).apply(undo)
