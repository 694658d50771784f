import copy
import json
import re

import pytest
import torch

import nbtime
from nbtime.notes import Code, Note, Origin
from nbtime.results import slices
from tests import tables
from tests.zoo import cost


@pytest.mark.parametrize(
    "suffix, arguments, cause",
    [
        ("md", {"size": (3,)}, "size must be a width and a height"),
        ("md", {"size": (3, float("nan"))}, "size must be"),
        ("md", {"size": (0.1, 2)}, "size must be"),
        ("md", {"unit": "min"}, "unit must be s, ms, us or ns"),
        ("md", {"columns": []}, "one or more names"),
        ("md", {"columns": [3]}, "one or more names"),
        ("md", {"where": "heads=4"}, "where must be a dict"),
        ("md", {"where": {"head": 4}}, "no axis 'head'; its axes are n, heads"),
        ("md", {"where": {"heads": 5}}, "no value 5; it has 4, 8"),
        ("md", {"depth": 1}, "depth is for module trees"),
        ("html", {"unit": "ms"}, "unit is for figures and tables"),
        ("html", {"size": (3, 2)}, "size is for figures and tables"),
        ("json", {"columns": ["n"]}, "columns is for figures and tables"),
    ],
)
def test_what_cannot_apply_is_refused_and_nothing_is_written(suffix, arguments, cause, tmp_path):
    with pytest.raises(nbtime.UsageError, match=cause):
        tables.sweep().save(tmp_path / f"t.{suffix}", **arguments)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("arguments", [{"where": {"n": 1}}, {"depth": -1}, {"depth": "2"}])
def test_a_tree_refuses_a_slice_and_a_bad_depth(arguments, tmp_path):
    with pytest.raises(nbtime.UsageError, match=next(iter(arguments))):
        tables.tree(1).save(tmp_path / "t.md", **arguments)


def test_one_set_of_arguments_serves_a_figure_and_its_tables_and_changes_nothing(tmp_path):
    sweep = tables.tree_sweep()
    before = copy.deepcopy(sweep)
    arguments = {"size": (3.3, 2.5), "where": {"heads": 8}, "unit": "us", "depth": 1}
    for suffix in ("svg", "md", "tex"):
        sweep.save(tmp_path / f"t.{suffix}", columns="total", findings=False, **arguments)
        assert "heads=8" in (tmp_path / f"t.{suffix}").read_text("utf-8")
    assert sweep == before


def test_a_slice_is_named_by_the_values_that_its_axis_was_made_from(clock, tmp_path):
    axes = {"n": [1, 2], "dtype": [torch.float32, torch.int8], "size": [(2, 3), (4, 5)]}
    sweep = nbtime.sweep({"a": lambda n, dtype, size: cost(n)}, axes=axes, repeat=1)
    sweep.save(tmp_path / "t.json", where={"dtype": torch.int8, "size": (4, 5)})
    assert nbtime.load(tmp_path / "t.json").axes == {
        "n": [1, 2],
        "dtype": ["int8"],
        "size": ["4×5"],
    }


def test_a_slice_goes_without_the_notes_and_the_log_of_others(clock, tmp_path):
    def work(n, k):
        cost(1 / k)
        return torch.ones(n)

    sweep = nbtime.sweep({"a": work}, axes={"n": [1, 2], "k": [0, 1, 2]}, repeat=1, memory=True)
    sweep.notes.append(
        Note(Code.OTHER, "At n=1, k=2 · Odd.", origins=[Origin("a", {"n": 1, "k": 2}, "Odd.")])
    )
    parts = []
    for k in (1, 2):
        sweep.save(tmp_path / "t.json", where={"k": k})
        parts.append(nbtime.load(tmp_path / "t.json"))
    assert [part.notes for part in parts] == [[], ["At n=1, k=2 · Odd."]]
    assert sum(part.allocations is not None for part in parts) == 1


def test_a_slice_goes_by_a_notes_origins_and_not_by_its_words():
    sweep = tables.measured({"n": [1, 2], "k": [1, 2]}, ["a"], [None])
    origins = [Origin("a", {"n": 1, "k": k}, f"Odd by {k}.") for k in (1, 2)]
    sweep.notes = ["Mine, on n=1, k=1 · kept.", Note(Code.MISMATCH, "Any words.", origins=origins)]
    assert slices.narrowed(sweep, {"k": 2}).notes == [sweep.notes[0], "At n=1, k=2 · Odd by 2."]


def test_a_comparison_of_sweeps_has_slices(tmp_path):
    nbtime.compare(tables.sweep(), tables.sweep()).save(tmp_path / "t.md", where={"heads": 8})
    text = (tmp_path / "t.md").read_text("utf-8")
    assert text.startswith("heads=8\n") and text.count("1.00×") == 7


def test_a_slice_has_the_notes_that_measuring_it_alone_gives(clock, tmp_path):
    def base(n, k):
        cost(1)
        return torch.ones(2)

    def other(n, k):
        cost(1)
        if n == 4 and k:
            raise (KeyError if k == 1 else ValueError)("no room")
        return torch.ones(2) * (k + 1)

    def measured(ks):
        axes = {"n": [1, 2, 4], "k": ks}
        sweep = nbtime.sweep({"base": base, "other": other}, axes=axes, repeat=1)
        sweep.notes.insert(0, "Mine.")
        return sweep

    def notes(sweep, **where):
        sweep.save(tmp_path / "t.json", where=where)
        return nbtime.load(tmp_path / "t.json").notes

    whole = measured([0, 1, 2])
    whole.save(tmp_path / "whole.json")
    alone = [measured([k]).notes for k in (0, 1, 2)]
    assert list(map(len, alone)) == [1, 3, 3]
    older = json.loads((tmp_path / "whole.json").read_text())
    del older["result"]["note_origins"]
    (tmp_path / "older.json").write_text(json.dumps(older))
    for sweep in (whole, *(nbtime.load(tmp_path / f"{name}.json") for name in ("whole", "older"))):
        assert [notes(sweep, k=k) for k in (0, 1, 2)] == alone
        assert notes(sweep, n=4)[1:] == [note for note in whole.notes if "Failed" in note]


def test_noise_is_reported_only_in_its_slice_and_once_on_a_page(tmp_path):
    sweep = tables.measured({"n": [1, 2], "k": [1, 2, 3]}, ["a"], [None])
    for cell in sweep.cells[1:4]:
        cell.timing.samples = [1, 3, 2, 4, 1, 3, 2]
    sweep.save(tmp_path / "t.json")
    sweep = nbtime.load(tmp_path / "t.json")

    def noise(name, **where):
        sweep.save(tmp_path / name, where=where)
        return re.findall(r"noisy or drifting at (.*?)\.", (tmp_path / name).read_text("utf-8"))

    assert noise("t.md", k=2) == ["n=1, k=2 and 1 more point"]
    assert noise("t.md", k=3) == []
    assert noise("t.html") == ["n=2, k=1 and 2 more points"]
    sweep.rank_axis = "k"
    assert slices.narrowed(sweep, {"k": 3}).notes == sweep.notes
