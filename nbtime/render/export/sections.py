"""The sections of a page or report, with a view for each slice, and the HTML page of them."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field

from nbtime.render import html
from nbtime.render.views import all_slices, kinds
from nbtime.render.views.blocks import Selection, View
from nbtime.results import grid, slices
from nbtime.results.base import Result
from nbtime.results.sweep import Sweep
from nbtime.results.tree_sweep import TreeSweep

_KIND_NAMES = {
    "ModuleTree": "Module tree",
    "TreeSweep": "Module trees",
    "OpTable": "Operators",
    "AllocationLog": "Allocations",
    "LineTable": "Lines",
}


@dataclass
class Slice:
    #: Empty for a result that has no other axes.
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


def section(
    heading: str | None, result: Result, selection: Selection, for_pdf: bool = False
) -> Section:
    selection = dataclasses.replace(selection, lists_all_findings=True)
    if not isinstance(result, Sweep | TreeSweep):
        return Section(
            heading, result, [Slice("", selection, kinds.view(result, selection, for_pdf))]
        )
    if not for_pdf:
        return Section(heading, result, [Slice("", selection, all_slices.view(result, selection))])
    places = grid.slices(result, selection.where)
    made, unmeasured = Section(heading, result, []), []
    for where in places:
        if len(places) == 1 or any(grid.within(cell.point, where) for cell in result.cells):
            here = dataclasses.replace(selection, where=where)
            part = on_show(result, here)
            view = kinds.view(part, here, as_text=True)
            if len(places) > 1:
                view.notes = [note for note in view.notes if note not in part.notes]
            view.facts = [fact for fact in view.facts if fact != grid.describe(where)]
            made.slices.append(Slice(grid.describe(where), here, view))
        else:
            unmeasured.append(where)
    if len(places) > 1:
        made.notes = list(result.notes)
    made.notes += all_slices.not_measured(unmeasured)
    return made


def html_page(parts: Sequence[Section], title: str) -> str:
    return html.fill("page.html", sections=parts, title=title)


def result_page(result: Result, selection: Selection) -> str:
    if not isinstance(result, Sweep):
        selection = dataclasses.replace(selection, kind=None)
    return html_page([section(None, result, selection)], kind_name(result))
