"""Timings over sizes and variants."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
import numbers
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from nbtime import units
from nbtime.errors import UsageError
from nbtime.results import grid
from nbtime.results.allocations import AllocationLog
from nbtime.results.base import Grid, Point, Record, Value
from nbtime.results.operators import OpTable
from nbtime.results.timing import COLUMNS, OPTIONAL_COLUMNS, Timing, ratio_record, summary_record
from nbtime.stats import scaling, verdicts
from nbtime.stats.scaling import Finding
from nbtime.stats.summary import Summary

_DESCRIPTIVE = ("device", "dtype", "shape")
_Row = dict[str, Value | None]


@dataclass(kw_only=True)
class SweepCell(grid.Cell):
    timing: Timing | None = None
    peak_bytes: int | None = None
    #: Figures from `Sweep.from_records`, which have no samples behind them.
    reported: Summary | None = None
    columns: dict[str, Value] = field(default_factory=dict)

    @property
    def result(self) -> Timing | None:
        return self.timing

    @property
    def summary(self) -> Summary | None:
        return self.timing.summary if self.timing else self.reported

    def ratio_to(self, baseline: SweepCell) -> verdicts.Ratio | None:
        """This cell's time over the baseline's, where both were measured."""
        if self.timing and baseline.timing:
            ours, theirs = self.timing.samples, baseline.timing.samples
            if len(ours) == len(theirs):
                return verdicts.paired(theirs, ours)
        before, after = baseline.summary, self.summary
        return verdicts.unpaired(before, after) if before and after else None


@dataclass(kw_only=True, repr=False)
class Sweep(Grid):
    """Timings of one or more variants at each point of a grid."""

    cells: list[SweepCell] = field(default_factory=list)
    #: The operators of every point and variant, and the log with the highest peak.
    operators: OpTable | None = None
    allocations: AllocationLog | None = None

    def __post_init__(self) -> None:
        grid.check(self, self.cells)

    @classmethod
    def from_records(cls, rows: Iterable[Mapping[str, Any]], x: str) -> Sweep:
        """A sweep from rows that hold `x`, `variant` and `median_s`.

        Numbers may be text, as a CSV reader gives them. Other columns become further axes where
        they are needed to tell rows apart.

        Args:
            rows: dicts, or a pandas DataFrame
            x: the column of the first axis
        """
        return _read_records(rows, x)

    @property
    def findings(self) -> list[Finding]:
        """Scaling exponents, cliffs and crossovers, for each combination of the further axes."""
        return [finding for where in grid.slices(self) for finding in findings_at(self, where)]

    def to_records(self) -> list[Record]:
        ratios = ratios_to_first(self, self.cells)
        records = []
        for cell, ratio in zip(self.cells, ratios, strict=True):
            if cell.timing:
                record = cell.timing.to_records()[0]
            else:
                record = summary_record(cell.variant, cell.reported)
            record.update(cell.columns, variant=cell.variant, error=cell.error)
            if ratio:
                record.update(ratio_record(ratio))
            if cell.peak_bytes is not None:
                record["peak_bytes"] = cell.peak_bytes
            records.append({**cell.point, **record, **cell.point})
        for column in OPTIONAL_COLUMNS:
            if any(column in record for record in records):
                for record in records:
                    record[column] = record.pop(column, None)
        return records


def ratios_to_first(sweep: Sweep, cells: list[SweepCell]) -> list[verdicts.Ratio | None]:
    """Each cell against the first variant at its point; None for that variant itself."""
    first = {grid.key(c.point): c for c in cells if c.variant == sweep.variants[0]}
    pairs = ((cell, first.get(grid.key(cell.point))) for cell in cells)
    return [cell.ratio_to(base) if base and base is not cell else None for cell, base in pairs]


def _readings(line: dict[float, SweepCell]) -> dict[float, scaling.Reading]:
    return {
        x: scaling.Reading(x, summary, grid.regime(cell.timing))
        for x, cell in line.items()
        if (summary := cell.summary)
    }


def findings_at(sweep: Sweep, where: Point) -> Iterator[Finding]:
    """The findings along x with the further axes held at `where`."""
    if sweep.x is None or not grid.is_numeric(sweep.axes[sweep.x]):
        return
    lines: dict[str, dict[float, SweepCell]] = defaultdict(dict)
    for cell in sweep.cells:
        if grid.within(cell.point, where) and units.is_number(size := cell.point[sweep.x]):
            lines[cell.variant][size] = cell
    curves = {name: _readings(lines[name]) for name in sweep.variants}
    found: list[Finding] = []
    for name, curve in curves.items():
        found += scaling.shape_of(name, list(curve.values()))
    for first, second in itertools.combinations(sweep.variants, 2):
        contests = [
            scaling.Contest(curves[first][x], curves[second][x], ratio)
            for x in sorted(curves[first].keys() & curves[second].keys())
            if (ratio := lines[second][x].ratio_to(lines[first][x]))
        ]
        found += scaling.crossovers(first, second, contests)
    for finding in found:
        yield dataclasses.replace(finding, where=dict(where))


def _read_records(rows: Iterable[Mapping[str, Any]], x: str) -> Sweep:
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
        if value is not None and not (units.is_number(value) and value >= 0):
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
