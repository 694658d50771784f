"""Results with round figures, for the tests of tables and reports."""

import itertools

import pytest

import nbtime
from nbtime.capture.core import session
from nbtime.results import grid
from nbtime.results.sweep import SweepCell
from nbtime.results.tree import Row
from nbtime.results.tree_sweep import TreeCell
from tests import samples, zoo


def sweep(variants="ab", heads=(4, 8), sizes=(1, 2, 4, 8)):
    """The first variant takes `heads * n` ms. The last fails at n=8, heads=8."""
    rows = []
    for count, n, (index, name) in itertools.product(heads, sizes, enumerate(variants)):
        seconds = count * n * (2 * n if index else 1) / 1000
        row = {"n": n, "heads": count, "variant": name, "median_s": seconds}
        row["iqr_s"] = seconds / 100
        if (n, count, name) == (8, 8, variants[-1]):
            row.update(median_s=None, iqr_s=None, error="out of memory")
        rows.append(row)
    return nbtime.Sweep.from_records(rows, "n")


def measured(axes, variants, errors):
    """A sweep with samples, whose cells take the errors in turn."""
    places = itertools.product(grid.points(axes), variants)
    cells = []
    for number, ((point, name), error) in enumerate(zip(places, itertools.cycle(errors)), 1):
        samples = [number * (1 + step / 37) / 1000 for step in range(7)]
        timing = None if error else nbtime.Timing(samples=samples, variant=name)
        cells.append(SweepCell(point=point, variant=name, timing=timing, error=error))
    return nbtime.Sweep(axes=axes, variants=variants, cells=cells)


def tree(blocks, model="net", ms=1):
    def row(path, parent, kind, total, own):
        times = {"total_s": total * ms / 1000, "self_s": own * ms / 1000}
        return Row(kind="module", model=model, path=path, parent=parent, type=kind, **times)

    rows = [row("", None, "Net", blocks, 0)]
    for name in (f"block{number}" for number in range(blocks)):
        rows.append(row(name, "", "TransformerEncoderLayer", 1, 0.25))
        inner = f"{name}.self_attention.output_projection"
        rows.append(row(inner, name, "NonDynamicallyQuantizableLinear", 0.75, 0.75))
    return nbtime.ModuleTree(rows=rows, runs=1)


def tree_sweep():
    """Each slice's model has a name of its own."""
    axes = {"n": [1, 2, 4], "heads": [4, 8]}
    cells = [
        TreeCell(point=p, variant=name, tree=tree(1, f"net{p['heads']}", p["n"] * p["heads"] * k))
        for p in grid.points(axes)
        for name, k in (("a", 1), ("b", 2))
    ]
    return nbtime.TreeSweep(axes=axes, variants=["a", "b"], cells=cells)


def every_kind(name):
    with pytest.MonkeyPatch.context() as patch:
        clock = zoo.FakeClock()
        patch.setattr(session, "clock", clock)
        patch.setattr(zoo, "spend", clock.advance)
        return samples.results(name)
