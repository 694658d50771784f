"""Boiling the notes of a sweep's many points down to a few."""

import re

from nbtime import units
from nbtime.results import grid
from nbtime.results.base import Point

#: How the notes on unsteady samples begin. In a sweep they come to one line.
_UNSTEADY = ("Noisy:", "Drifting:")
_LEFT_TO_THE_POINT = ("Drifted at the start:",)


def _kind(note: str) -> str:
    """What notes that differ only in their figures have in common."""
    return re.sub(r"[\d.,]+( ?[nµm]?s\b)?", "", note.partition(":")[0])


def _where(points: list[Point]) -> str:
    more = f" and {units.plural(len(points) - 1, 'more point')}" if points[1:] else ""
    return grid.describe(points[0]) + more


class Remarks:
    """One note for each kind of remark and variant: the first of them, and where it applies."""

    def __init__(self, name_variants: bool) -> None:
        self._name_variants = name_variants
        self._kinds: dict[tuple[str, str], tuple[str, list[Point]]] = {}
        self._unsteady: dict[object, Point] = {}

    def add(self, variant: str, point: Point, note: str) -> None:
        if note.startswith(_UNSTEADY):
            self._unsteady[grid.key(point)] = point
        elif not note.startswith(_LEFT_TO_THE_POINT):
            self._kinds.setdefault((variant, _kind(note)), (note, []))[1].append(point)

    def notes(self) -> list[str]:
        notes = []
        for (variant, _), (note, points) in self._kinds.items():
            head = variant if self._name_variants else ""
            head += (" at " if head else "At ") + _where(points) if points[0] else ""
            notes.append(f"{head} · {note}" if head else note)
        if points := list(self._unsteady.values()):
            where = f" at {_where(points)}" if points[0] else ""
            fair = " The variants took turns, so their ratios suffer less." * self._name_variants
            notes.append(f"Samples were noisy or drifting{where}.{fair}")
        return notes
