import pytest
import torch
from pytest import approx
from torch import nn

import nbtime
from nbtime.analysis import folding
from tests.zoo import MS, Calls, Layer

pytestmark = pytest.mark.usefixtures("clock")


def stack(costs):
    def block(ms):
        return Calls(lambda self, x: self.mlp(self.attn(x)), attn=Layer(ms), mlp=Layer(1))

    model = Calls(lambda self, x: self.blocks(x), blocks=nn.Sequential(*map(block, costs)))
    return nbtime.profile(lambda: model(torch.ones(1)), repeat=2)


def visible(tree, height):
    return [
        (branch.name, round(branch.time / MS))
        for branch, _ in folding.walk(folding.fold(tree, height))
    ]


def test_like_siblings_are_added_up_and_an_outlier_stands_apart():
    assert visible(stack([2] * 9 + [30] + [2] * 2), 13) == [
        *[("model", 64), ("blocks", 64)],
        *[("0–8", 27), ("attn", 18), ("mlp", 9), ("one by one", 0)],
        *[("9", 31), ("attn", 30), ("mlp", 1), ("10", 3), ("11", 3), ("outside modules", 0)],
    ]


def test_a_tight_budget_opens_the_hot_path_only():
    names = [name for name, _ in visible(stack([2] * 9 + [30]), 7)]
    assert names == ["model", "blocks", "0–8", "9", "attn", "mlp", "outside modules"]


def test_time_adds_up_in_every_view():
    tree = stack([1, 2, 2, 2, 9])
    assert sum(row.self_s for row, _ in folding.by_type(tree)) == approx(tree.total_s)
    assert sum(row.self_s for row in folding.by_self_time(tree)) == approx(tree.total_s)
    branches = [branch for branch, _ in folding.walk(folding.fold(tree, 12))]
    summed = [branch for branch in branches if not branch.is_listing]
    assert [branch.time for branch in summed] == approx(
        [
            (branch.row.self_s or 0) + sum(c.time for c in branch.children if not c.is_listing)
            for branch in summed
        ]
    )
    [(group, listing)] = [(b, c) for b in summed for c in b.children if c.is_listing]
    assert len(listing.children) == 4
    assert sum(member.time for member in listing.children) == approx(group.time)


def test_the_headline_says_when_the_ranking_is_within_noise(monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    assert "about the same as" in repr(stack([5, 5])).splitlines()[0]
    assert "about the same as" not in repr(stack([5, 9])).splitlines()[0]
