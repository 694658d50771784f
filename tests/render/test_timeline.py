import csv
import dataclasses
import json
import re
from xml.etree import ElementTree

import pypdf
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

import nbtime
from nbtime.render import text
from nbtime.render.export import trace
from nbtime.render.export.targets import SUFFIXES
from nbtime.render.views import timeline_layout as layout
from nbtime.render.views.blocks import Selection
from nbtime.results.timeline import Timeline
from tests import timelines
from tests.timelines import HOSTILE, span
from tests.zoo import Layer


def slices(document):
    return [event for event in json.loads(document)["traceEvents"] if event["ph"] == "X"]


def test_it_saves_in_every_format_and_names_stay_text(tmp_path):
    timeline = timelines.step()
    for suffix in SUFFIXES:
        timeline.save(tmp_path / f"r{suffix}")
    assert nbtime.load(tmp_path / "r.json") == timeline
    assert (tmp_path / "r.png").read_bytes().startswith(b"\x89PNG")
    assert "cuda:0 · 100 ms" in pypdf.PdfReader(tmp_path / "r.pdf").pages[0].extract_text()
    texts = ElementTree.parse(tmp_path / "r.svg").iter("{http://www.w3.org/2000/svg}text")
    assert any(element.text.startswith(HOSTILE) for element in texts)
    with (tmp_path / "r.csv").open(newline="", encoding="utf-8") as file:
        assert [row["name"] for row in csv.DictReader(file)] == [r.name for r in timeline.rows]
    markdown, latex, page = (
        (tmp_path / f"r.{suffix}").read_text("utf-8") for suffix in ("md", "tex", "html")
    )
    assert re.search(r"model\.layers\.0 .*45\.000 \| +10\.0 ", markdown)
    assert r"\$a\_b\$ 50\%" in latex
    assert "<b>'x" not in markdown + page and page.count("</script>") == 1
    assert not re.search("https?://|currentScript", page)


@pytest.mark.parametrize("rows", [[], [span("run", 0, 0, 0, "run"), span("model", 0, 0, 1)]])
def test_an_empty_timeline_shows_and_saves(rows, tmp_path):
    timeline = Timeline(rows=rows)
    for suffix in (".svg", ".md", ".html", ".trace.json"):
        timeline.save(tmp_path / f"r{suffix}")
    assert "nothing recorded" in (tmp_path / "r.svg").read_text("utf-8")
    assert len(slices((tmp_path / "r.trace.json").read_text())) == len(rows)


def test_a_file_with_a_negative_duration_is_refused(tmp_path):
    timelines.step().save(path := tmp_path / "r.json")
    path.write_text(path.read_text().replace('"duration_s":0.08', '"duration_s":-1'))
    with pytest.raises(nbtime.UsageError, match="negative"):
        nbtime.load(path)


def test_the_text_form(monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    timeline = timelines.step()
    del timeline.rows[1]
    assert repr(timeline).splitlines()[:7] == [
        "One profiled run takes 100 ms; on the CPU, model takes the most, 20.0 ms in all.",
        "Timeline · 6 spans · cuda:0 · a span on a device includes any time that the device "
        "was idle",
        "What takes the most time:",
        "name            phase     spans  first at   on CPU  on cuda:0",
        "model           forward       1   40.0 ms  20.0 ms    60.0 ms",
        "model.layers.0  forward       1   45.0 ms  10.0 ms",
        "backward        backward      1   60.0 ms  20.0 ms",
    ]
    assert len(repr(timelines.generation(50, layers=20)).splitlines()) == 12


def labels(figure):
    FigureCanvasAgg(figure).draw()
    return {label.get_text(): label.get_window_extent() for label in figure.axes[0].texts}


def test_labels_fit_their_boxes_at_any_size():
    assert "model  Net  60.0 ms" in labels(timelines.step().plot())
    ax = Figure((3, 3)).subplots()
    small = labels(timelines.step().plot(ax))
    assert small["model"].x1 <= ax.transData.transform((0.06, 0))[0]
    cut = next(label for label in small if label.endswith("…"))
    assert small[cut].x1 <= ax.transData.transform((0.04, 0))[0]


def test_levels_too_crowded_for_labels_say_what_they_hold():
    assert {"100 spans: model", "900 spans: model.8, model.7, model.6 and 6 more"} <= set(
        labels(timelines.generation(100).plot())
    )


def test_a_deep_timeline_says_what_the_figure_leaves_out():
    deep = Timeline(rows=[span("model", 0, 1, 1000 * depth) for depth in range(20)])
    assert "CPU · 1.00 ms · 4 deeper levels not drawn" in labels(deep.plot())


def test_a_long_run_makes_a_small_output_that_covers_all_of_it():
    timeline = timelines.generation(4000)
    data = layout.canvas_data(timeline)
    models, layers = data["bands"][0]["levels"]
    assert len(models) == 3 * 4000 and sum(models[0::3]) + sum(models[1::3]) == data["total"]
    left_out = 9 * 4000 - len(layers) // 3
    assert data["omission"].startswith(f"Not drawn here: {left_out:,} spans of 60.0 µs or less.")
    assert len(json.dumps(timeline._repr_html_())) < 600_000
    assert sum(len(boxes.get_paths()) for boxes in timeline.plot().axes[0].collections) <= 802


def test_many_long_names_count_against_the_size_too():
    timeline = Timeline(rows=[span(f"{i} {'名' * 200}", i, 1, 1) for i in range(2000)])
    assert len(json.dumps(layout.canvas_data(timeline))) < 1.05 * layout.CANVAS_BYTES


def test_the_trace_has_a_thread_for_each_track_and_microseconds():
    document = trace.dumps(timelines.step())
    events = json.loads(document)["traceEvents"]
    threads = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    assert [(threads[e["tid"]], e["name"], e["ts"], e["dur"]) for e in slices(document)] == [
        (row.track, row.name, round(row.start_s * 1e6), round(row.duration_s * 1e6))
        for row in timelines.step().rows
    ]
    assert slices(document)[3]["cat"] == "module"
    assert slices(document)[3]["args"] == {
        "type": "Linear",
        "model": "model",
        "module": "layers.0",
        "phase": "forward",
    }


@given(st.floats(0, 1e6), st.lists(st.tuples(st.booleans(), st.floats(0, 1e-3)), max_size=40))
def test_slices_nest_after_rounding(now, moves):
    rows, stack = [], []
    for opens, ms in [*moves, *[(False, 0)] * len(moves)]:
        now += ms
        if opens:
            stack.append((len(rows), now))
            rows.append(None)
        elif stack:
            place, start = stack.pop()
            rows[place] = span("a", start, now - start, len(stack))
    ends = []
    for row, event in zip(rows, slices(trace.dumps(Timeline(rows=rows))), strict=True):
        start, end = event["ts"], event["ts"] + event["dur"]
        assert all(start >= earlier for earlier in ends[row.depth :])
        assert all(end <= outer for outer in ends[: row.depth])
        assert abs(start - row.start_s * 1e6) <= 0.13 and abs(end - row.end_s * 1e6) <= 0.13
        ends[row.depth :] = [end]


@pytest.fixture
def results(clock):
    model = Layer(2)

    def run(n=1):
        return [model(torch.ones(1)) for _ in range(n)]

    options, axes = {"timeline": True, "repeat": 2}, {"n": [2, 1]}
    tree = nbtime.profile(run, **options)
    return [
        nbtime.measure(run, **options),
        tree,
        nbtime.sweep({"run": run}, axes=axes, **options),
        nbtime.profile(run, axes=axes, **options),
        nbtime.compare(dataclasses.replace(tree, timeline=None), tree),
    ]


def test_a_result_with_a_timeline_saves_it_as_a_trace_and_stores_it(results, tmp_path):
    for result in results:
        result.save(path := tmp_path / "r.Trace.JSON")
        assert [e["dur"] for e in slices(path.read_text()) if e["cat"] == "module"] == [2000]
        with pytest.raises(nbtime.UsageError, match="it is a trace file"):
            nbtime.load(path)
        result.save(tmp_path / "trace.json")
        assert nbtime.load(tmp_path / "trace.json") == result


def test_a_result_without_one_is_stored_under_that_name_as_before(clock, tmp_path):
    timing = nbtime.measure(lambda: None, once=True, save=tmp_path / "r.trace.json")
    assert nbtime.load(tmp_path / "r.trace.json") == timing


def test_a_sweep_shows_the_timeline_of_the_selected_point(results):
    assert "model takes the most, 2.00 ms in all.\nTimeline at n=1" in repr(results[2])
    assert "4.00 ms in all.\nTimeline at n=2" in text.render(results[2], Selection(at=2))


def test_reports_draw_it(results, tmp_path):
    both = {"alone": timelines.step(), "inside": results[0]}
    nbtime.report(both, tmp_path / "r.html")
    nbtime.report(both, tmp_path / "r.pdf")
    assert (tmp_path / "r.html").read_text("utf-8").count('class="nbtime-timeline"') == 2
    texts = [sheet.extract_text() for sheet in pypdf.PdfReader(tmp_path / "r.pdf").pages]
    assert ["CPU · " in words for words in texts] == [True, False, True]


def test_a_name_inside_itself_counts_once():
    rows = [span("run", 0, 9, 0, "run"), span("a", 0, 7, 1), span("a", 1, 5, 2), span("a", 8, 1, 1)]
    assert re.search(r"a +2 +0 \S* +8.00 ms", text.render(Timeline(rows=rows)))


def test_a_comparison_shows_the_new_timeline():
    model, x = Layer(0), torch.ones(1)
    before = nbtime.profile(lambda: model(x), repeat=1)
    comparison = nbtime.profile(lambda: model(x), repeat=1, vs=before, timeline=True)
    assert "Timeline" in repr(comparison)
