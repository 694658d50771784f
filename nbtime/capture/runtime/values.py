"""Describing the tensors that code uses and gives, and comparing the values of variants."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy
import torch

from nbtime import units
from nbtime.capture.runtime import objects
from nbtime.results.timing import TensorInfo

MAX_LISTED = 8


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def shape_of(tensor: torch.Tensor) -> tuple[int, ...]:
    """The sizes; for a nested tensor, whose other sizes vary, only the first."""
    return (tensor.size(0),) if tensor.is_nested else tuple(tensor.shape)


def describe(tensors: Iterable[tuple[str, torch.Tensor]]) -> list[TensorInfo]:
    return [
        TensorInfo(name, shape_of(tensor), dtype_name(tensor.dtype), str(tensor.device))
        for (name, tensor), _ in zip(tensors, range(MAX_LISTED), strict=False)
        if not torch.nn.parameter.is_lazy(tensor)
    ]


def _shape_label(tensor: torch.Tensor) -> str:
    if torch.nn.parameter.is_lazy(tensor):
        return "lazy"
    return "nested" if tensor.is_nested else units.shape(tensor.shape)


def output_label(value: object) -> str:
    """The shapes of the first tensors that a module returned."""
    # Tensors that lie deeper, as in a key-value cache, are shown only if there are no others.
    near, far = (itertools.islice(objects.tensors_in(value, depth), 3) for depth in (1, 4))
    shapes = [_shape_label(tensor) for _, tensor in list(near) or far]
    if not shapes:
        return "None" if value is None else type(value).__name__
    return ", ".join(shapes[:2] + ["…"] * (len(shapes) > 2))


@dataclass(frozen=True)
class Frozen:
    """A value as it was when a variant returned it: host copies of its numbers, or plain text."""

    tensors: list[torch.Tensor]
    text: str | bytes | None = None


def freeze(value: object) -> Frozen | None:
    """None for a value that holds nothing to compare."""
    if isinstance(value, str | bytes):
        return Frozen([], value)
    try:
        found = [tensor for _, tensor in objects.tensors_in(value)]
        if not found and isinstance(
            value, int | float | numpy.number | numpy.ndarray | list | tuple
        ):
            found = [torch.as_tensor(numpy.asarray(value), device="cpu")]
        copies = [tensor.detach().to("cpu", copy=True).to_dense() for tensor in found]
    except (RuntimeError, TypeError, ValueError, OverflowError):
        return None
    return Frozen(copies) if copies and not any(t.is_nested for t in copies) else None


def difference(expected: Frozen, actual: Frozen) -> str | None:
    """How two values differ beyond rounding, in words; None if they agree."""
    if expected.text != actual.text:
        return "the text differs"
    if len(expected.tensors) != len(actual.tensors):
        return f"{units.plural(len(actual.tensors), 'tensor')} against {len(expected.tensors)}"
    pairs = zip(expected.tensors, actual.tensors, strict=True)
    return next(filter(None, (_tensor_difference(*pair) for pair in pairs)), None)


def _tensor_difference(expected: torch.Tensor, actual: torch.Tensor) -> str | None:
    if expected.numel() == actual.numel() == 1:
        expected, actual = expected.reshape(()), actual.reshape(())
    if expected.shape != actual.shape:
        return f"shape {units.shape(actual.shape)} against {units.shape(expected.shape)}"
    expected, actual = (t.dequantize() if t.is_quantized else t for t in (expected, actual))
    inexact = [t.dtype for t in (expected, actual) if t.is_floating_point() or t.is_complex()]
    if not inexact or not expected.numel():
        wrong = int((expected != actual).sum())
        return f"{wrong:,} of {expected.numel():,} elements differ" if wrong else None
    # Another order of summation can cost half the digits, on the scale of the typical element.
    tolerance = max(torch.finfo(dtype).eps for dtype in inexact) ** 0.5
    wide = torch.complex128 if any(dtype.is_complex for dtype in inexact) else torch.float64
    expected, actual = expected.to(wide), actual.to(wide)
    scale = float(expected.abs().nan_to_num(0, 0, 0).mean())
    close = torch.isclose(actual, expected, tolerance, tolerance * scale, equal_nan=True)
    if close.all():
        return None
    largest = float((actual - expected).abs()[~close].max())
    return f"differences up to {largest:.3g} where values are about {scale:.3g}"
