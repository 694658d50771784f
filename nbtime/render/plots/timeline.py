"""The plot of the timeline."""

from matplotlib.axes import Axes

from nbtime.results.timeline import Timeline


def height_inches(timeline: Timeline) -> float:
    raise NotImplementedError


def draw_timeline(ax: Axes, timeline: Timeline) -> None:
    raise NotImplementedError
