"""Views as HTML.

An untrusted notebook drops `<style>`, scripts and `data-*`, so all that matters is inline, folding
is plain `<details>`, and no text colour is set: the page's theme shows through.
"""

import base64
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from html import escape
from importlib import resources
from typing import Any

import jinja2
from jinja2.utils import htmlsafe_json_dumps
from markupsafe import Markup

from nbtime import units
from nbtime.render.views import blocks, kinds, timeline_layout
from nbtime.render.views.blocks import Line, Outline, Picture, Tree, View
from nbtime.render.views.timeline import ZoomablePicture
from nbtime.results.base import Result

#: The width of an average character and of one level of a tree, in em.
CHARACTER_EM, INDENT_EM = 0.58, 0.9
#: An operator's name is mostly narrow letters, and is cut with an ellipsis if it is not.
LABEL_CHARACTER_EM = 0.53
NAME_CHARACTERS = 44
#: Gives a picture as a PNG.
Draw = Callable[[Picture], bytes]


def asset(name: str) -> Markup:
    return Markup(resources.files(__package__).joinpath("assets", name).read_text("utf-8"))


def draw_picture(picture: Picture) -> bytes:
    from nbtime.render.plots import screen  # Only now, since it loads matplotlib.

    return screen.png(picture.result, picture.selection)


def _all_lines(lines: Sequence[Line], level: int = 0) -> Iterator[tuple[Line, int]]:
    for line in lines:
        yield line, level
        yield from _all_lines(line.children, level + 1)


def _widths(tree: Tree) -> dict[str, float]:
    """Each column's width in em."""
    longest = {column: len(column) + 1.2 for column in tree.columns}
    for line, _ in _all_lines(tree.lines):
        for column in tree.columns:
            longest[column] = max(longest[column], len(line.cells.get(column, ("",))[0]))
    return {column: round(count * CHARACTER_EM + 0.9, 1) for column, count in longest.items()}


def _label(line: Line, level: int) -> tuple[str, str]:
    """The name and the detail, shortened so that they stay clear of the figures."""
    room = max(NAME_CHARACTERS - 2 * level, 32)
    name = units.clip(line.name, max(room - len(line.detail), room * 2 // 3))
    return name, units.clip(line.detail, max(room - len(name), 8))


def _cell_writer(widths: dict[str, float]) -> Callable[[Line | None], Markup]:
    """Writes a line's cells, or the header's for None. In the template this takes twice as long."""
    left = {"output": ";text-align:left;margin-left:1em"}
    layout = "".join(
        f'<span style="display:inline-block;width:{width}em{left.get(column, "")}">{{}} </span>'
        for column, width in widths.items()
    )

    def write(line: Line | None) -> Markup:
        texts = [line.cells.get(column, ("",))[0] for column in widths] if line else list(widths)
        return Markup(layout.format(*map(escape, texts)))

    return write


def _sort_keys(line: Line, columns: list[str]) -> str:
    values = (line.cells[column][1] if column in line.cells else None for column in columns)
    return ",".join("" if value is None else f"{value:.5g}" for value in values)


def _name_width(tree: Tree) -> float:
    widths = (
        sum(map(len, _label(line, level))) * CHARACTER_EM + level * INDENT_EM
        for line, level in _all_lines(tree.lines)
    )
    return round(max(widths, default=0) + 2.5, 1)


def _outline_widths(outline: Outline) -> tuple[float, dict[str, float]]:
    """The width of the names and of each column, in em."""
    rows = (row for entry in outline.entries for row in (entry, *entry.parts))
    labels = (" ".join(row.label(NAME_CHARACTERS)) for row in rows)
    names = max(len(outline.heading), *map(len, labels)) * LABEL_CHARACTER_EM + INDENT_EM
    columns = {name: count * CHARACTER_EM + 1 for name, count in outline.widths().items()}
    return round(names, 1), {name: round(width, 1) for name, width in columns.items()}


def _canvas_json(picture: ZoomablePicture) -> Markup:
    """For an attribute in single quotes."""
    return htmlsafe_json_dumps(timeline_layout.canvas_data(picture.result), separators=(",", ":"))


@functools.cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "assets"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.globals.update(
        asset=asset,
        canvas_json=_canvas_json,
        cell_writer=_cell_writer,
        colours=blocks,
        data_uri=lambda png: "data:image/png;base64," + base64.b64encode(png).decode(),
        draw=draw_picture,
        indent=INDENT_EM,
        kind=lambda block: type(block).__name__,
        label=_label,
        name_characters=NAME_CHARACTERS,
        name_width=_name_width,
        outline_widths=_outline_widths,
        sort_keys=_sort_keys,
        widths=_widths,
    )
    return environment


def fill(template: str, **values: Any) -> str:
    # A lone surrogate in a name would stop the whole message from being sent.
    return re.sub("[\ud800-\udfff]", "\ufffd", _templates().get_template(template).render(values))


def render_view(view: View, draw: Draw = draw_picture) -> str:
    return fill("output.html", view=view, draw=draw)


def render(result: Result) -> str:
    return render_view(kinds.view(result))
