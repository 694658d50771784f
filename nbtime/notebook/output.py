"""A result as an ordinary notebook output, which needs no kernel to be seen again."""

import base64
import uuid
from typing import Any

from IPython.core.getipython import get_ipython
from IPython.display import display, update_display
from markupsafe import Markup

from nbtime.notebook import host
from nbtime.render import html, text
from nbtime.render.views import kinds
from nbtime.render.views.blocks import Picture, Selection, Sentences
from nbtime.results.base import Grid, Result

PICTURE_WIDTH = 680


def _front_end_session() -> str | None:
    """The session id of the front end whose message is being handled. A reload changes it."""
    name: str | None = host.current_message(get_ipython()).get("header", {}).get("session")
    return name


class Output:
    """One output that can be rewritten in place."""

    def __init__(self) -> None:
        #: A widget hides this class while it is alive, so that just one of the two plots shows.
        self.css_class = f"nbtime-{uuid.uuid4().hex[:12]}"
        self._is_shown = False
        self._session = _front_end_session()

    @property
    def is_updatable(self) -> bool:
        """False for a reloaded or another page, which does not know this output's display id."""
        return _front_end_session() == self._session

    def put(self, bundle: dict[str, Any]) -> None:
        send = update_display if self._is_shown else display
        metadata = {"image/png": {"width": PICTURE_WIDTH}} if "image/png" in bundle else {}
        self._is_shown = True
        send(bundle, raw=True, metadata=metadata, display_id=self.css_class)

    def show(
        self, result: Result, selection: Selection, draw_plot: html.Draw | None = None
    ) -> Markup:
        """Show the result, and return its HTML without the class that hides it.

        A panel, whose widget follows this output, draws the leading plot with `draw_plot`.
        """
        view = kinds.view(result, selection)
        bundle = {"text/plain": text.render(result, selection)}
        leading = (block for block in view.blocks if not isinstance(block, Sentences))
        plot, png = next(leading, None) if isinstance(result, Grid) else None, b""
        if isinstance(plot, Picture):
            png = (draw_plot or html.draw_picture)(plot)
            bundle["image/png"] = base64.b64encode(png).decode()
        page = Markup(
            html.render_view(view, lambda shown: png if shown is plot else html.draw_picture(shown))
        )
        plain = html.fill("plain.html", page=page, plain=self.css_class, has_widget=bool(draw_plot))
        self.put({**bundle, "text/html": plain})
        return page
