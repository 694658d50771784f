"""A result as an ordinary notebook output, which needs no kernel to be seen again."""

from __future__ import annotations

import base64
import uuid
from typing import TYPE_CHECKING, Any

from IPython.display import display, update_display
from markupsafe import Markup

from nbtime.render import html, text
from nbtime.render.views import all_slices
from nbtime.render.views.blocks import PICTURE_PIXELS, Picture, Selection
from nbtime.results.base import Result
from nbtime.results.sweep import Sweep
from nbtime.results.tree_sweep import TreeSweep

if TYPE_CHECKING:
    from nbtime.render.pictures import Pictures


class Output:
    """One output that can be rewritten in place."""

    def __init__(self) -> None:
        #: A widget hides this class while it is alive, so that just one of the two plots shows.
        self.css_class = f"nbtime-{uuid.uuid4().hex[:12]}"
        #: How many times it has shown a result. A widget compares that with what the page holds.
        self.version = 0
        self._is_shown = False

    def put(self, bundle: dict[str, Any]) -> None:
        send = update_display if self._is_shown else display
        metadata = {"image/png": {"width": PICTURE_PIXELS}} if "image/png" in bundle else {}
        self._is_shown = True
        send(bundle, raw=True, metadata=metadata, display_id=self.css_class)

    def show(
        self, result: Result, selection: Selection | None = None, pictures: Pictures | None = None
    ) -> None:
        """Show the result, with every slice of a sweep. A panel draws with its own `pictures`."""
        bundle, has_widget = {"text/plain": text.render(result)}, pictures is not None
        if isinstance(result, Sweep | TreeSweep):
            from nbtime.render.pictures import Pictures  # Only now, since it loads matplotlib.

            pictures = pictures or Pictures()
            selection = selection or all_slices.first_selection(result)
            png = pictures.drawing(Picture(result, selection, "")).png
            bundle["image/png"] = base64.b64encode(png).decode()
        page = Markup(html.render_view(all_slices.view(result, selection), pictures))
        self.version += 1
        names = {"plain": self.css_class, "version": self.version, "has_widget": has_widget}
        self.put({**bundle, "text/html": html.fill("plain.html", None, page=page, **names)})
