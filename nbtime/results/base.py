"""What every result offers. This file holds all the calls from results to the drawing code.

Those imports wait until they are used, so that loading nbtime does not load matplotlib.
"""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Value = bool | int | float | str
Point = dict[str, Value]
Record = dict[str, Any]
PathLike = str | os.PathLike[str]


@dataclass(kw_only=True, repr=False)
class Result:
    """Measurements with the code that was timed, the conditions, and notes in plain words."""

    notes: list[str] = field(default_factory=list)
    environment: dict[str, Value | None] = field(default_factory=dict)
    source: str | None = None

    def to_records(self) -> list[Record]:
        """The result as flat dicts. What is unknown or does not apply is None."""
        raise NotImplementedError

    def to_dataframe(self) -> pandas.DataFrame:
        """The records as a pandas DataFrame."""
        try:
            import pandas
        except ImportError as error:
            raise ImportError("to_dataframe() needs pandas; to_records() does not.") from error
        return pandas.DataFrame(self.to_records())

    def plot(self, ax: Axes | None = None, *, kind: str | None = None) -> Figure:
        """Draw the result, into `ax` if given, and return the figure.

        Args:
            ax: the matplotlib Axes to draw into; without one, a figure is made
            kind: a sweep's is time, throughput, ratio or memory; a tree's is icicle, top or steps;
                lines and timeline draw those parts of a result, and roofline its operators
        """
        from nbtime.render.plots import figures

        return figures.plot(self, ax, kind)

    def save(self, path: PathLike, *, caption: bool = True, kind: str | None = None) -> None:
        """Write a .png, .svg, .pdf, .csv, .md, .tex, .html or .json file.

        Args:
            path: its suffix chooses the format
            caption: whether the device and versions go under a figure or table
            kind: for a figure, as in `plot`
        """
        from nbtime.render.files import export

        export.save(self, path, caption=caption, kind=kind)

    def __repr__(self) -> str:
        from nbtime.render import text

        return text.render(self)

    def _repr_html_(self) -> str:
        from nbtime.render import html

        return html.render(self)


@dataclass(kw_only=True, repr=False)
class Grid(Result):
    """A result over points and variants. The first axis is x."""

    axes: dict[str, list[Value]]
    variants: list[str]
    #: Whether a notebook shows it without widgets.
    static: bool = False

    @property
    def x(self) -> str | None:
        return next(iter(self.axes), None)

    def _ipython_display_(self) -> None:
        from nbtime.notebook import display

        display.show(self)
