"""Results as a self-contained HTML page."""

import dataclasses
from collections.abc import Sequence

from nbtime.render import html
from nbtime.render.export import sections
from nbtime.render.export.sections import Section
from nbtime.render.views.blocks import Selection
from nbtime.results.base import Result
from nbtime.results.sweep import Sweep


def html_page(parts: Sequence[Section], title: str) -> str:
    return html.fill("page.html", sections=parts, title=title)


def result_page(result: Result, selection: Selection) -> str:
    if not isinstance(result, Sweep):
        selection = dataclasses.replace(selection, kind=None)
    return html_page([sections.section(None, result, selection)], sections.kind_name(result))
