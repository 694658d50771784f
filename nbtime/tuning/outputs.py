"""What a run computed, and the relative error of another run against it."""

import contextlib
import math
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch
from torch import Tensor

from nbtime.capture.benchmark.values import chunks, same_values
from nbtime.capture.core import objects, scratch

RETURNED, GRADIENTS, LOSSES, DATA = "the returned value", "the gradients", "the losses", "the data"
INPUT = "the input"
#: The error that another order of the same arithmetic can cause, by the coarsest dtype in use.
ROUNDING = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
_CPU = torch.device("cpu")


@dataclass
class Outputs:
    #: By what they are and their place in it, copies of tensors that count as one vector.
    values: dict[tuple[str, str], list[Tensor]] = field(default_factory=dict)
    #: A checksum of each batch that a loader gave.
    batches: list[int] = field(default_factory=list)

    def add(self, what: str, value: object) -> None:
        """Copy the tensors or numbers in a value, each to be judged by itself."""
        with contextlib.suppress(same_values.Incomparable):
            found = same_values.contents(value)
            if found and found.text is not None:
                text = found.text if isinstance(found.text, bytes) else repr(found.text).encode()
                self.extend(what, [torch.tensor(zlib.crc32(text))])
            elif found:
                for place, part in zip(found.places or [""], found.parts, strict=True):
                    self.extend(what, part if isinstance(part, tuple) else [part], place)

    def extend(self, what: str, tensors: Iterable[Tensor], place: str = "") -> None:
        self.values.setdefault((what, place), []).extend(map(_copy, tensors))

    def add_batch(self, batch: object) -> None:
        checksum = 0
        for data in _bytes_in(batch):
            checksum = zlib.crc32(data, checksum)
        self.batches.append(checksum)


def _copy(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    scratch.require(_CPU, tensor.numel() * tensor.element_size())
    return tensor.to(_CPU, copy=True)


def _bytes_in(batch: Any) -> Iterator[Any]:
    def expand(value: Any) -> list[objects.Visit]:
        is_leaf = objects.is_a(value, Tensor | numpy.ndarray) or callable(value)
        return [] if is_leaf else [(part,) for _, part in objects.children(value, None)]

    for (value,) in objects.walk([([batch],)], expand, depth_first=True):
        if objects.is_a(value, Tensor):
            for part in value.unbind() if value.is_nested else [value]:
                dense = part.detach().to_dense().to(_CPU).reshape(-1).contiguous()
                yield dense.view(torch.uint8).numpy()
        elif objects.is_a(value, numpy.ndarray) and value.dtype != object:
            yield value.tobytes()
        elif objects.is_a(value, dict | list | tuple):
            items = value.values() if objects.is_a(value, dict) else value
            yield repr([item for item in items if type(item) in objects.PLAIN]).encode()


def _relative_error(expected: list[Tensor], actual: list[Tensor]) -> float:
    """The norm of the difference over the norm. For integers, the share of elements that differ."""
    if [tensor.shape for tensor in expected] != [tensor.shape for tensor in actual]:
        return math.inf
    difference = size = 0.0
    is_discrete = not any(tensor.is_floating_point() or tensor.is_complex() for tensor in expected)
    for whole, other in zip(expected, actual, strict=True):
        for ours, theirs in chunks.pairs(whole, other):
            if is_discrete:
                difference, size = difference + int((ours != theirs).sum()), size + ours.numel()
                continue
            wide = torch.complex128 if ours.is_complex() else torch.float64
            ours, theirs = ours.to(wide), theirs.to(wide)
            if not (is_finite := ours.isfinite()).all():  # A mask's infinities must stay in place.
                if not torch.allclose(ours[~is_finite], theirs[~is_finite], equal_nan=True):
                    return math.inf
                ours, theirs = ours[is_finite], theirs[is_finite]
            difference += float(torch.linalg.vector_norm(theirs - ours)) ** 2
            size += float(torch.linalg.vector_norm(ours)) ** 2
    if not difference:
        return 0.0
    share = difference / size if size and math.isfinite(difference) else math.inf
    return share if is_discrete else math.sqrt(share)


def _prompt_length(expected: Outputs, tokens: Tensor) -> int:
    """How many of these tokens only repeat the model's first input, as `generate`'s do."""
    inputs = (t for (what, _), part in expected.values.items() if what == INPUT for t in part)
    for prompt in inputs if tokens.dtype == torch.int64 and tokens.dim() == 2 else ():
        is_shorter = prompt.dim() == 2 and prompt.shape[1] < tokens.shape[1]
        if is_shorter and torch.equal(prompt[:1], tokens[:1, : prompt.shape[1]]):
            return prompt.shape[1]
    return 0


def errors(expected: Outputs, actual: Outputs) -> dict[str, float]:
    """The largest error in each thing that is expected. One that is missing is infinitely wrong."""
    found = {DATA: math.inf} if expected.batches != actual.batches else {}
    for (what, place), tensors in expected.values.items():
        others = actual.values.get((what, place))
        error = math.inf if others is None else _relative_error(tensors, others)
        is_returned = what == RETURNED and 0 < error < math.inf
        if is_returned and (repeated := _prompt_length(expected, tensors[0])):
            error /= 1 - repeated / tensors[0].shape[1]
        found[what] = max(found.get(what, 0.0), error)
    return found
