"""Once a magic has returned, it holds nothing of the user's, and has lost no result."""

import ast
import gc
import signal
import sys
import weakref

import pytest
import torch
from pytest import approx

import nbtime
from nbtime.capture.tracing.steps import loop_code
from nbtime.notebook import display
from nbtime.notebook.widgets import panel
from nbtime.notes import Code
from nbtime.render import html
from tests.zoo import MS, Layer, cost

JOB = """
model, x = nn.Sequential(nn.Linear(4, 4), Layer(5)), torch.ones(3, 4)
optimizer, batches = torch.optim.Adam(model.parameters()), (i for i in range(10**9))
def step():
    next(batches); optimizer.zero_grad(); model(x).sum().backward(); optimizer.step()
"""
PROFILERS = "--ops --memory --lines --timeline"


@pytest.mark.parametrize(
    "cell",
    [
        "%optime -r2 step()",
        "%optime -r2 model(x.add_(next(batches))), optimizer",
        f"%modeltree -r2 {PROFILERS} step()",
        f"%optime --once {PROFILERS} step()",
        "%%optime n=1..2 -r2\nz = n\n# optime: a\nstep()\n# optime: b\nstep()",
        "%%modeltree n=0..1:1 -r2\nstep(); 1 / n",
        "%optime step(); 1 / 0",
        "%modeltree -r9 step(); 1 / (next(batches) < 4)",
        "nbtime.profile(lambda: model(x), backward=True, repeat=2);",
    ],
)
def test_del_frees_at_once(notebook, cell):
    notebook.run(JOB)
    names = ("model", "x", "optimizer", "batches")
    watched = {name: weakref.ref(notebook.names[name]) for name in names}
    gc.disable()
    try:
        assert bool(notebook.attempt(cell).error) == ("; 1 / " in cell and "%%" not in cell)
        notebook.run(f"del {', '.join(names)}")
        assert [name for name, find in watched.items() if find() is not None] == []
    finally:
        gc.enable()


def test_only_one_panel_keeps_its_canvases(notebook):
    results = [notebook.result("%%optime n=1..2 -r2\ncost(n)") for _ in range(3)]
    assert list(panel._screens) == [id(results[-1])]
    display.close_panels()
    assert panel._screens == {}


def test_a_cell_is_copied_without_what_a_traceback_hung_on_shared_nodes(monkeypatch):
    statement = ast.parse("y = x + x").body[0]
    monkeypatch.setattr(statement.value.op, "parent", ast.parse("library()"), raising=False)
    copy = loop_code.copied(statement)
    assert ast.dump(copy, include_attributes=True) == ast.dump(statement, include_attributes=True)
    assert copy is not statement and not hasattr(copy.value.op, "parent")


@pytest.mark.parametrize("status", [0, 3])
@pytest.mark.parametrize("once", [True, False])
def test_a_script_that_exits_keeps_its_profile(clock, status, once, tmp_path):
    model = Layer(5)
    with pytest.raises(SystemExit) as caught:
        nbtime.profile(
            lambda: [model(torch.ones(1)), sys.exit(status)], once=once, save=tmp_path / "t.json"
        )
    tree = nbtime.last()
    assert caught.value.code == status and nbtime.load(tmp_path / "t.json") == tree
    assert tree.total_s == approx(5 * MS, rel=1e-3)
    assert (Code.EXITED in [note.code for note in tree.notes]) == bool(status or not once)


def test_a_normal_exit_does_not_stop_the_notebook(notebook):
    notebook.run("import sys")
    assert notebook.result("%optime --once cost(5); sys.exit()").median == approx(5 * MS)
    assert isinstance(notebook.attempt("%optime --once sys.exit(1)").error, SystemExit)


@pytest.mark.parametrize("library", ["swallows it", "raises another error"])
def test_an_interrupt_while_the_result_is_drawn(notebook, monkeypatch, library):
    def draw(*args, render=html.render_view):
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            if library == "raises another error":
                raise TypeError from None
        return render(*args)

    monkeypatch.setattr(html, "render_view", draw)
    notebook.names["cost"] = cost
    run = notebook.attempt("%optime -r2 -v kept cost(5)\nafter = 1")
    assert isinstance(run.error, KeyboardInterrupt) and "after" not in notebook.names
    (line,) = run.printed.strip().splitlines()
    assert "nbtime.last()" in line and notebook.names["kept"] is nbtime.last()
    assert "5.00 ms" in run.text
