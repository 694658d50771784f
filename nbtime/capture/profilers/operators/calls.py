"""The signature of an operator call, which decides its row in the operator table."""

import functools
from dataclasses import dataclass
from typing import Any

from nbtime.capture.profilers.kineto.events import Span
from nbtime.capture.profilers.operators import flop_count, schemas

_AXIS_ARGUMENTS = frozenset("dim dims dim0 dim1 dim2 start_dim end_dim axis axis0 axis1".split())
#: The axis argument of these operators indexes the result, which has one more dimension.
_ADDS_A_DIMENSION = ("aten::unsqueeze", "aten::unsqueeze_", "aten::stack")


@dataclass(frozen=True)
class Signature:
    """Calls with equal signatures share a row. A kernel without an operator has only a name."""

    op: str
    shapes: tuple[tuple[int, ...], ...] = ()
    strides: tuple[tuple[int, ...], ...] = ()
    dtype: str | None = None
    axis: tuple[int, ...] | None = None
    inplace: bool = False


def signature(span: Span) -> Signature:
    return _signature(span.name, span.arguments, _working_dtype(span) if span.children else None)


def _working_dtype(span: Span) -> str | None:
    """The dtype that the call computed in, if it can differ from the inputs', as under autocast."""
    if flop_count.has_products(span.name) and (dtype := flop_count.count(span).dtype):
        return dtype
    if not (calls := schemas.passed_on(span)):
        return None
    inner = calls[0]
    # Autocast leaves the input of a sum or a softmax as it is, and fills in the dtype argument.
    pairs = schemas.parameters(inner.name, inner.arguments)
    for (parameter, value), given in zip(pairs, span.arguments, strict=False):
        if parameter.name == "dtype" and given is None and value is not None:
            return schemas.DTYPES.get(value)
    return signature(inner).dtype


@functools.lru_cache(maxsize=4096)
def _signature(name: str, arguments: tuple[Any, ...], working_dtype: str | None) -> Signature:
    operands = schemas.operands(arguments)
    shapes = tuple(operand.shape for operand in operands)
    strides = tuple(operand.strides for operand in operands)
    dtype = working_dtype or next((operand.dtype for operand in operands if operand.dtype), None)
    rank = len(shapes[0]) + (name in _ADDS_A_DIMENSION) if shapes else 0
    pairs = schemas.parameters(name, arguments)
    axes = [
        axis % rank if rank else axis
        for parameter, value in pairs
        if parameter.name in _AXIS_ARGUMENTS
        for axis in schemas.items(value)
        if type(axis) is int
    ]
    writes = any(schemas.is_written(parameter) for parameter, _ in pairs)
    return Signature(name, shapes, strides, dtype, tuple(sorted(axes)) or None, writes)
