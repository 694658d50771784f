"""Sending calls of torch's functions and methods through nbtime for a while.

A function keeps its identity and only its code is swapped, so that it is heard however it was
imported. Neither kind of detour is taken inside compiled code.
"""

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
#: Stands in for a call. It gets what would have been called, its arguments and its keywords.
Route = Callable[[Call, tuple[Any, ...], dict[str, Any]], Any]
_ROUTE = "_nbtime_route"
#: The frames between a route and the code that called the function.
FRAMES = 2


@functools.cache
def _patch_code(cell_count: int) -> types.CodeType:
    """Code can only be given to a function whose closure has as many cells as it expects."""
    cells = ", ".join(f"cell_{number}" for number in range(cell_count))
    source = (
        f"def enclosing({cells}):\n"
        f"    def patched(*args, {_ROUTE}, **kwargs):\n"
        f"        return {_ROUTE}(args, kwargs)\n"
        f"        [{cells}]\n"
        f"    return patched"
    )
    names: dict[str, Any] = {}
    exec(compile(source, __file__, "exec"), names)
    code: types.CodeType = private.never_compiled(names["enclosing"](*range(cell_count))).__code__
    return code


@private.never_compiled
def _is_eager() -> bool:
    if is_dynamo_compiling():
        return False
    compiler = private.swap_frame_compiler(None)
    if compiler is not None:
        private.swap_frame_compiler(compiler)
    return compiler is None


def can_divert(function: object) -> bool:
    """Whether it is written in Python, and does its work before it returns."""
    lazy = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
    return type(function) is types.FunctionType and not function.__code__.co_flags & lazy


class _Diverted:
    __slots__ = ("function", "code", "patch", "plain", "keywords", "keywords_and_route")

    def __init__(self, function: Any, route: Route) -> None:
        self.function, self.code = function, function.__code__
        self.patch = _patch_code(len(self.code.co_freevars))
        self.keywords = function.__kwdefaults__
        self.plain = plain = types.FunctionType(
            self.code, function.__globals__, None, function.__defaults__, function.__closure__
        )
        plain.__kwdefaults__, plain.__annotations__ = self.keywords, function.__annotations__

        @private.never_compiled
        def take(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            return route(plain, args, kwargs) if _is_eager() else plain(*args, **kwargs)

        # Both codes can run with these, so another thread may call in the middle of a swap.
        self.keywords_and_route = {**(self.keywords or {}), _ROUTE: take}


class FunctionPatches:
    """Detours for some Python functions, ready to be taken any number of times."""

    def __init__(self, routes: Iterable[tuple[Any, Route]]) -> None:
        usable = {function: route for function, route in routes if can_divert(function)}
        self._diverted = [_Diverted(function, route) for function, route in usable.items()]
        #: These are told where to find their signature and source meanwhile.
        self._unwrapped = [
            (vars(one.function), one.plain)
            for one in self._diverted
            if "__wrapped__" not in vars(one.function)
        ]

    def take(self, undo: Undo) -> None:
        undo.push_hook(self._restore)
        for attributes, plain in self._unwrapped:
            attributes["__wrapped__"] = plain
        for one in self._diverted:
            one.function.__kwdefaults__, one.function.__code__ = one.keywords_and_route, one.patch
        # Compiled code must find torch as it always is, or it would compile again.
        compiled_regions.watch(undo, entered=self._step_aside, left=self._step_back)

    def _restore(self) -> None:
        for one in self._diverted:
            one.function.__code__, one.function.__kwdefaults__ = one.code, one.keywords
        for attributes, _ in self._unwrapped:
            attributes.pop("__wrapped__", None)

    def _step_aside(self) -> None:
        for one in self._diverted:
            one.function.__code__ = one.code

    def _step_back(self) -> None:
        for one in self._diverted:
            one.function.__code__ = one.patch


class _Method:
    """Stands on a class for a method written in C. The class itself still gives the original."""

    def __init__(self, cls: type, name: str) -> None:
        self._original, self._descriptor = getattr(cls, name), inspect.getattr_static(cls, name)
        self.route: Route | None = None

    @private.never_compiled
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self._original
        if self.route is None:
            return self._descriptor.__get__(instance, owner)
        return types.MethodType(self._take, instance)

    @private.never_compiled
    def _take(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.route is None or not _is_eager():
            return self._original(*args, **kwargs)
        return self.route(self._original, args, kwargs)


def prepare_methods(undo: Undo, methods: Iterable[tuple[type, str]]) -> None:
    """Do this once for many runs: Python 3.13 slows a class that is changed a thousand times."""
    for cls, name in methods:
        if not isinstance(vars(cls).get(name), _Method):
            method = _Method(cls, name)
            if name in vars(cls):
                undo.push_hook(functools.partial(setattr, cls, name, vars(cls)[name]))
                setattr(cls, name, method)
            else:
                undo.set_on_class(cls, name, method)


def take_methods(undo: Undo, routes: Mapping[tuple[type, str], Route]) -> None:
    prepare_methods(undo, routes)
    methods = {vars(cls)[name]: route for (cls, name), route in routes.items()}

    def set_routes(is_on: bool) -> None:
        for method, route in methods.items():
            method.route = route if is_on else None

    undo.push_hook(lambda: set_routes(False))
    set_routes(True)
    # The compiler's guards check the type of a tensor's bound methods.
    compiled_regions.watch(undo, entered=lambda: set_routes(False), left=lambda: set_routes(True))
