"""The view of a comparison."""

from nbtime import units
from nbtime.notes import Code, code_of
from nbtime.render.views import blocks
from nbtime.render.views.blocks import Table, View
from nbtime.render.views.operators import operators_fold
from nbtime.render.views.parts import breaks_table, profiler_parts
from nbtime.results.base import Record
from nbtime.results.columns import CHANGE
from nbtime.results.comparison import (
    WHOLE,
    Change,
    Comparison,
    change_name,
    margin_text,
    seconds_per_run,
)
from nbtime.results.tree import ModuleTree

MAX_CHANGES = 15
_OF_COMPILED_CODE = (Code.COMPILED_AGAIN, Code.NOT_INSTRUMENTED, Code.BETWEEN_GRAPHS)


def module_columns(change: Change) -> Record:
    """What people are shown of a module's change, beyond its record."""
    was = f" (was {change.before_type})" if change.before_type else ""
    return {
        "module": change_name(change),
        "type": f"{change.key.get('type') or ''}{was}",
        "shared_before_s": change.before_shared_s,
        "shared_after_s": change.after_shared_s,
    }


def comparison_table(comparison: Comparison, limit: int | None = None) -> Table:
    is_tree = isinstance(comparison.after, ModuleTree)
    names, rows = [column.name for column in CHANGE.viewed()], []
    for change in comparison.rows:
        values = vars(change) | (
            module_columns(change) if is_tree else {"code": change_name(change)}
        )
        rows.append({name: values.get(name) for name in names})
    table = blocks.table(CHANGE, rows, limit=limit)
    table.minor = None if any(change.before_type for change in comparison.rows) else "type"
    return table


def comparison_view(comparison: Comparison) -> View:
    verdicts = [change.verdict for change in comparison.rows]
    order = ("slower", "faster", "added", "removed", "same", "unclear")
    facts = blocks.conditions(comparison)
    before, after, limit = comparison.before, comparison.after, None
    if isinstance(before, ModuleTree) and isinstance(after, ModuleTree):
        if not any(change.key.get("kind") == WHOLE for change in comparison.rows):
            totals = map(seconds_per_run, (before, after))
            facts.append(" → ".join(map(units.seconds, totals)))
        limit = MAX_CHANGES
    if comparison.margin is not None:
        facts.append(f"margin {margin_text(comparison.margin)}")
    facts.append(", ".join(f"{verdicts.count(v):,} {v}" for v in order if v in verdicts))
    shown = View("Before and after", facts, [comparison_table(comparison, limit)], comparison.notes)
    if isinstance(after, ModuleTree):
        shown.blocks += [breaks_table(after.graph_breaks)] if after.graph_breaks else []
        shown.blocks += [operators_fold(after.operators)] if after.operators else []
        shown.blocks += profiler_parts(after)
        shown.notes = [*shown.notes, *(n for n in after.notes if code_of(n) in _OF_COMPILED_CODE)]
    return shown
