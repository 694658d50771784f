"""Each variant has a state of its own, and calls that do different work are noticed."""

import functools
import itertools
import re

import pytest
import torch
from pytest import approx
from torch import nn

import nbtime
from nbtime.capture.state import snapshot
from nbtime.capture.state.guard import StateGuard
from nbtime.notes import LEADING, Code
from nbtime.render.views import kinds
from tests.capture.wording import flat
from tests.zoo import MS, Calls, Layer, cost, rows

pytestmark = pytest.mark.usefixtures("clock")
X = torch.ones(2)
MODE = 4


def medians(sweep):
    return [round(record["median_s"] / MS, 3) for record in sweep.to_records()]


def lead(result):
    """The note that leads, in the list, and after the headline in the text and the HTML."""
    note = result.notes[0]
    headline = kinds.view(result).headline
    assert note.code in LEADING and flat(result).startswith(f"{headline} Note: {note}")
    body = result._repr_html_().split("</style>")[1]
    assert re.findall(r'<div class="(nbtime-[\w-]+)', body)[:2] == [
        "nbtime-headline",
        "nbtime-note",
    ]
    return note


def set_mode():
    global MODE
    MODE = 1


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.eval(),
        lambda model: model.scale.data.fill_(0.25),
        lambda model: model.sizes.update(ms=1),
        lambda model: torch.set_float32_matmul_precision("medium"),
        lambda model: set_mode(),
    ],
)
@pytest.mark.parametrize("order", [list, reversed])
def test_a_variant_is_timed_as_if_it_were_alone(change, order, size):
    def forward(self, x):
        is_exact = torch.get_float32_matmul_precision() == "highest"
        cost(
            min(
                4 * self.scale.item(),
                self.sizes["ms"],
                MODE,
                4 if self.training and is_exact else 1,
            )
        )

    model = Calls(forward, scale=nn.Parameter(torch.ones(1)), sizes={"ms": 4})
    variants = {"plain": lambda: model(X), "changed": lambda: [change(model), model(X)][1]}
    sweep = nbtime.sweep(dict(order(variants.items())), budget=0.05)
    assert list(order(medians(sweep))) == [4, 1]
    trees = nbtime.profile(dict(order(variants.items())), repeat=3)
    assert list(order([round(cell.tree.total_s / MS) for cell in trees.cells])) == [4, 1]


def test_a_training_variants_state_goes_on_from_its_own_last_call(size):
    model, seen = nn.Linear(1, 1), {1: [], 10: []}
    nn.init.zeros_(model.bias)
    optimizer = torch.optim.SGD([model.bias], 1)

    def adding(step):
        def train():
            optimizer.zero_grad()
            (-step * model.bias).sum().backward()
            optimizer.step()
            return cost(5), seen[step].append(model.bias.item())

        return train

    nbtime.sweep({"ones": adding(1), "tens": adding(10)}, number=1, repeat=4)
    assert (seen, model.bias.item()) == ({1: [1, 2, 3, 4, 5], 10: [10, 20, 30, 40, 50]}, 0)


def test_switching_is_outside_the_timed_span(monkeypatch):
    write = snapshot.Snapshot.write
    monkeypatch.setattr(snapshot.Snapshot, "write", lambda *args: cost(50) or write(*args))
    sweep = nbtime.sweep({"a": lambda: cost(2), "b": lambda: cost(3)})
    assert [cell.timing.max for cell in sweep.cells] == approx([2 * MS, 3 * MS])


def test_a_used_up_iterator_and_a_cached_function_lead():
    batches, cached = iter(range(30)), functools.cache(lambda: cost(30))
    for name, work in {
        "batches": lambda: [cost(0.1), [cost(1) for _ in batches]],
        "cached": lambda: [cost(0.1), cached()],
    }.items():
        note = lead(nbtime.measure(work))
        assert (
            note.code is Code.FIRST_CALL_ONLY
            and f"to change {name}." in note
            and "once=True" in note
        )


def test_a_slow_start_is_not_taken_for_the_work():
    model, optimizer_of = nn.Linear(2, 2), functools.partial(torch.optim.Adam, lr=0.1)
    optimizer = optimizer_of(model.parameters())
    for work in (
        lambda: model.eval()(X),
        lambda: [model(X).sum().backward(), optimizer.step(), optimizer.zero_grad()],
    ):
        globals()["AMOUNTS"] = itertools.chain([500], itertools.repeat(5))
        timing = nbtime.measure(lambda work=work: [cost(next(globals()["AMOUNTS"])), work()])
        assert timing.notes == []


def test_a_list_leads_only_if_the_calls_slow_down_and_renewing_it_ends_that():
    tokens = []
    assert "tokens grew" in lead(nbtime.measure(lambda: [tokens.append(1), cost(len(tokens))]))
    steady = nbtime.measure(lambda: [tokens.append(1), cost(5)])
    assert [note.code for note in steady.notes] == [Code.NOT_PUT_BACK]
    renewed = nbtime.measure(lambda: [tokens.append(X), cost(5)], each=tokens.clear)
    assert [note.code for note in renewed.notes] == [Code.NOT_PUT_BACK]


class SlowSGD(torch.optim.SGD):
    def step(self):
        cost(40)


def accumulating(period):
    model = Layer(2)
    optimizer, model.calls = SlowSGD(model.parameters()), 0

    def micro_step():
        model(X).sum().backward()
        model.calls += 1
        if model.calls % period == 0:
            optimizer.step()

    return micro_step


@pytest.mark.parametrize("period, repeat", [(8, 32), (8, None), (2, None), (5, 7), (100, None)])
def test_a_tree_spreads_a_periodic_step_over_the_runs(period, repeat):
    tree = nbtime.profile(accumulating(period), repeat=repeat)
    assert (rows(tree)["optimizer"]["total_s"], rows(tree)[""]["total_s"]) == (40 / period, 2)
    assert f"once in about {period} runs" in lead(tree) and "about the same as" not in flat(tree)
    assert tree.untraced_s in (approx((2 + 40 / period) * MS, rel=1e-3), approx(2 * MS, rel=1e-3))


@pytest.mark.parametrize("period", [4, 8, 120])
def test_a_card_spreads_a_periodic_step_over_the_calls(period):
    timing = nbtime.measure(accumulating(period))
    assert timing.median == approx((2 + 40 / period) * MS, rel=0.01)
    whole = nbtime.measure(accumulating(period), number=period)
    assert (whole.median, whole.notes) == (approx((2 + 40 / period) * MS, rel=1e-4), [])


def test_slow_calls_with_no_visible_cause_count_too():
    def every(*gaps):
        amounts = itertools.cycle([ms for gap in gaps for ms in [2] * (gap - 1) + [40]])
        return Calls(lambda self, x: cost(next(amounts)))

    regular, irregular = every(8), every(5, 9)
    assert nbtime.measure(lambda: regular(X)).median == approx(54 / 8 * MS, rel=0.05)
    assert nbtime.measure(lambda: irregular(X)).median == approx(104 / 14 * MS, rel=0.05)
    assert nbtime.profile(lambda: regular(X), repeat=64).total_s == approx(54 / 8 * MS, rel=0.05)


def test_a_slow_first_call_is_not_the_answer_when_samples_are_asked_for():
    amounts = itertools.chain([6000], itertools.repeat(20))
    timing = nbtime.measure(lambda: cost(next(amounts)), repeat=5)
    assert (timing.first_call, timing.samples) == (approx(6), approx([20 * MS] * 5))


@pytest.mark.parametrize(
    "tool",
    [
        lambda call: nbtime.profile(call, backward=True, ops=True, repeat=3),
        lambda call: nbtime.profile(lambda: call().sum().backward(), repeat=3),
        lambda call: nbtime.measure(lambda: call().sum().backward(), number=2, repeat=3),
    ],
)
def test_each_backward_pass_starts_with_no_gradient_as_the_first_did(tool):
    model, fresh = Layer(), []
    tool(lambda: fresh.append(model.weight.grad is None) or model(X))
    assert len(fresh) > 3 and all(fresh) and model.weight.grad is None


def test_gradients_that_an_optimizer_is_given_are_left_to_accumulate():
    model, seen = Layer(), []
    optimizer = torch.optim.SGD(model.parameters(), 0)

    def step():
        model(X).sum().backward()
        optimizer.step()
        seen.append(model.weight.grad.item())

    nbtime.measure(step, number=1, repeat=2)
    assert seen == [2, 4, 6]


def test_skipped_steps_and_a_varying_count_of_passes_are_no_period():
    model = Layer(5)
    optimizer, model.calls = torch.optim.SGD(model.parameters(), 0), 0

    def step():
        model.calls += 1
        for _ in range(1 + model.calls % 2):
            model(X).sum().backward()
        if model.calls > 3:
            optimizer.step()

    assert Code.PERIODIC not in [note.code for note in nbtime.measure(step).notes]


def test_late_writes_and_random_draws_stay_with_their_variant():
    model, calls, seen = Layer(5), itertools.count(1), set()

    def writes():
        cost(5), torch.rand(1)
        if next(calls) % 3 == 0:
            model.weight.data.zero_()

    def looks():
        cost(5), seen.add((model.weight.item(), torch.get_rng_state().numpy().tobytes()))

    nbtime.sweep({"writes": writes, "looks": looks}, number=1, repeat=9)
    assert [weight for weight, _ in seen] == [1]


def test_every_sample_of_several_variants_follows_a_switch(monkeypatch):
    order, switch_out = [], StateGuard._switch_out
    monkeypatch.setattr(
        StateGuard, "_switch_out", lambda *a, **k: order.append("switch") or switch_out(*a, **k)
    )
    variants = {name: lambda: order.append("call") or cost(5) for name in "ab"}
    nbtime.sweep(variants, number=1, repeat=9)
    assert order[:39] == ["call", "switch"] * 19 + ["call"]


def test_the_call_after_a_switch_is_no_sample(monkeypatch):
    switch_out = StateGuard._switch_out
    monkeypatch.setattr(
        StateGuard, "_switch_out", lambda *a, **k: globals().update(COLD=1) or switch_out(*a, **k)
    )
    sweep = nbtime.sweep(dict.fromkeys("ab", lambda: cost(2 + globals().pop("COLD", 0))), repeat=6)
    assert medians(sweep) == [2, 2]
