"""A panel's controls for saving its view."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

import ipywidgets

from nbtime.render.export import targets

#: Each panel proposes a name of its own.
_numbers: Iterator[int] = itertools.count(1)


def _free_name() -> str:
    names = (f"sweep-{number}.png" for number in _numbers)
    return next(name for name in names if not Path(name).exists())


class SaveControls:
    """Replaces a file only at a second click."""

    def __init__(self, write: Callable[[Path], None]) -> None:
        self._write = write
        self._warned_of: Path | None = None
        self.path = ipywidgets.Text(_free_name(), layout={"width": "150px"})
        self.button = ipywidgets.Button(description="Save view", layout={"width": "auto"})
        self.path.observe(lambda _: self.disarm(), "value")

    def disarm(self) -> None:
        self._warned_of, self.button.description = None, "Save view"

    def save(self) -> str:
        """Returns what to tell the user."""
        target = targets.check(self.path.value)
        if target.exists() and target != self._warned_of:
            self._warned_of, self.button.description = target, "Save over it"
            return f"{self.path.value} exists. Change the name, or save over it."
        self.disarm()
        self._write(target)
        return f"Saved {self.path.value}"
