"""The results of probes, as parts of the view of a timing or a tree."""

from nbtime.analysis import utilization
from nbtime.render.views import blocks
from nbtime.render.views.activity import activity_view
from nbtime.render.views.blocks import Sentences, View
from nbtime.render.views.lines import lines_view
from nbtime.render.views.timeline import timeline_view
from nbtime.results.timing import Timing
from nbtime.results.tree import ModuleTree


def probe_parts(result: Timing | ModuleTree) -> list[View]:
    parts = [activity_view(result.activity)] if result.activity else []
    for part in parts:
        blocks.listed_by(part, None)
    if result.activity and isinstance(result, Timing):  # A tree has this in its headline.
        parts[0].blocks.insert(0, Sentences(utilization.sentences(result.activity, result.median)))
    if result.lines:
        parts.append(lines_view(result.lines, is_part=True))
    if result.timeline:
        parts.append(timeline_view(result.timeline, is_part=True))
    return parts
