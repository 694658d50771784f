"""Boiling the notes of a sweep's many points down to a few."""

import re

from nbtime import units
from nbtime.results import grid
from nbtime.results.base import Point


def _kind(note: str) -> str:
    """What notes that differ only in their figures have in common."""
    return re.sub(r"[\d.,]+( ?[nµm]?s\b)?", "", note.partition(":")[0])


class Remarks:
    """One note for each kind of remark and variant: the first of them, and where it applies."""

    def __init__(self, name_variants: bool) -> None:
        self._name_variants = name_variants
        self._kinds: dict[tuple[str, str], tuple[str, list[Point]]] = {}

    def add(self, variant: str, point: Point, note: str) -> None:
        self._kinds.setdefault((variant, _kind(note)), (note, []))[1].append(point)

    def notes(self) -> list[str]:
        notes = []
        for (variant, _), (note, points) in self._kinds.items():
            head = variant if self._name_variants else ""
            if points[0]:
                head += (" at " if head else "At ") + grid.describe(points[0])
                head += f" and {units.plural(len(points) - 1, 'more point')}" if points[1:] else ""
            notes.append(f"{head} · {note}" if head else note)
        return notes
