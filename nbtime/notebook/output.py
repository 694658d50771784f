"""A result as an ordinary notebook output, which needs no kernel to be seen again."""

import base64
import functools
import uuid
from typing import Any

from IPython.display import display, update_display

from nbtime.render import html, text, views
from nbtime.render.blocks import Picture, Selection, View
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

    def show(self, result: Result, selection: Selection, view: View | None = None) -> str:
        """Returns the HTML without the class that hides it."""
        view = view or views.view(result, selection)
        bundle = {"text/plain": text.render(result, selection)}
        if view.blocks and isinstance(picture := view.blocks[0], Picture):
            picture.png = functools.cache(picture.png)
            bundle["image/png"] = base64.b64encode(picture.png()).decode()
        page = html.render_view(view)
        self.put({**bundle, "text/html": f'<div class="{self.css_class}">{page}</div>'})
        return page
