"""Whether variants give the same value. Only the baseline's is copied."""

import contextlib
import functools
import typing
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass

import numpy
import torch
from torch import Tensor

from nbtime import units
from nbtime.capture.runtime import chunks, objects
from nbtime.errors import one_line

_PRECISION_SWITCHES = {"allow_tf32", "fp32_precision", "set_float32_matmul_precision"}
#: A tensor, or the components of a nested one.
_Part = Tensor | tuple[Tensor, ...]


class Incomparable(Exception):
    """A value holds tensors whose elements cannot be read. The message says why."""


@dataclass(frozen=True)
class Contents:
    """What there is to compare in a value: its tensors, or plain text."""

    parts: list[_Part]
    text: str | bytes | None = None
    #: The rounding of the arithmetic that made them, where that may be coarser than their dtype's.
    epsilon: float = 0.0


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except Incomparable:
        raise
    except Exception as error:  # A tensor subclass may raise anything.
        raise Incomparable(one_line(error)) from None


def _all_tensors(value: object) -> Iterator[Tensor]:
    pending, seen = [value], set()
    while pending:
        item = pending.pop()
        if objects.is_a(item, Tensor):
            yield typing.cast(Tensor, item)
        elif id(item) not in seen and not callable(item):
            inner = [
                part for _, part in objects.parts(item, None) if type(part) not in objects.PLAIN
            ]
            if not objects.is_a(item, tuple):  # Any cycle passes through something else.
                seen.add(id(item))
            if not objects.is_a(item, list | tuple):
                # A Hugging Face output holds each tensor both as an item and as an attribute.
                inner = list({id(part): part for part in inner}.values())
            pending += reversed(inner)


def _numbers(value: object) -> list[Tensor]:
    if not isinstance(value, int | float | complex | numpy.generic | numpy.ndarray | list | tuple):
        return []
    try:
        return [torch.from_numpy(numpy.require(value, requirements=["C", "W", "E"]))]
    except (RuntimeError, TypeError, ValueError, OverflowError):
        return []


def _part(tensor: Tensor) -> _Part:
    if tensor.is_meta:
        raise Incomparable("a meta tensor has no elements")
    tensor = tensor.detach()
    if tensor.is_nested:
        return tuple(tensor.unbind())
    return tensor.to_dense() if tensor.is_mkldnn else tensor


def arithmetic_epsilon(words: Set[str], is_on_gpu: bool) -> float:
    """The rounding that autocast or TF32 may have brought in, given the names in the code."""
    if "autocast" in words or any(map(torch.is_autocast_enabled, ("cpu", "cuda"))):
        return torch.finfo(torch.bfloat16).eps
    # cuDNN uses TF32 by default, and the code may switch it on for products.
    return torch.finfo(torch.float16).eps if is_on_gpu or words & _PRECISION_SWITCHES else 0.0


def contents(
    value: object, epsilon: float = 0.0, dtypes: Iterable[torch.dtype] = ()
) -> Contents | None:
    """None for a value that holds nothing to compare. `dtypes` are of the code's own tensors."""
    if isinstance(value, str | bytes):
        return Contents([], value)
    if isinstance(value, torch.nn.Module):
        raise Incomparable("it is a module")
    with _reading():
        if tensors := list(_all_tensors(value)):
            return Contents(list(map(_part, tensors)), epsilon=epsilon)
        if not (numbers := _numbers(value)):
            return None
    # `.item()` gives a double whatever computed it.
    floats = [dtype for dtype in dtypes if dtype.is_floating_point]
    if numbers[0].dtype is torch.float64 and torch.equal(numbers[0].float().double(), numbers[0]):
        floats.append(torch.float32)
    return Contents([numbers[0]], epsilon=max([epsilon, *(torch.finfo(d).eps for d in floats)]))


def _copy(tensor: Tensor) -> Tensor:
    if chunks.is_sparse(tensor) or 0 not in tensor.stride():
        return tensor.to("cpu", copy=True)
    unexpanded = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
    return unexpanded.to("cpu", copy=True).expand(tensor.shape)


def freeze(live: Contents) -> Contents:
    """A copy on the host, which later calls cannot change."""
    with _reading():
        parts = [tuple(map(_copy, p)) if isinstance(p, tuple) else _copy(p) for p in live.parts]
    return Contents(parts, live.text, live.epsilon)


def difference(expected: Contents, actual: Contents) -> str | None:
    """How two values differ beyond rounding, in words; None if they agree."""
    if expected.text != actual.text:
        return "the text differs"
    if len(expected.parts) != len(actual.parts):
        return f"{units.plural(len(actual.parts), 'tensor')} against {len(expected.parts)}"
    with _reading():
        compare = functools.partial(_part_difference, max(expected.epsilon, actual.epsilon))
        return next(filter(None, map(compare, expected.parts, actual.parts)), None)


def _part_difference(epsilon: float, expected: _Part, actual: _Part) -> str | None:
    compare = functools.partial(_tensor_difference, epsilon)
    if isinstance(expected, Tensor) and isinstance(actual, Tensor):
        return compare(expected, actual)
    if len(expected) != len(actual):
        return f"{units.plural(len(actual), 'component')} against {len(expected)}"
    return next(filter(None, map(compare, expected, actual)), None)


def _mean_magnitude(tensor: Tensor, wide: torch.dtype) -> float:
    elements = chunks.stored(tensor)
    sums = (piece.to(wide).abs().nan_to_num(0, 0, 0).sum() for piece in chunks.pieces(elements))
    return sum(map(float, sums)) / max(elements.numel(), 1)


def _tensor_difference(epsilon: float, expected: Tensor, actual: Tensor) -> str | None:
    if expected.numel() == actual.numel() == 1:
        expected, actual = (tensor.to_dense().reshape(()) for tensor in (expected, actual))
    if expected.shape != actual.shape:
        return f"shape {units.shape(actual.shape)} against {units.shape(expected.shape)}"
    pairs = chunks.pairs(expected, actual)
    dtypes = [torch.float32 if t.is_quantized else t.dtype for t in (expected, actual)]
    inexact = [dtype for dtype in dtypes if dtype.is_floating_point or dtype.is_complex]
    if not inexact:
        wrong = sum(int((ours != theirs).sum()) for ours, theirs in pairs)
        return f"{wrong:,} of {expected.numel():,} elements differ" if wrong else None
    # Another order of summation can cost half the digits, on the scale of the typical element.
    tolerance = max(epsilon, *(torch.finfo(dtype).eps for dtype in inexact)) ** 0.5
    wide = torch.complex128 if any(dtype.is_complex for dtype in inexact) else torch.float64
    scale = _mean_magnitude(expected, wide)
    gaps = []
    for ours, theirs in pairs:
        ours, theirs = ours.to(wide), theirs.to(wide)
        close = torch.isclose(theirs, ours, tolerance, tolerance * scale, equal_nan=True)
        if not close.all():
            gaps.append(float((theirs - ours).abs()[~close].max()))
    if not gaps:
        return None
    return f"differences up to {numpy.max(gaps):.3g} where values are about {scale:.3g}"
