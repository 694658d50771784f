"""Backward passes from outputs that forward hooks keep, as in feature distillation."""

import gc
import weakref

import pytest
import torch
from torch import nn

import nbtime
from tests.zoo import Calls, Layer, Spin, rows

pytestmark = pytest.mark.usefixtures("clock")
X = torch.ones(2)


def branch_last(self, x):
    out = self.head(hidden := self.stem(x))
    self.side(hidden)
    return out


def branch_between(self, x):
    self.side(hidden := self.stem(x))
    return self.head(hidden)


def branch_first(self, x):
    self.side(x)
    return self.head(self.stem(x))


def no_output(self, x):
    self.side(self.head(self.stem(x)))
    return torch.zeros(1)


def model_of(forward):
    side = nn.Sequential(Layer(0, 2), Layer(0, 4))
    return Calls(forward, stem=Layer(0, 1), side=side, head=Layer(0, 8))


def backward_ms(model, calls=1):
    found = rows(nbtime.tree(model))
    return [found[path]["backward_s"] / calls for path in ("stem", "side.0", "side.1", "head", "")]


@pytest.mark.parametrize("every", [1, 3])
@pytest.mark.parametrize("keep", [lambda out: out, torch.mean], ids=["itself", "derived"])
@pytest.mark.parametrize("forward", [branch_last, branch_between, branch_first, no_output])
def test_a_branch_that_only_a_hook_keeps_has_its_own_time(forward, keep, every):
    model, kept = model_of(forward), []
    model.side.register_forward_hook(lambda _, args, out: kept.append(keep(out)))
    nbtime.decorate(model, every=every)
    for _ in range(7):
        (
            model(Spin.apply(X.clone().requires_grad_(), 50)).sum()
            + Spin.apply(kept.pop(), 50).sum()
        ).backward()
    assert backward_ms(model, 7) == pytest.approx([1, 2, 4, 8, 15])


def test_a_global_hook_and_a_pass_for_each_output():
    model, kept = nbtime.decorate(model_of(branch_between)), {}
    hook = nn.modules.module.register_module_forward_hook(
        lambda module, args, out: kept.update({module: out})
    )
    with hook:
        for _ in range(3):
            model(X).sum().backward(retain_graph=True)
            for _ in range(2):
                Spin.apply(kept[model.side], 50).sum().backward(retain_graph=True)
    assert backward_ms(model, 3) == pytest.approx([3, 4, 8, 8, 23])


def test_a_graph_that_the_model_drops_is_freed_at_once():
    def forward(self, x):
        find = weakref.ref(leaf := x.clone().requires_grad_())
        self.side(leaf)
        del leaf
        assert find() is None
        return self.head(x)

    model = nbtime.decorate(model_of(forward))
    model.side.register_forward_hook(lambda *_: None)
    gc.disable()
    try:
        for _ in range(2):
            model(X).sum().backward()
    finally:
        gc.enable()
