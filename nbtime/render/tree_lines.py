"""A module tree's rows as lines with formatted cells."""

from collections import defaultdict
from collections.abc import Mapping

from nbtime import units
from nbtime.analysis import folding
from nbtime.analysis.folding import Branch
from nbtime.render import inside_views
from nbtime.render.blocks import Line, Tree
from nbtime.results.operators import Operator
from nbtime.results.tree import ModuleTree, Row, RowKey

Cells = dict[str, tuple[str, float | None]]


class Lines:
    def __init__(self, tree: ModuleTree, exponents: Mapping[RowKey, float] | None = None) -> None:
        self._tree, self._total, self._exponents = tree, tree.total_s, exponents or {}
        self._has_backward = any(row.backward_s is not None for row in tree.rows)
        self._operators: dict[RowKey, list[Operator]] = defaultdict(list)
        for operator in tree.operators.rows if tree.operators else ():
            self._operators[operator.model, operator.module].append(operator)

    def share(self, seconds: float | None) -> float | None:
        return None if seconds is None or not self._total else seconds / self._total

    def cells(self, row: Row, exponent: float | None = None) -> Cells:
        def time(value: float | None) -> tuple[str, float | None]:
            return units.seconds(value), value

        total, samples = row.total_s, self._tree.samples
        rate = row.flops / total if row.flops and total else None
        cells: Cells = {"share": (units.percent(self.share(total)), total), "total": time(total)}
        if self._has_backward:
            cells.update(forward=time(row.forward_s), backward=time(row.backward_s))
        return cells | {
            "self": time(row.self_s),
            "spread": time(row.iqr_s),
            "host": time(row.host_s),
            "per sample": time(total / samples if samples and total is not None else None),
            "1st call": time(row.first_call_s),
            "later": time(row.later_call_s),
            "exponent": (units.UNKNOWN if exponent is None else f"{exponent:.2f}", exponent),
            "FLOP/s": (units.rate(rate, "flops").replace(" ", "").removesuffix("FLOP/s"), rate),
            "allocated": (units.size(row.allocated_bytes), row.allocated_bytes),
            "kept": (units.size(row.kept_bytes), row.kept_bytes),
            "calls": (units.count(row.calls), row.calls),
            "params": (units.count(row.parameters or None), row.parameters or None),
            "output": (units.clip(row.output or "", 26), None),
        }

    def _bar(self, row: Row) -> tuple[float, float, float]:
        if row.kind in ("optimizer", "outside"):
            return 0.0, 0.0, self.share(row.total_s) or 0.0
        return self.share(row.forward_s) or 0.0, self.share(row.backward_s) or 0.0, 0.0

    def _operator_lines(self, keys: list[RowKey]) -> list[Line]:
        alike: dict[tuple[str, str, str], list[Operator]] = defaultdict(list)
        for operator in (operator for key in keys for operator in self._operators.get(key, ())):
            name, operands = inside_views.operator_name(operator), inside_views.operands(operator)
            alike[name, operands, operator.phase].append(operator)
        lines = []
        for (name, operands, phase), operators in alike.items():
            spent = sum(operator.time_s for operator in operators)
            row = Row(kind="optimizer" if phase == "optimizer" else "module", total_s=spent)
            row.calls = sum(operator.calls for operator in operators)
            row.flops = folding.add(operator.flops for operator in operators)
            row.forward_s = spent if phase == "forward" else None
            row.backward_s = spent if phase == "backward" else None
            cells = self.cells(row)
            lines.append(
                Line(name, operands, cells, self._bar(row), full_name=f"{name} {operands}")
            )
        return sorted(lines, key=lambda line: -(line.cells["total"][1] or 0.0))

    def _line(self, branch: Branch) -> Line:
        row = branch.row
        children = [self._line(child) for child in branch.children]
        if branch.is_listing:
            return Line(branch.name, children=children, is_muted=True)
        if operators := self._operator_lines(branch.keys):
            fold = Line(units.plural(len(operators), "operator"), children=operators, is_muted=True)
            children += [fold] if children else operators
        count = f"{len(branch.keys):,} × " if len(branch.keys) > 1 else ""
        status = f", {row.status}" if row.status not in (None, "container") else ""
        fitted = [self._exponents[key] for key in branch.keys if key in self._exponents]
        exponent = sum(fitted) / len(fitted) if fitted else None
        cells = self.cells(row, exponent)
        if row.total_s is None:
            cells = {"params": cells["params"]}
        return Line(
            name=branch.name,
            detail=f"{count}{row.type or ''}{status}",
            cells=cells,
            bar=self._bar(row),
            children=children,
            is_open=branch.is_open,
            is_muted=row.total_s is None,
            full_name=row.name if len(branch.keys) == 1 else branch.name,
        )

    def tree(self, height: int) -> Tree:
        lines = [self._line(branch) for branch in folding.fold(self._tree, height)]
        filled: set[str] = set()
        todo = list(lines)
        while todo:
            line = todo.pop()
            filled.update(
                n for n, (text, _) in line.cells.items() if text not in ("", units.UNKNOWN)
            )
            todo += line.children
        return Tree([name for name in self.cells(Row(kind="module")) if name in filled], lines)
