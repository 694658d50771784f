"""Timings over sizes and variants."""

from __future__ import annotations

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from nbtime.analysis import scaling, verdicts
from nbtime.analysis.scaling import Finding
from nbtime.analysis.stats import Summary
from nbtime.results import grid
from nbtime.results.allocations import AllocationLog
from nbtime.results.base import Grid, Point, Record, Value
from nbtime.results.operators import OpTable
from nbtime.results.timing import OPTIONAL_COLUMNS, Timing, ratio_record, summary_record


@dataclass(kw_only=True)
class SweepCell(grid.Cell):
    timing: Timing | None = None
    peak_bytes: int | None = None
    #: Figures from `Sweep.from_records`, which have no samples behind them.
    reported: Summary | None = None
    columns: dict[str, Value] = field(default_factory=dict)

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
        """
        from nbtime.results.imported import read_records

        return read_records(rows, x)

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
            record.update(ratio_record(ratio) if ratio else {})
            record.update({} if cell.peak_bytes is None else {"peak_bytes": cell.peak_bytes})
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


def findings_at(sweep: Sweep, where: Point) -> Iterator[Finding]:
    """The findings along x with the further axes held at `where`."""
    if sweep.x is None or not grid.is_numeric(sweep.axes[sweep.x]):
        return
    lines: dict[str, dict[float, SweepCell]] = defaultdict(dict)
    for cell in sweep.cells:
        if grid.within(cell.point, where) and grid.is_number(size := cell.point[sweep.x]):
            lines[cell.variant][size] = cell
    found: list[Finding] = []
    for name in sweep.variants:
        curve = [(x, s) for x in sorted(lines[name]) if (s := lines[name][x].summary)]
        found += scaling.shape_of(name, curve)
    for first, second in itertools.combinations(sweep.variants, 2):
        shared = sorted(lines[first].keys() & lines[second].keys())
        ratios = [(x, r) for x in shared if (r := lines[second][x].ratio_to(lines[first][x]))]
        found += scaling.crossovers(first, second, ratios)
    for finding in found:
        yield dataclasses.replace(finding, where=dict(where))
