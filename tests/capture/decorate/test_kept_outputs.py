"""Backward passes from outputs that a model does not return, as in feature distillation."""

import contextlib
import gc
import weakref

import pytest
import torch
from torch import nn

import nbtime
from tests.zoo import Calls, Layer, Spin, cost, rows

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


def from_a_hook(model, kept):
    model.run = lambda self, x: self.head(self.stem(x))
    model.stem.register_forward_hook(lambda _, args, out: kept.append(model.side(out)))


def through_an_input(model, kept):
    model.run = lambda self, x: (self.tap(self.side(h := self.stem(x))), self.head(h))[1]
    model.tap.register_forward_pre_hook(lambda _, args: kept.append(args[0]))


def without_a_hook(model, kept):
    model.run = lambda self, x: (kept.append(self.side(h := self.stem(x))), self.head(h))[1]


@pytest.mark.parametrize("every", [1, 3])
@pytest.mark.parametrize("keep", [from_a_hook, through_an_input, without_a_hook])
def test_a_side_branch_is_followed_however_it_is_kept(keep, every):
    model, kept = model_of(None), []
    model.tap = nn.Identity()
    keep(model, kept)
    nbtime.decorate(model, every=every)
    for _ in range(7):
        (model(X) + Spin.apply(kept.pop(), 50)).sum().backward()
    assert backward_ms(model, 7) == pytest.approx([1, 2, 4, 8, 15])


@pytest.mark.parametrize("in_a_hook", [False, True])
def test_a_loss_that_no_module_returns_counts_for_the_module_that_made_it(in_a_hook):
    kept, first, last = [], Layer(0, 1), Layer(0, 8)
    middle = Calls(lambda self, x: x if in_a_hook else (kept.append(Spin.apply(x, 4)), x)[1])
    if in_a_hook:
        middle.register_forward_hook(lambda _, args, out: kept.append(Spin.apply(out, 4)))
    last.weight.register_post_accumulate_grad_hook(lambda _: cost(16))
    model = nbtime.decorate(nn.Sequential(first, middle, last))
    for uses_it in (True, True, False):
        (model(X) + (kept.pop() if uses_it else 0)).sum().backward()
    found = rows(nbtime.tree(model))
    assert [found[path]["backward_s"] for path in "012"] == pytest.approx([3, 8, 3 * 24])


def test_a_side_branch_is_found_in_the_first_call_that_records_a_graph():
    model, kept = nbtime.decorate(model_of(None)), []
    without_a_hook(model, kept)
    with torch.no_grad():
        model(X), model(X)
    model(X)
    (model(X) + kept.pop()).sum().backward()
    assert backward_ms(model) == pytest.approx([1, 2, 4, 8, 15])


def test_a_hook_may_raise_to_skip_the_rest_of_the_model():
    model, kept = nbtime.decorate(model_of(no_output)), []

    def stop(module, args, out):
        kept.append(out)
        raise LookupError

    model.head.register_forward_hook(stop)
    for _ in range(3):
        with contextlib.suppress(LookupError):
            model(X)
        Spin.apply(kept.pop(), 50).sum().backward()
    found = rows(nbtime.tree(model))
    assert [found[path]["backward_s"] for path in ("stem", "head", "")] == [3, 24, 27]


def test_a_pass_inside_the_call_is_forward_time():
    def forward(self, x):
        torch.autograd.grad(self.side(x).sum(), self.side[0].weight)
        return self.head(self.stem(x))

    model = nbtime.decorate(model_of(forward))
    model(X).sum().backward()
    assert rows(nbtime.tree(model))[""]["forward_s"] == 2 + 4
    assert rows(nbtime.tree(model))[""]["backward_s"] == 1 + 8


def test_no_hook_is_left_on_a_node_that_outlives_the_calls():
    old = torch.ones(2, requires_grad=True) * 2
    model = nbtime.decorate(nn.Sequential(nn.Identity(), Layer()))
    model[0].register_forward_hook(lambda *_: None)
    for _ in range(3):
        model(old).sum().backward(retain_graph=True)
    assert len(old.grad_fn.register_prehook(print).hooks_dict_ref()) == 1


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
