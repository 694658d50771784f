"""A module tree's rows as lines with formatted cells."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any

from nbtime import units
from nbtime.analysis import folding, trimming
from nbtime.analysis.folding import Branch
from nbtime.analysis.fusion import Sharing
from nbtime.render.views.blocks import Tree, TreeLine
from nbtime.render.views.operators import at_least, operands, operator_name
from nbtime.results.operators import NO_OPERATOR, Operator, Phase
from nbtime.results.tree import ModuleTree, Row, RowKey, time_per_sample
from nbtime.stats import scaling

Cells = dict[str, tuple[str, float | None]]
#: How to read a column's value from a row, and how to write it.
_Format = tuple[Callable[[Row], Any], Callable[[Any], str]]
#: A line's name and bar take as much of a file as so many cells.
_CELLS_IN_A_NAME = 9


class Lines:
    def __init__(self, tree: ModuleTree, exponents: Mapping[RowKey, float] | None = None) -> None:
        self._tree, self._total, self._exponents = tree, tree.total_s, exponents or {}
        self._columns = {
            name: (read, spell)
            for name, (read, spell) in self._formats().items()
            if name == "total" or any(read(row) is not None for row in tree.rows)
        }
        self._sharing = Sharing(tree)
        self._operators: dict[RowKey, list[Operator]] = defaultdict(list)
        for operator in [*tree.operators.rows, *tree.operators.gaps] if tree.operators else ():
            self._operators[operator.row_key].append(operator)

    def share(self, seconds: float | None) -> float | None:
        return None if seconds is None or not self._total else seconds / self._total

    def _formats(self) -> dict[str, _Format]:
        def per_sample(row: Row) -> float | None:
            return time_per_sample(self._tree, row.total_s)

        def rate(value: float | None) -> str:
            return units.rate(value, "flops").replace(" ", "").removesuffix("FLOP/s")

        has_backward = any(row.backward_s is not None for row in self._tree.rows)
        return {
            "share": (attrgetter("total_s"), lambda time: units.percent(self.share(time))),
            "total": (attrgetter("total_s"), units.seconds),
            "forward": (lambda row: row.forward_s if has_backward else None, units.seconds),
            "backward": (attrgetter("backward_s"), units.seconds),
            "self": (attrgetter("self_s"), units.seconds),
            "waiting": (attrgetter("wait_s"), units.seconds),
            "spread": (attrgetter("iqr_s"), units.seconds),
            "host": (attrgetter("host_s"), units.seconds),
            "kernels": (attrgetter("kernel_s"), units.seconds),
            "idle": (attrgetter("idle_s"), units.seconds),
            "per sample": (per_sample, units.seconds),
            "1st call": (attrgetter("first_call_s"), units.seconds),
            "later": (attrgetter("later_call_s"), units.seconds),
            "exponent": (lambda row: self._exponents.get(row.key), _exponent),
            "FLOP/s": (
                lambda row: row.flops / row.total_s if row.flops and row.total_s else None,
                rate,
            ),
            "allocated": (attrgetter("allocated_bytes"), units.size),
            "kept": (attrgetter("kept_bytes"), units.size),
            "saved": (attrgetter("saved_bytes"), units.size),
            "calls": (attrgetter("calls"), units.count),
            **self._parameter_formats(),
            "output": (attrgetter("output"), lambda shapes: units.clip(shapes or "", 26)),
        }

    def _parameter_formats(self) -> dict[str, _Format]:
        rows = self._tree.rows
        if not self._tree.allocations or all(row.trainable_parameters is None for row in rows):
            return {"params": (lambda row: row.parameters or None, units.count)}
        return {
            "trainable": (lambda row: row.trainable_parameters or None, units.count),
            "frozen": (lambda row: row.frozen_parameters or None, units.count),
        }

    def cells(self, row: Row) -> Cells:
        values = ((name, read(row), spell) for name, (read, spell) in self._columns.items())
        cells = {name: (spell(v), None if isinstance(v, str) else v) for name, v, spell in values}
        if row.flops_partial and "FLOP/s" in cells:
            text, rate = cells["FLOP/s"]
            cells["FLOP/s"] = at_least(text), rate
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
            full_name = f"{name} · {branch.detail}"
            return TreeLine(
                name, branch.detail, self.cells(row), self._bar(row), full_name=full_name
            )
        cells = self.cells(row)
        fitted = [self._exponents[key] for key in branch.keys if key in self._exponents]
        if len(fitted) > 1:
            mean = scaling.mean_exponent(fitted)
            cells["exponent"] = _exponent(mean), mean
        if row.total_s is None:
            cells = {
                name: cell
                for name, cell in cells.items()
                if name in ("params", "trainable", "frozen")
            }
        path = (" + ".join(row.owners) or row.name) if len(branch.keys) == 1 else branch.name
        shared = self._sharing.seconds(branch.keys)
        details = [_detail(branch), f"{units.seconds(shared)} shared" if shared else ""]
        return TreeLine(
            name=branch.name,
            detail=", ".join(filter(None, details)),
            cells=cells,
            bar=self._bar(row),
            children=children,
            is_open=branch.is_open,
            is_muted=row.total_s is None,
            full_name=" · ".join(filter(None, (path, row.type))),
        )

    def tree(self, height: int, max_cells: int, unfolds: bool) -> Tree:
        """Open as far as `height` lines allow, and with about so many cells in all."""
        top = folding.fold(self._tree, height, unfolds)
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
        return Tree(list(self._columns), list(map(self._line, top)), left_out=left_out)


def _detail(branch: Branch) -> str:
    row = branch.row
    count = f"{len(branch.keys):,} × " if len(branch.keys) > 1 else ""
    if row.kind == "region":
        calls_more = (row.enclosed_s or 0.0) > 1.05 * (row.forward_s or 0.0)
        return f"{count}region" + (f", spans {units.seconds(row.enclosed_s)}" if calls_more else "")
    if row.kind == "shared":
        return f"{count}shared" if branch.keys else ""
    if row.enclosed_s:
        return f"{row.type or 'phase'}, spans {units.seconds(row.enclosed_s)}"
    status = f", {row.status}" if row.status not in (None, "container") else ""
    return f"{count}{row.type or ''}{status}"


def _exponent(value: float | None) -> str:
    return units.UNKNOWN if value is None else scaling.exponent_text(value)
