"""Totals, bounds and the roofline of tables whose figures are chosen by hand."""

import html
import itertools

import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from pytest import approx

import nbtime
from nbtime.analysis import kernel_names, operator_notes
from nbtime.results.operators import NO_OPERATOR, OpTable
from tests import samples
from tests.operator_tables import kernel, row

ELEMENTWISE = "void at::native::vectorized_elementwise_kernel<4, at::native::{}>(int, float*)"


def layers_and_mish():
    layers = [row(side=8 + i, module=str(i)) for i in range(30)]
    return OpTable(rows=[row("aten::mish", time_s=6e-3, flops=None, bytes=3e7), *layers])


@pytest.mark.parametrize(
    "fields, bound, efficiency",
    [
        ({}, "compute", 0.5),
        ({"bytes": 1.5e7}, "memory", 0.75),
        ({"flops": None, "bytes": 6e7}, "memory", 3.0),
        ({"calls": 1000, "time_s": 0.01}, "overhead", 0.1),
        ({"flops": None, "bytes": 0, "ceiling": None}, "overhead", None),
        ({"bytes": None}, None, None),
        ({"ceiling": None}, None, None),
        ({"flops_partial": True}, None, None),
    ],
)
def test_bound_and_efficiency(fields, bound, efficiency):
    (record,) = OpTable(rows=[row(**fields)]).to_records()
    assert (record["bound"], record["efficiency"]) == (bound, approx(efficiency))


def test_what_beats_the_ceiling_is_labelled_and_not_clipped():
    table = OpTable(rows=[row(flops=None, bytes=6e7)])
    operator_notes.add_to(table)
    assert "300%*" in repr(table) and "in a cache" in table.notes[0]


def test_grouping_sums_slowest_first():
    linear, mish = layers_and_mish().grouped().to_records()
    sums = {"op": "aten::linear", "calls": 30, "time_s": 0.06, "flops": 3e9, "flops_per_s": 5e10}
    sums |= {"flops_partial": False, "bytes": 3e7, "bound": "compute", "efficiency": 0.5}
    assert linear == approx(sums) and (mish["flops"], mish["bound"]) == (None, "memory")


def test_every_column_groups_and_an_unknown_part_leaves_the_sum_unknown():
    table = OpTable(rows=[row(), row(side=4), row("aten::sort", flops=None, bytes=None)])
    for column in table.to_records()[0]:
        records = table.grouped(column).to_records()
        assert {r[column] for r in records} == {r[column] for r in table.to_records()}
        assert sum(r.get("time_s_", r["time_s"]) for r in records) == approx(6e-3)
        assert f"Operators by {column}" in repr(table.grouped(column))
    (total,) = table.grouped(["model", "phase"]).to_records()
    assert (total["bytes"], total["efficiency"], total["bound"]) == (None, None, "compute")


def test_an_axis_keeps_its_name():
    places = [{"bytes": n, "bound": "low", "variant": "main"} for n in (1, 1, 2)]
    table = OpTable(rows=[row(where=where) for where in places])
    for record, moved in (
        (table.to_records()[0], 1e6),
        (table.grouped(["bytes", "bound"]).to_records()[0], 2e6),
    ):
        names = ("bytes", "bound", "bytes_", "bound_")
        assert [record[name] for name in names] == [1, "low", moved, "compute"]
    assert "summed over bytes" in repr(table.grouped())


@pytest.mark.parametrize("by", ["opp", ["op", "opp"], [], 3, None, [["op"]]])
def test_a_bad_column(by):
    with pytest.raises(nbtime.UsageError, match="to group by. The columns are op, shapes"):
        layers_and_mish().grouped(by)


def test_a_grouped_table_exports_its_groups_and_keeps_names_as_text(tmp_path):
    table = OpTable(rows=[row(module=name) for name in samples.HOSTILE * 2]).grouped("module")
    for suffix in ("json", "csv", "md", "svg"):
        table.save(tmp_path / f"r.{suffix}")
    assert nbtime.load(tmp_path / "r.json").to_records() == table.to_records()
    assert [len((tmp_path / f"r.{s}").read_text().splitlines()) for s in ("csv", "md")] == [6, 7]
    assert [label.get_text() for label in table.plot().axes[0].get_yticklabels()] == samples.HOSTILE
    assert html.escape("<b>x</b>") in table._repr_html_() and "<b>x" not in table._repr_html_()
    assert OpTable(rows=[]).grouped().to_records() == []


def test_the_view_leads_with_totals_which_unfold_without_a_script():
    table = layers_and_mish()
    lines, page = repr(table).splitlines(), table._repr_html_()
    assert lines[0] == "Costliest operator: linear, 91% of the profiled time."
    assert lines[3].split()[:8] == ["▾", "linear", "30", "input", "shapes", "60.0", "ms", "91%"]
    assert lines[4].split()[0] == "8×8" and lines[7].strip() == "… and 27 more"
    summary, folded = page.split("<details>")[1].split("</summary>")
    assert "91%" in summary and "9×9" in folded
    assert "and 18 more" in page and ".to_dataframe() has" in page


def test_the_headline_says_when_most_of_the_time_is_in_no_operator():
    table = OpTable(rows=[row()], gaps=[row(NO_OPERATOR, calls=0, time_s=8e-3)])
    assert repr(table).startswith(
        "Costliest operator: linear, 20% of the profiled time; most of that time is in no operator."
    )


def test_a_part_names_its_own_call():
    timing = nbtime.Timing(
        samples=[1.0], operators=OpTable(rows=[row(f"aten::f{i}") for i in range(23)])
    )
    for output in (repr(timing), timing._repr_html_()):
        assert "and 3 more; .operators.to_dataframe() has them all" in output


def test_kernels_go_by_their_functions_and_unfold_into_their_template_arguments(monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    names = [
        ELEMENTWISE.format(f)
        for f in ("Add<float>", "(anonymous namespace)::Gelu(int)::{lambda()#2}")
    ]
    table = OpTable(rows=list(map(kernel, names)))
    total, add, gelu = repr(table).splitlines()[3:6]
    assert "vectorized_elementwise_kernel  2 input shapes" in total and "unknown" in total
    assert "4, Add<float>" in add and "4, Gelu(int)" in gelu
    assert html.escape(names[0]) in table._repr_html_()
    for name in ("triton_poi_fused_0", "Memcpy HtoD (Pageable -> Device)", "mine::widen"):
        assert kernel_names.short(name) == name


def test_the_roofline_of_a_loaded_file_has_its_roof_and_its_points(tmp_path):
    nbtime.Timing(samples=[1.0], operators=layers_and_mish()).save(tmp_path / "r.json")
    ax = nbtime.load(tmp_path / "r.json").plot(kind="roofline").axes[0]
    assert tuple(ax.lines[0].get_xydata()[1]) == approx((10, 1e11))
    assert {tuple(points.get_offsets()[0]) for points in ax.collections} == {(100, 5e10)}
    assert "91% of the operators' time" in ax.get_xlabel()
    assert ax.get_legend().get_texts()[0].get_text() == "float32, 2 threads: 100 GFLOP/s, 10.0 GB/s"


def test_crowded_labels_do_not_overlap():
    rows = [row(f"aten::product_{i}", flops=1e8 * (1 + i / 20)) for i in range(15)]
    figure = OpTable(rows=rows).plot(kind="roofline")
    FigureCanvasAgg(figure).draw()
    boxes = [text.get_window_extent() for text in figure.axes[0].texts if text.get_text()]
    assert len(boxes) >= 4 and not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))


def test_a_roofline_needs_operators():
    with pytest.raises(nbtime.UsageError, match="measure with --ops"):
        nbtime.Timing(samples=[1.0]).plot(kind="roofline")
    (text,) = OpTable(rows=[row(bytes=None)]).plot(kind="roofline").axes[0].texts
    assert "no operator whose FLOPs and bytes" in text.get_text()
