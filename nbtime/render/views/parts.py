"""The results of probes, as parts of the view of a timing or a tree."""

from nbtime.render.views.blocks import View
from nbtime.render.views.lines import lines_view
from nbtime.render.views.timeline import timeline_view
from nbtime.results.timing import Timing
from nbtime.results.tree import ModuleTree


def lines_and_timeline(result: Timing | ModuleTree) -> list[View]:
    parts = [lines_view(result.lines, is_part=True)] if result.lines else []
    if result.timeline:
        parts.append(timeline_view(result.timeline, is_part=True))
    return parts
