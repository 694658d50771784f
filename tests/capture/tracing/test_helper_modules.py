"""Modules that their callers hold outside the registries."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

import nbtime
from tests.zoo import Calls, Layer, rows

pytestmark = pytest.mark.usefixtures("clock")
X = torch.ones(2)
HOLDS = {
    "held['rotate']": (lambda m: {"rotate": m}, lambda held: held["rotate"]),
    "held[0]": (lambda m: [m], lambda held: held[0]),
    "held.inner[0]": (lambda m: SimpleNamespace(inner=(m,)), lambda held: held.inner[0]),
    "held[0][0]": (lambda m: [nn.ModuleList([m])], lambda held: held[0][0]),
}


def holder(helper, way="held[0]"):
    hold, take = HOLDS[way]
    return Calls(lambda self, x: take(self.held)(x), held=hold(helper))


def models(tree):
    return [row.model for row in tree.rows if row.kind == "module" and row.parent is None]


@pytest.mark.parametrize("way", HOLDS)
def test_a_helper_is_a_child_of_its_caller(way):
    model = nn.Sequential(holder(Layer(2, 3), way), holder(Layer(5, 7), way))
    tree = nbtime.profile(lambda: model(X), backward=True, repeat=2)
    found = rows(tree)
    assert models(tree) == ["model"]
    assert [found[f"1.{way}"][n] for n in ("parent", "forward_s", "backward_s")] == ["1", 5, 7]
    assert (found["0"]["total_s"], found[""]["total_s"]) == (5, 17)
    assert (found[f"0.{way}"]["parameters"], found[""]["parameters"]) == (1, 0)


def test_one_helper_is_counted_under_each_holder_that_calls_it():
    def build(helper):
        return nn.Sequential(holder(helper), holder(helper), Calls(lambda _, x: x, held=[helper]))

    model = build(Layer(2))
    found = rows(nbtime.profile(lambda: model(X), repeat=2))
    assert [found[path]["total_s"] for path in ("0.held[0]", "1.held[0]")] == [2, 2]
    assert "2.held[0]" not in found


def test_a_helper_may_have_children_and_helpers():
    model = holder(nn.Sequential(Layer(1), holder(Layer(2))))
    found = rows(nbtime.profile(lambda: model(X), repeat=2, ops=True, memory=True))
    assert [found[path]["total_s"] for path in ("", "held[0].0", "held[0].1.held[0]")] == [3, 1, 2]


def test_a_model_made_in_each_run_keeps_its_helpers_rows():
    tree = nbtime.profile(lambda: holder(Layer(2))(X), repeat=3)
    assert (len(models(tree)), rows(tree)["held[0]"]["total_s"]) == (1, 2)


def test_a_helper_replaced_by_another_kind_gets_another_row():
    def forward(self, x):
        for kind in (Layer, nn.ReLU):
            self.held[0] = kind()
            x = self.held[0](x)
        return x

    model = Calls(forward, held=[None])
    found = rows(nbtime.profile(lambda: model(X), repeat=3))
    assert [(found[p]["type"], found[p]["calls"]) for p in ("held[0]", "held[0] #2")] == [
        ("Layer", 1),
        ("ReLU", 1),
    ]


def test_a_model_with_a_variable_of_its_own_stays_a_root():
    teacher = nn.Sequential(Layer(2))
    student = nn.Sequential(holder(teacher))
    assert models(nbtime.profile(lambda: student(X), repeat=2)) == ["student", "teacher"]
