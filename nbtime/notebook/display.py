"""Shows a result: as text in a terminal, as HTML in a notebook, and a sweep with its controls."""

import collections
from collections.abc import Callable
from typing import Any

from IPython.core.getipython import get_ipython

from nbtime.notebook import host
from nbtime.notebook.output import Output
from nbtime.notebook.widgets.live import LiveSweep
from nbtime.render import text
from nbtime.results.base import Result
from nbtime.results.sweep import Sweep
from nbtime.results.tree_sweep import TreeSweep

#: Widgets live until they are closed, so older panels give way to their plain outputs.
MAX_PANELS = 16
_WIDGET = "application/vnd.jupyter.widget-view+json"
#: For each open panel: its cell, that cell's number when it ran, and how to close it.
_open: collections.deque[tuple[str | None, int, Callable[[], None]]] = collections.deque()


def show(result: Result, output: Output | None = None, live: LiveSweep | None = None) -> None:
    shell = get_ipython()
    if not host.shows_html(shell):
        print(text.render(result))
    elif isinstance(result, Sweep | TreeSweep) and result.axes and not result.static:
        _open_panel(shell, result, output or Output(), live)
    else:
        (output or Output()).show(result)


def _open_panel(
    shell: Any, result: Sweep | TreeSweep, output: Output, live: LiveSweep | None
) -> None:
    from nbtime.notebook.widgets.panel import SweepPanel

    cell, number = host.cell_id(shell), host.cell_number(shell)
    replaced = [entry for entry in _open if cell and entry[0] == cell and entry[1] != number]
    for entry in replaced or list(_open)[: max(len(_open) + 1 - MAX_PANELS, 0)]:
        _open.remove(entry)
        entry[2]()
    panel, holder = SweepPanel(result, output, live), Output()

    def close() -> None:
        panel.close()
        holder.put({"text/plain": ""})

    _open.append((cell, number, close))
    view = {"version_major": 2, "version_minor": 0, "model_id": panel.widget.model_id}
    holder.put({_WIDGET: view, "text/plain": ""})


def close_panels() -> None:
    while _open:
        _open.pop()[2]()
