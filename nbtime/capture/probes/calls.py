"""What the profiler's span of one operator call says about that call."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from nbtime.capture.probes import flops
from nbtime.capture.probes.kineto import Kind, Operand, Span
from nbtime.capture.runtime import private

_AXIS_ARGUMENTS = frozenset("dim dims dim0 dim1 dim2 start_dim end_dim axis axis0 axis1".split())
#: Their axis counts among the result's dimensions.
_ADDS_A_DIMENSION = ("aten::unsqueeze", "aten::unsqueeze_", "aten::stack")


@dataclass(frozen=True)
class Signature:
    """Calls that agree in all this share a row. A kernel of no operator has only a name."""

    op: str
    shapes: tuple[tuple[int, ...], ...] = ()
    strides: tuple[tuple[int, ...], ...] = ()
    dtype: str | None = None
    axis: tuple[int, ...] | None = None
    inplace: bool = False


def _items(argument: Any) -> tuple[Any, ...]:
    return argument if isinstance(argument, tuple) else (argument,)


def signature(span: Span) -> Signature:
    return _signature(span.name, span.arguments)


@functools.lru_cache(maxsize=4096)
def _signature(name: str, arguments: tuple[Any, ...]) -> Signature:
    operands = [item for a in arguments for item in _items(a) if isinstance(item, Operand)]
    shapes = tuple(operand.shape for operand in operands)
    strides = tuple(operand.strides for operand in operands)
    dtype = next((operand.dtype for operand in operands if operand.dtype), None)
    rank = len(shapes[0]) + (name in _ADDS_A_DIMENSION) if shapes else 0
    schema = _schema(name, arguments)
    parameters = schema.arguments if schema else []
    axes = [
        axis % rank if rank else axis
        for parameter, value in zip(parameters, arguments, strict=False)
        if parameter.name in _AXIS_ARGUMENTS
        for axis in _items(value)
        if type(axis) is int
    ]
    writes = any(p.alias_info and p.alias_info.is_write for p in parameters)
    return Signature(name, shapes, strides, dtype, tuple(sorted(axes)) or None, writes)


def flop_count(span: Span) -> int | None:
    if span.kind is Kind.OPERATOR and flops.has_formula(span.name):
        return _count(span.name, span.arguments)
    counts = [count for count in map(flop_count, span.children) if count is not None]
    return sum(counts) if counts else None


@functools.lru_cache(maxsize=4096)
def _count(name: str, arguments: tuple[Any, ...]) -> int | None:
    def stand_in(argument: Any) -> Any:
        if isinstance(argument, Operand):
            return torch.empty(argument.shape, device="meta")
        return list(argument) if isinstance(argument, tuple) else argument

    return flops.count(name, list(map(stand_in, arguments)))


def _schema(name: str, arguments: Sequence[Any]) -> Any:
    """The overload that these arguments fit best; the profiler does not say which one ran."""
    operator = flops.find_operator(name)
    schemas = [private.schema(getattr(operator, overload)) for overload in operator.overloads()]

    def misfits(schema: Any) -> int:
        wrong = 0
        for parameter, value in zip(schema.arguments, arguments, strict=True):
            kind = str(parameter.type)
            if value is None:
                wrong += kind == "Tensor"
            elif not isinstance(value, tuple):
                wrong += isinstance(value, Operand) != ("Tensor" in kind) or "List" in kind
        return wrong

    fitting = [schema for schema in schemas if len(schema.arguments) == len(arguments)]
    return min(fitting, key=lambda schema: (misfits(schema), schema.is_mutable), default=None)
