"""Trees with very many rows, made by hand."""

from nbtime.results.tree import ModuleTree, Row


def row(path, seconds, self_s=None, kind="Linear", **columns):
    parent = path.rpartition(".")[0] if path else None
    own = seconds if self_s is None else self_s
    times = {"total_s": seconds, "forward_s": seconds, "self_s": own, "forward_self_s": own}
    return Row(kind="module", model="m", path=path, parent=parent, type=kind, **times, **columns)


def two_levels(outer, inner, name="{}".format):
    rows = []
    for i in range(outer):
        leaves = [row(f"{name(i)}.{name(j)}", 1e-3 + 1e-8 * j) for j in range(inner)]
        rows += [row(name(i), sum(leaf.total_s for leaf in leaves), 0.0, "Block"), *leaves]
    total = sum(one.self_s for one in rows)
    return ModuleTree(rows=[row("", total, 0.0, "Net"), *rows], runs=1)
