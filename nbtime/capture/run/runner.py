"""Running a program over its grid, point by point, into one result."""

import dataclasses
import functools
import gc
import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from nbtime import units
from nbtime.analysis.remarks import Remarks
from nbtime.capture.run import axes as axes_module
from nbtime.capture.run import inspection
from nbtime.capture.run.axes import Axis
from nbtime.capture.run.point import PointRun
from nbtime.capture.run.program import Program
from nbtime.capture.run.timing import time_point
from nbtime.capture.run.trees import profile_point
from nbtime.capture.runtime import devices, environment, session
from nbtime.errors import UsageError, one_line
from nbtime.options import Options
from nbtime.results import grid, timing, tree
from nbtime.results.base import Point
from nbtime.results.sweep import Sweep, SweepCell
from nbtime.results.timing import Timing
from nbtime.results.tree import ModuleTree
from nbtime.results.tree_sweep import TreeCell, TreeSweep

_TIMING_COLUMNS = frozenset({*timing.COLUMNS, *timing.OPTIONAL_COLUMNS})
_TREE_COLUMNS = frozenset(
    {*tree.COLUMNS, *tree.OPTIONAL_COLUMNS, *tree.DERIVED_COLUMNS, "variant", "error"}
)
_FELL_BACK = (
    "A compiled function reached its recompile limit and fell back to eager, so this is not the "
    "compiled time. Raise torch._dynamo.config.recompile_limit, or compile in the set-up after "
    "torch.compiler.reset()."
)


class Runner:
    """Owns the code of a sweep, and adds points to `result` as they are asked for."""

    def __init__(
        self, program: Program, axes: Sequence[Axis], options: Options, trees: bool
    ) -> None:
        self.program, self._options, self._user_axes = program, options, list(axes)
        self.axes = list(axes)
        if len(options.threads) > 1:
            self.axes.append(axes_module.make("threads", options.threads))
        axes_module.check(self.axes, _TREE_COLUMNS if trees else _TIMING_COLUMNS)
        if options.device is not None:
            devices.parse(options.device)
        inspection.refuse_inside_profiler(options)
        fields: dict[str, Any] = {
            "axes": {axis.name: list(axis.values) for axis in self.axes},
            "variants": list(program.variants),
            "source": program.source,
        }
        self.result: Sweep | TreeSweep = TreeSweep(**fields) if trees else Sweep(**fields)
        self._done: set[object] = set()
        self._errors: dict[str, Exception] = {}
        #: For each variant and combination of the further axes, the smallest size found too slow.
        self._too_slow: dict[tuple[str, object], float] = {}
        self._fallen_back: set[str] = set()
        self._remarks = Remarks(name_variants=len(program.variants) > 1)
        #: The global variables that the code reads.
        self.reads: set[str] = set()
        self._used = devices.Devices()

    def missing(self, where: Point | None = None) -> list[Point]:
        points = grid.points(self.result.axes)
        return [p for p in points if grid.key(p) not in self._done and grid.within(p, where or {})]

    def next_size(self) -> float | None:
        extendable = self._user_axes and not self._options.once
        return self._user_axes[0].next_size() if extendable else None

    def extend(self) -> None:
        """Add the next larger size to x, unmeasured."""
        if (size := self.next_size()) is not None:
            self.axes[0].values[size] = size
            self.result.axes[self.axes[0].name].append(size)

    def measure(
        self, points: Iterable[Point], after_each: Callable[[], None] | None = None
    ) -> None:
        for point in points:
            session.run(functools.partial(self._measure, point=point))
            if after_each:
                after_each()

    def raise_if_hopeless(self) -> None:
        """Raise the first error of a variant that failed wherever it was tried."""
        errors, self._errors = self._errors, {}
        for variant, error in errors.items():
            if all(cell.error for cell in self.result.cells if cell.variant == variant):
                raise error

    def forget_errors(self) -> None:
        self._errors.clear()

    def only_result(self) -> Timing | ModuleTree:
        """The result of a run with no axes and one variant."""
        self.raise_if_hopeless()
        cell = self.result.cells[0]
        result = cell.timing if isinstance(cell, SweepCell) else cell.tree
        assert result is not None
        return result

    def _slow_key(self, variant: str, point: Point) -> tuple[str, object]:
        return variant, grid.key(dict(list(point.items())[1:]))

    def _size(self, point: Point) -> float | None:
        x = self._user_axes[0] if self._user_axes else None
        return x.size(point[x.name]) if x else None

    def _measure(self, current: session.Session, point: Point) -> None:
        if grid.key(point) in self._done:
            return
        size = self._size(point)
        skipped = [
            variant
            for variant in self.result.variants
            if size is not None and size > self._too_slow.get(self._slow_key(variant, point), size)
        ]
        outcomes: dict[str, Timing | ModuleTree | Exception] = {}
        if len(skipped) < len(self.result.variants):
            outcomes = self._run_stage(current, point, skipped)
        cells: list[Any] = [
            self._cell(point, name, outcomes.get(name)) for name in self.result.variants
        ]
        self.result.cells += cells
        self._done.add(grid.key(point))
        self._write_notes()
        if self.axes and any(isinstance(outcome, Exception) for outcome in outcomes.values()):
            gc.collect()
            for backend in devices.started_backends():
                backend.empty_cache()

    def _run_stage(
        self, current: session.Session, point: Point, skipped: list[str]
    ) -> dict[str, Timing | ModuleTree | Exception]:
        options = self._options
        try:
            with current.undo.scope():
                if options.threads:
                    before = torch.get_num_threads()
                    current.undo.push(lambda: torch.set_num_threads(before))
                    is_axis = len(options.threads) > 1
                    torch.set_num_threads(int(point["threads"]) if is_axis else options.threads[0])
                values = axes_module.values_at(self._user_axes, point)
                stage = PointRun(current, self.program, values, options)
                stage.variants = [t for t in stage.variants if t.code.name not in skipped]
                results = (
                    time_point(stage) if isinstance(self.result, Sweep) else profile_point(stage)
                )
        except UsageError:
            raise
        except Exception as error:  # in the set-up
            if self.axes:
                traceback.clear_frames(error.__traceback__)
            return {name: error for name in self.result.variants if name not in skipped}
        self.reads |= stage.reads
        self._used.add(stage.used.used)
        outcomes: dict[str, Timing | ModuleTree | Exception] = {}
        for variant in stage.variants:
            name = variant.code.name
            if variant.error:
                outcomes[name] = variant.error
                continue
            outcomes[name] = result = results[variant]
            result.notes += stage.guard_notes
            if variant.hit_recompile_limit:
                self._fallen_back.add(name)
            if name in self._fallen_back:
                result.notes.append(_FELL_BACK)
            if variant.is_slow and not options.once and (size := self._size(point)) is not None:
                self._too_slow[self._slow_key(name, point)] = size
        return outcomes

    def _cell(
        self, point: Point, variant: str, outcome: Timing | ModuleTree | Exception | None
    ) -> SweepCell | TreeCell:
        sweep = self.result
        kind = SweepCell if isinstance(sweep, Sweep) else TreeCell
        cell = kind(point=dict(point), variant=variant)
        if outcome is None:
            limit = units.seconds(self._options.max_call)
            cell.skipped, cell.error = True, f"skipped: a smaller size passed max-call ({limit})"
            self._remarks.add(
                variant, point, f"Skipped, since a smaller size passed max-call ({limit})."
            )
        elif isinstance(outcome, Exception):
            self._errors.setdefault(variant, outcome)
            cell.error, hints = one_line(outcome), getattr(outcome, "__notes__", [])
            self._remarks.add(variant, point, " · ".join([f"Failed with {cell.error}", *hints]))
        else:
            for note in outcome.notes:
                self._remarks.add(variant, point, note)
            sweep.environment = outcome.environment | environment.describe(self._used)
            sweep.environment["threads"] = (
                None if self._options.threads[1:] else outcome.environment["threads"]
            )
            if isinstance(cell, TreeCell) and isinstance(outcome, ModuleTree):
                cell.tree = outcome
            elif (
                isinstance(cell, SweepCell)
                and isinstance(outcome, Timing)
                and isinstance(sweep, Sweep)
            ):
                cell.timing = outcome
                if self.axes or sweep.variants[1:]:
                    _lift_inspections(sweep, cell, outcome)
        return cell

    def _write_notes(self) -> None:
        names = [axis.name for axis in self._user_axes]
        has_run = any(not cell.error for cell in self.result.cells)
        self.result.notes = self._remarks.notes() + [
            f"Nothing reads the axis {name}, so its points time the same code."
            for name in (self.program.unread(names, self.reads) if has_run else [])
        ]


def _lift_inspections(sweep: Sweep, cell: SweepCell, timing: Timing) -> None:
    """Move a point's operators to the sweep, and keep only the log with the highest peak."""
    where = {**cell.point, "variant": cell.variant}
    if table := timing.operators:
        sweep.operators = sweep.operators or dataclasses.replace(table, rows=[])
        sweep.operators.rows += [dataclasses.replace(row, where=where) for row in table.rows]
    if log := timing.allocations:
        cell.peak_bytes = log.peak_bytes
        if sweep.allocations is None or log.peak_bytes >= sweep.allocations.peak_bytes:
            log.notes.insert(
                0, f"This is the log with the sweep's highest peak: {grid.describe(where)}."
            )
            sweep.allocations = log
    timing.operators = timing.allocations = None
