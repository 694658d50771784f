"""The view of a module tree."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from nbtime import units
from nbtime.analysis import folding, headline, trimming
from nbtime.analysis.folding import Branch, Sharing
from nbtime.notes import Code, code_of
from nbtime.render.views import blocks
from nbtime.render.views.allocations import allocations_view
from nbtime.render.views.blocks import Sentences, Table, Tree, TreeLine, View
from nbtime.render.views.operators import at_least, operands, operator_name, operators_part
from nbtime.render.views.parts import breaks_fact, breaks_table, profiler_parts
from nbtime.render.views.steps import steps_view
from nbtime.results.base import Record
from nbtime.results.columns import TREE
from nbtime.results.operators import NO_OPERATOR, Operator, Phase
from nbtime.results.tree import ModuleTree, Row, RowKey, column_reader
from nbtime.stats import scaling

MAX_RANKED = 20
#: The lines a tree may fill before its branches stay closed.
SCREEN_HEIGHT, TEXT_HEIGHT = folding.SCREEN_HEIGHT, 60
#: The cells of one output's trees, folded or not. One takes about 65 bytes of a notebook.
MAX_CELLS = 9_000
_Cells = dict[str, tuple[str, float | None]]
_PARAMETER_COLUMNS = ("parameters", "trainable_parameters", "frozen_parameters")
#: The columns that show at first. All but two are there only if an option asked for them.
_FIRST_COLUMNS = (
    *("share", "total_s", "kernel_s", "idle_s", "per_sample_s", "exponent", "flops_per_s"),
    *("allocated_bytes", "kept_bytes", "saved_bytes"),
)
#: Their parents use their weights without calling them. The first is MultiheadAttention's.
_HOLDERS_OF_WEIGHTS = ("NonDynamicallyQuantizableLinear", "ParameterList", "ParameterDict")
_STATUSES = {"not called": "forward() not called", "no kernel": "no kernel of its own"}
#: A line's name and bar take as much of a file as so many cells.
_CELLS_IN_A_NAME = 9


class _LineWriter:
    def __init__(self, tree: ModuleTree, exponents: Mapping[RowKey, float] | None = None) -> None:
        self._tree, self._total, self._exponents = tree, tree.total_s, exponents or {}
        readers = ((column, self._reader(column.name)) for column in TREE.viewed())
        hidden = _hidden_columns(tree)
        self._columns = [
            (column, read)
            for column, read in readers
            if column.name not in hidden
            if column.name == "total_s" or any(read(row) is not None for row in tree.rows)
        ]
        self._columns.sort(key=lambda pair: pair[0].name not in _FIRST_COLUMNS)
        self._costliest: list[RowKey] = []
        self._sharing, self.grouper = Sharing(tree), folding.Grouper(tree)
        self._operators: dict[RowKey, list[Operator]] = defaultdict(list)
        for operator in [*tree.operators.rows, *tree.operators.gaps] if tree.operators else ():
            self._operators[operator.row_key].append(operator)

    def share(self, seconds: float | None) -> float | None:
        return None if seconds is None or not self._total else seconds / self._total

    def _reader(self, name: str) -> Callable[[Row], Any]:
        if name == "exponent":
            return lambda row: self._exponents.get(row.key)
        if name in _PARAMETER_COLUMNS:
            return lambda row: getattr(row, name) or None
        # Shares sort by the time, which is known even in a tree whose total is 0.
        return column_reader(self._tree, "total_s" if name == "share" else name)

    def cells(self, row: Row) -> _Cells:
        cells: _Cells = {}
        for column, read in self._columns:
            value = read(row)
            text = column.text(self.share(value) if column.name == "share" else value)
            if column.name == "flops_per_s" and row.flops_partial:
                text = at_least(text)
            cells[column.name] = text, None if column.is_words else value
        return cells

    def _bar(self, row: Row) -> tuple[float, float, float]:
        is_in_model = row.kind in ("module", "shared") or row.parent is not None
        if row.kind == "outside" or not (is_in_model or row.backward_s):
            return 0.0, 0.0, self.share(row.total_s) or 0.0
        return self.share(row.forward_s) or 0.0, self.share(row.backward_s) or 0.0, 0.0

    def _operator_branches(self, keys: list[RowKey]) -> list[Branch]:
        alike: dict[tuple[str, str, Phase], list[Operator]] = defaultdict(list)
        for operator in (operator for key in keys for operator in self._operators.get(key, ())):
            alike[operator_name(operator), operands(operator), operator.phase].append(operator)
        branches = []
        for (name, shapes, phase), operators in alike.items():
            spent = sum(operator.time_s for operator in operators)
            row = Row(kind="optimizer" if phase == "optimizer" else "module", total_s=spent)
            row.calls = sum(operator.calls for operator in operators) or None
            row.flops = folding.add(operator.flops for operator in operators)
            row.flops_partial = any(operator.flops_partial for operator in operators)
            row.forward_s = spent if phase == "forward" else None
            row.backward_s = spent if phase == "backward" else None
            branches.append(Branch(name, row, detail=shapes))
        return sorted(branches, key=lambda branch: -branch.time)

    def _add_operators(self, branch: Branch) -> None:
        for child in branch.children:
            self._add_operators(child)
        operators = self._operator_branches(branch.keys)
        count = sum(operator.name != NO_OPERATOR for operator in operators)
        if branch.children and count:
            name = units.plural(count, "operator")
            operators = [Branch(name, Row(kind="module"), operators, is_listing=True)]
        branch.children = [*branch.children, *operators]

    def _line(self, branch: Branch) -> TreeLine:
        row, name = branch.row, branch.name
        children = list(map(self._line, branch.children))
        if branch.is_listing or (branch.detail is not None and row.total_s is None):
            return TreeLine(name, branch.detail or "", children=children, is_muted=True)
        if branch.detail is not None:
            cells, full_name = self.cells(row), f"{name} · {branch.detail}"
            if branch.detail != trimming.NOT_LISTED:  # An operator's one share is in "By operator".
                cells.pop("share", None)
            return TreeLine(name, branch.detail, cells, self._bar(row), full_name=full_name)
        cells = self.cells(row)
        fitted = [self._exponents[key] for key in branch.keys if key in self._exponents]
        if len(fitted) > 1:
            mean = scaling.mean_exponent(fitted)
            cells["exponent"] = TREE["exponent"].text(mean), mean
        if row.total_s is None:
            cells = {name: cell for name, cell in cells.items() if name in _PARAMETER_COLUMNS}
        path = (" + ".join(row.owners) or row.name) if len(branch.keys) == 1 else branch.name
        shared = self._sharing.seconds(branch.keys)
        details = [_detail(branch), f"plus {units.seconds(shared)} shared" if shared else ""]
        return TreeLine(
            name=branch.name,
            detail=", ".join(filter(None, details)),
            cells=cells,
            bar=self._bar(row),
            colour=_colour(row),
            children=children,
            is_open=branch.is_open,
            is_muted=row.total_s is None,
            is_costliest=bool(branch.keys) and branch.keys == self._costliest,
            full_name=" · ".join(filter(None, (path, row.type))),
        )

    def tree(self, height: int, max_cells: int, unfolds: bool, costliest: list[RowKey]) -> Tree:
        """The tree block, opened as far as `height` lines allow, with about `max_cells` cells."""
        self._costliest = costliest
        top = folding.fold(self._tree, height, unfolds, costliest, self.grouper)
        for branch in top if self._operators else ():
            self._add_operators(branch)
        if not unfolds:
            for branch, _ in folding.walk(top):
                # One child stays, to show that a closed branch has some.
                if not branch.is_open:
                    branch.children = [Branch("", Row(kind="module"))] if branch.children else []
        left_out = ""
        if count := trimming.trim(top, max_cells // (len(self._columns) + _CELLS_IN_A_NAME)):
            listing = ".operators.to_dataframe()" if self._operators else ""
            calls = f".to_dataframe() and {listing} have" if listing else ".to_dataframe() has"
            left_out = trimming.left_out(count, calls)
        columns = [column for column, _ in self._columns]
        folded = sum(column.name not in _FIRST_COLUMNS for column in columns)
        return Tree(columns, list(map(self._line, top)), left_out=left_out, folded_columns=folded)


def _colour(row: Row) -> str:
    """As in the plot of the steps."""
    if row.kind == "phase" and row.model == "data":
        return blocks.DATA
    return blocks.OPTIMIZER if row.kind == "optimizer" else blocks.OTHER


def _detail(branch: Branch) -> str:
    row = branch.row
    is_sum = len(branch.keys) > 1 and row.status != "not called"
    count = f" (sum of {len(branch.keys):,})" if is_sum else ""
    span = f", {units.seconds(row.enclosed_s)} from start to end"
    if row.kind == "region":
        calls_more = (row.enclosed_s or 0.0) > 1.05 * (row.forward_s or 0.0)
        return f"region{count}{span if calls_more else ''}"
    if row.kind == "shared":
        return f"shared kernel{count}" if branch.keys else ""
    if row.enclosed_s:
        return f"{row.type or 'phase'}{span}"
    if row.status == "not called" and row.type in _HOLDERS_OF_WEIGHTS:
        return f"{row.type.removeprefix('NonDynamicallyQuantizable')}, timed in its parent"
    status = (
        "" if row.status in (None, "container") else _STATUSES.get(row.status or "", row.status)
    )
    return ", ".join(filter(None, (f"{row.type or ''}{count}".strip(), status)))


def _hidden_columns(tree: ModuleTree) -> set[str]:
    """The columns that would repeat others."""
    is_split = tree.allocations and any(row.trainable_parameters is not None for row in tree.rows)
    hidden = {"parameters"} if is_split else {"trainable_parameters", "frozen_parameters"}
    has_backward = any(row.backward_s is not None for row in tree.rows)
    return hidden if has_backward else hidden | {"forward_s"}


def _self_figures(row: Row, lines: _LineWriter) -> Record:
    return {
        "self_time": row.self_s,
        "self_share": lines.share(row.self_s),
        "forward_self_s": None if row.backward_self_s is None else row.forward_self_s,
        "backward_self_s": row.backward_self_s,
        "calls": row.calls,
    }


def _rankings(tree: ModuleTree, lines: _LineWriter) -> list[Table]:
    kinds = [
        {"type": folding.type_name(row), "modules": count, **_self_figures(row, lines)}
        for row, count in folding.by_type(tree)
    ]
    ranked = folding.by_self_time(tree)
    rows = [
        {"module": r.name, "type": r.type, **_self_figures(r, lines)} for r in ranked[:MAX_RANKED]
    ]
    by_self = blocks.table(TREE, rows, "Costliest modules", is_folded=True)
    by_self.more = len(ranked) - len(rows)
    return [blocks.table(TREE, kinds, "By module type", MAX_RANKED, is_folded=True), by_self]


def _accumulated_facts(tree: ModuleTree) -> list[str]:
    about = "" if tree.timed_runs is None else "about "
    total = f"{about}{units.seconds(tree.total_s)} in {units.plural(tree.runs, 'call')}"
    if tree.timed_runs is not None and tree.timed_runs < tree.runs:
        total += f", {tree.timed_runs:,} of them timed"
    between = (
        [f"{about}{units.seconds(tree.between_s)} in all between them"] if tree.between_s else []
    )
    return [total, *between]


def tree_view(
    tree: ModuleTree,
    as_text: bool,
    fitted: Mapping[RowKey, float] | None = None,
    among: int = 1,
    alternatives: int = 1,
) -> View:
    """A tree's view. `among` trees share the output's height, and so many `alternatives` of each
    share its size.
    """
    lines = _LineWriter(tree, fitted)
    height = max((TEXT_HEIGHT if as_text else SCREEN_HEIGHT) // among, 12)
    roots = [row for row in tree.rows if row.kind == "module" and row.parent is None]
    models = [r.name if r.type in (None, r.name) else f"{r.name} ({r.type})" for r in roots]
    facts = blocks.conditions(tree)
    if tree.accumulated:
        facts += _accumulated_facts(tree)
    else:
        is_summed = Code.SUMMED_OVER_THREADS in map(code_of, tree.notes)
        time = blocks.time_per_run(tree.untraced_s, tree.total_s, are_comparable=not is_summed)
        facts += [units.plural(tree.runs, "run"), time]
    facts += [units.plural(tree.samples, "item")] if tree.samples else []
    facts += [] if tree.graph_breaks is None else [breaks_fact(tree.graph_breaks)]
    ranked = folding.costliest(tree, lines.grouper)
    answer, *more = headline.sentences(tree, ranked) or ["No time was recorded."]
    title = units.listing(models) or "No model"
    shown = View(title, facts, [Sentences(more)], list(tree.notes), headline=answer)
    cells = MAX_CELLS // (among * alternatives)
    shown.blocks += [
        lines.tree(height, cells, not as_text, ranked[0].keys if ranked else []),
        *([breaks_table(tree.graph_breaks)] if tree.graph_breaks else []),
        *([] if as_text else _rankings(tree, lines)),
    ]
    if tree.operators:
        shown.blocks.append(operators_part(tree.operators, not tree.traced_samples))
    if tree.steps:
        shown.blocks.append(steps_view(tree, with_plot=fitted is None))
    shown.blocks += profiler_parts(tree)
    if tree.allocations:
        shown.blocks.append(allocations_view(tree.allocations, True, fitted is None))
    return shown
