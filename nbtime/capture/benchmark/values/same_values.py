"""Whether variants give the same value. Only the baseline's is copied."""

import contextlib
import functools
import math
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from nbtime import units
from nbtime.capture.benchmark.values import chunks
from nbtime.capture.core import objects
from nbtime.errors import one_line

_PRECISION_SWITCHES = {"allow_tf32", "fp32_precision", "set_float32_matmul_precision"}
#: The longest container whose plain items are compared, and the longest text for a place.
MAX_PLAIN, MAX_PLACE = 10_000, 200
#: A tensor, or the components of a nested one.
_Part = Tensor | tuple[Tensor, ...]


class Incomparable(Exception):
    """A value holds tensors whose elements cannot be read. The message says why."""


class Contents(NamedTuple):
    """What there is to compare in a value: its tensors, or plain text."""

    parts: list[_Part]
    text: str | bytes | None = None
    #: The rounding of the arithmetic that made them, where that may be coarser than their dtype's.
    epsilon: float = 0.0
    #: Where each part is in the value, and the numbers and text beside them by their places.
    places: tuple[str, ...] = ()
    plain: Mapping[str, object] = {}


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except Incomparable:
        raise
    except Exception as error:  # A tensor subclass may raise anything.
        raise Incomparable(one_line(error)) from None


def _expand(value: Any, place: str) -> list[objects.Visit]:
    if objects.is_a(value, Tensor) or callable(value):
        return []
    inner = [(child, place[-MAX_PLACE:] + name) for name, child in objects.children(value, None)]
    if objects.is_a(value, list | tuple) or type(value) is dict:
        return inner
    # A Hugging Face output holds each tensor both as an item and as an attribute.
    return list({id(visit[0]): visit for visit in inner}.values())


def _leaves(value: object) -> Iterator[tuple[str, Any]]:
    """Tensors, and the plain items of small dicts, lists and tuples, each with its place."""
    # Revisiting tuples is safe, since any cycle passes through something else.
    visits = objects.walk([(value, "")], _expand, depth_first=True, revisit=(Tensor, tuple))
    for item, place in visits:
        yield from [(place, item)] if objects.is_a(item, Tensor) else _plain_items(place, item)


def _plain_items(place: str, holder: Any) -> Iterator[tuple[str, object]]:
    if type(holder) in (dict, list, tuple) and len(holder) <= MAX_PLAIN:
        for key, item in holder.items() if type(holder) is dict else enumerate(holder):
            if type(key) in objects.PLAIN and type(item) in objects.PLAIN:
                yield f"{place}[{key!r}]", item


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
    """What there is to compare in a value, or None. `dtypes` are of the code's own tensors."""
    if isinstance(value, str | bytes):
        return Contents([], value)
    if isinstance(value, torch.nn.Module):
        raise Incomparable("it is a module")
    with _reading():
        leaves = list(_leaves(value))
        plain = {place: leaf for place, leaf in leaves if type(leaf) in objects.PLAIN}
        if found := [(place, leaf) for place, leaf in leaves if type(leaf) not in objects.PLAIN]:
            places, tensors = zip(*found, strict=True)
            if all(tensor.dtype is torch.float64 for tensor in tensors):  # Nothing rounds these.
                epsilon = 0.0
            return Contents(list(map(_part, tensors)), None, epsilon, places, plain)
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
    return live._replace(parts=parts)


def difference(expected: Contents, actual: Contents) -> str | None:
    """How two values differ beyond rounding, in words; None if they agree."""
    if expected.text != actual.text:
        return "the text differs"
    if len(expected.parts) != len(actual.parts):
        return f"{units.plural(len(actual.parts), 'tensor')} instead of {len(expected.parts)}"
    parts, epsilon = actual.parts, max(expected.epsilon, actual.epsilon)
    by_place = dict(zip(actual.places, parts, strict=False))
    if len(by_place) == len(parts) and by_place.keys() == set(expected.places):
        parts = [by_place[place] for place in expected.places]
    with _reading():
        compare = functools.partial(_part_difference, epsilon)
        found = next(filter(None, map(compare, expected.parts, parts)), None)
    return found or _plain_difference(expected, actual, epsilon)


def _plain_difference(expected: Contents, actual: Contents, epsilon: float) -> str | None:
    """Compare plain items. A float is taken to be `.item()` of a tensor like those beside it."""
    dtypes = {p.dtype for p in (*expected.parts, *actual.parts) if isinstance(p, Tensor)}
    floats = [torch.float32, *(dtype for dtype in dtypes if dtype.is_floating_point)]
    tolerance = max(epsilon, *(torch.finfo(dtype).eps for dtype in floats)) ** 0.5
    for place, ours in expected.plain.items():
        theirs = actual.plain.get(place, ours)
        if isinstance(ours, float) and isinstance(theirs, float):
            is_same = repr(ours) == repr(theirs) or math.isclose(ours, theirs, rel_tol=tolerance)
        else:
            is_same = ours == theirs
        if not is_same:
            return f"{place} is {reprlib.repr(theirs)} instead of {reprlib.repr(ours)}"
    return None


def _part_difference(epsilon: float, expected: _Part, actual: _Part) -> str | None:
    compare = functools.partial(_tensor_difference, epsilon)
    if isinstance(expected, Tensor) and isinstance(actual, Tensor):
        return compare(expected, actual)
    if len(expected) != len(actual):
        return f"{units.plural(len(actual), 'component')} instead of {len(expected)}"
    return next(filter(None, map(compare, expected, actual)), None)


def _mean_magnitude(tensor: Tensor, wide: torch.dtype) -> float:
    """The mean absolute value, ignoring a repeated negative minimum such as a mask's fill value."""
    total, count, lowest, repeats = 0.0, 0, 0.0, 0
    for chunk in chunks.split(chunks.stored(tensor)):
        chunk = chunk.to(wide).nan_to_num(0, 0, 0) if not wide.is_complex else chunk.to(wide).abs()
        if chunk.numel() and (least := float(chunk.min())) < lowest:
            total, count, lowest, repeats = total - lowest * repeats, count + repeats, least, 0
        is_lowest = (chunk == lowest) & (lowest < 0)
        repeats += (here := int(is_lowest.sum()))
        total += float(chunk.abs().nan_to_num_(0, 0, 0).masked_fill_(is_lowest, 0).sum())
        count += chunk.numel() - here
    if repeats == 1 or not count:
        total, count = total - lowest * repeats, count + repeats
    return total / max(count, 1)


def _tensor_difference(epsilon: float, expected: Tensor, actual: Tensor) -> str | None:
    if expected.numel() == actual.numel() == 1:
        expected, actual = (tensor.to_dense().reshape(()) for tensor in (expected, actual))
    if expected.shape != actual.shape:
        return f"shape {units.shape(actual.shape)} instead of {units.shape(expected.shape)}"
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
