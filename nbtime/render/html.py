"""Views as HTML.

An untrusted notebook drops `<style>`, scripts and `data-*`, so all that matters is inline, folding
is plain `<details>`, and no text colour is set: the page's theme shows through.
"""

import base64
import functools
import re
from collections.abc import Callable
from importlib import resources
from typing import Any

import jinja2
from jinja2.utils import htmlsafe_json_dumps
from markupsafe import Markup

from nbtime.render.views import blocks, kinds, timeline_layout, tree_columns
from nbtime.render.views.blocks import Picture, View
from nbtime.render.views.timeline import ZoomablePicture
from nbtime.results.base import Result

#: Gives a picture as a PNG.
Draw = Callable[[Picture], bytes]


def asset(name: str) -> Markup:
    return Markup(resources.files(__package__).joinpath("assets", name).read_text("utf-8"))


def draw_picture(picture: Picture) -> bytes:
    from nbtime.render.plots import screen  # Only now, since it loads matplotlib.

    return screen.png(picture.result, picture.selection)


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
        columns_of=tree_columns.Columns,
        colours=blocks,
        data_uri=lambda png: "data:image/png;base64," + base64.b64encode(png).decode(),
        draw=draw_picture,
        kind=lambda block: type(block).__name__,
        max_rows=blocks.MAX_ROWS,
        more_text=blocks.more_text,
        pin_styles=tree_columns.pin_styles,
        outline_tree=tree_columns.outline_tree,
    )
    return environment


def fill(template: str, **values: Any) -> str:
    # A lone surrogate in a name would stop the whole message from being sent.
    return re.sub("[\ud800-\udfff]", "\ufffd", _templates().get_template(template).render(values))


def render_view(view: View, draw: Draw = draw_picture) -> str:
    return fill("output.html", view=view, draw=draw)


def render(result: Result) -> str:
    return render_view(kinds.view(result))
