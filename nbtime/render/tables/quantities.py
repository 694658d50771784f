"""A column of figures, written in one unit."""

import functools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nbtime import units
from nbtime.results.columns import TIME_UNITS, Unit
from nbtime.stats.scaling import exponent_text

#: Below this a figure is written with an exponent.
SMALLEST_PLAIN = 1e-4
#: A column takes the unit of the table's other times while its typical figure lies in this range.
READABLE = (0.01, 10_000)
_PREFIXES = {"T": 1e12, "G": 1e9, "M": 1e6, "k": 1e3, "": 1.0}
_SCALES: dict[Unit, dict[str, float]] = {
    "time": units.TIME_UNITS,
    "change": units.TIME_UNITS,
    "instant": units.TIME_UNITS,
    "bytes": {"TiB": 2**40, "GiB": 2**30, "MiB": 2**20, "KiB": 2**10, "B": 1},
    "items/s": {f"{prefix} items/s".strip(): size for prefix, size in _PREFIXES.items()},
    "FLOP/s": {f"{prefix}FLOP/s": size for prefix, size in _PREFIXES.items()},
    "B/s": {f"{prefix}B/s": size for prefix, size in _PREFIXES.items()},
    "FLOPs": _PREFIXES,
    "parameters": _PREFIXES,
}


class Format(NamedTuple):
    unit: str
    write: Callable[[Any], str]


def significant(value: float) -> str:
    """Three significant digits, however small the value is."""
    size = abs(value)
    if size == 0 or size >= 1:
        return units.digits(value)
    if size < SMALLEST_PLAIN:
        return f"{value:.2e}"
    return f"{value:.{2 - math.floor(math.log10(float(f'{size:.3g}')))}f}"


def _number(value: float) -> str:
    return f"{value:,.0f}" if float(value).is_integer() else significant(value)


def _unit(quantity: Unit, values: Sequence[Any], preferred: str | None) -> str:
    scales = _SCALES[quantity]
    sizes = [abs(value) for value in values if units.is_number(value) and value]
    if not sizes:
        return preferred or ("s" if quantity in TIME_UNITS else list(scales)[-1])
    typical = statistics.median_high(sizes)
    if preferred and READABLE[0] <= typical / scales[preferred] < READABLE[1]:
        return preferred
    return next((u for u, size in scales.items() if typical >= 0.9995 * size), list(scales)[-1])


def _in_unit(quantity: Unit, size: float, value: float) -> str:
    if quantity == "change" and value:
        return ("+" if value > 0 else "−") + significant(abs(value) / size)
    if quantity == "instant" and value >= 1e-6:
        return f"{value / size:,.{max(round(math.log10(size / 1e-6)), 0)}f}"
    is_count = size == 1 and quantity in ("bytes", "FLOPs", "parameters")
    return _number(value) if is_count else significant(value / size)


def format_of(
    quantity: Unit, values: Sequence[Any], unit: str | None = None, beside: str | None = None
) -> Format:
    """Chooses one unit and format for a column's values.

    Times are in `unit` if it is given, and else in the unit `beside` them if that reads well.
    """
    if quantity in _SCALES:
        is_time = quantity in TIME_UNITS
        name = unit if unit and is_time else _unit(quantity, values, beside if is_time else None)
        return Format(name, functools.partial(_in_unit, quantity, _SCALES[quantity][name]))
    if quantity == "share":
        return Format("%", lambda share: "<0.1" if 0 < share < 0.0005 else f"{100 * share:.1f}")
    writers: dict[Unit, Callable[[Any], str]] = {
        "number": _number,
        "ratio": units.ratio,
        "exponent": exponent_text,
    }
    return Format("", writers.get(quantity, units.label))
