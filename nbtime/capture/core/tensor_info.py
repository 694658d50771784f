"""Shapes, dtypes and devices of the tensors that code uses and returns."""

import itertools
from collections.abc import Iterable

import torch

from nbtime import units
from nbtime.capture.core import objects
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
    if type(value) is torch.Tensor:
        return _shape_label(value)
    # Tensors that lie deeper, as in a key-value cache, are shown only if there are no others.
    near, far = (itertools.islice(objects.tensors_in(value, depth), 3) for depth in (1, 4))
    shapes = [_shape_label(tensor) for _, tensor in list(near) or far]
    if not shapes:
        return "None" if value is None else type(value).__name__
    return ", ".join(shapes[:2] + ["…"] * (len(shapes) > 2))
