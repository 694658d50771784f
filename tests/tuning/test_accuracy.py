"""A change is kept only if the code computes the same, from the same data."""

import itertools
import math
import time

import numpy
import pytest
import torch
from pytest import approx
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, get_worker_info

import nbtime
from nbtime.tuning import outputs
from nbtime.tuning.dropout import WithoutDropout
from tests.tuning.planted import Planted, adamw, factors, images, rows, training
from tests.zoo import cost

pytestmark = pytest.mark.usefixtures("clock")
FASTER = factors(autocast=0.5, channels_last=0.5)


def test_no_tolerance_keeps_only_what_is_within_rounding():
    model = Planted(FASTER)
    step = training(model, adamw(model), images())
    tuning = nbtime.tune(step, tolerance=0, skip="compile,threads")
    assert tuning.kept == ["channels-last", "fused-optimizer"] and tuning.error < 1e-5
    row = rows(tuning)["autocast"]
    assert row.status == "inexact" and row.speedup > 1.3
    assert "faster, but the error in" in row.reason and "tolerance is 0.01%" in row.reason


def test_wrong_gradients_are_caught_where_the_outputs_agree():
    model = Planted(FASTER)
    model.linear.weight.register_hook(
        lambda grad: grad * (1 if model.conv.weight.is_contiguous() else 2)
    )
    tuning = nbtime.tune(training(model, adamw(model), images()), only="channels-last")
    assert "the error in the gradients" in rows(tuning)["channels-last"].reason


def test_a_wrong_update_is_caught_in_later_losses():
    model = Planted(FASTER)
    optimizer = adamw(model)

    def overshoot(own, *_):
        model.linear.bias.data += 0.2 * bool(own.param_groups[0]["fused"])

    optimizer.register_step_post_hook(overshoot)
    tuning = nbtime.tune(training(model, optimizer, images()), only="fused-optimizer")
    assert "the error in the losses" in rows(tuning)["fused-optimizer"].reason


def test_dropout_masks_that_differ_are_no_error():
    model = Planted(FASTER, dropout=0.5)
    tuning = nbtime.tune(training(model, adamw(model), images()), only="channels-last")
    assert tuning.kept == ["channels-last"] and tuning.error < 1e-5


def test_dropout_is_switched_off_in_each_of_its_forms():
    x, attention = torch.ones(1, 4, 8), nn.MultiheadAttention(8, 2, dropout=0.5)

    def run():
        sdpa = nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5)
        return [nn.Dropout1d()(x), nn.functional.dropout(x, 0.3), sdpa, attention(x, x, x)[0]]

    with WithoutDropout():
        still = run()
    torch.testing.assert_close(still, [x, x, x, attention.eval()(x, x, x)[0]])


def test_an_iterator_gives_each_checked_run_the_same_batches():
    model = Planted(FASTER).eval()
    batches = (images() for _ in itertools.count())
    tuning = nbtime.tune(lambda: model(next(batches)), only="channels-last")
    assert tuning.kept == ["channels-last"] and tuning.error < 1e-5
    assert "Changed and not restored: batches" in repr(tuning)


def test_an_iterator_that_runs_out_leaves_the_best_so_far():
    model, batches = Planted(FASTER).eval(), iter([images()] * 20)
    with pytest.raises(nbtime.UsageError, match="batches ran out"):
        nbtime.tune(lambda: model(next(batches)), only="channels-last,autocast")
    assert nbtime.last().kept == ["channels-last"]


def test_a_returned_time_is_no_error():
    model, x = Planted(FASTER).eval(), images()
    ticks = itertools.count(1)
    tuning = nbtime.tune(lambda: (model(x).numel(), 9 * ticks.__next__()), only="channels-last")
    assert tuning.kept == ["channels-last"]


def test_code_that_differs_from_itself_is_refused():
    model = Planted(FASTER).eval()

    def unseeded():
        noise = numpy.random.default_rng(time.perf_counter_ns()).normal(size=(8, 2, 4, 4))
        return model(torch.tensor(noise).float())

    with pytest.raises(nbtime.UsageError, match="Two runs of the code from the same state differ"):
        nbtime.tune(unseeded, only="channels-last")


class Slow(TensorDataset):
    """A worker's time does not pass on the fake clock."""

    def __getitem__(self, index):
        cost(50)
        return super().__getitem__(index)


class Augmented(Slow):
    def __getitem__(self, index):
        return (super().__getitem__(index)[0] + 1e-6 * torch.randn(1),)


class Advancing(Slow):
    epochs = 0

    def __getitem__(self, index):
        self.epochs += index == 0
        return (super().__getitem__(index)[0] + (index == 0) * self.epochs,)


class Unsharded(IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        cost(0 if get_worker_info() else 400)
        return zip(self.data)


@pytest.mark.parametrize(
    "kind, status",
    [(Slow, "kept"), (Augmented, "inexact"), (Advancing, "inexact"), (Unsharded, "inexact")],
)
def test_workers_are_kept_only_if_the_batches_stay_the_same(kind, status, monkeypatch):
    monkeypatch.setattr("nbtime.tuning.changes.loader.MAX_WORKERS", 2)
    model = Planted(factors(50)).eval()
    loader = DataLoader(kind(images()), 4, shuffle=kind is not Unsharded)
    before = dict(vars(loader))
    tuning = nbtime.tune(lambda: [model(x) for (x,) in loader], only="loader")
    row = rows(tuning)["loader"]
    assert row.status == status and vars(loader) == before
    if status == "kept":
        assert tuning.speedup == approx(5) and "loader.num_workers = 2" in tuning.code
    else:
        assert row.reason == "it alters which data the code sees"


class Caching(TensorDataset):
    """Workers would throw their cache away after each epoch."""

    def __init__(self, data):
        super().__init__(data)
        self.cache = {}

    def __getitem__(self, index):
        if index not in self.cache:
            cost(200)
            self.cache[index] = super().__getitem__(index)
        return self.cache[index]


def test_a_dataset_that_caches_is_timed_with_its_cache_full():
    model, loader = Planted(factors(100)), DataLoader(Caching(images()), 2)
    optimizer = adamw(model, 0, 0)

    def epoch():
        for (x,) in loader:
            training(model, optimizer, x)()

    tuning = nbtime.tune(epoch, only="loader")
    assert tuning.before_s == approx(0.4) and not tuning.kept and not loader.dataset.cache


def test_a_loop_that_waits_for_data_is_not_compiled():
    model, loader = Planted(factors(20)), DataLoader(Slow(images()), 4)
    row = rows(nbtime.tune(lambda: [model(x) for (x,) in loader], only="compile"))["compile"]
    assert (row.status, row.reason) == ("not tried", "waiting for data takes 91% of the time")


def error(expected, actual):
    recorded = [outputs.Outputs(), outputs.Outputs()]
    for one, value in zip(recorded, (expected, actual), strict=True):
        one.add("it", value)
    return outputs.errors(*recorded)["it"]


@pytest.mark.parametrize(
    "expected, actual, size",
    [
        (torch.tensor([3.0, 4.0]), torch.tensor([3.0, 4.5]), 0.1),
        (torch.tensor([1, 2, 3, 4]), torch.tensor([1, 2, 3, 900]), 0.25),
        (torch.tensor([-math.inf, 2.0]), torch.tensor([-math.inf, 3.0]), 0.5),
        (torch.ones(2), torch.tensor([1, math.nan]), math.inf),
        (torch.ones(2), torch.ones(3), math.inf),
        (torch.zeros(2), torch.zeros(2), 0),
        (torch.eye(2).to_sparse(), 2 * torch.eye(2).to_sparse(), 1),
        (
            {"big": torch.ones(999), "small": torch.ones(1)},
            {"big": torch.ones(999), "small": torch.zeros(1)},
            1,
        ),
        ({"weights": torch.ones(1)}, {"weights": None}, math.inf),
        (2.0, 2.5, 0.25),
        ("a cat", "a dog", 1),
    ],
)
def test_relative_errors(expected, actual, size):
    assert error(expected, actual) == approx(size)


@pytest.mark.parametrize("prompt, share", [([[1, 2, 3]], 1 / 2), ([[3, 2, 1]], 1 / 5)])
def test_only_new_tokens_count_where_the_returned_ones_repeat_the_prompt(prompt, share):
    expected, actual = outputs.Outputs(), outputs.Outputs()
    for recorded, last in ((expected, 5), (actual, 9)):
        recorded.add(outputs.INPUT, ((), {"input_ids": torch.tensor(prompt)}))
        recorded.add(outputs.RETURNED, torch.tensor([[1, 2, 3, 4, last]]))
    assert outputs.errors(expected, actual)[outputs.RETURNED] == approx(share)
