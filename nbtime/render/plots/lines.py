"""The plot of the line table."""

from matplotlib.axes import Axes

from nbtime.results.lines import LineTable


def height_inches(table: LineTable) -> float:
    raise NotImplementedError


def draw_lines(ax: Axes, table: LineTable) -> None:
    raise NotImplementedError
