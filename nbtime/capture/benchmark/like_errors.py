"""Recognizes a long axis whose points all fail alike, so that a sweep need not try them all."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from nbtime.capture.benchmark.axes import Axis
from nbtime.results import grid
from nbtime.results.base import Point

#: Every value of an axis is tried, unless it has more than this many.
LONG_AXIS = 20
#: So many like errors are enough, where they are mistakes in the code that no size would mend.
FEW, _MISTAKES = 3, (TypeError, NameError, AttributeError, ImportError)
#: Other errors may only say that the first sizes are too small for the model.
MANY = 50
_NUMBER = r"(?:0x[0-9a-f]{6,}|-?\d+(?:\.\d+)?(?:e[-+]?\d+)?(?: ?(?:[kKMGT]i?B|bytes?)\b)?)"
#: A number, an amount of memory or a shape; not the digits in a name such as `float16`.
_FIGURES = re.compile(rf"(?<!\w){_NUMBER}(?:(?:x|×|, ?){_NUMBER})*,?")


def cause(error: BaseException) -> str:
    """The error's type and first line, without the figures that change from size to size."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {_FIGURES.sub('#', first_line)}"


class LikeErrors:
    """Counts failures for each combination of the short axes, until something works."""

    def __init__(self, axes: Sequence[Axis]) -> None:
        self._short = [axis.name for axis in axes if len(axis.values) <= LONG_AXIS]
        #: For each failed point: its variants' causes, and whether all are mistakes in the code.
        self._failures: dict[object, list[tuple[list[str], bool]]] = defaultdict(list)
        self.has_worked = False

    def _key(self, point: Point) -> object:
        return grid.key({name: point[name] for name in self._short})

    def add(self, point: Point, outcomes: Mapping[str, object]) -> None:
        errors = [outcome for outcome in outcomes.values() if isinstance(outcome, Exception)]
        self.has_worked |= len(errors) < len(outcomes)
        if not self.has_worked:
            are_mistakes = all(isinstance(error, _MISTAKES) for error in errors)
            self._failures[self._key(point)].append((list(map(cause, errors)), are_mistakes))

    def would_fail(self, point: Point) -> bool:
        if self.has_worked or not (failures := self._failures[self._key(point)]):
            return False
        enough = FEW if failures[0][1] else MANY
        return len(failures) >= enough and all(one == failures[0] for one in failures)
