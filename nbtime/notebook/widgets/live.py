"""A sweep that can go on measuring after its cell has ended."""

from collections.abc import Callable

from nbtime import units
from nbtime.capture.benchmark.point import Status
from nbtime.capture.benchmark.runner import Runner
from nbtime.capture.core import session
from nbtime.capture.core.environment import Modes
from nbtime.capture.state import changes
from nbtime.notebook import host
from nbtime.notebook.widgets.progress import StatusLine, describe
from nbtime.results import grid
from nbtime.results.base import Point, Value


def missing_in_view(runner: Runner, where: Point, at: Value | None) -> list[Point]:
    """The unmeasured points of a `--live` view: the line along x, or with x alone one point."""
    x = runner.result.x
    return runner.missing(where if where or x is None or at is None else {x: at})


def _status_listener(words: str, announce: Callable[[str], None]) -> StatusLine:
    """A listener that announces the samples so far, once a point has taken a while."""

    def draw(status: Status, delay_s: float) -> None:
        if not delay_s:
            announce(f"{words}: {describe(status)}")

    return StatusLine(draw, session.clock)


class LiveSweep:
    """Measures more points with its cell's code and torch modes. It keeps no variable alive."""

    def __init__(self, runner: Runner, is_lazy: bool) -> None:
        self._runner, self.is_lazy = runner, is_lazy
        self._modes = Modes()
        self._asked_for: list[Point] = []
        runner.program.pin(runner.reads - set(runner.result.axes))
        self._outline = changes.outline_of(runner.program.pinned())

    def next_size(self) -> float | None:
        return self._runner.next_size()

    def _useful_size(self, where: Point) -> float | None:
        """The next size, unless `max_call` would skip it in this slice."""
        return None if self._runner.is_too_slow(where) else self.next_size()

    def lacking(self, where: Point, at: Value | None) -> list[Point]:
        return missing_in_view(self._runner, where, at) if self.is_lazy else []

    def unfinished(self, where: Point) -> list[Point]:
        """The points that an interrupt has left, and not those that wait for a slider."""
        missing = self._runner.missing(where if self.is_lazy else {})
        if self.is_lazy and not where:
            return [point for point in missing if point in self._asked_for]
        return missing

    def offer(self, where: Point) -> str | None:
        """The label of the button that calls `extend`; None if there is nothing to measure."""
        x, left = self._runner.result.x or "", self.unfinished(where)
        sizes = {point[x] for point in left} if left else {self._useful_size(where)}
        is_new_size = sizes == {self._runner.result.axes[x][-1]}
        if left and (not is_new_size or any(map(self._runner.has_measured, left))):
            return f"Measure {units.plural(len(left), 'missing point')}"
        size = sizes.pop()
        return None if size is None else f"Extend to {x}={units.label(size)}"

    def extend(self, where: Point) -> list[Point]:
        """The points to measure next: those left unfinished, or else those of a new size."""
        if left := self.unfinished(where):
            return left
        size, x = self._useful_size(where), self._runner.result.x
        if size is None or x is None:
            return []
        self._runner.extend()
        return self._runner.missing({**(where if self.is_lazy else {}), x: size})

    def measure(self, points: list[Point], announce: Callable[[str], None]) -> None:
        self._asked_for = points
        announce("Waiting for the running cell …")
        with host.between_cells(), self._modes.entered():
            variables = self._runner.program.pinned()
            if changed := changes.outline_differences(self._outline, changes.outline_of(variables)):
                self._runner.note_change(changed)
            try:
                for number, point in enumerate(points, 1):
                    words = f"Measuring {grid.describe(point)} ({number} of {len(points)})"
                    announce(f"{words} …")
                    self._runner.measure([point], listener=_status_listener(words, announce))
            finally:
                self._outline = changes.outline_of(variables)
                self._runner.forget_errors()
