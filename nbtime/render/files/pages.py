"""Results as a self-contained HTML page."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from nbtime.render import html
from nbtime.render.views import kinds
from nbtime.render.views.blocks import Selection, View
from nbtime.results.base import Result
from nbtime.results.sweep import Sweep

_KIND_NAMES = {
    "ModuleTree": "Module tree",
    "TreeSweep": "Module trees",
    "OpTable": "Operators",
    "AllocationLog": "Allocations",
    "LineTable": "Lines",
}


@dataclass
class Section:
    heading: str | None
    result: Result
    view: View


def kind_name(result: Result) -> str:
    return _KIND_NAMES.get(type(result).__name__, type(result).__name__)


def section(heading: str | None, result: Result, selection: Selection | None = None) -> Section:
    return Section(heading, result, kinds.view(result, selection))


def html_page(sections: Sequence[Section], title: str) -> str:
    return html.fill("page.html", sections=sections, title=title)


def result_page(result: Result, selection: Selection) -> str:
    if not isinstance(result, Sweep):
        selection = dataclasses.replace(selection, kind=None)
    return html_page([section(None, result, selection)], kind_name(result))
