"""A result as an ordinary notebook output, which needs no kernel to be seen again."""

import base64
import uuid
from typing import Any

from IPython.display import display, update_display

from nbtime.render import html, text
from nbtime.render.views import kinds
from nbtime.render.views.blocks import Picture, Selection
from nbtime.results.base import Result

PICTURE_WIDTH = 680


class Output:
    """One output that can be rewritten in place."""

    def __init__(self) -> None:
        #: A widget hides this class while it is alive, so that just one of the two plots shows.
        self.css_class = f"nbtime-{uuid.uuid4().hex[:12]}"
        self._is_shown = False

    def put(self, bundle: dict[str, Any]) -> None:
        send = update_display if self._is_shown else display
        metadata = {"image/png": {"width": PICTURE_WIDTH}} if "image/png" in bundle else {}
        self._is_shown = True
        send(bundle, raw=True, metadata=metadata, display_id=self.css_class)

    def show(
        self, result: Result, selection: Selection, draw_plot: html.Draw = html.draw_picture
    ) -> str:
        """Returns the HTML without the class that hides it. `draw_plot` draws the leading plot."""
        view = kinds.view(result, selection)
        bundle = {"text/plain": text.render(result, selection)}
        plot, png = view.blocks[0] if view.blocks else None, b""
        if isinstance(plot, Picture):
            png = draw_plot(plot)
            bundle["image/png"] = base64.b64encode(png).decode()
        page = html.render_view(
            view, lambda picture: png if picture is plot else html.draw_picture(picture)
        )
        self.put({**bundle, "text/html": f'<div class="{self.css_class}">{page}</div>'})
        return page
