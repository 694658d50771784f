"""Lists in `where`, several kinds, the user's labels and scale, and what colours mean."""

import copy

import matplotlib
import pytest
import torch
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from pytest import approx
from torch import nn

import nbtime
from nbtime.analysis import gathering
from nbtime.notes import Code, code_of
from nbtime.render.plots import chart
from nbtime.render.views.blocks import BACKWARD, FORWARD, PALETTE
from tests import legibility, tables
from tests.zoo import Layer, cost

FACTORS = {"naive": 8, "fused": 2, "flash": 1}


def sweep(heads=(2, 4, 8), sizes=(1, 2, 4, 8, 16)):
    rows = [
        {"n": n, "heads": h, "variant": name, "median_s": k * n * h / 1e3}
        | {"total_peak_bytes": 1024 * k * n}
        for h in heads
        for n in sizes
        for name, k in FACTORS.items()
    ]
    return nbtime.Sweep.from_records(rows, "n")


def words(figure):
    return [" ".join(one.text.split()) for one in legibility.texts(figure)]


def styles(figure):
    legend = figure.axes[0].get_legend()
    return {
        text.get_text(): (line.get_color(), line.get_marker(), line._unscaled_dash_pattern)
        for text, line in zip(legend.get_texts(), legend.get_lines(), strict=True)
    }


@pytest.fixture
def part(tmp_path):
    def saved(result, **where):
        result.save(tmp_path / "part.json", where=where)
        return nbtime.load(tmp_path / "part.json")

    return saved


@pytest.mark.parametrize("variants", [["flash", "fused"], "flash"])
@pytest.mark.parametrize("result", [sweep(), nbtime.compare(sweep(), sweep())])
def test_a_variant_keeps_its_style_when_others_are_left_out(result, variants):
    whole = styles(result.plot(findings=False))
    figure = result.plot(where={"variant": variants}, findings=False)
    shown = styles(figure)
    assert "naive" not in shown and "flash" in shown and shown.items() <= whole.items()
    drawn = {line.get_color() for line in figure.axes[0].lines}
    assert whole["flash"][0] in drawn and whole["naive"][0] not in drawn


def test_bars_and_the_users_axes_keep_the_style_too():
    bars = tables.measured({}, list(FACTORS), [None]).plot(where={"variant": ["flash"]})
    assert to_hex(bars.axes[0].patches[0].get_facecolor()) == chart.SERIES_COLOURS[2]
    ax = Figure().subplots()
    sweep().plot(ax, where={"variant": "flash", "heads": [2, 4]})
    assert styles(ax.figure)["flash, heads=2"][0] == chart.SERIES_COLOURS[2]


def test_lists_choose_panels_and_sizes_in_the_sweeps_order():
    figure = sweep().plot(where={"heads": [8, 2], "n": range(1, 3)})
    assert [ax.get_title("left") for ax in figure.axes] == ["heads=2", "heads=8"]
    assert list(figure.axes[0].lines[0].get_xdata()) == [1, 2]


@pytest.mark.parametrize(
    "given, labels",
    [((2, 3), ["2×3"]), ([2, 3], [2, 3]), ([4, 5], ["4×5"]), ([(2, 3), (4, 5)], ["2×3", "4×5"])],
)
def test_a_tuple_is_one_value_where_the_axis_has_it(part, given, labels):
    shapes = tables.measured({"n": [1], "size": [2, 3, "2×3", "4×5"]}, ["a"], [None])
    assert part(shapes, size=given).axes["size"] == labels


def test_ratios_are_to_the_first_variant_shown_and_say_so(clock, part, tmp_path):
    variants = {name: lambda n, k=k: cost(k * n) for name, k in FACTORS.items()}
    measured = nbtime.sweep(variants, axes={"n": [1, 2]}, repeat=6)
    where = {"variant": ["fused", "flash"]}
    for result in (measured, nbtime.Sweep.from_records(measured.to_records(), "n")):
        before = copy.deepcopy(result)
        figure = result.plot(kind="ratio", where=where)
        assert list(figure.axes[0].lines[1].get_ydata()) == approx([0.5, 0.5])
        assert "time relative to fused (lower is faster)" in words(figure)
        assert [r["ratio"] for r in part(result, **where).to_records()] == [None, approx(0.5)] * 2
        result.save(tmp_path / "t.md", where=where)
        text = (tmp_path / "t.md").read_text("utf-8")
        assert "0.50×" in text and "naive" not in text and result == before


def test_notes_findings_and_operators_of_a_variant_go_with_it(clock, part):
    def odd(n):
        cost(n**2)
        return torch.ones(2) * (2 / (n - 8))

    def plain(n):
        cost(n)
        return torch.ones(2)

    variants = {"a": plain, "odd": odd, "c": plain}
    whole = nbtime.sweep(variants, axes={"n": [1, 2, 4, 8]}, repeat=2, ops=True)
    kept = part(whole, variant=["a", "c"])
    assert {Code.MISMATCH, Code.FAILED} <= set(map(code_of, whole.notes))
    assert not any("odd" in note for note in kept.notes)
    assert {finding.variant for finding in kept.findings} == {"a", "c"}
    assert {row.where["variant"] for row in kept.operators.rows} == {"a", "c"}
    rebased = part(whole, variant=["odd", "c"])
    assert sum("odd" in note for note in rebased.notes) >= 2
    assert whole.cells[2].timing.environment["same_value"]
    assert "same_value" not in rebased.cells[1].timing.environment


def test_noise_goes_with_its_variant(part):
    noisy = tables.measured({"n": [1]}, ["a", "b"], [None])
    noisy.cells[0].timing.samples = [1, 3, 2, 4, 1, 3, 2]
    noisy = part(noisy)
    assert [len(part(noisy, variant=name).notes) for name in "ab"] == [1, 0]


def test_a_slow_rank_goes_with_its_variant(part):
    by_rank = {rank: tables.measured({}, ["a", "b"], [None]) for rank in range(4)}
    by_rank[2].cells[1].timing.samples = [1 + step / 1000 for step in range(7)]
    job = gathering.join(by_rank)
    codes = [list(map(code_of, part(job, variant=name).notes)) for name in "ab"]
    assert codes == [[], [Code.STRAGGLER]]


def test_the_only_variant_left_is_named(part, tmp_path):
    trees = tables.tree_sweep()
    assert "b, heads=8" in words(trees.plot(where={"variant": "b", "heads": 8}))
    assert "b, n=2, heads=8" in words(
        trees.plot(kind="top", where={"variant": "b", "heads": 8, "n": 2})
    )
    sweep().save(tmp_path / "t.md", where={"variant": "flash", "heads": 2})
    assert (tmp_path / "t.md").read_text("utf-8").startswith("flash, heads=2\n")
    change = part(nbtime.compare(sweep(), sweep()), variant="flash", heads=[2, 4])
    assert len(change.rows) == len(change.before.cells) == len(change.after.cells) == 10


@pytest.mark.parametrize(
    "choices", [{}, {"where": {"heads": 2}}, {"size": (7, 3), "where": {"heads": [2, 4]}}]
)
def test_kinds_stand_side_by_side_under_one_legend(choices):
    figure = sweep().plot(kind=["time", "memory"], **choices)
    half = len(figure.axes) // 2
    times, memory = figure.axes[:half], figure.axes[half:]
    assert legibility.faults(legibility.texts(figure)) == []
    assert words(figure).count("naive") == 1
    assert max(ax.bbox.x1 for ax in times) < min(ax.bbox.x0 for ax in memory)
    assert [ax.bbox.y0 for ax in times] == approx([ax.bbox.y0 for ax in memory])
    assert times[0].get_ylim()[1] < 10 and memory[0].lines[0].get_ydata()[0] == 8192


def test_kinds_share_the_users_axes():
    ax = Figure((8, 3)).subplots()
    sweep().plot(ax, kind=["time", "ratio"], where={"heads": 2}, ylabel=["t", "r"])
    assert [inner.get_ylabel() for inner in ax.child_axes] == ["t", "r"]
    assert legibility.faults(legibility.texts(ax.figure)) == []


@pytest.mark.parametrize("result", [sweep(heads=[2]), tables.tree(2), tables.tree_sweep()])
def test_labels_are_the_users_own_text(result, tmp_path):
    labels = {"xlabel": r"$\oops$ in $", "ylabel": "$a_b$"}
    result.save(tmp_path / "r.svg", **labels)
    assert all(f">{text}<" in (tmp_path / "r.svg").read_text("utf-8") for text in labels.values())
    assert set(labels.values()) <= set(words(result.plot(Figure((9, 6)).subplots(), **labels)))


@pytest.mark.parametrize(
    "result, scale",
    [(sweep(), "linear"), (sweep([2], [4, 5]), "log"), (tables.tree_sweep(), "log")],
)
def test_a_scale_holds_for_both_axes(result, scale):
    if isinstance(result, nbtime.TreeSweep):
        result = copy.deepcopy(result)
        for cell in result.cells:
            cell.tree.rows = cell.tree.rows[1:]
    ax = result.plot(scale=scale).axes[0]
    assert (ax.get_xscale(), ax.get_yscale()) == (scale, scale)


@pytest.mark.parametrize(
    "suffix, arguments, cause",
    [
        ("png", {"where": {"variant": ["naive", "x"]}}, "variant has no value 'x'; it has naive"),
        ("png", {"where": {"heads": []}}, "the list for heads is empty"),
        ("png", {"where": {"variant": "flash"}, "kind": "ratio"}, "needs two variants"),
        ("png", {"kind": []}, "kind must be"),
        ("png", {"kind": ["time", "pie"]}, "not 'pie'"),
        ("png", {"kind": ["time", "memory"], "size": (2, 9)}, "a width of 3 inches"),
        ("png", {"scale": "symlog"}, "scale must be"),
        ("png", {"xlabel": 3}, "xlabel must be text"),
        ("png", {"ylabel": ["a", "b"]}, "at most one for each kind"),
        ("json", {"scale": "log"}, "scale is for figures"),
        ("html", {"kind": ["time", "memory"]}, "list of kinds is for figures"),
    ],
)
def test_what_cannot_be_drawn_is_refused(suffix, arguments, cause, tmp_path):
    with pytest.raises(nbtime.UsageError, match=cause):
        sweep().save(tmp_path / f"r.{suffix}", **arguments)


def test_a_log_scale_is_refused_where_it_would_be_ignored():
    with pytest.raises(nbtime.UsageError, match="always on a linear scale"):
        tables.tree(1).plot(scale="log")
    with pytest.raises(nbtime.UsageError, match="cannot show 0"):
        sweep(sizes=[0, 1]).plot(scale="log")


def test_a_label_has_no_marker_that_could_pass_for_a_point():
    ax = sweep(heads=[2]).plot().axes[0]
    assert "time ~ n" in words(ax.figure)
    marked = [line for line in ax.lines if line.get_marker()]
    assert [len(line.get_xdata()) for line in marked] == [5, 5, 5]


def test_forward_and_backward_keep_their_colours_and_no_variant_has_them(clock):
    assert not set(chart.SERIES_COLOURS) & set(PALETTE)
    model = nn.Sequential(Layer(2, 3))
    tree = nbtime.profile(lambda: model(torch.ones(1)), backward=True, repeat=2)
    with matplotlib.rc_context({"axes.prop_cycle": matplotlib.cycler(color=["red", "lime"])}):
        bars = tree.plot(kind="top").axes[0].patches[:2]
    assert [to_hex(bar.get_facecolor()) for bar in bars] == [FORWARD, BACKWARD]
