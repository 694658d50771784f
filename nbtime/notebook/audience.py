"""Shows a measurement in a magic's cell: its progress, and then the result with its sliders."""

from pathlib import Path
from typing import Any

from nbtime.capture.benchmark.point import Status
from nbtime.capture.benchmark.runner import Runner
from nbtime.capture.core import session
from nbtime.errors import UsageError, one_line
from nbtime.measurement import Audience
from nbtime.notebook import display, host
from nbtime.notebook.output import Output
from nbtime.notebook.widgets import live
from nbtime.notebook.widgets.progress import Progress, ProgressDisplay, StatusLine
from nbtime.options import Options
from nbtime.results import base, grid
from nbtime.results.base import Point, Result


class CellAudience(Audience):
    def __init__(self, shell: Any, options: Options) -> None:
        self._shell, self._options = shell, options
        self._output = Output() if host.shows_html(shell) else None
        # A terminal has no slider that would ask for the rest.
        self._is_lazy = options.live and self._output is not None
        self._progress: Progress | None = None
        self._runner: Runner | None = None
        self._display = ProgressDisplay(shell, self._output)
        self._status_line = StatusLine(self._show_status, session.clock)
        self.listener = None if options.quiet else self._status_line

    def _show_status(self, status: Status, delay_s: float) -> None:
        (self._progress or self._display).show_status(status, delay_s)

    def sweep_starts(self, runner: Runner) -> list[Point]:
        sweep, points = runner.result, runner.missing()
        if self._is_lazy:
            points = live.missing_in_view(runner, grid.slices(sweep)[0], points[0][sweep.x or ""])
        if not self._options.quiet:
            self._runner = runner
            self._progress = Progress(sweep, len(points), self._display) if runner.axes else None
        return points

    def point_is_done(self) -> None:
        if self._progress:
            self._progress()
        self._status_line.restart()

    def sweep_stops(self, so_far: Result | None) -> None:
        if so_far:
            self.receive(so_far)  # Its panel offers the points that are missing.
        else:
            self._display.clear()

    def receive(self, result: Result) -> None:
        base.set_last(result)
        if self._options.store:
            self._shell.user_ns[self._options.store] = result
        runner, sweep, self._runner = self._runner, None, None
        if runner and runner.axes and self._output and not self._options.static:
            sweep = live.LiveSweep(runner, self._is_lazy)
        if not self._options.quiet:
            self._clear_progress()
            display.show(result, self._output, sweep)

    def _clear_progress(self) -> None:
        """Clear the progress, unless the result can replace it in place as the last output."""
        if self._output is None:
            self._display.clear()
        elif self._display.has_output_below or (
            not self._progress and host.may_be_console(self._shell)
        ):
            self._display.clear()
            self._output = Output()

    def exits(self, ending: SystemExit) -> None:
        if ending.code:  # As under %run, a script's normal end does not stop the notebook.
            raise ending

    def cannot_write(self, path: Path, error: OSError) -> None:
        problem = f"Could not write {path.name} ({one_line(error)})."
        raise UsageError(f"{problem} The result is in nbtime.last().") from None
