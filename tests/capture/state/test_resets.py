"""Where calls would differ through state that can go back, it goes back before each call."""

import itertools

import pytest
import torch
from pytest import approx
from torch import nn

import nbtime
from nbtime.notes import Code
from tests.zoo import MS, Calls, Layer, cost

pytestmark = pytest.mark.usefixtures("clock")
X = torch.ones(2)
TOTAL = 0


def timing(function):
    result = nbtime.measure(function, budget=0.3)
    return result.samples, result.notes


def tree(function):
    layer = nn.Identity()
    result = nbtime.profile(lambda: layer(function()), repeat=4)
    return result.traced_samples + result.untraced_samples, result.notes


def variants(function):
    result = nbtime.sweep({"a": function, "b": function}, number=2, repeat=3)
    return [sample for cell in result.cells for sample in cell.timing.samples], result.notes


class Cache:
    def __init__(self, length):
        self.layers = [torch.ones(length)] if length else []

    def grow(self):
        self.layers[:] = [torch.cat([*self.layers, X])]
        return len(self.layers[0])


def growing_cache():
    cache = Cache(3)
    return lambda: cost(cache.grow())


def empty_cache():
    cache = Cache(0)
    return lambda: cost(3 + cache.grow())


def converging_values():
    x = torch.tensor([32.0])

    def halve():
        while x > 1:
            cost(1), x.div_(2)

    return halve


def conversion():
    model = nn.Linear(2, 2)
    return lambda: [cost(5 if model.weight.dtype == torch.float32 else 1), model.half()][0]


def hooks_that_pile_up():
    model = Layer(4)
    return lambda: [model.register_forward_hook(lambda *_: cost(1)), model(X)][1]


class Schedule:
    def __init__(self, costs):
        self.costs, self.index = costs, 0

    def step(self):
        cost(float(self.costs[self.index]))
        self.index += 1


def counted_steps():
    return Schedule(torch.arange(5, 500)).step


def counted_steps_with_no_tensor():
    return Schedule([5, 6, 7]).step


def exhausted_scheduler():
    model = Layer(5)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=4)
    return lambda: [model(X).sum().backward(), optimizer.step(), scheduler.step()][0]


def finished_trainer():
    class Trainer:
        epoch = 0

        def fit(self, model):
            cost(1)
            while self.epoch < 2:
                model(X).sum().backward()
                self.epoch += 1

    model, trainer = Layer(2), Trainer()
    return lambda: trainer.fit(model)


def loop_that_resumes_from_its_history():
    model, history = Layer(1), []

    def fit():
        cost(1)
        while len(history) < 4:
            history.append(model(X).sum().backward())

    return fit


def curriculum(factor):
    class Trainer:
        def __init__(self):
            self.model, self.ms = Layer(0), 5

        def step(self):
            cost(self.ms)
            self.ms = min(max(self.ms * factor, 0.1), 40)
            self.model(X).sum().backward()

    return Trainer().step


def loop_that_converges():
    model = nn.Linear(2, 1, bias=False)
    nn.init.ones_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), 0.125)

    def train():
        while True:
            cost(1)
            (loss := model(X).square().sum()).backward()
            optimizer.step()
            optimizer.zero_grad()
            if loss < 0.02:
                return

    return train


@pytest.mark.parametrize("tool", [timing, tree, variants])
@pytest.mark.parametrize(
    "make",
    [
        *(growing_cache, empty_cache, converging_values, conversion, hooks_that_pile_up),
        *(counted_steps, counted_steps_with_no_tensor, exhausted_scheduler),
        *(finished_trainer, loop_that_converges, loop_that_resumes_from_its_history),
        *(lambda: curriculum(8), lambda: curriculum(1 / 50)),
    ],
)
def test_every_sample_is_the_call_that_the_user_would_get_next(make, tool, clock):
    function = make()
    samples, notes = tool(function)
    assert samples == approx([5 * MS] * len(samples), rel=1e-3) and notes == []
    start = clock.now
    function()
    assert clock.now - start == approx(5 * MS)


def test_lbfgs_makes_as_many_passes_as_its_next_step():
    model, x = nn.Sequential(nn.Linear(1, 1), Layer(1)), torch.linspace(0, 1, 8)[:, None]
    optimizer = torch.optim.LBFGS(model.parameters(), line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        (loss := (model(x) - 2 * x).square().mean()).backward()
        return loss

    result = nbtime.profile(lambda: optimizer.step(closure), repeat=3)
    optimizer.step(closure)
    assert result.to_records()[0]["calls"] == optimizer.state[model[0].weight]["func_evals"] > 2
    assert "state restored between calls" in repr(result)


def test_a_small_one_time_cost_is_a_warm_up():
    def forward(self, x):
        if self.mask is None:
            self.mask = cost(2) or torch.ones(2)
        cost(5)

    model = Calls(forward, mask=None)
    result = nbtime.measure(lambda: model(X))
    assert (result.median, model.mask) == (approx(5 * MS), None)
    assert "reset" not in result.environment


@pytest.mark.parametrize("slows_down", [False, True])
def test_short_writes_in_place_run_in_blocks_unless_that_changes_their_time(slows_down):
    x = torch.zeros(1)
    result = nbtime.measure(lambda: cost(0.05 * (x.add_(1).item() ** slows_down)), budget=0.05)
    assert result.median == approx(0.05 * MS, rel=1e-3)
    assert ("reset" in result.environment) == slows_down


def test_a_write_that_gives_the_same_values_needs_no_reset():
    out = torch.zeros(2)
    result = nbtime.measure(lambda: [cost(5), torch.neg(X, out=out)])
    assert "reset" not in result.environment and not out.any()


@pytest.mark.parametrize("fails", [lambda n: n == 3, lambda n: n >= 3, lambda n: n % 3 == 0])
def test_an_error_that_the_state_does_not_cause_is_raised(fails):
    model, numbers = Layer(5), itertools.count(1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step():
        model(X).sum().backward()
        optimizer.step()
        return 1 / (not fails(next(numbers)))

    with pytest.raises(ZeroDivisionError):
        nbtime.measure(step)
    assert model.weight == 1


def test_training_on_a_used_up_iterator_is_still_named():
    model, batches = Layer(), iter([X] * 3)
    result = nbtime.measure(lambda: [cost(1), [model(x).sum().backward() for x in batches]])
    assert result.notes[0].code is Code.FIRST_CALL_ONLY


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("holder", ["TOTAL", "outputs", "model.history"])
def test_the_peak_of_a_leaking_step_is_one_calls(holder, trains):
    model, x = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), Layer(5)), torch.ones(32, 8)
    optimizer, outputs, model.history = torch.optim.SGD(model.parameters(), 0), [], []

    def step():
        global TOTAL
        loss = model(x).mean()
        if trains:
            loss.backward(retain_graph=True)
            optimizer.zero_grad()
        if holder == "TOTAL":
            TOTAL = TOTAL + loss
        else:
            (outputs if holder == "outputs" else model.history).append(loss)

    repeated = nbtime.profile(step, memory=True, repeat=10)
    outputs.clear()
    once = nbtime.profile(step, memory=True, once=True)
    globals()["TOTAL"] = 0
    assert repeated.allocations.total_peak_bytes == once.allocations.total_peak_bytes
    (note,) = [note for note in repeated.notes if note.code is Code.LEAK]
    assert note.topic == holder and ("4 B or more" if torch.__version__ < "2.7" else "KiB") in note
