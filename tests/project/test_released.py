"""Every function, keyword, flag, attribute and column of release 0.1.0, in use.

The names are written out on purpose. Add to this file; a line that has to change is a break.
"""

import inspect

import pytest
import torch
from matplotlib.figure import Figure
from pytest import approx
from torch import nn

import nbtime
from tests.zoo import MS, Branches, Layer, cost

pytestmark = pytest.mark.usefixtures("clock")
X = torch.ones(2)

TIMING_COLUMNS = (
    "variant median_s iqr_s min_s max_s runs device shape dtype error ratio ratio_low ratio_high "
    "verdict first_call_s device_s peak_bytes items_per_s flops_per_s bytes_per_s"
)
TREE_COLUMNS = (
    "kind model path parent type calls forward_s forward_self_s backward_s backward_self_s total_s "
    "self_s iqr_s share host_s first_call_s later_call_s parameters output status per_sample_s "
    "flops flops_per_s allocated_bytes kept_bytes"
)
OPERATOR_COLUMNS = (
    "op shapes strides dtype axis inplace model module phase calls time_s flops flops_per_s"
)
LOG_COLUMNS = (
    "id status shape stride dtype device type numel nbytes references timestamp op model module "
    "phase stack holder"
)
SHARED = {"repeat": None, "each": None, "budget": 1.0, "max_call": 5.0, "once": False}
SHARED |= {"device": None, "threads": None, "ops": False, "memory": False, "save": None}
TIMED = SHARED | {"number": None, "cold": False, "items": None, "flops": None, "bytes": None}
GRID = {"axes": None, "setup": None, "static": False}
TRACED = {"backward": False, "samples": None, "depth": None, "vs": None}


def assert_columns(result, names):
    assert set(names.split()) - set(result.to_records()[0]) == set()
    assert set(names.split()) - set(result.to_dataframe().columns) == set()


@pytest.mark.parametrize(
    "function, leading, defaults",
    [
        (nbtime.measure, "fn", TIMED),
        (nbtime.sweep, "variants", TIMED | GRID),
        (nbtime.profile, "fn", SHARED | GRID | TRACED),
        (nbtime.operators, "fn", {}),
        (nbtime.decorate, "model methods", {"methods": ()}),
        (nbtime.tree, "model samples", {"samples": None}),
        (nbtime.reset, "model", {}),
        (nbtime.undecorate, "model", {}),
        (nbtime.compare, "before after", {}),
        (nbtime.report, "results path title", {"title": "Timing report"}),
        (nbtime.load, "path", {}),
        (nbtime.Sweep.from_records, "rows x", {}),
        (nbtime.Timing.plot, "self ax", {"ax": None, "kind": None}),
        (nbtime.Timing.save, "self path", {"caption": True, "kind": None}),
    ],
)
def test_names_order_and_defaults_of_arguments(function, leading, defaults):
    parameters = inspect.signature(function).parameters
    assert list(parameters)[: len(leading.split())] == leading.split()
    assert {name: parameters[name].default for name in defaults} == defaults


def test_measure(tmp_path):
    timing = nbtime.measure(
        fn=lambda: cost(4) or X + X, number=2, repeat=3, each=lambda: cost(9), budget=2, max_call=9,
        once=False, device="cpu", threads=1, cold=True, items=4, flops=8, bytes=12, ops=True,
        memory=True, save=tmp_path / "t.json",
    )  # fmt: skip
    assert isinstance(timing, nbtime.Timing) and nbtime.load(tmp_path / "t.json") == timing
    times = [timing.median, timing.min, timing.max, timing.mean, timing.first_call, *timing.samples]
    assert times == approx([4 * MS] * 8)
    assert (timing.iqr, timing.stdev) == approx((0, 0), abs=1e-8)
    assert (timing.number, timing.device, timing.device_time) == (2, "cpu", None)
    assert (timing.notes, timing.environment["threads"]) == ([], 1) and "X + X" in timing.source
    assert_columns(timing, TIMING_COLUMNS)
    assert_columns(timing.operators, OPERATOR_COLUMNS)
    assert_columns(timing.allocations, LOG_COLUMNS)
    assert nbtime.timeit(lambda a, b: cost(a + b), 1, b=2) == approx(3 * MS)


def test_sweep(tmp_path):
    sweep = nbtime.sweep(
        variants={"a": lambda x: cost(len(x)) or -x, "b": lambda x: cost(len(x) ** 2 / 3) or -x},
        axes={"n": [2, 4, 8], "k": ["only"]}, setup=lambda n, k: torch.ones(n), number=1, repeat=6,
        each=lambda x: cost(9), budget=2, max_call=9, once=False, device=torch.device("cpu"),
        threads=[1], cold=False, items=lambda n, k: n, flops=2, bytes=3, ops=True, memory=True,
        static=True, save=[tmp_path / "s.csv", str(tmp_path / "s.json")],
    )  # fmt: skip
    assert isinstance(sweep, nbtime.Sweep) and nbtime.load(tmp_path / "s.json") == sweep
    assert (sweep.axes, sweep.variants) == ({"n": [2, 4, 8], "k": ["only"]}, ["a", "b"])
    assert [
        (f.kind, f.variant, f.other, f.between, round(f.value), f.where) for f in sweep.findings
    ] == [
        ("slope", "a", None, (2, 8), 1, {"k": "only"}),
        ("slope", "b", None, (2, 8), 2, {"k": "only"}),
        ("crossover", "a", "b", (2, 4), 3, {"k": "only"}),
    ]
    assert_columns(sweep, f"n k {TIMING_COLUMNS}")
    assert_columns(sweep.operators, f"n k variant {OPERATOR_COLUMNS}")
    assert sweep.allocations.peak_bytes == 32
    for kind in ("time", "throughput", "ratio", "memory"):
        assert sweep.plot(kind=kind).axes[0].has_data()
    again = nbtime.Sweep.from_records(rows=sweep.to_records(), x="n")
    assert [r["median_s"] for r in again.to_records()] == [
        r["median_s"] for r in sweep.to_records()
    ]
    assert_columns(nbtime.compare(before=sweep, after=sweep), "n k variant before_s after_s ratio")


def test_profile(tmp_path):
    model = nn.Sequential(Layer(2, 3))
    options = {"backward": True, "repeat": 3, "each": lambda: cost(9), "budget": 2, "max_call": 9}
    options |= {"once": False, "device": "cpu", "threads": 1, "ops": True, "memory": True}
    options |= {"samples": 5, "depth": 1}
    tree = nbtime.profile(fn=lambda: model(X), save=tmp_path / "t.json", **options)
    assert isinstance(tree, nbtime.ModuleTree) and nbtime.load(tmp_path / "t.json") == tree
    assert (tree.total_s, tree.untraced_s, tree.first_call) == approx([5 * MS] * 3, rel=1e-4)
    assert tree.runs in (2, 3) and tree.device == "cpu"
    assert_columns(tree, TREE_COLUMNS)
    for kind in ("icicle", "top"):
        assert tree.plot(ax=Figure().add_subplot(), kind=kind).axes[0].has_data()

    change = nbtime.profile(lambda: model(X), vs=tree, **options)
    assert isinstance(change, nbtime.Comparison) and change.before is tree
    assert change.after.total_s == approx(tree.total_s, rel=1e-4)
    assert_columns(change, "kind model path parent type before_s after_s ratio verdict")
    assert_columns(change, "self_change_s")

    trees = nbtime.profile(model, axes={"n": [1]}, setup=torch_ones, static=True, **options)
    assert isinstance(trees, nbtime.TreeSweep) and trees.operators and trees.allocations
    assert_columns(trees, f"n variant exponent error {TREE_COLUMNS}")


def torch_ones(n):
    return torch.ones(n)


def test_decorating():
    model = nbtime.decorate(model=Branches(), methods=["generate"])
    model.generate(X, steps=1)
    assert nbtime.tree(model=model, samples=2).total_s == approx(18 * MS, rel=1e-4)
    nbtime.reset(model=model)
    assert nbtime.tree(model).runs == 0 and nbtime.undecorate(model=model) is model
    with pytest.raises(nbtime.UsageError) as refusal:
        nbtime.tree(model)
    assert isinstance(refusal.value, ValueError)

    @nbtime.decorate(methods=["generate"])
    class Timed(Branches):
        pass

    assert "method" in [record["kind"] for record in nbtime.tree(Timed()).to_records()]


def test_looking_inside_and_exporting(tmp_path):
    table = nbtime.operators(fn=lambda: X + X)
    with nbtime.allocations() as log:
        kept = X + X
    assert isinstance(table, nbtime.OpTable) and isinstance(log, nbtime.AllocationLog)
    assert (log.peak_bytes, log.total_bytes, log.alive_bytes) == (kept.nbytes,) * 3
    assert [record["holder"] for record in log.alive()] == ["kept"]
    suffixes = {".png", ".svg", ".pdf", ".csv", ".md", ".tex", ".html", ".json"}
    for suffix in suffixes:
        table.save(path=tmp_path / f"t{suffix}", caption=False, kind=None)
    assert {path.suffix for path in tmp_path.iterdir()} == suffixes
    title = f"A title for {nbtime.__version__}"
    nbtime.report(results={"Heading": log}, path=tmp_path / "r.html", title=title)
    assert title in (tmp_path / "r.html").read_text("utf-8")


def test_the_flags_of_optime(notebook, tmp_path):
    run = notebook.run(
        "%%optime n=2..4 k=1..2:1 how=['x'] -v s -o -q -n 2 -r 3 --budget 2 --max-call 9 "
        "--device cpu --threads 1,2 --static --ops --memory --cold --items n --flops 2*n --bytes 3 "
        f"--save {tmp_path}/s.json\nx = torch.ones(n)\n# optime-each\ncost(9)\n"
        "# optime: a\ncost(n)\n# optime:\ncost(k) or -x"
    )
    assert run.value is notebook.names["s"] is nbtime.last() and run.outputs == []
    assert run.value == nbtime.load(tmp_path / "s.json")
    assert_columns(run.value, f"n k how threads {TIMING_COLUMNS}")
    record = run.value.to_records()[0]
    assert (record["runs"], record["flops_per_s"]) == (3, approx(2000))
    assert len(notebook.result("%%optime n=[5, 6] --live\ncost(n)").to_records()) == 1
    notebook.run("%optime --once kept = 1")
    assert notebook.names["kept"] == 1


def test_the_flags_of_modeltree(notebook, tmp_path):
    notebook.run("model, x = nn.Sequential(Layer(2, 3)), torch.ones(2)")
    run = notebook.run(
        "%modeltree -v t -o -q -r 3 --budget 2 --max-call 9 --device cpu --threads 1 --static "
        f"--ops --memory --backward --samples 5 --depth 1 --save {tmp_path}/t.json model(x)"
    )
    assert run.value is notebook.names["t"] and run.value == nbtime.load(tmp_path / "t.json")
    assert_columns(run.value, TREE_COLUMNS)
    assert notebook.result("%%modeltree --once --vs t\nmodel(x)").before is run.value
    notebook.run("nbtime.decorate(model)(x)")
    assert [notebook.result("%modeltree --reset model").runs for _ in range(2)] == [1, 0]
