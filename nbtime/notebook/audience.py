"""A magic's cell as the audience of a measurement: progress, then the result and its sliders."""

from pathlib import Path
from typing import Any

from nbtime.capture.run.runner import Runner
from nbtime.errors import UsageError, one_line
from nbtime.measurement import Audience
from nbtime.notebook import display, host, live
from nbtime.notebook.output import Output
from nbtime.notebook.progress import Progress
from nbtime.options import Options
from nbtime.results import grid, latest
from nbtime.results.base import Point, Result


class CellAudience(Audience):
    def __init__(self, shell: Any, options: Options) -> None:
        self._shell, self._options = shell, options
        self._output = Output() if host.shows_html(shell) else None
        # A terminal has no slider that would ask for the rest.
        self._is_lazy = options.live and self._output is not None
        self._progress: Progress | None = None
        self._runner: Runner | None = None

    def sweep_starts(self, runner: Runner) -> list[Point]:
        sweep, points = runner.result, runner.missing()
        if self._is_lazy:
            points = live.shown_points(runner, grid.slices(sweep)[0], points[0][sweep.x or ""])
        if not self._options.quiet:
            self._runner, self._progress = runner, Progress(sweep, len(points), self._output)
        return points

    def point_is_done(self) -> None:
        if self._progress:
            self._progress()

    def sweep_stops(self, partial: Result | None) -> None:
        if self._progress:
            self._progress.clear()
        if partial:
            self._keep_and_show(partial, None)

    def receive(self, result: Result) -> None:
        if self._progress and not self._output:
            self._progress.clear()
        runner, sweep = self._runner, None
        if runner and runner.axes and self._output and not self._options.static:
            sweep = live.LiveSweep(runner, self._is_lazy)
        self._keep_and_show(result, sweep)

    def _keep_and_show(self, result: Result, sweep: live.LiveSweep | None) -> None:
        latest.remember(result)
        if self._options.store:
            self._shell.user_ns[self._options.store] = result
        if not self._options.quiet:
            display.show(result, self._output, sweep)

    def cannot_write(self, path: Path, error: OSError) -> None:
        problem = f"Could not write {path.name} ({one_line(error)})."
        raise UsageError(f"{problem} The result is in nbtime.last().") from None
