"""What figures show. test_figures_legible.py checks that it can be read."""

import io
import itertools
from xml.etree import ElementTree

import matplotlib
import pypdf
import pytest
import torch
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from PIL import Image
from pytest import approx
from torch import nn

import nbtime
from nbtime.render.plots import figures, screen
from nbtime.render.views.blocks import Selection
from nbtime.results.tree import Row
from tests import legibility, tables
from tests.zoo import Layer, cost

SIZES = [1, 2, 4, 8, 16, 32, 64, 128]


def sweep(time=lambda n, k, power: k * n**power * 1e-3, slices=(1, 2, 3), sizes=SIZES):
    rows = [
        {"n": n, "k": k, "variant": variant, "median_s": time(n, k, power)}
        for (power, variant), k, n in itertools.product([(1, "a"), (2, "b")], slices, sizes)
    ]
    return nbtime.Sweep.from_records(rows, x="n")


def words(figure):
    return [one.text for one in legibility.texts(figure)]


def titles(figure):
    return [ax.get_title("left") for ax in figure.axes]


def test_slices_are_panels_with_shared_scales_and_one_legend():
    figure = sweep().plot()
    assert titles(figure) == ["k=1", "k=2", "k=3"]
    assert len({(ax.get_xlim(), ax.get_ylim()) for ax in figure.axes}) == 1
    assert [ax.lines[0].get_ydata()[0] for ax in figure.axes] == approx([1e-3, 2e-3, 3e-3])
    assert words(figure).count("a") == 1
    styles = {
        (line.get_marker(), line.is_dashed()) for line in figure.axes[0].get_legend().get_lines()
    }
    assert {("o", False), ("s", True)} <= styles


def test_a_chosen_slice_is_named_even_without_a_caption(tmp_path):
    sweep().save(tmp_path / "r.svg", where={"k": 2}, caption=False)
    texts = [e.text for e in ElementTree.parse(tmp_path / "r.svg").iterfind(".//{*}text")]
    assert [text for text in texts if text.startswith("k=")] == ["k=2"]
    assert titles(figures.make(sweep(), Selection({"k": 3}))) == ["k=3"]


def test_too_many_slices_are_refused_with_the_way_out(tmp_path):
    many = sweep(slices=range(1, figures.MAX_PANELS + 2), sizes=[1, 2])
    with pytest.raises(nbtime.UsageError, match=r"49 panels.* 48.*where=\{'k': 1\}"):
        many.save(tmp_path / "r.png")
    assert titles(many.plot(where={"k": 49})) == ["k=49"]


def test_a_size_that_is_too_small_is_refused_with_one_that_works():
    with pytest.raises(nbtime.UsageError, match="where=") as refusal:
        sweep().plot(size=(2, 1.5))
    width, height = str(refusal.value).split("size=(")[1].split(")")[0].split(",")
    assert len(sweep().plot(size=(float(width), float(height))).axes) == 3


def test_a_file_has_exactly_the_size_asked_for(tmp_path):
    with matplotlib.rc_context({"savefig.bbox": "tight", "figure.autolayout": True}):
        for suffix in ("png", "pdf"):
            sweep().save(tmp_path / f"r.{suffix}", size=(3.3, 2.5), where={"k": 1})
    assert Image.open(tmp_path / "r.png").size == (990, 750)
    page = pypdf.PdfReader(tmp_path / "r.pdf").pages[0].mediabox
    assert (page.width, page.height) == approx((3.3 * 72, 2.5 * 72))


def test_exponents_are_raised_and_findings_can_be_left_out():
    cliffs = sweep(lambda n, k, power: n**power * (9 if n > 2 else 1), slices=[1])
    drawn = legibility.texts(cliffs.plot())
    base, power = next(pair for pair in itertools.pairwise(drawn) if pair[1].text == "2.00")
    assert base.text == "time ~ n" and power.points < base.points
    assert power.box.x0 >= base.box.x1 and power.box.y0 > base.box.y0 + base.box.height / 4
    assert {"jumps 18.0×", "jumps 36.0×"} <= {one.text for one in drawn}
    plain = cliffs.plot(findings=False)
    assert len(plain.axes[0].lines) == 2
    assert not any("jumps" in text or "grow" in text or text == "2.00" for text in words(plain))


def test_a_unit_holds_for_every_time():
    times = [text for text in words(sweep(slices=[1]).plot(unit="us")) if text[-1] == "s"]
    assert "1,000,000 µs" in times and all(text.endswith(" µs") for text in times)


def test_depth_adds_what_is_below_it_to_the_bars(clock):
    model = nn.Sequential(nn.Sequential(Layer(2), Layer(3)), Layer(4))
    tree = nbtime.profile(lambda: model(torch.ones(1)), repeat=2)
    assert words(tree.plot(kind="top", depth=1, unit="s")).count("0.00500 s") == 1
    assert "3.00 ms" in words(tree.plot(kind="top"))
    assert [len(tree.plot(depth=depth).axes[0].patches) for depth in (1, 2)] == [3 * 3, 3 * 5]


def test_a_short_figure_has_fewer_bars_and_says_so(clock):
    model = nn.Sequential(*(Layer(1 + i) for i in range(12)))
    figure = nbtime.profile(lambda: model(torch.ones(1)), repeat=2).plot(kind="top", size=(3, 1.5))
    shown = len(figure.axes[0].get_yticks())
    assert shown < 12 and f"(largest {shown} of " in figure.axes[0].get_xlabel()


def test_the_users_axes_take_every_slice():
    few, many = Figure((10, 4)).subplots(1, 2)
    sweep(slices=[1, 2]).plot(few)
    assert {"a, k=1", "b, k=2"} <= {text.get_text() for text in few.get_legend().get_texts()}
    drawn = legibility.texts(sweep(slices=range(1, 7)).plot(many, findings=False))
    assert [ax.get_title("left") for ax in many.child_axes] == [f"k={k}" for k in range(1, 7)]
    assert legibility.faults(drawn) == []
    assert all(many.bbox.padded(1).contains(*ax.bbox.p1) for ax in many.child_axes)
    with pytest.raises(nbtime.UsageError, match="size is for a new figure"):
        sweep().plot(few, size=(3, 3))


def test_fill_keeps_to_its_part_of_a_page():
    page = Figure((8, 10), layout=ConstrainedLayoutEngine(rect=(0.1, 0.5, 0.85, 0.3)))
    figures.fill(page, sweep(), Selection())
    corners = [corner / 100 for one in legibility.texts(page) for corner in one.box.corners()]
    assert all(0.8 <= x <= 7.6 and 5 <= y <= 8 for x, y in corners)


def test_the_memory_plot_shows_the_limit_and_a_prediction_as_such():
    rows = [
        {"n": n, "variant": "a", "median_s": 1, "total_peak_bytes": 1000 * n} for n in (1, 2, 4)
    ]
    fitted = nbtime.Sweep.from_records(rows, x="n")
    fitted.fit_bytes = 93_500
    figure = fitted.plot(kind="memory")
    assert {"n ≈ 93", "prediction", "the limit, 91.3 KiB"} <= set(words(figure))
    assert figure.axes[0].get_xlim()[1] > 93 and figure.axes[0].get_ylim()[1] > 93_500
    fitted.fit_bytes = 3500
    within = words(fitted.plot(kind="memory"))
    assert "n = 3" in within and "prediction" not in within


def test_a_tree_sweep_shows_the_fastest_growing_type_and_sums_the_rest(clock):
    def kind(name, ms):
        return type(name, (nn.Module,), {"forward": lambda self, x: cost(ms(len(x))) or x})()

    steady = [kind(f"Steady{i}", lambda n, i=i: 100 - i) for i in range(8)]
    model = nn.Sequential(*steady, kind("Cubic", lambda n: n**3 / 1000))
    trees = nbtime.profile(model, axes={"n": [1, 2, 4]}, setup=lambda n: torch.ones(n), repeat=2)
    figure = trees.plot()
    assert {"Cubic", "3.00", "Steady0"} <= set(words(figure))
    lines = [
        line for line in figure.axes[0].lines if line.get_marker() and len(line.get_ydata()) == 3
    ]
    assert len(lines) == 7 and sum(line.get_ydata() for line in lines) == approx([1, 1, 1])


def test_a_comparison_of_large_sweeps_has_every_slice():
    figure = nbtime.compare(sweep(), sweep(lambda n, k, power: k * k * n**power * 1e-3)).plot()
    assert titles(figure) == ["k=1", "k=2", "k=3"]
    assert [ax.lines[1].get_ydata()[0] for ax in figure.axes] == approx([1, 2, 3])


def test_a_screen_draws_only_what_differs_between_slices_and_leaves_nothing_behind():
    result, chosen = sweep(), Selection({"k": 2}, at=4)
    shown = screen.Screen(result)
    first = shown.drawing(Selection({"k": 1})).png
    with legibility.recording() as drawn:
        second = shown.drawing(chosen).png
    assert sorted(one.text for one in drawn) == ["1.00", "2.00", "time ~ n", "time ~ n"]
    assert second == screen.png(result, chosen) != first
    # The page marks the chosen size, so one picture serves them all.
    other = shown.drawing(Selection({"k": 2}, at=8))
    assert other.png == second and other.marks["4"] != other.marks["8"]
    assert Image.open(io.BytesIO(second)).width == 1120


def test_a_screen_notices_new_cells():
    result, chosen = sweep(), Selection({"k": 3})
    whole, last = screen.png(result, chosen), result.cells.pop()
    shown = screen.Screen(result)
    assert shown.drawing(chosen).png != whole
    result.cells.append(last)
    assert shown.drawing(chosen).png == whole


def test_a_screen_with_too_many_slices_says_what_it_leaves_out(monkeypatch):
    monkeypatch.setattr(screen, "MAX_PANELS", 2)
    with legibility.recording() as drawn:
        screen.png(sweep(), Selection())
    assert legibility.holds(drawn, "The first 2 of 3 panels") and legibility.faults(drawn) == []


def marks_above_the_scale(ax):
    """Each as its marker and colour."""
    legibility.texts(ax.figure)
    highest = ax.transData.transform((1, max(ax.get_yticks())))[1]
    marks = [line for line in ax.lines if line.get_linestyle() == "None"]
    assert all(m.get_transform().transform(m.get_xydata())[:, 1].min() > highest for m in marks)
    return [(mark.get_marker(), mark.get_color()) for mark in marks]


def test_a_failure_lies_above_the_scale_beside_its_variants_marker():
    ax = tables.sweep().plot(where={"heads": 8}, findings=False).axes[0]
    b = ax.get_legend().get_lines()[1]
    assert marks_above_the_scale(ax) == [(b.get_marker(), b.get_color()), ("x", b.get_color())]


def test_a_failed_tree_takes_no_types_colour():
    trees = tables.tree_sweep()
    trees.cells[0].tree, trees.cells[0].error = None, "too big"
    assert marks_above_the_scale(trees.plot().axes[0]) == [("x", "black")]


def test_a_flat_time_is_no_growth():
    trees = tables.tree_sweep()
    assert legibility.holds(legibility.texts(trees.plot()), "grows fastest")
    for cell in trees.cells:
        cell.tree = tables.tree(1, ms=cell.point["n"] ** 0.02)
    assert not legibility.holds(legibility.texts(trees.plot()), "grows fastest")


def test_the_legend_names_an_icicles_grey_box():
    tree = tables.tree(2)
    tree.rows.append(Row(kind="outside", total_s=1e-4, self_s=1e-4))
    assert "outside modules" in words(tree.plot())


def nested(inner_ms, n=1):
    model = nn.Sequential(nn.Sequential(Layer(inner_ms * n)), Layer(2))
    return lambda: model(torch.ones(1))


def test_small_axes_of_the_users_get_fewer_bars_and_keep_what_they_held(clock):
    model = nn.Sequential(*(Layer(1 + i) for i in range(20)))
    tree = nbtime.profile(lambda: model(torch.ones(1)))
    ax = Figure((3.3, 1.8)).subplots()
    theirs = ax.axvline(0.001)
    tree.plot(ax=ax, kind="top")
    assert f"(largest {len(ax.get_yticks())} of" in ax.get_xlabel().replace("\n", " ")
    assert 3 <= len(ax.get_yticks()) < 12 and list(ax.lines) == [theirs]


def test_a_change_below_the_depth_goes_to_the_module_at_it(clock):
    change = nbtime.compare(nbtime.profile(nested(1)), nbtime.profile(nested(10)))
    cut = change.plot(depth=1)
    assert cut.axes[0].get_yticklabels()[0].get_text() == "model.0"
    assert cut.axes[0].patches[0].get_width() == approx(0.009)
    assert [w for w in words(cut) if w.endswith(" slower")] == ["+9.00 ms slower"]
    assert sum("(total slower)" in w for w in words(change.plot())) == 2


def test_a_tree_sweep_draws_the_types_at_a_depth(clock):
    trees = nbtime.profile(lambda run: run(), axes={"n": [1, 3]}, setup=lambda n: nested(2, n))
    ax = trees.plot(depth=1).axes[0]
    assert [text.get_text() for text in ax.get_legend().get_texts()][:2] == ["Sequential", "Layer"]
    assert list(ax.lines[0].get_ydata()) == approx([0.5, 0.75])


def test_unclear_points_of_a_comparison_are_open():
    change = nbtime.compare(sweep(slices=[1]), sweep(lambda n, k, power: n**power * 3e-3, [1]))
    assert {row.verdict for row in change.rows} == {"unclear"}
    figure = change.plot()
    hollow = [line for line in figure.axes[0].lines if line.get_markerfacecolor() == "white"]
    assert sum(len(line.get_xdata()) for line in hollow) == 16 and "unclear" in words(figure)


def test_a_low_panel_still_has_two_ticks():
    figure = sweep(lambda n, k, power: 2e-4 * n**0.7, slices=range(4)).plot(
        size=(3.3, 1.9), findings=False
    )
    figure.draw_without_rendering()
    assert len(figure.axes[0].get_yticks()) >= 2
