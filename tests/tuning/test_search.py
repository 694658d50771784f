"""The search, on the fake clock: what it keeps, what it reports, and when it stops."""

import itertools
import random
import sys

import pytest
import torch
from pytest import approx

import nbtime
from nbtime.capture.core import machine
from nbtime.capture.torch_private import private
from nbtime.tuning.changes.int8 import Int8
from nbtime.tuning.edits import Edit
from tests.tuning.planted import Planted, adamw, factors, images, rows, training
from tests.zoo import MS, cost

pytestmark = pytest.mark.usefixtures("clock")
CHEAP = ["autocast", "channels-last", "fused-optimizer", "inference-mode"]
NAMES = """autocast tf32 cudnn-benchmark channels-last fused-optimizer inference-mode compile
attention kv-cache loader threads int8""".split()


def tune_inference(costs, only=CHEAP, **options):
    model, x = Planted(costs).eval(), images()
    return nbtime.tune(lambda: model(x), only=only, **options)


def test_changes_are_kept_on_top_of_one_another():
    model = Planted(factors(autocast=0.5, channels_last=1.2))
    optimizer = adamw(model)
    step = training(model, optimizer, images())
    tuning = nbtime.tune(step, only=CHEAP)
    assert (tuning.before_s, tuning.after_s) == approx((140 * MS, 60 * MS))
    assert tuning.speedup == approx(140 / 60)
    assert tuning.kept == ["autocast", "fused-optimizer"]
    found = rows(tuning)
    assert [found[name].speedup for name in tuning.kept] == approx([140 / 90, 90 / 60])
    assert found["fused-optimizer"].error < 1e-3 < found["autocast"].error == tuning.error < 0.02
    assert (found["channels-last"].status, found["channels-last"].reason) == (
        "no gain",
        "1.14× slower",
    )
    assert found["inference-mode"].status == "not applicable"
    assert (found["compile"].status, found["compile"].reason) == ("not tried", "left out by only")
    records = tuning.to_records()
    assert sorted(record["change"] for record in records) == sorted(NAMES)
    assert list(records[0]) == "change status speedup error one_time_s reason".split()


@pytest.mark.parametrize("factor", [1.0, 0.98])
def test_a_tiny_gain_is_not_worth_code(factor):
    tuning = tune_inference(factors(autocast=factor))
    assert (tuning.speedup, tuning.code, tuning.error, tuning.kept) == (1.0, "", 0.0, [])
    assert repr(tuning).startswith("No change was kept: 100 ms per call")
    tuning.apply()


def test_noise_keeps_nothing_and_hides_no_real_gain(clock):
    def noise():  # nbtime would rewind a generator.
        return random.Random(clock.now).lognormvariate(0, 0.1)

    gain = factors(autocast=0.7)
    idle = [tune_inference(lambda _: 100 * noise(), budget=1000) for _ in range(6)]
    real = tune_inference(lambda active: gain(active) * noise(), budget=1000)
    assert [tuning.kept for tuning in idle] == [[]] * 6
    assert real.kept == ["autocast"] and real.speedup == approx(1 / 0.7, rel=0.15)


def test_a_change_that_helps_only_with_a_later_one_gets_a_second_chance():
    times = {(): 100, ("channels-last",): 105, ("autocast",): 80, ("autocast", "channels-last"): 40}
    tuning = tune_inference(lambda active: times[tuple(sorted(active & {*CHEAP[:2]}))])
    assert tuning.kept == ["autocast", "channels-last"] and tuning.speedup == approx(2.5)


@pytest.mark.parametrize("later_ms", [100, 98])
def test_a_gain_that_does_not_hold_in_fresh_samples_is_dropped(clock, later_ms):
    def costs(active):
        return 100 if "autocast" not in active else 50 if clock.now < 1.9 else later_ms

    tuning = tune_inference(costs, ["autocast"])
    assert (tuning.speedup, tuning.code) == (1.0, "")
    assert rows(tuning)["autocast"].reason == "its gain did not hold in the final comparison"


def test_a_one_time_cost_and_when_it_is_repaid():
    once = iter([1000])

    def costs(active):
        return 80 + sum(once) if "channels-last" in active else 100

    row = rows(tuning := tune_inference(costs))["channels-last"]
    assert (row.one_time_s, row.repaid_after) == (approx(1.0), 50)
    assert "1.00 s, repaid in 50 calls" in repr(tuning)


@pytest.mark.parametrize("error", [ValueError("no such kernel"), torch.OutOfMemoryError("full")])
def test_a_change_that_raises_is_a_row_and_the_search_goes_on(error):
    def costs(active):
        if "channels-last" in active:
            raise error
        return 50 if "autocast" in active else 100

    tuning = tune_inference(costs)
    row = rows(tuning)["channels-last"]
    assert (row.status, row.reason) == ("failed", f"{type(error).__name__}: {error}")
    assert tuning.kept == ["autocast"]


def test_a_far_slower_change_is_abandoned_in_its_first_call(clock):
    tuning = tune_inference(factors(autocast=100), ["autocast"])
    assert rows(tuning)["autocast"].reason == "stopped after 4 times a call's time"
    assert clock.now < 11


@pytest.mark.parametrize("budget", [0.5, 3, 6, 12])
def test_the_search_ends_within_its_budget(clock, budget):
    tuning = tune_inference(
        factors(400, autocast=0.9, channels_last=0.9, inference_mode=0.9), budget=budget
    )
    assert clock.now <= budget
    late = [row for row in tuning.rows if "budget" in row.reason]
    assert bool(late) and all(row.status == "not tried" for row in late)
    assert bool(tuning.kept) == (budget == 12)
    assert ("left no time to try" in repr(tuning)) == (budget < 12)


def interrupt():
    raise KeyboardInterrupt


def exit_on_an_interrupt():
    try:
        interrupt()
    except KeyboardInterrupt:
        sys.exit(1)


@pytest.mark.parametrize("stop", [interrupt, exit_on_an_interrupt])
def test_an_interrupt_keeps_the_best_so_far_and_restores_everything(stop):
    def costs(active):
        if "autocast" in active:
            stop()
        return 50 if "channels-last" in active else 100

    model, x = Planted(costs).eval(), images()
    with pytest.raises(KeyboardInterrupt):
        nbtime.tune(lambda: model(x), only=CHEAP)
    tuning = nbtime.last()
    assert tuning.kept == ["channels-last"] and tuning.speedup == approx(2)
    assert repr(tuning).startswith("About 2.00× faster so far\nNote: Interrupted")
    assert model.conv.weight.is_contiguous() and "forward" not in vars(model)
    tuning.apply()
    assert not model.conv.weight.is_contiguous()


def test_fewer_threads_are_tried_for_as_long_as_they_help(monkeypatch):
    monkeypatch.setattr(machine, "usable_cores", lambda: 8)
    before, times = torch.get_num_threads(), {8: 100, 4: 80, 2: 50, 1: 70}
    torch.set_num_threads(8)
    try:
        tuning = nbtime.tune(lambda: cost(times[torch.get_num_threads()]))
        assert torch.get_num_threads() == 8
    finally:
        torch.set_num_threads(before)
    assert tuning.code.endswith("\ntorch.set_num_threads(2)\n") and tuning.speedup == approx(2)
    assert tuning.error is None


def test_a_step_every_fourth_call_counts_for_its_share():
    model, x = Planted(factors(100)), images()
    optimizer, calls = adamw(model, 200, 40), {"count": 0}

    def accumulate():
        model(x).square().mean().backward()
        calls["count"] += 1
        if calls["count"] % 4 == 0:
            optimizer.step()
            optimizer.zero_grad()

    tuning = nbtime.tune(accumulate, only="fused-optimizer")
    assert (tuning.before_s, tuning.after_s) == approx((150 * MS, 110 * MS))
    assert calls == {"count": 0}


def test_long_steps_do_not_pay_for_the_optimizers_state_each_time():
    model = Planted(factors(1000))
    optimizer = adamw(model, 500, 100)
    optimizer.register_step_pre_hook(lambda own, *_: cost(0 if own.state else 900))
    weight = model.linear.weight.detach().clone()
    tuning = nbtime.tune(training(model, optimizer, images()), only="fused-optimizer")
    assert (tuning.before_s, tuning.after_s) == approx((1.5, 1.1))
    assert not optimizer.state and torch.equal(model.linear.weight, weight)


def test_code_that_works_only_once_is_restored_before_each_call():
    model = Planted(factors(10, autocast=0.5))
    step, trainer = training(model, adamw(model, 0, 0), images()), {"done": 0}

    def fit():
        while trainer["done"] < 5:
            trainer["done"] += 1
            step()

    tuning = nbtime.tune(fit, only="autocast")
    assert (tuning.before_s, tuning.after_s) == approx((50 * MS, 25 * MS))


def test_each_runs_before_every_call_and_is_not_timed():
    model, x, pending = Planted(factors(autocast=0.5)).eval(), images(), []
    tuning = nbtime.tune(
        lambda: model(pending.pop()), each=lambda: cost(300) or pending.append(x), only="autocast"
    )
    assert tuning.speedup == approx(2)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"only": ["amp", "compile"]}, "only has the unknown change 'amp'.*are attention, auto"),
        ({"skip": "fused"}, "Did you mean fused-optimizer"),
        ({"only": [1]}, "only must be a list of names"),
        ({"tolerance": 5}, "tolerance must be a fraction from 0 to 1"),
        ({"tolerance": float("nan")}, "tolerance must be a fraction"),
        ({"budget": 0}, "budget must be a positive number"),
        ({"threads": [1, 2]}, "one piece of code"),
    ],
)
def test_bad_options_are_refused_before_the_code_runs(options, message):
    with pytest.raises(nbtime.UsageError, match=message):
        nbtime.tune(lambda: 1 / 0, **options)


def test_the_codes_own_error_is_raised_as_it_is():
    with pytest.raises(ZeroDivisionError):
        nbtime.tune(lambda: 1 / 0)


def test_a_decorated_model_is_refused():
    model, x = nbtime.decorate(Planted(factors())), images()
    with pytest.raises(nbtime.UsageError, match=r"nbtime.undecorate\(model\)"):
        nbtime.tune(lambda: model(x))
    nbtime.undecorate(model)


def test_one_disturbed_round_does_not_rule_a_change_out():
    calls = itertools.count()

    def costs(active):
        if "autocast" not in active:
            return 300
        return 900 if next(calls) == 1 else 200  # Its first sample follows one checked call.

    assert tune_inference(costs, ["autocast"]).kept == ["autocast"]


@pytest.fixture
def in_compiled_code(monkeypatch):
    """Fakes `torch.compile`. The list is non-empty while a compiled function runs."""
    graphs, running = [], []

    def compile_(forward, **options):
        def compiled(*args):
            graphs[:], running[:] = [1], [1]
            try:
                return forward(*args)
            finally:
                running.clear()

        return compiled

    monkeypatch.setattr(torch, "compile", compile_)
    monkeypatch.setattr(private, "compiler_counts", lambda: (len(graphs), 0))
    return running


@pytest.mark.parametrize("compiled_ms", [80, 100])
@pytest.mark.parametrize("forms_ms", [(50, 40), (100, 40), (40, 50)])
def test_each_form_of_a_change_is_tried_compiled(
    monkeypatch, in_compiled_code, compiled_ms, forms_ms
):
    forms = [Edit(f"{ms} ms", "Quantize.", f"model.form = {ms}") for ms in forms_ms]
    monkeypatch.setattr(Int8, "edits", lambda *_: forms)

    def costs(_):
        if in_compiled_code:
            return model.form or compiled_ms
        return 150 if model.form else 100

    model, x = Planted(costs).eval(), images()
    model.form = None
    tuning = nbtime.tune(lambda: model(x), only=["int8", "compile"], budget=1000)
    assert tuning.kept == ["compile", "int8"] and tuning.speedup == approx(2.5)
    assert tuning.code.count("model.form") == tuning.code.count("torch.compile") == 1
    assert rows(tuning)["int8"].title == "40 ms"


def test_the_final_comparison_outlasts_a_disturbance_of_one_row():
    gains = factors(10, autocast=0.8, channels_last=0.8)
    disturbed = iter([8] * 50 + [30] * 18)  # The search is over by then.

    def costs(active):
        return next(disturbed, 8) if active - {"threads"} == {"channels-last"} else gains(active)

    tuning = tune_inference(costs, ["autocast", "channels-last"], budget=10)
    assert next(disturbed, None) is None
    assert [rows(tuning)[name].speedup > 1 for name in tuning.kept] == [True, True]


def test_inference_mode_is_tried_again_once_the_model_is_compiled(in_compiled_code):
    tuning = tune_inference(
        lambda active: (40 if "inference-mode" in active else 80) if in_compiled_code else 100,
        ["inference-mode", "compile"],
    )
    assert tuning.kept == ["compile", "inference-mode"] and tuning.speedup == approx(2.5)
