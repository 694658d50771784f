"""The base classes of all results.

Their methods reach the layers above through `render.result_methods` and `notebook.display.show`
alone. Those imports wait until they are used, since both modules import the results.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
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

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A result that an earlier release pickled lacks the newer fields."""
        newer = (one for one in fields(self) if one.name not in state)
        vars(self).update(
            {f.name: f.default_factory() for f in newer if callable(f.default_factory)}
        )
        vars(self).update(state)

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

    def plot(
        self,
        ax: Axes | None = None,
        *,
        kind: str | Sequence[str] | None = None,
        size: tuple[float, float] | None = None,
        where: Mapping[str, Any] | None = None,
        findings: bool = True,
        unit: str | None = None,
        depth: int | None = None,
        xlabel: str | None = None,
        ylabel: str | Sequence[str] | None = None,
        scale: str | None = None,
    ) -> Figure:
        """Draw the result, into `ax` if given, and return the figure.

        Args:
            ax: the matplotlib Axes to draw into; without one, a figure is made
            kind: a sweep's is time, throughput, ratio or memory; a tree's is icicle, top or steps;
                lines and timeline draw those parts of a result, and roofline its operators;
                a list, such as ["time", "memory"], gives panels side by side
            size: the figure's width and height in inches
            where: the part of a sweep to show, such as {"heads": 4, "variant": ["a", "b"]};
                ratios are to the first variant that is shown
            findings: whether growth rates, sudden jumps and lead changes are marked
            unit: s, ms, us or ns, for all times
            depth: how many levels of submodules to show
            xlabel: your own title for a figure's x axis, as plain text
            ylabel: the same for y; with several kinds, a list
            scale: "log" or "linear", for both axes of a figure with lines
        """
        from nbtime.render import result_methods

        return result_methods.plot(
            self, ax, kind=kind, size=size, where=where, findings=findings, unit=unit, depth=depth,
            xlabel=xlabel, ylabel=ylabel, scale=scale,
        )  # fmt: skip

    def save(
        self,
        path: PathLike,
        *,
        caption: bool = True,
        kind: str | Sequence[str] | None = None,
        size: tuple[float, float] | None = None,
        where: Mapping[str, Any] | None = None,
        findings: bool = True,
        columns: Sequence[str] | None = None,
        unit: str | None = None,
        depth: int | None = None,
        xlabel: str | None = None,
        ylabel: str | Sequence[str] | None = None,
        scale: str | None = None,
    ) -> None:
        """Write a .png, .svg, .pdf, .csv, .md, .tex, .html or .json file.

        Args:
            path: its suffix chooses the format
            caption: whether the device and versions go under a figure or table
            kind: for a figure, as in `plot`
            size: a figure's width and height in inches
            where: the part of a sweep to show, such as {"heads": 4, "variant": ["a", "b"]};
                ratios are to the first variant that is shown
            findings: whether growth rates, sudden jumps and lead changes are marked and listed
            columns: a table's columns, in order
            unit: s, ms, us or ns, for all the times of a figure or table
            depth: how many levels of submodules to show
            xlabel: your own title for a figure's x axis, as plain text
            ylabel: the same for y; with several kinds, a list
            scale: "log" or "linear", for both axes of a figure with lines
        """
        from nbtime.render import result_methods

        result_methods.save(
            self, path, caption, kind=kind, size=size, where=where, findings=findings, unit=unit,
            depth=depth, columns=columns, xlabel=xlabel, ylabel=ylabel, scale=scale,
        )  # fmt: skip

    def __repr__(self) -> str:
        from nbtime.render import result_methods

        return result_methods.as_text(self)

    def _repr_html_(self) -> str:
        from nbtime.render import result_methods

        return result_methods.as_html(self)


@dataclass(kw_only=True, repr=False)
class Grid(Result):
    """A result over points and variants. The first axis is x."""

    axes: dict[str, list[Value]]
    variants: list[str]
    #: Whether a notebook shows it without widgets.
    static: bool = False
    #: In a result that was gathered from the ranks of a job, the axis that holds the rank.
    rank_axis: str | None = None

    @property
    def x(self) -> str | None:
        return next(iter(self.axes), None)

    @property
    def is_by_rank(self) -> bool:
        """Whether x is the rank, which is no size."""
        return self.rank_axis is not None and self.rank_axis == self.x

    def _ipython_display_(self) -> None:
        from nbtime.notebook.display import show

        show(self)


_latest: Result | None = None


def set_last(result: Result) -> None:
    global _latest
    _latest = result


def last() -> Result | None:
    """The latest magic's result, or None before the first.

    A function's result lands here too when it cannot be returned: after a failed save, an
    interrupt, or an error in one variant of a sweep.
    """
    return _latest
