"""Kernels that several modules share, and the rows whose totals leave them out."""

from collections import defaultdict
from collections.abc import Iterable

from nbtime.results.tree import ModuleTree, Row, RowKey


class Sharing:
    def __init__(self, tree: ModuleTree) -> None:
        self._rows = {row.key: row for row in tree.rows}
        by_name = {row.name: row for row in reversed(tree.rows)}
        #: For each row, the shared rows elsewhere that do work of it or of a row under it.
        self._kernels: dict[RowKey, set[RowKey]] = defaultdict(set)
        for shared in tree.rows:
            for name in shared.owners:
                row: Row | None = by_name.get(name)
                while row and row.key != shared.parent_key:
                    self._kernels[row.key].add(shared.key)
                    row = self._rows[row.parent_key] if row.parent_key else None

    def seconds(self, keys: Iterable[RowKey]) -> float:
        """The whole time of the kernels that these rows have a part in, beyond their totals."""
        kernels = {kernel for key in keys for kernel in self._kernels.get(key, ())}
        return sum(self._rows[kernel].total_s or 0.0 for kernel in kernels)
