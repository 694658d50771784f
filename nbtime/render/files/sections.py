"""What a page or a report says of one result: a view of each of its slices."""

import dataclasses
from dataclasses import dataclass, field

from nbtime import units
from nbtime.render.views import kinds
from nbtime.render.views import sweep as sweep_views
from nbtime.render.views.blocks import Selection, Sentences, Tree, View
from nbtime.results import grid, slices
from nbtime.results.base import Result
from nbtime.results.sweep import Sweep, findings_at
from nbtime.results.tree_sweep import TreeSweep

MAX_UNMEASURED = 12
_KIND_NAMES = {
    "ModuleTree": "Module tree",
    "TreeSweep": "Module trees",
    "OpTable": "Operators",
    "AllocationLog": "Allocations",
    "LineTable": "Lines",
}


@dataclass
class Slice:
    #: Empty for a result that has no further axes.
    name: str
    selection: Selection
    view: View


@dataclass
class Section:
    heading: str | None
    result: Result
    slices: list[Slice]
    #: What is said of all the slices together, where there are several.
    notes: list[str] = field(default_factory=list)


def kind_name(result: Result) -> str:
    return _KIND_NAMES.get(type(result).__name__, type(result).__name__)


def on_show(result: Result, selection: Selection) -> Result:
    if isinstance(result, Sweep):
        return slices.narrowed(result, selection.where)
    return slices.narrowed(result, selection.where) if isinstance(result, TreeSweep) else result


def findings(sweep: Sweep, selection: Selection) -> list[str]:
    """All the findings of one slice, where a notebook lists only the first few."""
    found = findings_at(sweep, selection.where)
    lines = [sweep_views.finding_text(sweep, finding, False) for finding in found]
    if sweep.fit_bytes:  # The view also says why no size is known to fit.
        lines += [line for line in sweep_views.findings(sweep, selection) if " fit" in line]
    return list(dict.fromkeys([*lines, *sweep_views.payoff_sentences(sweep, selection)]))


def _drop_exponents(view: View) -> None:
    for block in view.blocks:
        if isinstance(block, View):
            _drop_exponents(block)
        elif isinstance(block, Tree):
            block.columns = [column for column in block.columns if column != "exponent"]


def _view(result: Result, selection: Selection, on_paper: bool) -> View:
    view = kinds.view(result, selection, as_text=on_paper)
    if not selection.findings:
        _drop_exponents(view)
    if isinstance(result, Sweep):
        brief = sweep_views.findings(result, selection)
        for block in view.blocks:
            if isinstance(block, Sentences) and brief and block.lines[: len(brief)] == brief:
                block.lines = findings(result, selection) if selection.findings else []
    return view


def section(
    heading: str | None, result: Result, selection: Selection, on_paper: bool = False
) -> Section:
    if not isinstance(result, Sweep | TreeSweep):
        return Section(heading, result, [Slice("", selection, _view(result, selection, on_paper))])
    places = grid.slices(result, selection.where)
    made, unmeasured = Section(heading, result, []), []
    for where in places:
        if len(places) == 1 or any(grid.within(cell.point, where) for cell in result.cells):
            here = dataclasses.replace(selection, where=where)
            view = _view(on_show(result, here), here, on_paper)
            made.slices.append(Slice(grid.describe(where), here, view))
        else:
            unmeasured.append(f"({grid.describe(where)})")
    if len(places) > 1:
        made.notes = list(result.notes)
        for part in made.slices:
            part.view.notes = [note for note in part.view.notes if note not in result.notes]
    if unmeasured:
        made.notes.append(f"Not measured: {units.listing(unmeasured, MAX_UNMEASURED)}.")
    return made
