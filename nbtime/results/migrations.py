"""Fills in what files from older releases lack. Only this module reads the wording of notes."""

import re
from collections import defaultdict
from collections.abc import Sequence

from nbtime.notes import Code, Note, Origin, code_of
from nbtime.results import grid
from nbtime.results.note_merger import UNSTEADY
from nbtime.results.sweep import Sweep, SweepCell
from nbtime.results.tree_sweep import TreeCell, TreeSweep

_WAS_UNSTEADY = "Samples were noisy or drifting"
#: Release 0.1.0 stored no codes. These are its words for the notes whose codes matter.
_CODES_BY_WORDING = {
    "Noisy: ": Code.NOISY,
    _WAS_UNSTEADY: Code.NOISY,
    "Drifting: ": Code.DRIFTING,
    "Launch-bound: ": Code.LAUNCH_BOUND,
    "the code is launch-bound": Code.LAUNCH_BOUND,
    "covers the current stream only": Code.OTHER_STREAM,
    "ran as one fused operator": Code.FUSED,
    "A compiled module is timed as one row": Code.COMPILED_ROW,
    "A scripted module is timed as one row": Code.SCRIPTED_ROW,
    "A method's forward time includes": Code.METHOD_ROW,
    "Traced runs took ": Code.HEAVY_TRACING,
    "fell back to eager": Code.FELL_BACK,
}
_NUMBER = re.compile(r"\d[\d.,]*(e[-+]?\d+)?")
#: What follows the first point in a merged note.
_AFTER_POINT = re.compile(r"( and [\d,]+ more points?)? · (.*)", re.DOTALL)


def code_by_wording(note: str) -> Code:
    return next((code for words, code in _CODES_BY_WORDING.items() if words in note), Code.OTHER)


def _notes_of(cell: SweepCell | TreeCell) -> Sequence[str]:
    """The notes that a cell gave its sweep. One with no result stores only its error."""
    if cell.result:
        return cell.result.notes
    if not cell.error or cell.error == grid.NOT_REACHED:
        return []
    if cell.skipped:
        return [Note(Code.SKIPPED, f"Skipped, since {grid.reason(cell.error)}.")]
    return [Note(Code.FAILED, f"Failed with {cell.error}")]


def _first_origin(note: str, cell: grid.GridCell, name_variants: bool) -> Origin | None:
    """The origin that a merged note quotes, if the note starts by naming this cell."""
    point = grid.describe(cell.point)
    heads = {f"At {point}": "" if name_variants else cell.variant}
    heads[f"{cell.variant} at {point}"] = cell.variant
    for head, variant in heads.items():
        if note.startswith(head) and (rest := _AFTER_POINT.fullmatch(note, len(head))):
            return Origin(variant, cell.point, rest[2])
    return None


def _quotes(origin: Origin, note: str) -> bool:
    """A failure's merged note may go on with hints, which its cell does not store."""
    return f"{origin.text} · ".startswith(f"{note} · ")


def note_origins(sweep: Sweep | TreeSweep) -> list[list[Origin]]:
    """For each of the sweep's notes, the cells' notes that were merged into it."""
    origins: list[list[Origin]] = [[] for _ in sweep.notes]
    if sweep.rank_axis or not sweep.axes:  # These are never filtered by point.
        return origins
    unsteady = [origins[i] for i, n in enumerate(sweep.notes) if n.startswith(_WAS_UNSTEADY)]
    # For each variant and code, the merged notes by their wording without its numbers.
    groups: dict[tuple[str, Code], dict[str, list[Origin]]] = defaultdict(dict)
    for cell in sweep.cells:
        for merged, found in zip(sweep.notes, origins, strict=True):
            if not found and (first := _first_origin(merged, cell, len(sweep.variants) > 1)):
                found.append(first)
        for note in _notes_of(cell):
            code, wording = code_of(note), _NUMBER.sub("", note)
            if code in UNSTEADY:
                for found in unsteady[:1]:
                    found.append(Origin("", cell.point, str(note)))
                continue
            for found in filter(None, origins):
                if found[0].point == cell.point and _quotes(found[0], note):
                    groups[found[0].variant, code].setdefault(wording, found)
            alike = groups["", code] | groups[cell.variant, code]
            # Files store no topics. Notes of one code went together unless their words differ.
            found = alike.get(wording) or ([] if code is Code.OTHER else [*alike.values(), []][0])
            if found and found[-1].point != cell.point:
                text = found[0].text if _quotes(found[0], note) else str(note)
                found.append(Origin(found[0].variant, cell.point, text))
    return origins
