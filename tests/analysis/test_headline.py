"""The headline names the biggest cost, and gives a remedy only on evidence."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import nbtime
from nbtime.analysis import headline
from tests.zoo import Layer, cost

pytestmark = pytest.mark.usefixtures("clock")
X = torch.ones(1)


def test_a_loader_without_workers(tmp_path):
    model, batches = Layer(3), DataLoader([0, 1], collate_fn=lambda _: cost(7))
    nbtime.profile(lambda: [model(X) for _ in batches], repeat=2, save=tmp_path / "tree.json")
    assert headline.sentences(nbtime.load(tmp_path / "tree.json")) == [
        "Waiting for data takes 70% of the time.",
        "The DataLoader has num_workers=0: workers would save at most 14.0 ms (70%).",
    ]


def test_a_small_saving_is_not_worth_a_sentence():
    model, batches = Layer(20), DataLoader([0, 1], collate_fn=lambda _: cost(1))
    assert headline.advice(nbtime.profile(lambda: [model(X) for _ in batches], repeat=1)) is None


def advice_for(make, model=None):
    model = model or Layer(1)
    optimizer = make(model.parameters())
    optimizer.register_step_pre_hook(lambda *_: cost(3))
    x = X.long() if isinstance(model, nn.Embedding) else X
    tree = nbtime.profile(lambda: (model(x).sum().backward(), optimizer.step()), repeat=1)
    return headline.advice(tree)


def test_an_optimizer_without_its_fused_form():
    assert advice_for(torch.optim.AdamW) == (
        "AdamW(…, fused=True) would save at most 3.00 ms (75%), the optimizer's time."
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda parameters: torch.optim.AdamW(parameters, fused=True),
        lambda parameters: torch.optim.AdamW(parameters, foreach=True),
        torch.optim.RMSprop,
    ],
)
def test_an_optimizer_with_no_faster_form(make):
    assert advice_for(make) is None


def test_sparse_gradients_cannot_be_fused():
    assert advice_for(torch.optim.SGD, nn.Embedding(2, 2, sparse=True)) is None


def test_gradients_recorded_in_inference():
    model = Layer(2).eval()

    def advice(run):
        return headline.advice(nbtime.profile(run, repeat=1))

    assert "torch.inference_mode()" in advice(lambda: model(X))
    assert advice(torch.no_grad()(lambda: model(X))) is None
    assert advice(lambda: model(X).backward()) is None
    model.train()
    assert advice(lambda: model(X)) is None
    model.eval().requires_grad_(False)
    assert advice(lambda: model(X)) is None


def test_time_outside_modules_points_to_lines():
    model = Layer(1)
    answer, hint = headline.sentences(nbtime.profile(lambda: cost(9) or model(X), repeat=1))
    assert answer == "Biggest cost: the code outside modules, 90% of the time."
    assert "--lines" in hint
