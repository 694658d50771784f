"""Boiling the notes of a sweep's many points down to a few."""

from nbtime import units
from nbtime.notes import OF_ALL_VARIANTS, Code, Note, leading_first
from nbtime.results import grid
from nbtime.results.base import Point

#: In a sweep these come to one line.
_UNSTEADY = (Code.NOISY, Code.DRIFTING, Code.HEAVY_TAIL)
_LEFT_TO_THE_POINT = (Code.WARM_UP,)


def _where(points: list[Point]) -> str:
    more = f" and {units.plural(len(points) - 1, 'more point')}" if len(points) > 1 else ""
    return grid.describe(points[0]) + more


class Remarks:
    """One note for each variant, code and topic: the first of them, and where it applies."""

    def __init__(self, name_variants: bool) -> None:
        self._name_variants = name_variants
        self._groups: dict[tuple[str, Code, str], tuple[Note, list[Point]]] = {}
        self._unsteady: dict[object, Point] = {}

    def add(self, variant: str, point: Point, note: str) -> None:
        if not isinstance(note, Note):
            note = Note(Code.OTHER, note, topic=note)
        if note.code in _UNSTEADY:
            self._unsteady[grid.key(point)] = point
        elif note.code not in _LEFT_TO_THE_POINT:
            whose = "" if note.code in OF_ALL_VARIANTS else variant
            _, points = self._groups.setdefault((whose, note.code, note.topic), (note, []))
            if point not in points[-1:]:
                points.append(point)

    def notes(self) -> list[str]:
        notes: list[str] = []
        for (variant, code, topic), (note, points) in self._groups.items():
            head = variant if self._name_variants else ""
            if points[0]:
                head += (" at " if head else "At ") + _where(points)
            notes.append(Note(code, f"{head} · {note}" if head else note, topic))
        if points := list(self._unsteady.values()):
            text = "Samples were noisy or drifting"
            text += f" at {_where(points)}." if points[0] else "."
            if self._name_variants:
                text += " The variants took turns, so their ratios suffer less."
            notes.append(Note(Code.NOISY, text))
        return leading_first(notes)
