import base64
import threading

import pytest
import torch
from pytest import approx

import nbtime
from nbtime.notebook import display, host
from nbtime.notebook.widgets.progress import Progress
from tests.notebook.controls import Controls, open_widgets
from tests.zoo import MS


@pytest.mark.parametrize(
    "axis, values",
    [
        ("100..1000", [100, 200, 400, 800, 1000]),
        ("1e3..2*k", [1000, 2000]),
        ("0.5..2", [0.5, 1, 2]),
        ("0..0.3:0.1", [0, 0.1, 0.2, 0.3]),
        ("1..6:2", [1, 3, 5]),
        ("(i * k for i in range(2))", [0, 1000]),
        ("{'a b': 1, 'c': 2}", ["a b", "c"]),
        ("'a..b'", ["a..b"]),
        ("(2, 3)", ["2×3"]),
        ("torch.ones(4)", ["4 float32"]),
        ("[nn.ReLU(), nn.ReLU()]", ["ReLU", "ReLU #2"]),
    ],
)
def test_axis_forms(notebook, axis, values):
    sweep = notebook.result(
        f"k = 1000\nget_ipython().run_cell_magic('optime', {'-q --once n=' + axis!r}, 'n')"
    )
    assert [(v, type(v)) for v in sweep.axes["n"]] == [(v, type(v)) for v in values]


def test_a_function_from_another_cell_sees_the_axis_and_the_variable_comes_back(notebook):
    notebook.run("n = 'mine'\ndef work():\n    cost(n)")
    sweep = notebook.result("%%optime -q n=[5, 7] unused=1 --bytes n*10\nwork()")
    assert [(r["median_s"], r["bytes_per_s"]) for r in sweep.to_records()] == [
        approx((n * MS, 1e4)) for n in (5, 7)
    ]
    assert notebook.names["n"] == "mine" and "unused" not in notebook.names
    assert sweep.notes == ["The code never uses unused, so every value of it times the same thing."]


def test_an_axis_that_a_constructor_reads_is_read(notebook):
    notebook.run("class Net:\n    def __init__(self):\n        cost(width)")
    assert notebook.result("%%optime -q width=[5]\nNet()").notes == []


def test_values_are_compared_only_where_variants_end_in_an_expression(notebook):
    cell = "%%optime -q -r1 -n1\n# optime: a\n1\n# optime: b\ny = 2\n# optime:\n3"
    assert [note.split(" · ")[0] for note in notebook.result(cell).notes] == ["variant 3"]


def test_an_interrupt_shows_and_stores_the_finished_points(notebook):
    run = notebook.attempt("%%optime n=1..4:1 -v s\ncost(9)\nif n == 3: raise KeyboardInterrupt")
    assert isinstance(run.error, KeyboardInterrupt)
    assert [record["n"] for record in notebook.names["s"].to_records()] == [1, 2]
    assert "Stopped early: 2 of 4" in run.text


def test_an_error_at_every_point_is_raised(notebook):
    run = notebook.attempt("%%optime n=1..2\nnope(n)")
    assert isinstance(run.error, NameError) and run.text == ""


def test_progress_shows_first_and_gives_way_to_one_plot(notebook):
    run = notebook.run("%%optime n=8..32 --static\ncost(n)")
    history = notebook.shell.history
    assert history[0]["text/plain"] == "0 of 3 points"
    assert "left" in history[1]["text/plain"] and "<img" in history[1]["text/html"]
    assert "nbtime-progress" in history[1]["text/html"]
    (output,) = run.outputs
    assert output["text/html"].count("<img") == 1 and "nbtime-progress" not in output["text/html"]
    assert base64.b64decode(output["image/png"]).startswith(b"\x89PNG")


def test_time_left(clock):
    progress = Progress(None, 10, None, clock)
    clock.advance(4)
    progress(), progress()
    assert progress.sentence() == "2 of 10 points, about 16 s left"


def test_controls_change_the_view_and_its_plain_output(notebook, tmp_path):
    run = notebook.run(
        "%%optime n=8..32 how=['x', 'yy'] -r6\n"
        "# optime: a\ncost(n)\n# optime: b\ncost(len(how) * 9)"
    )
    controls = Controls(run)
    pictures, plain = {controls.picture}, next(iter(notebook.shell.outputs.values()))
    assert plain["image/png"] == controls.picture and plain["text/html"].count("<img") == 2
    sent = len(notebook.shell.history)
    for name, value in [("n", 8), ("how", "yy")]:
        controls[name].value = value
        pictures.add(controls.picture)
    assert len(notebook.shell.history) == sent and controls.picture in plain["text/html"]
    for name, value in [("ratio", "ratio"), ("ratio", "throughput"), ("log", "log")]:
        controls[name].value = value
        pictures.add(controls.picture)
    assert len(pictures) == 5
    assert "8.00 ms" in controls.html.split("All points")[0]
    plain = next(iter(notebook.shell.outputs.values()))
    assert plain["image/png"] == controls.picture
    hidden = controls.html.split("<style>\n.")[1].split()[0]
    assert f'class="{hidden} ' in plain["text/html"] and f'class="{hidden} ' not in controls.html
    controls.all[-3].value = str(tmp_path / "view.svg")
    controls["Save"].click()
    assert "calls per second" in (tmp_path / "view.svg").read_text()
    controls.all[-3].value = "view.doc"
    controls["Save"].click()
    assert "suffix" in controls.status.value


def test_live_measures_what_is_missing_once(notebook):
    notebook.run("timed = []")
    controls = Controls(
        notebook.run(
            "%%optime n=[5, 6] k=1..3:1 --live -v s -r1\ntimed.append((n, k))\n# optime:\ncost(n)"
        )
    )
    assert notebook.names["timed"] == [(5, 1), (6, 1)]
    for move in range(30):
        controls["k"].value = 1 + move % 2
    assert notebook.names["timed"] == [(5, 1), (6, 1), (5, 2), (6, 2)]
    assert len(notebook.names["s"].to_records()) == 4


def test_live_with_one_axis_measures_point_by_point_and_shows_errors(notebook):
    controls = Controls(notebook.run("%%optime n=[5, 6, 7] --live -v s\ncost(n / (7 - n))"))
    controls["n"].value = 7
    assert [record["n"] for record in notebook.names["s"].to_records()] == [5, 7]
    assert "ZeroDivisionError" in controls.html


def test_extending_uses_the_cells_variables_and_modes_on_any_thread(notebook):
    notebook.run("scale, modes = 1, set()")
    with torch.no_grad(), torch.autocast("cpu"):
        cell = (
            "%%optime n=8..16 -v s\ncost(n * scale)\n"
            "modes.add((torch.is_grad_enabled(), torch.is_autocast_enabled('cpu')))"
        )
        controls = Controls(notebook.run(cell))
    notebook.run("scale = 100")
    assert controls["Extend"].description == "Extend to n=32"
    thread = threading.Thread(target=controls["Extend"].click)
    with host.between_cells():
        thread.start()
        thread.join(0.3)
        assert len(notebook.names["s"].cells) == 2
    thread.join()
    assert notebook.names["s"].to_records()[-1]["median_s"] == approx(32 * MS)
    assert (notebook.names["modes"], notebook.names["scale"], controls["n"].value) == (
        {(False, True)},
        100,
        32,
    )


def test_a_loaded_sweep_gets_sliders_over_its_points(notebook, tmp_path):
    notebook.run(f"%%optime -q n=8..16 --save {tmp_path}/s.json\ncost(n)")
    controls = Controls(notebook.run(f"nbtime.load('{tmp_path}/s.json')"))
    assert [value for _, value in controls["n"].options] == [8, 16]
    assert not [c for c in controls.all if c.description.startswith("Extend")]


def test_the_tree_follows_its_slider(notebook):
    notebook.run("model = Layer()")
    controls = Controls(
        notebook.run(
            "%%modeltree n=8..32 -r2\nmodel.forward_ms = n\n# optime:\nmodel(torch.ones(1))"
        )
    )
    assert isinstance(nbtime.last(), nbtime.TreeSweep)
    assert "32.0 ms per run" in controls.html and "exponent" in controls.html
    controls["n"].value = 8
    assert "8.00 ms per run" in controls.html


def test_old_panels_are_closed(notebook, monkeypatch):
    monkeypatch.setattr(display, "MAX_PANELS", 2)
    counts = []
    for _ in range(4):
        notebook.run("%%optime n=[1] --once\nn")
        counts.append(len(open_widgets()))
    assert counts[0] < counts[1] == counts[2] == counts[3]


def test_extending_after_the_model_was_changed_says_so(notebook):
    notebook.run("model, calls = Layer(1), []")
    cell = "%%optime n=8..32 -v s -r6\ncalls.append(n); cost(n * model.forward_ms)"
    controls, sweep = Controls(notebook.run(cell)), notebook.names["s"]
    notebook.run("model.weight.data += 1")
    controls["Extend"].click()
    assert "cannot be compared" not in controls.html
    notebook.run("model.forward_ms = 20")
    controls["Extend"].click()
    assert "At n=128 · model changed after the earlier points" in controls.html
    assert [(f.kind, round(f.value, 2)) for f in sweep.findings] == [("slope", 1)]


@pytest.mark.parametrize("axes", ["n=[5, 6] k=[0, 1]", "k=[0, 1]"])
@pytest.mark.parametrize("code", ["cost(5 / k)", "ms = 5 / k\n# optime:\ncost(ms)"])
def test_live_goes_on_after_its_first_points_fail(notebook, axes, code):
    controls = Controls(notebook.run(f"%%optime {axes} --live -v s -r1\n{code}"))
    assert "ZeroDivisionError" in controls.html
    controls["k"].value = 1
    assert notebook.names["s"].to_records()[-1]["median_s"] == approx(5 * MS)


@pytest.mark.parametrize("axes", ["n=8..16", "n=8..16 --live", "n=8..16 k=[1, 2]"])
def test_an_interrupted_extend_is_offered_again(notebook, axes):
    cell = f"%%optime {axes} -v s -r1\nif n == 32 and interrupt(): raise KeyboardInterrupt\ncost(n)"
    stops = iter([True])
    notebook.names["interrupt"] = lambda: next(stops, False)
    controls = Controls(notebook.run(cell))
    controls["Extend"].click()
    assert "Interrupted" in controls.status.value
    assert controls["Extend"].description == "Extend to n=32"
    controls["Extend"].click()
    assert notebook.names["s"].to_records()[-1]["median_s"] == approx(32 * MS)
    assert controls["Extend"].description == "Extend to n=64"


def test_saving_a_view_replaces_a_file_only_at_a_second_click(notebook, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = (Controls(notebook.run(f"%%optime n=8..16 -r1\ncost({k})")) for k in "12")
    assert first.all[-3].value != second.all[-3].value
    first.all[-3].value = second.all[-3].value = "view.csv"
    first["Save"].click()
    saved = (tmp_path / "view.csv").read_bytes()
    second["Save"].click()
    assert "exists" in second.status.value and (tmp_path / "view.csv").read_bytes() == saved
    second["Save over"].click()
    assert (tmp_path / "view.csv").read_bytes() != saved


def test_save_view_keeps_the_scales_on_screen_and_leaves_hidden_variants_out(notebook, tmp_path):
    cell = "%%optime n=[1, 2] k=[1, 100] -r1\n# optime: alpha\ncost(n * k)\n# optime: beta\ncost(n)"
    controls = Controls(notebook.run(cell))
    controls.hidden.value = '["beta"]'
    for suffix in ("svg", "csv"):
        controls.all[-3].value = str(tmp_path / f"view.{suffix}")
        controls["Save"].click()
        saved = (tmp_path / f"view.{suffix}").read_text("utf-8")
        assert "alpha" in saved and "beta" not in saved
    assert ">100 ms<" in (tmp_path / "view.svg").read_text("utf-8")
    assert len(saved.splitlines()) == 3


def test_an_interrupted_sweep_offers_its_missing_points(notebook):
    stops = iter([True])
    notebook.names["interrupt"] = lambda: next(stops, False)
    cell = "%%optime n=1..4:1 -v s -r1\nif n == 3 and interrupt(): raise KeyboardInterrupt\ncost(9)"
    controls = Controls(notebook.attempt(cell))
    assert "Stopped early" in controls.html
    controls["Measure 2 missing points"].click()
    assert [record["n"] for record in notebook.names["s"].to_records()] == [1, 2, 3, 4]
    assert "Stopped early" not in controls.html


def test_a_long_extend_counts_its_samples(notebook):
    controls, said = Controls(notebook.run("%%optime n=[1, 500] -r9\ncost(n)")), []
    controls.status.observe(lambda change: said.append(change.new), "value")
    controls["Extend"].click()
    assert any("n=1000 (1 of 1): 5 of 9 samples" in words for words in said)


def test_a_tree_sweep_may_have_an_axis_named_model(notebook, tmp_path):
    cell = "%%modeltree model={'small': Layer(1), 'large': Layer(4)} -r2\nmodel(torch.ones(1))"
    sweep = notebook.result(cell)
    records = [r for r in sweep.to_records() if r["path"] == ""]
    assert [(r["model"], r["model_"], r["total_s"]) for r in records] == [
        ("small", "model", approx(MS)),
        ("large", "model", approx(4 * MS)),
    ]
    sweep.save(tmp_path / "models.md")
    assert "large" in (tmp_path / "models.md").read_text("utf-8")


def test_a_fit_opens_on_the_memory(notebook):
    run = notebook.run("%%optime -r1 -n1 --fit 1MB n=[8, 16, 32]\ncost(1)\ntorch.ones(n)")
    assert Controls(run)["throughput"].value == "memory"
