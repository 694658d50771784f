"""Axes as they are written on a magic's line: `A..B`, `A..B:STEP`, or an expression."""

import math
import numbers
import unicodedata
from typing import Any

from nbtime import units
from nbtime.capture.benchmark import axes
from nbtime.capture.benchmark.like_errors import LONG_AXIS
from nbtime.errors import UsageError, one_line
from nbtime.notebook.parsing.words import outside_brackets
from nbtime.notes import Code, Note


def evaluate(text: str, variables: dict[str, Any], what: str) -> Any:
    try:
        return eval(text, dict(variables))
    except Exception as error:
        raise UsageError(f"Cannot evaluate {text!r} for {what}: {one_line(error)}") from None


def _tidy(value: float) -> int | float:
    if isinstance(value, int):
        return value
    value = float(f"{value:.12g}") if not value.is_integer() else value
    return int(value) if value.is_integer() else value


def _bound(text: str, variables: dict[str, Any], name: str) -> int | float:
    value = evaluate(text, variables, f"the axis {name}")
    is_real: bool = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_real and abs(value) < 1e300):
        raise UsageError(
            f"A range needs finite numbers, but {text!r} in the axis {name} is not one."
        )
    return int(value) if isinstance(value, numbers.Integral) else _tidy(float(value))


def _doubling(name: str, start: float, stop: float) -> list[int | float]:
    if start <= 0:
        raise UsageError(
            f"The axis {name} doubles, so it must start above 0. For equal steps, write "
            f"{name}=START..END:STEP."
        )
    values = []
    while start < stop:
        values.append(_tidy(start))
        start *= 2
    return [*values, stop]


def _linear(name: str, start: float, stop: float, step: float) -> list[int | float]:
    if step <= 0:
        raise UsageError(f"The step of the axis {name} must be above 0.")
    steps = (stop - start) / step
    if steps >= axes.MAX_POINTS:
        raise UsageError(f"The axis {name} has more than {axes.MAX_POINTS:,} values.")
    return [_tidy(start + i * step) for i in range(math.floor(steps + 1e-9) + 1)]


def _one_tuple(name: str, text: str) -> Note:
    return Note(
        Code.TUPLE_AXIS,
        f"{name}={text} is a single value, a tuple. To sweep over its items write {name}=[{text}]; "
        f"to keep the tuple, write {name}=({text}).",
    )


def mistaken_for_set_up(axis: axes.Axis, text: str, error: Exception) -> str | None:
    """A hint, if the error suggests that `name=text` was meant as `%%timeit`'s set-up."""
    is_range = any(text[i : i + 2] == ".." for i in outside_brackets(text))
    is_likely = isinstance(error, TypeError | AttributeError) or len(axis.values) > LONG_AXIS
    if is_range or len(axis.values) < 2 or not is_likely or isinstance(error, UsageError):
        return None
    name, text = axis.name, units.clip(text, 60)
    return (
        f"On the first line, {name}={text} became an axis: {name} is each of its "
        f"{len(axis.values):,} items in turn. If it is set-up, move it to the second line, and "
        "put a line '# optime:' above the timed code."
    )


def parse(name: str, text: str, variables: dict[str, Any]) -> axes.Axis:
    name = unicodedata.normalize("NFKC", name)  # as Python does with the names in code
    bare = list(outside_brackets(text))
    dots = next((i for i in bare if text[i : i + 2] == ".."), None)
    if dots is None:
        value = evaluate(text, variables, f"the axis {name}")
        try:
            axis = axes.make(name, value if axes.is_many(value) else [value])
        except UsageError:
            raise
        except Exception as error:  # from inside a generator
            raise UsageError(
                f"Cannot get the values of the axis {name}: {one_line(error)}"
            ) from None
        if isinstance(value, tuple) and any(text[i] == "," for i in bare):
            axis.warning = _one_tuple(name, text)
        return axis
    colon = next((i for i in bare if i > dots and text[i] == ":"), len(text))
    parts = [text[:dots], text[dots + 2 : colon], *([text[colon + 1 :]] if text[colon:] else [])]
    if not all(parts) or parts[1].startswith("."):
        raise UsageError(f"Write the axis {name} as START..END or START..END:STEP, not {text!r}.")
    start, stop, *step = (_bound(part, variables, name) for part in parts)
    if stop < start:
        raise UsageError(f"The axis {name} must go from small to large: write {stop}..{start}.")
    return axes.make(
        name, _linear(name, start, stop, *step) if step else _doubling(name, start, stop)
    )
