"""Large outputs are capped, and say what was left out."""

import re

import pytest
from pytest import approx

import nbtime
from nbtime.analysis import folding, trimming
from nbtime.results.tree import ModuleTree
from tests.large_trees import row, two_levels


@pytest.mark.parametrize("name", ["{}".format, "unlike_{}_x".format])
@pytest.mark.parametrize("outer, inner", [(100, 99), (1, 5000)])
def test_a_huge_tree_is_small_and_says_so(outer, inner, name):
    page = two_levels(outer, inner, name)._repr_html_()
    assert len(page.encode()) < 800_000
    count = re.search(r"Not listed: the ([\d,]+) quickest rows; \.to_dataframe\(\)", page)
    assert outer * inner - 1000 < int(count[1].replace(",", "")) <= outer * (inner + 1)


def test_what_is_listed_still_adds_up_and_holds_the_slowest():
    top = folding.fold(two_levels(20, 30, "unlike_{}_x".format), 26)
    left_out = trimming.trim(top, 100)
    branches = [b for block in top[0].children for b in (block, *block.children)]
    listed = [branch for branch in branches if branch.keys]
    assert len(branches) <= 100 and 1 + len(listed) + left_out == 621
    for block in (top[0], *top[0].children):
        assert sum(child.time for child in block.children) == approx(block.time)
    assert all("unlike_29_x" in [c.name for c in block.children] for block in top[0].children)


def test_a_small_tree_is_whole():
    assert "Not listed" not in two_levels(10, 10)._repr_html_()


def group_names(layers):
    total = sum(layer.total_s for layer in layers)
    tree = ModuleTree(rows=[row("", total, 0.0, "Net"), *layers], runs=1)
    return [branch.name for branch in folding.fold(tree, height=3)[0].children]


@pytest.mark.parametrize(
    "seconds, parameters", [(2e-3, 440), (1e-3, 440), (2e-3, 100), (4e-4, 100)]
)
def test_only_alike_layers_are_grouped(seconds, parameters):
    layers = [row(str(i), 1e-3, parameters=100) for i in range(3)]
    assert group_names([*layers, row("3", seconds, parameters=parameters)]) == ["0–2", "3"]


def test_a_layer_that_differs_by_less_than_its_spread_stays_in_the_group():
    layers = [row(str(i), 1e-3) for i in range(3)]
    assert group_names([*layers, row("3", 2e-3, iqr_s=1.5e-3)]) == ["0–3"]


def test_a_long_table_is_cut():
    rows = [{"n": n, "variant": "a", "median_s": n * 1e-3} for n in range(1, 301)]
    sweep = nbtime.Sweep.from_records(rows, "n")
    assert "and 100 more; .to_dataframe() has them all" in sweep._repr_html_()
