"""The one path from a request to its result: check, run, compare, hand over and save.

The functions and the magics differ only in their `Program` and their `Audience`.
"""

from collections.abc import Sequence
from pathlib import Path

from nbtime.analysis.compare import compare
from nbtime.capture.run.axes import Axis
from nbtime.capture.run.collector import Collector
from nbtime.capture.run.program import Program
from nbtime.capture.run.runner import Runner
from nbtime.errors import UsageError
from nbtime.notes import Code, Note
from nbtime.options import Options
from nbtime.render.files import targets
from nbtime.results import latest
from nbtime.results.base import Point, Result
from nbtime.results.sweep import Sweep
from nbtime.results.timing import Timing
from nbtime.results.tree import ModuleTree


class Audience:
    """Whoever waits for a result. This one is a function's caller, and is shown nothing."""

    def sweep_starts(self, runner: Runner) -> list[Point]:
        """Returns the points to measure now."""
        return runner.missing()

    def point_is_done(self) -> None:
        pass

    def sweep_stops(self, partial: Result | None) -> None:
        """An error or an interrupt ends the sweep. `partial` holds the points so far, if any."""

    def receive(self, result: Result) -> None:
        """Comes before any file is written."""

    def cannot_write(self, path: Path, error: OSError) -> None:
        """May raise an error of its own in place of this one."""


def check_earlier_tree(earlier: object) -> None:
    if not isinstance(earlier, ModuleTree):
        raise UsageError(f"vs needs an earlier module tree, not {type(earlier).__name__}.")


class Measurement:
    def __init__(self, options: Options, audience: Audience | None = None) -> None:
        self._options, self._audience = options, audience or Audience()
        self._paths = targets.checked(options.save)
        if options.vs is not None:
            check_earlier_tree(options.vs)

    def run(
        self,
        program: Program,
        collector: type[Collector],
        axes: Sequence[Axis] = (),
        as_sweep: bool = False,
    ) -> Result:
        """Gives a sweep where there are axes or several variants, or where `as_sweep` asks."""
        runner = Runner(program, axes, self._options, collector)
        if not (as_sweep or runner.axes or len(program.variants) > 1):
            runner.measure(runner.missing())
            return self.deliver(runner.only_result())
        if self._options.vs is not None:
            raise UsageError("vs compares one tree with another: leave out the axes and variants.")
        self._sweep(runner)
        return self.deliver(runner.result)

    def _sweep(self, runner: Runner) -> None:
        sweep, points = runner.result, self._audience.sweep_starts(runner)
        try:
            runner.measure(points, self._audience.point_is_done)
            runner.raise_if_hopeless()
        except BaseException:
            if all(cell.error for cell in sweep.cells):
                self._audience.sweep_stops(None)
                raise
            if left := sum(not runner.has_measured(point) for point in points):
                text = f"Stopped early: {left:,} of {len(points):,} points are not measured."
                sweep.notes.append(Note(Code.STOPPED_EARLY, text))
            latest.remember(sweep)
            self._audience.sweep_stops(sweep)
            raise

    def deliver(self, result: Result) -> Result:
        if self._options.vs is not None:
            result = compare(self._options.vs, result)
        self._audience.receive(result)
        for path in self._paths:
            try:
                result.save(path, kind=self._figure_kind(result))
            except BaseException as error:
                latest.remember(result)
                if isinstance(error, OSError):
                    self._audience.cannot_write(path, error)
                raise
        return result

    def _figure_kind(self, result: Result) -> str | None:
        """Whoever asks for the memory, and saves a figure, wants that of the memory."""
        has_log = isinstance(result, Timing | ModuleTree | Sweep) and result.allocations is not None
        return "memory" if self._options.memory and has_log else None
