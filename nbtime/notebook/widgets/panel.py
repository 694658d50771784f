"""The controls of a sweep, and the view that follows them."""

import contextlib
import datetime
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ipywidgets
from IPython.core.getipython import get_ipython
from markupsafe import escape

from nbtime import units
from nbtime.capture.core import session
from nbtime.errors import UsageError, one_line
from nbtime.notebook.output import Output
from nbtime.notebook.widgets.live import LiveSweep
from nbtime.notebook.widgets.save_controls import SaveControls
from nbtime.render import html
from nbtime.render.export import save
from nbtime.render.plots import screen
from nbtime.render.plots import sweep as sweep_plots
from nbtime.render.views.blocks import Picture, Selection
from nbtime.results import grid, stragglers
from nbtime.results.base import Point, Value
from nbtime.results.sweep import Sweep
from nbtime.results.tree_sweep import TreeSweep

_OUT_OF_REACH = (
    "This page was reloaded or reopened, so a saved notebook keeps the view from before. To keep "
    "this one, use Save view, or show the result in a new cell."
)


#: A screen's canvases take tens of megabytes, so only the panel that was used last keeps them.
_screens: dict[int, screen.Screen] = {}


def _screen_of(result: Sweep | TreeSweep) -> screen.Screen:
    if (found := _screens.get(id(result))) is None:
        _screens.clear()
        found = _screens[id(result)] = screen.Screen(result)
    return found


def _options(values: list[Value]) -> list[tuple[str, Value]]:
    ordered = sorted(values) if grid.is_numeric(values) else values
    return [(units.label(value), value) for value in ordered]


def first_selection(result: Sweep | TreeSweep) -> Selection:
    """The first combination of the further axes, at the largest size that was measured there.

    A gathered result opens at its worst straggler.
    """
    if slow := stragglers.worst_first(result):
        (_, at), *further = slow[0].where.items()
        return Selection(dict(further), at)
    where = grid.slices(result)[0]
    if result.x is None:
        return Selection()
    here = [cell for cell in result.cells if grid.within(cell.point, where)]
    measured = {cell.point[result.x] for cell in here if not cell.error}
    sizes = [value for _, value in _options(result.axes[result.x])]
    return Selection(where, next((size for size in reversed(sizes) if size in measured), sizes[0]))


class SweepPanel:
    def __init__(self, result: Sweep | TreeSweep, output: Output, live: LiveSweep | None) -> None:
        self._result, self._output, self._live = result, output, live
        self._lock = threading.RLock()
        self._is_quiet = False
        start = first_selection(result)
        self._x, *further = result.axes
        self._size = self._axis_control(self._x, start.at, as_slider=True)
        self._further = {name: self._axis_control(name, start.where[name]) for name in further}
        kinds = sweep_plots.kinds(result) if isinstance(result, Sweep) else ["share"]
        is_fit = isinstance(result, Sweep) and result.fit_bytes and "memory" in kinds
        self._kind = self._switch(kinds, "memory" if is_fit else kinds[0])
        self._scale = self._switch(["auto", "log", "linear"], "auto")
        self._extend = ipywidgets.Button(layout={"width": "auto"})
        self._clicks = Clicks()
        self._extend.on_click(self._on_extend)
        self._saver = SaveControls(self._write)
        self._saver.button.on_click(self._on_save)
        self._status = ipywidgets.HTML(layout={"margin": "0 0 0 8px"})
        # Unlike an HTML widget, this one runs the scripts that sort and filter a tree.
        self._view = ipywidgets.Output(layout={"width": "100%", "margin": "8px 0 0 0"})
        sliders = [self._size, *self._further.values()]
        if live and (live.next_size() or live.unfinished(start.where)):
            sliders.append(self._extend)
        switches = [self._kind] if isinstance(result, Sweep) else []
        switches += [] if result.is_by_rank else [self._scale]
        rows = [
            sliders,
            [*switches, self._saver.path, self._saver.button, self._status],
        ]
        bars = [
            ipywidgets.HBox(row, layout={"flex_flow": "row wrap", "align_items": "center"})
            for row in rows
        ]
        self.widget = ipywidgets.VBox([*bars, self._view])
        self.widget.add_class("nbtime-panel")
        self._redraw()

    def _axis_control(self, name: str, value: Value | None, as_slider: bool = False) -> Any:
        values = self._result.axes[name]
        settings = {"options": _options(values), "value": value, "description": name}
        if as_slider or grid.is_numeric(values):
            # While it is dragged, a slider that measures would measure every value it passes.
            is_continuous = as_slider and not (self._live and self._live.is_lazy)
            control = ipywidgets.SelectionSlider(continuous_update=is_continuous, **settings)
        else:
            control = ipywidgets.Dropdown(layout={"width": "max-content"}, **settings)
        control.style.description_width = "initial"
        control.layout.max_width = "95%"
        control.layout.margin = "2px 16px 2px 2px"
        control.observe(self._on_change, "value")
        return control

    def _switch(self, options: list[str], value: str) -> Any:
        switch = ipywidgets.ToggleButtons(
            options=options, value=value, layout={"margin": "2px 12px 2px 0"}
        )
        switch.style.button_width = "auto"
        switch.observe(self._on_change, "value")
        return switch

    def _selection(self) -> Selection:
        return Selection(
            where={name: control.value for name, control in self._further.items()},
            at=self._size.value,
            kind=self._kind.value if isinstance(self._result, Sweep) else None,
            log={"log": True, "linear": False}.get(self._scale.value),
        )

    def _say(self, words: str) -> None:
        self._status.value = f'<span class="mathjax_ignore tex2jax_ignore">{escape(words)}</span>'

    @contextlib.contextmanager
    def _callback(self) -> Iterator[None]:
        """An exception in a widget's callback shows nowhere, so put it in the panel."""
        with self._lock:
            try:
                self._say("")
                yield
            except KeyboardInterrupt:
                self._say("Interrupted. The finished points are kept.")
            except Exception as error:
                self._say(str(error) if isinstance(error, UsageError) else one_line(error))

    def _measure(self, points: list[Point]) -> None:
        try:
            if points and self._live:
                self._live.measure(points, self._say)
                self._say("")
        finally:
            self._redraw()

    def _on_change(self, change: object) -> None:
        if not self._is_quiet:
            with self._callback():
                self._saver.disarm()
                shown = self._selection()
                self._measure(self._live.lacking(shown.where, shown.at) if self._live else [])

    def _on_extend(self, button: object) -> None:
        if self._clicks.is_early():
            return
        with self._clicks.answering(), self._callback():
            points = self._live.extend(self._selection().where) if self._live else []
            self._is_quiet = True
            try:
                self._size.options = _options(self._result.axes[self._x])
                self._size.value = points[-1][self._x] if points else self._size.options[-1][1]
            finally:
                self._is_quiet = False
            self._measure(points)

    def _on_save(self, button: object) -> None:
        with self._callback():
            self._say(self._saver.save())

    def _write(self, target: Path) -> None:
        save.save(self._result, target, self._selection())

    def _png(self, picture: Picture) -> bytes:
        return _screen_of(self._result).png(picture.selection)

    def _redraw(self) -> None:
        shown = self._selection()
        page = self._output.show(self._result, shown, self._png)
        warning = None if self._output.is_in_reach else _OUT_OF_REACH
        view = html.fill("panel.html", page=page, plain=self._output.css_class, warning=warning)
        data = {"text/html": view}
        self._view.outputs = ({"output_type": "display_data", "data": data, "metadata": {}},)
        offer = self._live.offer(shown.where) if self._live else None
        self._extend.description = offer or ""
        self._extend.layout.display = None if offer else "none"

    def close(self) -> None:
        """Free the widgets and the pinned variables. The ordinary output then shows again."""
        todo = [self.widget, self._kind, self._scale, self._extend]
        while todo:
            widget = todo.pop()
            parts = (getattr(widget, name, None) for name in ("layout", "style"))
            todo += [*getattr(widget, "children", ()), *filter(None, parts)]
            widget.close()
        self._live = None
        _screens.pop(id(self._result), None)


def _sent_s() -> float | None:
    """When the widget's message that is being handled was sent, by the front end's clock."""
    header = (getattr(get_ipython(), "parent_header", None) or {}).get("header", {})
    date = header.get("date") if header.get("msg_type") == "comm_msg" else None
    return date.timestamp() if isinstance(date, datetime.datetime) else None


class Clicks:
    """Those on one button. Disabling it comes too late for the second of a double click."""

    def __init__(self) -> None:
        self._answered_s: float | None = None

    def is_early(self) -> bool:
        """Whether this one was made before the last was answered."""
        sent_s = _sent_s()
        return sent_s is not None and self._answered_s is not None and sent_s < self._answered_s

    @contextlib.contextmanager
    def answering(self) -> Iterator[None]:
        sent_s, start = _sent_s(), session.clock()
        try:
            yield
        finally:
            self._answered_s = None if sent_s is None else sent_s + session.clock() - start
