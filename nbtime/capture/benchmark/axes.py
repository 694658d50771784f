"""The axes of a sweep: the user's values, and the labels that results hold for them."""

import itertools
import math
import numbers
from collections.abc import Iterable, Iterator, Mapping, MappingView, Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from nbtime import units
from nbtime.capture.core.objects import dtype_name
from nbtime.errors import UsageError
from nbtime.notes import Note
from nbtime.results.base import Value

MAX_POINTS = 10_000
#: An axis may take these columns' names, and then fills them.
FILLABLE = frozenset({"device", "dtype", "shape"})


@dataclass
class Axis:
    name: str
    #: The values by label, in order.
    values: dict[Value, Any]
    #: A warning, if the way it was written suggests that they meant other values.
    warning: Note | None = None

    def size(self, label: Value) -> float | None:
        """How large a value is, where that has a meaning."""
        value = self.values[label]
        if isinstance(value, tuple) and value and all(map(units.is_number, value)):
            return float(math.prod(value))
        return label if units.is_number(label) else None

    def next_size(self) -> float | None:
        """The size after the largest: one more step if they are evenly spaced, else double."""
        sizes = sorted(value for value in self.values.values() if units.is_number(value))
        if len(sizes) < len(self.values) or sizes != sorted(self.values) or sizes[-1] <= 0:
            return None
        steps = [b - a for a, b in itertools.pairwise(sizes)]
        if len(steps) > 1 and all(math.isclose(step, steps[0]) for step in steps):
            return round(sizes[-1] + steps[0], 12)
        return sizes[-1] * 2


def label(value: object) -> Value:
    """Numbers and strings as they are; a short text for anything else."""
    if isinstance(value, numpy.generic):
        value = value.item()
    if isinstance(value, bool):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, float):
        return "nan" if math.isnan(value) else value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, torch.dtype):
        return dtype_name(value)
    if isinstance(value, torch.Tensor | numpy.ndarray):
        return f"{units.shape(value.shape)} {str(value.dtype).removeprefix('torch.')}"
    if isinstance(value, tuple | list) and value and all(type(item) is int for item in value):
        return units.shape(value)
    if isinstance(value, torch.nn.Module) or type(value).__repr__ is object.__repr__:
        return type(value).__name__
    name = getattr(value, "__name__", None)
    return name if isinstance(name, str) else units.clip(str(value), 40)


def is_many(value: object) -> bool:
    """Whether a value written after `NAME=` gives its items rather than itself."""
    if isinstance(value, numpy.ndarray):
        return value.ndim == 1
    return isinstance(value, list | range | Iterator | Mapping | MappingView)


def make(name: str, values: object) -> Axis:
    """An axis from an iterable of values, or from a dict of them by label."""
    pairs: Iterable[tuple[Any, Any]]
    if isinstance(values, Mapping):
        pairs = values.items()
    elif isinstance(values, Iterable) and not isinstance(values, str | bytes):
        items = values.tolist() if isinstance(values, numpy.ndarray) else values
        items = sorted(items, key=str) if isinstance(items, set | frozenset) else items
        pairs = ((item, item) for item in items)
    else:
        raise UsageError(f"The axis {name} needs a list of values, not {type(values).__name__}.")
    taken = list(itertools.islice(pairs, MAX_POINTS + 1))
    if not taken:
        raise UsageError(f"The axis {name} has no values.")
    if len(taken) > MAX_POINTS:
        raise UsageError(f"The axis {name} is endless or has more than {MAX_POINTS:,} values.")
    labelled: dict[Value, Any] = {}
    for source, value in taken:
        if units.is_too_large(source):
            raise UsageError(f"The axis {name} has a value larger than {units.LARGEST:g}.")
        text = first = label(source)
        if text in labelled and isinstance(source, int | float | str | torch.dtype | torch.device):
            raise UsageError(f"The axis {name} has the value {text} twice.")
        if text in labelled:
            text = f"{first} #{len(labelled) + 1}"
        labelled[text] = value.item() if isinstance(value, numpy.generic) else value
    return Axis(name, labelled)


def check(axes: Sequence[Axis], columns: Set[str]) -> None:
    names = [axis.name for axis in axes]
    for name in names:
        if not isinstance(name, str) or not name.isidentifier():
            raise UsageError(f"An axis needs a valid Python name, not {name!r}.")
        if name in columns - FILLABLE:
            raise UsageError(f"An axis cannot be named {name}: results have a column of that name.")
        if names.count(name) > 1:
            raise UsageError(f"The axis {name} is given twice.")
    if (count := math.prod(len(axis.values) for axis in axes)) > MAX_POINTS:
        raise UsageError(f"These axes make {count:,} points; the limit is {MAX_POINTS:,}.")
