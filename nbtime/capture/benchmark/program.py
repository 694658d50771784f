"""The code to be timed, in the one form that notebook cells and Python functions share."""

import functools
import inspect
import io
import itertools
import sys
import textwrap
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nbtime.capture.core.session import Undo
from nbtime.capture.state.reach import Scope
from nbtime.errors import UsageError
from nbtime.notes import Note

Amount = float | Callable[..., float]


@dataclass(frozen=True, kw_only=True)
class BoundVariant:
    """One variant, ready to run at one point."""

    name: str
    scope: Scope
    #: Runs the code once and returns its value. Names it assigns stay until `reset`.
    call: Callable[[], Any]
    #: Runs the code once for each item, with as little as possible between the calls.
    run_for: Callable[[Iterable[object]], None]
    #: Runs untimed before every call.
    each: Callable[[], object] | None = None
    reset: Callable[[], None] = lambda: None
    #: Whether its value is meant to equal that of the other variants.
    is_comparable: bool = True
    #: Names that it counts with and branches on, although each call starts from their first values.
    counters: Sequence[str] = ()
    #: Functions that hold the code, and that its scope does not lead to.
    functions: Sequence[types.FunctionType] = ()

    def loop(self, number: int) -> None:
        self.run_for(itertools.repeat(None, number))

    def emptied(self) -> "BoundVariant":
        """A copy that holds nothing of the user's, and runs nothing."""
        return BoundVariant(
            name=self.name, scope=Scope(), call=lambda: None, run_for=lambda _: None
        )


class Program:
    """Set-up and variants that can be made ready at any point of a sweep."""

    variants: Sequence[str]
    source: str | None
    #: The variables after which models and the holders of tensors are named.
    namespace: Mapping[str, Any]
    #: What to suggest when code works once and then fails.
    repeat_hint: str
    #: Warnings, if the way it was written suggests that they meant other code.
    warnings: Sequence[Note] = ()
    #: False where the ranks of a job must go on exactly as they would without nbtime.
    is_coordinated = True

    def bind(self, point: Mapping[str, Any], undo: Undo) -> Scope | None:
        """Make the point's values visible. Returns the scope of the set-up, if there is one."""
        raise NotImplementedError

    def keep_names(self, undo: Undo) -> None:
        """Arrange to restore the names that the code assigns."""

    def pin(self, names: Iterable[str]) -> None:
        """From now on, run with what these global variables hold at present, while that lives."""

    def pinned(self) -> Mapping[str, Any]:
        """The values that `pin` kept. Raises if one of them is gone."""
        return {}

    def prepare(self, point: Mapping[str, Any]) -> list[BoundVariant]:
        """Run the set-up."""
        raise NotImplementedError

    def work(self, point: Mapping[str, Any]) -> dict[str, object]:
        """The items, flops and bytes per call that the user gave."""
        raise NotImplementedError

    def unread(self, axes: Sequence[str], reads: set[str]) -> list[str]:
        """The axes that the code cannot see, given the global names it reads."""
        return []

    def mute(self, undo: Undo) -> None:
        for stream in ("stdout", "stderr"):
            undo.set_item(vars(sys), stream, _Sink(getattr(sys, stream)))


class _Sink(io.TextIOBase):
    """Swallows text during the repeats. A logger that keeps hold of it writes through later."""

    # The usual finalizer would run `__getattr__`, and Python drops an interrupt that lands there.
    __del__: Any = staticmethod(bool)

    def __init__(self, original: Any) -> None:
        self._original = original

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def write(self, text: str) -> int:
        if self not in (sys.stdout, sys.stderr):
            self._original.write(text)
        return len(text)


class Functions(Program):
    """The program of the public functions: each variant is a Python function."""

    repeat_hint = "pass a function that recreates it as each=, or use once=True"

    def __init__(
        self,
        variants: Callable[..., Any] | Mapping[str, Callable[..., Any]],
        namespace: Mapping[str, Any],
        setup: Callable[..., Any] | None = None,
        each: Callable[..., Any] | None = None,
        amounts: Mapping[str, Amount] | None = None,
    ) -> None:
        named = variants.items() if isinstance(variants, Mapping) else [(_name(variants), variants)]
        self._functions = {str(name): function for name, function in named}
        if not self._functions:
            raise UsageError("There is nothing to time: the dict of variants is empty.")
        helpers = {name: f for name, f in (("setup", setup), ("each", each)) if f is not None}
        for name, function in [*named, *helpers.items()]:
            if not callable(function):
                kind = type(function).__name__
                text = f"{name} must be a function to call, such as a lambda, not {kind}."
                raise UsageError(text)
        self._setup, self._each = setup, each
        self._amounts = amounts or {}
        self.variants = list(self._functions)
        self.namespace = namespace
        sources = map(_source, [*helpers.values(), *self._functions.values()])
        self.source = "\n".join(dict.fromkeys(filter(None, sources))) or None

    def bind(self, point: Mapping[str, Any], undo: Undo) -> Scope | None:
        return Scope({**point, "setup": self._setup}) if self._setup else None

    def prepare(self, point: Mapping[str, Any]) -> list[BoundVariant]:
        args: tuple[Any, ...] = ()
        kwargs = dict(point)
        if self._setup:
            made = self._setup(**point)
            args, kwargs = made if isinstance(made, tuple) else (made,), {}
        each = self._each
        if each and _needs_arguments(each):
            each = functools.partial(each, *args, **kwargs)
        return [_bind(name, f, args, kwargs, each) for name, f in self._functions.items()]

    def work(self, point: Mapping[str, Any]) -> dict[str, object]:
        return {name: a(**point) if callable(a) else a for name, a in self._amounts.items()}


def _bind(
    name: str,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    each: Callable[[], object] | None,
) -> BoundVariant:
    call = functools.partial(function, *args, **kwargs) if args or kwargs else function

    def run_for(turns: Iterable[object]) -> None:
        for _ in turns:
            call()

    code = getattr(function, "__code__", None)
    names = code.co_varnames[: code.co_argcount] if code and inspect.isfunction(function) else ()
    numbered = (f"argument {i + 1}" for i in range(len(names), len(args)))
    arguments = dict(zip([*names, *numbered], args, strict=False))
    values = {**arguments, **kwargs, "<function>": function, "<each>": each}
    scope = Scope(values, from_setup=arguments.keys())
    return BoundVariant(name=name, scope=scope, call=call, run_for=run_for, each=each)


def _needs_arguments(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return True
    except ValueError:  # a built-in without a signature
        pass
    return False


def _name(function: object) -> str:
    if not callable(function):
        return "The code to time"
    name = getattr(function, "__name__", type(function).__name__)
    return "main" if name == "<lambda>" else str(name)


def _source(function: Callable[..., Any]) -> str | None:
    try:
        return textwrap.dedent(inspect.getsource(function)).strip()
    except (OSError, TypeError, SyntaxError):
        return None
