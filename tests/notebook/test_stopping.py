"""Sweeps that stop: at like errors, at an interrupt, and at --max-call."""

import pytest

import nbtime
from nbtime.notes import Code, code_of
from tests.notebook.controls import Controls


@pytest.mark.parametrize(
    "before, after, tries", [("", "", 3), ("", "k=1..2", 6), ("k=1..2", "", 6)]
)
def test_timeits_set_up_stops_at_once_and_is_explained(notebook, before, after, tries):
    notebook.run("tried = []")
    run = notebook.attempt(
        f"%%optime {before} l=list(range(1000)) {after}\ntried.append(l); sum(l)"
    )
    assert isinstance(run.error, TypeError) and len(notebook.names["tried"]) == tries
    assert "l=list(range(1000)) became an axis" in run.printed and "k=1..2 bec" not in run.printed
    assert f"Stopped after {tries} of" in run.printed and run.text == ""


def test_sizes_that_are_too_small_do_not_stop_a_sweep():
    def work(n):
        if n < 5:
            raise RuntimeError(f"{n} is too small")

    sweep = nbtime.sweep(work, axes={"n": range(21)}, once=True)
    assert [bool(r["error"]) for r in sweep.to_records()] == [True] * 5 + [False] * 16


def test_one_setting_that_always_fails_does_not_stop_a_sweep():
    sweep = nbtime.sweep(lambda n, k: n + k, axes={"n": range(21), "k": [None, 1]}, once=True)
    errors = [r["k"] for r in sweep.to_records() if r["error"]]
    assert errors == ["None"] * 21 and len(sweep.cells) == 42


def interrupt_at(notebook, *calls):
    counter = iter(range(1, 10**6))

    def call():
        if next(counter) in calls:
            raise KeyboardInterrupt

    notebook.shell.user_ns["call"] = call


@pytest.mark.parametrize("sizes, missing", [("[1, 2]", "1 missing"), ("[1, 2, 3]", "2 missing")])
def test_completing_a_sweep_measures_its_interrupted_point_again(
    notebook, tmp_path, sizes, missing
):
    interrupt_at(notebook, 5 + 4)
    controls = Controls(notebook.attempt(f"%%optime n={sizes} -v s -n1 -r4\ncall(); cost(n)"))
    sweep = notebook.names["s"]
    assert [record["runs"] for record in sweep.to_records()] == [4, 2]
    controls[f"Measure {missing}"].click()
    assert [record["runs"] for record in sweep.to_records()] == [4] * len(sweep.axes["n"])
    sweep.save(tmp_path / "s.md")
    assert not {Code.INTERRUPTED, Code.STOPPED_EARLY} & set(map(code_of, sweep.notes))
    assert "stopped early" not in (tmp_path / "s.md").read_text().lower()


def test_a_sweep_that_is_interrupted_again_still_says_what_it_lacks(notebook):
    interrupt_at(notebook, 3, 6)
    controls = Controls(notebook.attempt("%%optime n=1..4:1 -v s -n1 -r1\ncall(); cost(n)"))
    controls["Measure 3 missing"].click()
    first = notebook.names["s"].notes[0]
    assert code_of(first) is Code.STOPPED_EARLY and "2 of 4" in first


def test_extend_is_not_offered_past_max_call(notebook):
    cell = "%%optime n=[100, 200] k=[3, 1] --max-call 1 -v s -n1 -r2\ncost(n * k)"
    controls = Controls(notebook.run(cell))
    button = controls["Extend to n=400"]
    button.click()
    assert button.layout.display == "none"
    controls["k"].value = 1
    assert button.description == "Extend to n=800"
