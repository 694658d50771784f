"""decorate(model, every=50): what it costs, and how near its estimates come."""

import copy
import functools
import random
import statistics

import torch
from torch import nn

import nbtime
from tests.benchmarks import faults
from tests.benchmarks.tools import Figure, at_most, must_miss, one_thread, seconds
from tests.zoo import cost, small_gpt2

EVERY, STEPS = 50, 2000
POINTS = "{:.1f} pt".format


def _block_ratios(plain, sampled, run, blocks):
    """Each block holds one timed call, with the putting in and taking out of its wrappers."""
    models, order = [plain, nbtime.decorate(sampled, every=EVERY)], random.Random(0)
    [run(model) for model in models]
    for _ in range(blocks):
        spent = [0.0, 0.0]
        for _ in range(EVERY):
            for which in order.sample(range(2), 2):
                spent[which] += seconds(functools.partial(run, models[which]))
        yield spent[1] / spent[0]
    nbtime.undecorate(sampled)


def sampled_over_plain(model, run, blocks):
    """Two models with the same weights take turns call by call, and swap roles halfway."""
    twins = [copy.deepcopy(model, {id(p): p for p in model.parameters()}) for _ in range(2)]
    halves = [_block_ratios(*pair, run, blocks) for pair in (twins, twins[::-1])]
    return statistics.geometric_mean(statistics.median(half) for half in halves)


def _overhead(title, model, run, blocks):
    figure = at_most(title, sampled_over_plain(model, run, blocks), 1.02)
    yield figure
    with faults.slow_wrappers_left_in(ms=0.05):
        faulty = at_most(title, sampled_over_plain(model, run, 1), 1.02)
    yield must_miss("wrappers left in, at 50 µs each", faulty, figure)


def every_on_short_calls():
    """wall time with every=50 over the plain model's, one thread"""
    tiny = nn.Sequential(*[nn.Sequential(nn.Linear(32, 32), nn.ReLU()) for _ in range(100)])
    x, ids = torch.randn(4, 32), torch.randint(2000, (1, 16))
    with one_thread():
        title = "100 tiny blocks with backward"
        yield from _overhead(title, tiny, lambda model: model(x).sum().backward(), 15)
        with torch.no_grad():
            yield from _overhead("GPT-2, 1×16", small_gpt2().eval(), lambda model: model(ids), 15)


def every_on_a_training_step():
    """wall time with every=50 over the plain model's, one thread"""
    ids = torch.randint(2000, (2, 64))

    def step(model):
        model(ids, labels=ids).loss.backward()

    with one_thread():
        yield from _overhead("GPT-2 with backward, 2×64", small_gpt2(), step, 4)


class _Waits(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, layer):
        ctx.layer = layer
        layer.wait(layer.forward_ms)
        return x

    @staticmethod
    def backward(ctx, grad):
        ctx.layer.wait(ctx.layer.backward_ms)
        return grad, None


class Varying(nn.Module):
    """Its costs depend on the step. It adds up all its waits itself, on the plain clock."""

    def __init__(self, forward_ms, backward_ms):
        super().__init__()
        self.forward_ms, self.backward_ms = forward_ms, backward_ms
        self.step, self.waited_s = -1, 0.0

    def wait(self, ms):
        self.waited_s += seconds(lambda: cost(ms(self.step)))

    def forward(self, x):
        self.step += 1
        return _Waits.apply(x, self)


def cycles():
    return nn.Sequential(
        Varying(lambda step: 1, lambda step: 2),
        Varying(lambda step: 1, lambda step: 4 if step % 4 == 3 else 0.5),
        Varying(lambda step: 3 if step % 50 < 10 else 0.5, lambda step: 0.5),
        Varying(lambda step: 0.5, lambda step: step % 50 / 25),
    )


def one_rare_call():
    return nn.Sequential(
        Varying(lambda step: 1, lambda step: 2),
        Varying(lambda step: 20 if step % 50 == 0 else 0.5, lambda step: 0.5),
    )


def worst_share_error(model):
    """In percentage points."""
    x = torch.ones(2, requires_grad=True)
    nbtime.decorate(model, every=EVERY)
    for _ in range(STEPS):
        model(x).sum().backward()
    shares = {record["path"]: record["share"] for record in nbtime.tree(model).to_records()}
    total_s = sum(layer.waited_s for layer in model)
    errors = (shares[path] - layer.waited_s / total_s for path, layer in model.named_children())
    return 100 * max(map(abs, errors))


def every_estimates():
    """worst error of a row's share in points, with every=50 over 2,000 steps"""
    title = "a steady row, a period of 4, and two periods of 50"
    figure = at_most(title, worst_share_error(cycles()), 2, POINTS)
    yield figure
    with faults.fixed_stride():
        faulty = at_most(title, worst_share_error(cycles()), 2, POINTS)
    yield must_miss("every 50th call timed", faulty, figure)
    yield Figure(
        "one call in 50 that takes six times as long", POINTS(worst_share_error(one_rare_call()))
    )


ALL = [every_on_short_calls, every_on_a_training_step, every_estimates]
