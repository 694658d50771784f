"""Boiling the notes of a sweep's many points down to a few."""

import re
from collections import Counter
from collections.abc import Sequence

from nbtime import units
from nbtime.notes import OF_ALL_VARIANTS, Code, Note, code_of, leading_first
from nbtime.results import grid
from nbtime.results.base import Point
from nbtime.results.sweep import Sweep, SweepCell
from nbtime.results.tree_sweep import TreeCell, TreeSweep

#: In a sweep these come to one line.
_UNSTEADY = (Code.NOISY, Code.DRIFTING, Code.HEAVY_TAIL)
_LEFT_TO_THE_POINT = (Code.WARM_UP,)
_WAS_UNSTEADY = "Samples were noisy or drifting"
_NUMBER = re.compile(r"\d[\d.,]*(e[-+]?\d+)?")


def _where(points: list[Point]) -> str:
    more = f" and {units.plural(len(points) - 1, 'more point')}" if len(points) > 1 else ""
    return grid.describe(points[0]) + more


class NoteMerger:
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
            text = _WAS_UNSTEADY
            text += f" at {_where(points)}." if points[0] else "."
            if self._name_variants:
                text += " The variants took turns, so their ratios suffer less."
            notes.append(Note(Code.NOISY, text))
        return leading_first(notes)


def _notes_of(cell: SweepCell | TreeCell, told: Sequence[str]) -> Sequence[str]:
    """A cell with no result keeps only its error. The hints on it are in the sweep's note."""
    if cell.result:
        return cell.result.notes
    if not cell.error or cell.error == grid.NOT_REACHED:
        return []
    if cell.skipped:
        return [Note(Code.SKIPPED, f"Skipped, since {cell.error.removeprefix('skipped: ')}.")]
    text = f"Failed with {cell.error}"
    hinted = (note[note.index(f"{text} · ") :] for note in told if f"{text} · " in note)
    return [Note(Code.FAILED, next(hinted, text))]


def notes_within(sweep: Sweep | TreeSweep, where: Point) -> list[str]:
    """The sweep's notes, with those that came from its cells made again from the cells `where`."""
    said = [(cell, note) for cell in sweep.cells for note in _notes_of(cell, sweep.notes)]
    endings = tuple({f" · {note}" for _, note in said})

    def is_from_cells(note: str) -> bool:
        return note.startswith(_WAS_UNSTEADY) or f" · {note}".endswith(endings)

    told = Counter(code_of(note) for note in sweep.notes if is_from_cells(note))
    is_unsteady = any(note.startswith(_WAS_UNSTEADY) for note in sweep.notes)

    def boiled_down(part: Point, by_wording: Counter[Code]) -> list[str]:
        remarks = NoteMerger(name_variants=len(sweep.variants) > 1)
        for cell, note in said:
            code = code_of(note)
            is_told = is_unsteady if code in _UNSTEADY else code in told
            if is_told and grid.within(cell.point, part):
                is_split = code in by_wording
                topical = Note(code, note, _NUMBER.sub("", note)) if is_split else note
                remarks.add(cell.variant, cell.point, topical)
        return remarks.notes()

    # Errors and files keep no topics. They are missed where the sweep has told more notes apart.
    merged = told - Counter(map(code_of, boiled_down({}, Counter())))
    # A point that was set up again for a profile has notes which no cell keeps.
    outside = {grid.describe(c.point) for c in sweep.cells if not grid.within(c.point, where)}
    others = [
        note
        for note in sweep.notes
        if not is_from_cells(note) and not any(f" {point} · " in note for point in outside)
    ]
    return leading_first([*others, *boiled_down(where, merged)])
