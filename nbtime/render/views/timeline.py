"""What the timeline says."""

from nbtime.render.views.blocks import Table, View
from nbtime.results.timeline import Timeline


def timeline_view(timeline: Timeline, is_part: bool = False) -> View:
    raise NotImplementedError


def timeline_table(timeline: Timeline) -> Table:
    raise NotImplementedError
