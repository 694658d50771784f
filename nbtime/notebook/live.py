"""A sweep that can go on measuring after its cell has ended."""

from collections.abc import Callable

from nbtime.capture.run.runner import Runner
from nbtime.capture.runtime.modes import Modes
from nbtime.capture.state import outline
from nbtime.notebook import host
from nbtime.results import grid
from nbtime.results.base import Point, Value


def shown_points(runner: Runner, where: Point, at: Value | None) -> list[Point]:
    """What `--live` lacks for a view: the line along x, or with x alone just the slider's point."""
    x = runner.result.x
    return runner.missing(where if where or x is None or at is None else {x: at})


class LiveSweep:
    """Owns the code, with the variables and torch modes that its cell had."""

    def __init__(self, runner: Runner, is_lazy: bool) -> None:
        self._runner, self.is_lazy = runner, is_lazy
        self._modes = Modes()
        self._variables = runner.program.pin(runner.reads)
        self._outline = outline.of(self._variables)

    def next_size(self) -> float | None:
        return self._runner.next_size()

    def lacking(self, where: Point, at: Value | None) -> list[Point]:
        return shown_points(self._runner, where, at) if self.is_lazy else []

    def extend(self, where: Point) -> list[Point]:
        """Add the next size, and return the points to measure for it."""
        size, x = self.next_size(), self._runner.result.x
        if size is None or x is None:
            return []
        self._runner.extend()
        return self._runner.missing({**(where if self.is_lazy else {}), x: size})

    def measure(self, points: list[Point], announce: Callable[[str], None]) -> None:
        announce("Waiting for the running cell …")
        with host.between_cells(), self._modes.entered():
            if changed := outline.differences(self._outline, outline.of(self._variables)):
                self._runner.note_change(changed)
            try:
                for number, point in enumerate(points, 1):
                    announce(f"Measuring {grid.describe(point)} ({number} of {len(points)}) …")
                    self._runner.measure([point])
            finally:
                self._outline = outline.of(self._variables)
        self._runner.forget_errors()
