"""What is said of shared kernels and of compiling's payoff, on hand-built results."""

import pytest
import torch

import nbtime
from nbtime.analysis import payoff
from nbtime.notes import Code, Note
from nbtime.results.graph_breaks import GraphBreak
from nbtime.results.sweep import Sweep, SweepCell
from nbtime.results.timing import Timing
from nbtime.results.tree import ModuleTree, Row
from tests.capture.wording import flat
from tests.zoo import MS, cost


def tree(times, shared=(), **fields):
    def row(path, ms, kind="module", **more):
        if ms is None:
            return Row(kind=kind, model="model", path=path, parent="", status="fused")
        own = {"self_s": ms * MS, "total_s": ms * MS, "self_samples": [ms * MS] * 9}
        return Row(kind=kind, model="model", path=path, parent="", **own, **more)

    rows = [row(path, ms) for path, ms in times.items()]
    for paths, ms in shared:
        owners = [f"model.{path}" for path in paths]
        rows.append(row(f"({' + '.join(paths)})", ms, "shared", owners=owners))
    total = sum(one.total_s or 0 for one in rows)
    root = Row(kind="module", model="model", path="", total_s=total, status="container")
    return ModuleTree(rows=[root, *rows], runs=9, **fields)


EAGER = tree({"a": 10, "b": 50, "c": 10, "d": 10, "e": 10, "f": 10})
COMPILED = tree(
    {"a": 2, "b": 2, "c": None, "d": 10, "e": 10, "f": 10},
    [("abc", 9), ("bc", 1)],
    graph_breaks=[GraphBreak(file="In[2]", line=3, code="print(x)", reason="It prints")],
)


@pytest.mark.parametrize("is_reversed", [False, True])
def test_a_module_is_faster_only_if_it_would_be_with_all_that_it_shares(is_reversed):
    change = nbtime.compare(*[EAGER, COMPILED][:: -1 if is_reversed else 1])
    found = {
        row.key["path"]: (row.verdict, round((row.before_shared_s or row.after_shared_s or 0) / MS))
        for row in change.rows
    }
    assert [found[path] for path in ("a", "b", "c", "d", "(b + c)")] == [
        ("unclear", 9),
        ("slower" if is_reversed else "faster", 10),
        ("unclear", 10),
        ("same", 0),
        ("removed" if is_reversed else "added", 0),
    ]
    assert Code.SHARED_KERNELS in [note.code for note in change.notes]
    assert f"shared {'before' if is_reversed else 'after'}" in repr(change)


def test_a_comparison_with_one_compiled_row_says_why_modules_are_gone():
    closed = tree({}, notes=[Note(Code.COMPILED_ROW, "")])
    assert any("show as removed" in note for note in nbtime.compare(EAGER, closed).notes)


def test_owners_and_breaks_are_shown_and_stored(tmp_path):
    COMPILED.save(tmp_path / "tree.json")
    loaded = nbtime.load(tmp_path / "tree.json")
    assert (loaded.rows, loaded.graph_breaks) == (COMPILED.rows, COMPILED.graph_breaks)
    for words in ("fused, plus 10.0 ms shared", "2 shared kernels", "(a + b + c)", "In[2]:3"):
        assert words in repr(loaded)


def sweep(*points):
    """Each point is the eager and the compiled variant's milliseconds and compile seconds."""
    cells = [
        SweepCell(point={"n": n}, variant=name, timing=Timing(samples=samples, compile_s=seconds))
        for n, point in enumerate(points)
        for name, (ms, seconds) in zip(("eager", "fast"), point, strict=True)
        for samples in [[time * MS for time in (ms if isinstance(ms, list) else [ms] * 8)]]
    ]
    return Sweep(axes={"n": list(range(len(points)))}, variants=["eager", "fast"], cells=cells)


@pytest.mark.parametrize(
    "eager, fast, brief, words",
    [
        (
            (10, None),
            (6, 5.0),
            "1,200 calls",
            "adds 5.00 s once, and saves 4.00 ms per call",
        ),
        ((10, 4.0), (6, 5.0), "250 calls", "adds 1.00 s once"),
        ((10, None), (12, 5.0), "never", "it is slower than eager"),
        ((10, None), (10, 5.0), "never", "it is no faster than eager"),
        ((10, None), ([6, 12] * 4, 5.0), "unclear", "is unclear"),
        ((10, None), (6, 0.0), "unclear", "the time that compiling took is unknown"),
    ],
)
def test_when_compiling_pays(eager, fast, brief, words):
    result = sweep((eager, fast))
    assert list(map(payoff.briefly, payoff.payoffs(result))) == [brief]
    assert words in flat(result)


def test_a_size_that_compiles_nothing_pays_for_the_code_that_it_runs():
    result = sweep(*(((ms, None), (1, s)) for ms, s in [(2, 1.0), (3, 4.0), (5, 0.0), (5, 0.0)]))
    result.cells[-1].timing.notes.append(Note(Code.FELL_BACK, ""))
    assert [one.calls for one in payoff.payoffs(result)] == [1000, 2000, 1000]


def test_a_measured_sweep_says_it_of_compiled_variants_only(clock, compiler):
    def slow_backend(graph, inputs):
        cost(900)
        return graph.forward

    compiled, x = torch.compile(lambda x: x + 1, backend=slow_backend), torch.ones(1)
    variants = {"eager": lambda: cost(5), "fast": lambda: [cost(2), compiled(x)][0]}
    shown = repr(nbtime.sweep(variants | {"other": lambda: cost(1)}, repeat=7))
    assert "Compiling fast pays after about 300 calls:" in shown and shown.count("Compiling") == 1
