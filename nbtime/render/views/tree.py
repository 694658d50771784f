"""What a module tree says."""

from collections.abc import Mapping

from nbtime import units
from nbtime.analysis import folding, headline
from nbtime.render.views import blocks
from nbtime.render.views.allocations import allocations_view
from nbtime.render.views.blocks import Sentences, Table, View
from nbtime.render.views.graph_breaks import breaks_fact, breaks_table
from nbtime.render.views.operators import operators_fold
from nbtime.render.views.parts import probe_parts
from nbtime.render.views.steps import steps_view
from nbtime.render.views.tree_lines import Lines
from nbtime.results.tree import ModuleTree, Row, RowKey

MAX_RANKED = 20
#: The lines a tree may fill before its branches stay closed.
SCREEN_HEIGHT, TEXT_HEIGHT = 26, 60
#: The cells of one output's trees, folded or not. One takes about 65 bytes of a notebook.
MAX_CELLS = 9_000


def _self_figures(row: Row, lines: Lines) -> dict[str, str]:
    split = row.backward_self_s is not None
    return {
        "self time": units.seconds(row.self_s),
        "share": units.percent(lines.share(row.self_s)),
        "forward": units.seconds(row.forward_self_s) if split else units.UNKNOWN,
        "backward": units.seconds(row.backward_self_s),
        "calls": units.count(row.calls),
    }


def _rankings(tree: ModuleTree, lines: Lines) -> list[Table]:
    kinds = [
        {"type": folding.type_name(row), "modules": f"{count:,}", **_self_figures(row, lines)}
        for row, count in folding.by_type(tree)
    ]
    ranked = folding.by_self_time(tree)
    rows = [
        {"module": r.name, "type": r.type or "", **_self_figures(r, lines)}
        for r in ranked[:MAX_RANKED]
    ]
    by_self = blocks.table(rows, "module,type", "By self time", is_folded=True)
    by_self.more = len(ranked) - len(rows)
    return [blocks.table(kinds, "type", "By module type", MAX_RANKED, is_folded=True), by_self]


def _accumulated_facts(tree: ModuleTree) -> list[str]:
    about = "" if tree.timed_runs is None else "about "
    total = f"{about}{units.seconds(tree.total_s)} in {units.plural(tree.runs, 'call')}"
    if tree.timed_runs is not None and tree.timed_runs < tree.runs:
        total += f", {tree.timed_runs:,} of them timed"
    between = [f"{about}{units.seconds(tree.between_s)} between them"] if tree.between_s else []
    return [total, *between]


def tree_view(
    tree: ModuleTree, as_text: bool, fitted: Mapping[RowKey, float] | None = None, among: int = 1
) -> View:
    """`among` is the number of trees that share the output's height."""
    lines = Lines(tree, fitted)
    height = max((TEXT_HEIGHT if as_text else SCREEN_HEIGHT) // among, 12)
    models = [f"{r.model} ({r.type})" for r in tree.rows if r.kind == "module" and r.parent is None]
    facts = blocks.conditions(tree)
    if tree.accumulated:
        facts += _accumulated_facts(tree)
    else:
        untraced = "" if tree.untraced_s is None else f", {units.seconds(tree.untraced_s)} untraced"
        facts += [units.plural(tree.runs, "run"), f"{units.seconds(tree.total_s)} traced{untraced}"]
    facts += [units.plural(tree.samples, "sample")] if tree.samples else []
    facts += [] if tree.graph_breaks is None else [breaks_fact(tree.graph_breaks)]
    shown = View(
        units.listing(models) or "No model",
        facts,
        [Sentences(headline.sentences(tree))],
        list(tree.notes),
    )
    shown.blocks += [
        lines.tree(height, MAX_CELLS // among, unfolds=not as_text),
        *([breaks_table(tree.graph_breaks)] if tree.graph_breaks else []),
        *([] if as_text else _rankings(tree, lines)),
    ]
    if tree.operators:
        shown.blocks.append(operators_fold(tree.operators))
        source = "kernel times" if tree.operators.kernel_times else "times"
        shown.notes += [
            f"Operator {source} come from the profiler and need not add up to their module's."
        ]
        shown.notes += tree.operators.notes
    if tree.steps:
        shown.blocks.append(steps_view(tree, with_plot=fitted is None))
    shown.blocks += probe_parts(tree)
    if tree.allocations:
        shown.blocks.append(allocations_view(tree.allocations, True, fitted is None))
    return shown
