"""What the steps of a tree say."""

import numpy

from nbtime import units
from nbtime.render.views.blocks import Picture, Selection, Sentences, View
from nbtime.results.tree import ModuleTree

#: Fewer later steps are not drawn, and have no percentiles.
MIN_DRAWN = 4


def are_tokens(tree: ModuleTree) -> bool:
    """Whether the run was one call of `generate`, so that each step made a token."""
    generates = any(r.kind == "phase" and r.model == "sampling" and r.calls == 1 for r in tree.rows)
    return generates and not any(row.kind == "optimizer" for row in tree.rows)


def later_totals(tree: ModuleTree) -> list[float]:
    """The first step pays one-off costs, and is given on its own."""
    return [step["total_s"] or 0.0 for step in tree.steps if step["index"] != 0]


def percentiles(totals: list[float]) -> dict[str, float]:
    """Each is a step that occurred."""
    levels = {"p95": 95, "p99": 99} if len(totals) >= MIN_DRAWN else {}
    found = {
        n: float(numpy.percentile(totals, q, method="inverted_cdf")) for n, q in levels.items()
    }
    return {"median": float(numpy.median(totals)), **found} if totals else {}


def steps_view(tree: ModuleTree, with_plot: bool) -> View:
    steps, later, tokens = tree.steps, later_totals(tree), are_tokens(tree)
    count = int(steps[-1]["index"] or 0) + 1
    facts = []
    if steps[0]["index"] == 0:
        facts.append(f"{'first token' if tokens else 'first'} {units.seconds(steps[0]['total_s'])}")
    for name, seconds in percentiles(later).items():
        suffix = " per token" if tokens and name == "median" else ""
        facts.append(f"{name} {units.seconds(seconds)}{suffix}")
    if tokens and any(later):
        facts.append(f"{units.digits(len(later) / sum(later))} tokens/s for each sequence")
    shown = View(units.plural(count, "token" if tokens else "step"), facts, [])
    if len(steps) < count:
        which = "latest" if steps[0]["index"] else "first and the latest, in all"
        shown.blocks.append(Sentences([f"Kept: the {which} {len(steps):,}."]))
    if with_plot and len(later) >= MIN_DRAWN:
        shown.blocks.append(Picture(tree, Selection(kind="steps"), "Each step's time, by part"))
    return shown
