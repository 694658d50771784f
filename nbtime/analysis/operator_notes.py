"""Notes on an operator table's FLOP counts and ceilings."""

from collections.abc import Iterator

from nbtime import units
from nbtime.analysis import kernel_names
from nbtime.notes import Code, Note, code_of
from nbtime.results.operators import Operator, OpTable, totals
from nbtime.results.tree import ModuleTree


def add_to(table: OpTable) -> None:
    """Adds the notes to the table, replacing earlier ones, since a sweep's table grows."""
    others = [n for n in table.notes if code_of(n) not in (Code.PARTIAL_FLOPS, Code.ROOFLINE)]
    table.notes = [*others, *_notes(table)]


def mark_partial_rows(tree: ModuleTree) -> None:
    """Flag each row of a tree that has uncounted arithmetic in it or under it."""
    operators = tree.operators.rows if tree.operators else []
    partial = {operator.row_key for operator in operators if operator.flops_partial}
    for row in reversed(tree.rows):
        row.flops_partial = row.key in partial
        if row.flops_partial and row.parent_key:
            partial.add(row.parent_key)


def _names(rows: list[Operator]) -> str:
    by_name = totals(rows, lambda row: kernel_names.short(row.op))
    return units.listing([units.clip(kernel_names.short(t.rows[0].op), 40) for t in by_name])


def _notes(table: OpTable) -> Iterator[Note]:
    if partial := [row for row in table.rows if row.flops_partial]:
        yield Note(
            Code.PARTIAL_FLOPS,
            f"The FLOPs of {_names(partial)} cannot be counted, so the totals marked ≥ leave them "
            "out.",
        )
    if above := [row for row in table.rows if (row.efficiency or 0.0) > 1]:
        bounds = {row.bound for row in above}
        causes = {
            "memory": "the data was in a cache",
            "compute": "the kernel skips work or is faster than a plain matmul",
        }
        why = ", or ".join(cause for bound, cause in causes.items() if bound in bounds)
        yield Note(
            Code.ROOFLINE,
            f"Rows marked * ran faster than this machine's measured peak, probably because {why}.",
        )
    if unmeasured := [row for row in table.rows if row.ceiling and row.floor_s is None]:
        yield Note(
            Code.ROOFLINE,
            f"This machine's peak could not be measured for {_names(unmeasured)}: there was too "
            "little memory, or matmul does not support the dtype.",
        )
