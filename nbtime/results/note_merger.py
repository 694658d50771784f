"""Merges the notes of a sweep's many points into a few, and narrows those to a slice."""

from nbtime import units
from nbtime.notes import OF_ALL_VARIANTS, Code, Note, Origin, code_of, leading_first, origins_of
from nbtime.results import grid
from nbtime.results.base import Point
from nbtime.results.sweep import Sweep
from nbtime.results.tree_sweep import TreeSweep

#: A sweep merges all of these into one note.
UNSTEADY = (Code.NOISY, Code.DRIFTING, Code.HEAVY_TAIL)
#: These stay with their point's result.
_NOT_MERGED = (Code.WARM_UP,)


def _where(origins: list[Origin]) -> str:
    more = f" and {units.plural(len(origins) - 1, 'more point')}" if len(origins) > 1 else ""
    return grid.describe(origins[0].point) + more


class NoteMerger:
    """Makes one note for each variant, code and topic: the first one's text, and its points."""

    def __init__(self, name_variants: bool) -> None:
        self._name_variants = name_variants
        self._groups: dict[tuple[str, Code, str], list[Origin]] = {}
        self._unsteady: dict[object, Origin] = {}

    def add(self, variant: str, point: Point, note: str) -> None:
        if not isinstance(note, Note):
            note = Note(Code.OTHER, note, topic=note)
        if note.code in UNSTEADY:
            self._unsteady.setdefault(grid.key(point), Origin("", point, str(note)))
        elif note.code not in _NOT_MERGED:
            variant = "" if note.code in OF_ALL_VARIANTS else variant
            origins = self._groups.setdefault((variant, note.code, note.topic), [])
            if not origins or origins[-1].point != point:
                origins.append(Origin(variant, point, str(note)))

    def notes(self) -> list[str]:
        notes: list[str] = []
        for (variant, code, topic), origins in self._groups.items():
            head, text = variant if self._name_variants else "", origins[0].text
            if origins[0].point:
                head += (" at " if head else "At ") + _where(origins)
            notes.append(Note(code, f"{head} · {text}" if head else text, topic, origins))
        if origins := list(self._unsteady.values()):
            text = "Samples were noisy or drifting"
            text += f" at {_where(origins)}." if origins[0].point else "."
            if self._name_variants:
                text += (
                    " The variants ran alternately, so the comparison between them is less "
                    "affected."
                )
            notes.append(Note(Code.NOISY, text, origins=origins))
        return leading_first(notes)


def notes_within(sweep: Sweep | TreeSweep, where: Point) -> list[str]:
    """The sweep's notes, with the merged ones made again from their origins within `where`."""
    # Where each note of each cell comes in the order of measuring. None stands for any text.
    order: dict[tuple[str, object, str | None], int] = {}
    for cell in sweep.cells:
        for text in (*(cell.result.notes if cell.result else ()), None):
            for variant in (cell.variant, ""):
                order.setdefault((variant, grid.key(cell.point), text), len(order))

    def position(origin: Origin) -> int:
        place = origin.variant, grid.key(origin.point)
        return order.get((*place, origin.text), order.get((*place, None), len(order)))

    # A note's number serves as its topic, which files do not store.
    kept = [
        (origin, Note(code_of(note), origin.text, topic=str(number)))
        for number, note in enumerate(sweep.notes)
        for origin in origins_of(note)
        if grid.within(origin.point, where)
    ]
    merger = NoteMerger(name_variants=len(sweep.variants) > 1)
    for origin, note in sorted(kept, key=lambda pair: position(pair[0])):
        merger.add(origin.variant, origin.point, note)
    return leading_first([*(note for note in sweep.notes if not origins_of(note)), *merger.notes()])
