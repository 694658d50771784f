"""A sweep from rows that were measured elsewhere."""

import contextlib
import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

from nbtime.analysis.stats import Summary
from nbtime.errors import UsageError
from nbtime.results import grid
from nbtime.results.base import Value
from nbtime.results.sweep import Sweep, SweepCell
from nbtime.results.timing import COLUMNS, OPTIONAL_COLUMNS

_DESCRIPTIVE = ("device", "dtype", "shape")
_Row = dict[str, Value | None]


def read_records(rows: Iterable[Mapping[str, Any]], x: str) -> Sweep:
    if to_dict := getattr(rows, "to_dict", None):
        rows = to_dict("records")
    table = [_clean(row, number, x) for number, row in enumerate(rows, 1)]
    if not table:
        raise UsageError("from_records needs at least one row.")
    names = _axis_names(table, x)
    cells = [_cell(row, names) for row in table]
    axes = {name: list(dict.fromkeys(cell.point[name] for cell in cells)) for name in names}
    if grid.is_numeric(axes[x]):
        axes[x].sort()
    return Sweep(axes=axes, variants=list(dict.fromkeys(c.variant for c in cells)), cells=cells)


def _value(raw: object) -> Value | None:
    if isinstance(raw, str):
        for number in (int, float):
            with contextlib.suppress(ValueError):
                return _value(number(raw))
        return raw or None
    if raw is None or isinstance(raw, bool):
        return raw
    if isinstance(raw, numbers.Integral):
        return int(raw)
    if isinstance(raw, numbers.Real):
        return None if math.isnan(raw) else float(raw)
    return str(raw)


def _clean(raw: object, number: int, x: str) -> _Row:
    if not isinstance(raw, Mapping):
        raise UsageError(f"Row {number} is a {type(raw).__name__}, not a dict.")
    for column in (x, "variant", "median_s"):
        if column not in raw:
            raise UsageError(f"Row {number} has no {column!r}; it has {', '.join(map(str, raw))}.")
    row = {str(name): _value(value) for name, value in raw.items()}
    row["variant"] = str(raw["variant"])
    if row[x] is None:
        raise UsageError(f"Row {number} has no value for {x!r}.")
    for column in ("median_s", "iqr_s", "min_s", "max_s", "runs", "peak_bytes"):
        value = row.get(column)
        if value is not None and not (grid.is_number(value) and value >= 0):
            raise UsageError(f"Row {number}: {column} is {value!r}, not a number of 0 or more.")
    return row


def _axis_names(table: list[_Row], x: str) -> list[str]:
    def distinct(names: list[str]) -> int:
        return len({tuple(row.get(name) for name in ["variant", *names]) for row in table})

    measured = {*COLUMNS, *OPTIONAL_COLUMNS} - set(_DESCRIPTIVE)
    names = [x]
    for name in table[0]:
        usable = name not in measured and all(row.get(name) is not None for row in table)
        if usable and distinct([*names, name]) > distinct(names):
            names.append(name)
    if distinct(names) < len(table):
        raise UsageError(f"Two rows have the same variant and {x}, and no column tells them apart.")
    return names


def _cell(row: dict[str, Any], names: list[str]) -> SweepCell:
    cell = SweepCell(point={name: row[name] for name in names}, variant=row["variant"])
    cell.columns = {name: row[name] for name in _DESCRIPTIVE if row.get(name) is not None}
    cell.peak_bytes = None if row.get("peak_bytes") is None else int(row["peak_bytes"])
    median, iqr, runs = row["median_s"], row.get("iqr_s"), row.get("runs")
    if median is None:
        cell.error = str(row.get("error") or "no time given")
        return cell
    # A record holds the width of the middle half, not its ends: centre it on the median.
    q1 = None if iqr is None else max(median - iqr / 2, 0.0)
    q3 = None if iqr is None else q1 + iqr
    runs = None if runs is None else int(runs)
    cell.reported = Summary(median, q1, q3, row.get("min_s"), row.get("max_s"), runs)
    return cell
