"""Matches the arguments that the profiler recorded with the parameters of an operator's schema."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from nbtime.capture.profilers.kineto.events import Kind, Operand, Span
from nbtime.capture.profilers.operators import flops
from nbtime.capture.torch_private import private

#: The profiler records a dtype argument by its number in `c10::ScalarType`.
DTYPES = {
    **dict(enumerate("uint8 int8 int16 int32 int64 float16 float32 float64".split())),
    **{8: "complex32", 9: "complex64", 10: "complex128", 11: "bool", 15: "bfloat16"},
}


def items(argument: Any) -> tuple[Any, ...]:
    return argument if isinstance(argument, tuple) else (argument,)


def operands(arguments: Sequence[Any]) -> list[Operand]:
    return [item for argument in arguments for item in items(argument) if isinstance(item, Operand)]


def is_written(parameter: Any) -> bool:
    return bool(parameter.alias_info and parameter.alias_info.is_write)


def overloads(name: str) -> list[Any]:
    """The overloads of the named operator. Empty for any other name, such as a kernel's."""
    operator = flops.find_operator(name)
    return [getattr(operator, overload) for overload in operator.overloads()] if operator else []


def best_overload(name: str, arguments: Sequence[Any]) -> Any:
    """The overload that these arguments fit best; the profiler does not say which one ran."""
    return _best_overload(flops.find_operator(name), name, tuple(map(type, arguments)))


@functools.lru_cache(maxsize=4096)
def _best_overload(_operator: object, name: str, types: tuple[type, ...]) -> Any:
    """`_operator` is only a cache key, since an operator can be redefined under its name."""

    def misfits(overload: Any) -> tuple[int, bool]:
        wrong, schema = 0, private.schema(overload)
        for parameter, given in zip(schema.arguments, types, strict=True):
            kind = str(parameter.type)
            if given is type(None):
                wrong += kind == "Tensor"
            elif given is not tuple:
                wrong += (given is Operand) != ("Tensor" in kind) or "List" in kind
        return wrong, schema.is_mutable

    fitting = [o for o in overloads(name) if len(private.schema(o).arguments) == len(types)]
    return min(fitting, key=misfits, default=None)


def parameters(name: str, arguments: Sequence[Any]) -> list[tuple[Any, Any]]:
    """Each parameter with its value; nothing if no overload fits."""
    overload = best_overload(name, arguments)
    return list(zip(private.schema(overload).arguments, arguments, strict=True)) if overload else []


def called(span: Span) -> Iterator[Span]:
    """The operators that a span called directly, looking through `record_function` blocks."""
    for child in span.children:
        if child.kind is Kind.OPERATOR:
            yield child
        elif child.children:
            yield from called(child)


def passed_on(span: Span) -> list[Span]:
    """Nested calls of the same operator, as autocast or a wrapper subclass redispatches them."""
    name, count = span.name, len(span.arguments)
    return [inner for inner in called(span) if inner.name == name and len(inner.arguments) == count]
