"""A tree's biggest cost in the user's terms, and the remedy that the evidence supports."""

from nbtime import units
from nbtime.analysis import folding, utilization
from nbtime.results.tree import ModuleTree, Row

#: A remedy is worth a sentence when it could save this share of the time.
MIN_SAVING = 0.1
_PHASES = {
    "data": "Waiting for data",
    "transfer": "Copying between devices",
    "loss": "The loss",
    "clip": "Clipping gradients",
    "scheduler": "The scheduler",
    "zero_grad": "Clearing gradients",
    "sync": "Waiting for the device",
    "communication": "Communication between ranks",
    "sampling": "Sampling, which is generate's own work between the model's calls,",
}
_REMEDIES = {
    "no workers": "The DataLoader has num_workers=0: workers would save at most {saving}.",
    "not fused": "{type}(…, fused=True) would save at most {saving}, the optimizer's time.",
    "not foreach": "{type}(…, foreach=True) would save at most {saving}, the optimizer's time.",
    "unused gradients": (
        "{name} is in eval mode, but records gradients that no backward pass uses: "
        "torch.inference_mode() would save their memory, and at most a part of its {saving}."
    ),
}


def _span(row: Row) -> float:
    """A row's time. A phase's includes the regions in it, which have rows of their own."""
    return row.enclosed_s or row.total_s or 0.0


def _cost(tree: ModuleTree, row: Row) -> str:
    share = units.percent((row.self_s or 0.0) / tree.total_s)
    if row.kind == "phase":
        return f"{_PHASES.get(row.name, row.name)} takes {share}"
    if row.kind == "region":
        return f"Biggest cost: the region {row.name}, {share} in self time"
    kind = f" ({row.type})" if row.type else ""
    below = (child.wait_s or 0.0 for child in tree.rows if child.parent_key == row.key)
    waits = row.wait_s and row.wait_s - sum(below) > (row.self_s or 0.0) / 2
    how = ", most of it in collectives" if waits else ""
    return f"Biggest cost: {row.name}{kind}, {share} in self time{how}"


def _biggest(tree: ModuleTree) -> str:
    ranked = folding.by_self_time(tree)
    first, (kind, count) = ranked[0], folding.by_type(tree)[0]
    loading = (row for row in tree.rows if row.kind == "phase" and row.model == "data")
    if (data := next(loading, None)) and (data.enclosed_s or 0.0) > (first.self_s or 0.0):
        share = units.percent(_span(data) / tree.total_s)
        return f"{_PHASES['data']} takes {share}, with the regions in it."
    is_tied = len(ranked) > 1 and folding.within_noise(first, ranked[1])
    tie = f", within noise of {ranked[1].name}" if is_tied else ""
    if count > 1 and kind.kind in ("module", "method", "optimizer"):
        together = units.percent((kind.self_s or 0.0) / tree.total_s)
        text = f"Biggest cost: the {count:,} {kind.type} modules, {together} in self time"
        share = units.percent((first.self_s or 0.0) / tree.total_s)
        return f"{text}. The costliest single row is {first.name}, with {share}{tie}."
    text = _cost(tree, first) + tie
    if first.kind == "outside" and tree.graph_breaks is not None:
        text += ". That includes a compiled function's own code, and the cost of entering it"
    elif first.kind == "outside" and tree.lines is None:
        text += ". --lines shows which lines of yours are behind it"
    return text + "."


def advice(tree: ModuleTree) -> str | None:
    """The one remedy that could save most."""
    rows = [row for row in tree.rows if row.evidence in _REMEDIES and row.calls]
    row = max(rows, key=_span, default=None)
    if row is None or (share := _span(row) / tree.total_s) < MIN_SAVING:
        return None
    saving = f"{units.seconds(_span(row))} ({units.percent(share)})"
    return _REMEDIES[row.evidence or ""].format(name=row.name, type=row.type, saving=saving)


def _between_calls(tree: ModuleTree) -> str | None:
    if not tree.between_s or tree.between_s <= tree.total_s:
        return None
    share = units.percent(tree.between_s / (tree.between_s + tree.total_s))
    return (
        f"Most of the time, {share}, passes between the model's calls. "
        "%%modeltree --once on the loop shows where."
    )


def sentences(tree: ModuleTree) -> list[str]:
    if not (tree.total_s and folding.by_self_time(tree)):
        return []
    device = utilization.sentences(tree.activity, tree.untraced_s) if tree.activity else []
    return list(filter(None, [*device, _between_calls(tree), _biggest(tree), advice(tree)]))
