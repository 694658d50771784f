"""A magic's cell as the audience of a measurement: progress, then the result and its sliders."""

from pathlib import Path
from typing import Any

from nbtime.capture.benchmark.runner import Runner
from nbtime.capture.benchmark.status import Status
from nbtime.capture.core import session
from nbtime.errors import UsageError, one_line
from nbtime.measurement import Audience
from nbtime.notebook import display, host
from nbtime.notebook.output import Output
from nbtime.notebook.widgets import live
from nbtime.notebook.widgets.progress import Board, Progress
from nbtime.notebook.widgets.status_line import StatusLine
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
        self._board = Board(shell, self._output)
        self._activity = StatusLine(self._show_status, session.clock)
        self.listener = None if options.quiet else self._activity

    def _show_status(self, status: Status, delay_s: float) -> None:
        (self._progress or self._board).show_status(status, delay_s)

    def sweep_starts(self, runner: Runner) -> list[Point]:
        sweep, points = runner.result, runner.missing()
        if self._is_lazy:
            points = live.shown_points(runner, grid.slices(sweep)[0], points[0][sweep.x or ""])
        if not self._options.quiet:
            self._runner = runner
            self._progress = Progress(sweep, len(points), self._board) if runner.axes else None
        return points

    def point_is_done(self) -> None:
        if self._progress:
            self._progress()
        self._activity.restart()

    def sweep_stops(self, so_far: Result | None) -> None:
        if so_far:
            self.receive(so_far)  # Its panel offers the points that are missing.
        else:
            self._board.clear()

    def receive(self, result: Result) -> None:
        latest.remember(result)
        if self._options.store:
            self._shell.user_ns[self._options.store] = result
        runner, sweep, self._runner = self._runner, None, None
        if runner and runner.axes and self._output and not self._options.static:
            sweep = live.LiveSweep(runner, self._is_lazy)
        if not self._options.quiet:
            self._make_way()
            display.show(result, self._output, sweep)

    def _make_way(self) -> None:
        """The result takes the place of the progress, if it can be shown there and comes last."""
        if self._output is None:
            self._board.clear()
        elif self._board.is_overtaken or (not self._progress and host.may_be_console(self._shell)):
            self._board.clear()
            self._output = Output()

    def exits(self, ending: SystemExit) -> None:
        if ending.code:  # As under %run, a script's normal end does not stop the notebook.
            raise ending

    def cannot_write(self, path: Path, error: OSError) -> None:
        problem = f"Could not write {path.name} ({one_line(error)})."
        raise UsageError(f"{problem} The result is in nbtime.last().") from None
