"""A tree's biggest cost in the user's terms, and what to do next."""

from collections.abc import Sequence

from nbtime import units
from nbtime.analysis import folding, utilization
from nbtime.analysis.folding import Cost
from nbtime.results.tree import ModuleTree, Row

#: Two rows are about the same only within this factor, however noisy they are.
NEARLY = 0.8
_PHASES = {
    "data": "Waiting for data",
    "transfer": "Copying between devices",
    "loss": "The loss",
    "clip": "Clipping gradients",
    "scheduler": "The scheduler",
    "zero_grad": "Clearing gradients",
    "sync": "Waiting for the device",
    "communication": "Communication between ranks",
    "sampling": "The work of generate() between the model's calls",
}
TUNE = "To try the standard speed-ups on a step, use %optime --tune, or nbtime.tune in a script."


def _span(row: Row) -> float:
    """A row's time. A phase's includes the regions in it, which have rows of their own."""
    return row.enclosed_s or row.total_s or 0.0


def _cost(tree: ModuleTree, cost: Cost) -> str:
    row, share = cost.row, f"{units.percent(cost.seconds / tree.total_s)} of the time"
    if row.kind == "phase":
        return f"{_PHASES.get(row.name, row.name)} takes {share}"
    if row.kind == "region":
        return f"Biggest cost: the region {cost.name}, {share}, not counting the modules in it"
    if row.kind == "outside":
        return f"Biggest cost: the code outside modules, {share}"
    kind = f" ({row.type})" if row.type else ""
    below = (child.wait_s or 0.0 for child in tree.rows if child.parent_key in cost.keys)
    waits = row.wait_s and row.wait_s - (sum(below) if cost.has_children else 0) > cost.seconds / 2
    how = ", not counting its submodules" if cost.has_children else ""
    how += ", most of it in collectives" if waits else ""
    return f"Biggest cost: {cost.name}{kind}, {share}{how}"


def _biggest(tree: ModuleTree, ranked: Sequence[Cost]) -> list[str]:
    first, (kind, count) = ranked[0], folding.by_type(tree)[0]
    loading = (row for row in tree.rows if row.kind == "phase" and row.model == "data")
    if (data := next(loading, None)) and (data.enclosed_s or 0.0) > first.seconds:
        share = units.percent(_span(data) / tree.total_s)
        return [f"{_PHASES['data']} takes {share} of the time, with the regions in it."]
    is_tied = len(ranked) > 1 and _are_tied(first, ranked[1])
    tie = f", about the same as {ranked[1].name}" if is_tied else ""
    # A type's modules may lie below the depth that is shown.
    is_more = count > 1 and tree.depth is None and (kind.self_s or 0.0) > 1.001 * first.seconds
    if is_more and kind.kind in ("module", "method", "optimizer"):
        together = units.percent((kind.self_s or 0.0) / tree.total_s)
        text = f"Biggest cost: the {count:,} {kind.type} modules, {together} of the time"
        if (kind.total_s or 0.0) > 1.01 * (kind.self_s or 0.0):
            text += ", not counting their submodules"
        share = units.percent(first.seconds / tree.total_s)
        own = " as self time" if first.has_children else ""
        which = "the slowest of them" if len(first.keys) == 1 else "the largest part"
        which = which if first.row.type == kind.type else "next"
        return [f"{text}; {which} is {first.name}, with {share}{own}{tie}."]
    found = [f"{_cost(tree, first)}{tie}."]
    if first.row.kind == "outside" and tree.graph_breaks is not None:
        found.append("That includes a compiled function's own code, and the cost of calling it.")
    elif first.row.kind == "outside" and tree.lines is None:
        found.append("Add --lines (lines=True) to see which of your lines take it.")
    return found


def _are_tied(first: Cost, second: Cost) -> bool:
    are_own = all(cost.seconds == cost.row.self_s for cost in (first, second))
    is_near = second.seconds > NEARLY * first.seconds
    return are_own and is_near and folding.within_noise(first.row, second.row)


def _between_calls(tree: ModuleTree) -> list[str]:
    if not tree.between_s or tree.between_s <= tree.total_s:
        return []
    share = units.percent(tree.between_s / (tree.between_s + tree.total_s))
    return [
        f"Most of the time, {share}, is spent between the model's calls.",
        "Run the loop under %%modeltree --once to see where.",
    ]


def sentences(tree: ModuleTree, ranked: Sequence[Cost] | None = None) -> list[str]:
    """The answer in one sentence, then what follows from it. `ranked` is `folding.costliest`."""
    ranked = folding.costliest(tree) if ranked is None else ranked
    if not (tree.total_s and ranked):
        return []
    device = utilization.sentences(tree.activity, tree.untraced_s) if tree.activity else []
    # A job's ranks cannot be tuned.
    advice = [] if tree.environment.get("ranks") else [TUNE]
    return [*_between_calls(tree), *_biggest(tree, ranked), *device, *advice]
