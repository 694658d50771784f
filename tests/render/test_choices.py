import copy

import pytest
import torch

import nbtime
from nbtime.notes import Code, Note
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
    sweep.notes.append(Note(Code.OTHER, "At n=1, k=2 · Odd."))
    parts = []
    for k in (1, 2):
        sweep.save(tmp_path / "t.json", where={"k": k})
        parts.append(nbtime.load(tmp_path / "t.json"))
    assert [part.notes for part in parts] == [[], ["At n=1, k=2 · Odd."]]
    assert sum(part.allocations is not None for part in parts) == 1


def test_a_comparison_of_sweeps_has_slices(tmp_path):
    nbtime.compare(tables.sweep(), tables.sweep()).save(tmp_path / "t.md", where={"heads": 8})
    text = (tmp_path / "t.md").read_text("utf-8")
    assert text.startswith("heads=8\n") and text.count("1.00×") == 7
