import contextlib
import random
import threading
import time

import numpy
import pytest
import torch
from pytest import approx
from torch import nn

import nbtime
from nbtime.capture.state.records import memory, randomness
from tests.zoo import MS, Training, assert_identical, cost

pytestmark = pytest.mark.usefixtures("clock")
HIDDEN = {}
TOOLS = {
    "measure": nbtime.measure,
    "inspect": lambda fn: nbtime.measure(fn, ops=True, memory=True, repeat=2),
    "profile": lambda fn: nbtime.profile(fn, repeat=2),
    "sweep": lambda fn: nbtime.sweep(
        {"a": lambda n: fn(), "b": lambda n: fn()}, axes={"n": [1, 2]}, repeat=2
    ),
}


def out_of_reach(function):
    """A caller in which reading the code finds nothing."""
    HIDDEN["function"] = function
    return lambda: globals()["HIDDEN"]["function"]()


@pytest.mark.parametrize("tool", TOOLS)
def test_a_training_step_does_not_train(tool, size):
    training = Training()
    before, grads = training.state(), [p.grad for p in training.model.parameters()]
    TOOLS[tool](lambda: training.step())
    assert_identical(training.state(), before)
    assert all(p.grad is grad for p, grad in zip(training.model.parameters(), grads, strict=True))


@pytest.mark.parametrize("tool", ["measure", "profile"])
def test_a_model_that_reading_cannot_find_is_caught_as_it_runs(tool, size):
    training = Training()

    def step():
        cost(20)
        training.model(training.x).sum().backward()
        training.optimizer.step()
        training.scheduler.step()
        training.optimizer.zero_grad()

    before = training.state()
    TOOLS[tool](out_of_reach(step))
    assert_identical(training.state(), before)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_state_is_restored_after_an_error_or_interrupt(error, size):
    training, calls = Training(), []

    def step():
        training.model.train()
        training.step()
        calls.append(1)
        if len(calls) == 3:
            raise error

    before = training.state()
    with pytest.raises(error):
        nbtime.measure(step)
    assert_identical(training.state(), before)


def test_training_goes_on_exactly_as_it_would_have():
    def train(timed):
        torch.manual_seed(1)
        training = Training()
        if timed:
            nbtime.measure(training.step)
        training.step()
        return training.state()

    assert_identical(train(timed=True), train(timed=False))


def test_a_fresh_optimizer_that_steps_only_on_later_runs_stays_fresh(size):
    model, calls = nn.Linear(2, 2), []
    optimizer, weight = torch.optim.Adam(model.parameters()), model.weight.clone()

    def step():
        calls.append(cost(10))
        model(torch.ones(2)).sum().backward()
        if len(calls) % 4 == 0:
            optimizer.step()

    nbtime.measure(out_of_reach(step))
    assert (len(optimizer.state), model.weight.grad) == (0, None)
    assert_identical(model.weight, weight)


def test_an_update_by_hand_through_data_is_undone(size):
    w = torch.ones(3, requires_grad=True)

    def step():
        cost(10)
        w.sum().backward()
        w.data -= w.grad

    nbtime.measure(out_of_reach(step))
    assert (w.tolist(), w.grad) == ([1, 1, 1], None)


def decay(model):
    for parameter in model.parameters():
        parameter *= 0.5


def set_row(model):
    model.weight[0] = 7


@pytest.mark.parametrize(
    "write",
    [
        decay,
        set_row,
        lambda model: [p.mul_(0.5) for p in model.parameters()],
        lambda model: model.weight.data.zero_(),
        lambda model: nn.init.ones_(model.weight),
        lambda model: model.reset_parameters(),
    ],
)
def test_weights_written_with_no_backward_are_restored(write, size):
    model = nn.Linear(2, 2).requires_grad_(False)
    weight = model.weight.clone()
    nbtime.measure(lambda: [cost(10), write(model)])
    assert_identical(model.weight, weight)


def test_training_on_another_thread_is_not_undone():
    theirs, ours = Training(), Training()
    go, done = threading.Event(), threading.Event()
    thread = threading.Thread(target=lambda: [go.wait(), theirs.step(), done.set()])
    thread.start()
    nbtime.measure(lambda: [ours.step(), go.set(), done.wait()], repeat=1)
    thread.join()
    assert (theirs.scheduler.last_epoch, int(theirs.model[1].num_batches_tracked)) == (2, 2)
    assert ours.scheduler.last_epoch == 1


def test_a_write_inside_a_library_is_restored(size):
    model = nn.Embedding(4, 4, max_norm=0.1)
    weight = model.weight.clone()
    assert nbtime.measure(lambda: [cost(10), model(torch.tensor([1]))]).notes == []
    assert_identical(model.weight, weight)


def test_copying_is_kept_out_of_every_time(monkeypatch, size):
    read = memory.Memory.read
    monkeypatch.setattr(memory.Memory, "read", lambda one: cost(100) or read(one))
    step = out_of_reach(Training().step)
    timing, tree = nbtime.measure(step), nbtime.profile(step, max_call=0.001)
    assert (timing.first_call, timing.max, tree.total_s) == approx([20 * MS] * 3, rel=1e-4)


def test_a_loss_from_before_can_be_back_propagated_after(size):
    training = Training()
    loss = training.model(training.x).sum()
    expected = torch.autograd.grad(loss, training.model[0].weight, retain_graph=True)
    nbtime.measure(training.step)
    assert_identical(torch.autograd.grad(loss, training.model[0].weight), expected)


def test_random_draws_are_those_of_an_untimed_run():
    generator = torch.Generator()

    def draw():
        cost(10)
        own = torch.rand(1, generator=generator).item()
        return nn.Dropout()(torch.ones(9)).tolist(), own, random.random(), numpy.random.rand()

    def seed():
        for seeder in (torch.manual_seed, generator.manual_seed, random.seed, numpy.random.seed):
            seeder(5)

    seed()
    expected = draw()
    seed()
    nbtime.measure(draw)
    assert draw() == expected


def test_what_the_set_up_changes_is_undone_too():
    model = nn.Linear(2, 2)
    weight = model.weight.clone()
    seen = []

    def setup(dtype):
        seen.append(model.weight.dtype)
        model.eval().to(dtype).requires_grad_(False).register_forward_hook(lambda *_: None)
        return torch.ones(2, dtype=dtype)

    nbtime.sweep(
        lambda x: [cost(5), model(x)], axes={"dtype": [torch.bfloat16, torch.float64]}, setup=setup
    )
    assert seen == [torch.float32] * 2
    assert model.training and model.weight.requires_grad and not model._forward_hooks
    assert_identical(model.weight, weight)


def test_a_cache_and_its_length_are_restored_together():
    class Cached(nn.Module):
        def __init__(self):
            super().__init__()
            self.length = 1
            self.register_buffer("table", torch.zeros(1))

        def forward(self, n):
            if n > self.length:
                self.length, self.table = n, torch.zeros(n)
            return self.table[n - 1]

    model = Cached()
    nbtime.measure(lambda: [cost(5), model(8)])
    assert (model.length, len(model.table)) == (1, 1)


def test_an_operand_written_in_place_is_restored_unless_once_is_given(size):
    x, out, array = torch.zeros(2), torch.zeros(2), numpy.zeros(4)

    def write():
        cost(5), x.add_(1), torch.add(x, 1, out=out), numpy.add(array, 1, out=array)

    assert nbtime.measure(write, budget=0.05).notes == []
    assert not (x.any() or out.any() or array.any())
    nbtime.measure(write, once=True)
    assert out.tolist() == [2, 2]


def test_the_history_that_a_write_adds_to_a_tensor_is_named():
    hidden = torch.ones(2, requires_grad=True) * 2
    (note,) = nbtime.measure(lambda: [cost(5), hidden.mul_(2)], repeat=2).notes
    assert (note.topic, hidden.tolist()) == ("hidden.grad_fn", [2, 2])


DRAWS = {
    "torch": lambda: torch.rand(1, dtype=torch.float64).item(),
    "numpy": numpy.random.rand,
    "python": random.random,
}


@contextlib.contextmanager
def in_the_background(work):
    stop = threading.Event()

    def loop():
        while not stop.wait(0.001):
            work()

    (thread := threading.Thread(target=loop)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@pytest.mark.parametrize("draws_too", [False, True])
@pytest.mark.parametrize("kind", DRAWS)
def test_another_threads_draws_go_on(kind, draws_too):
    theirs = []

    def wait_for_a_draw():
        count = len(theirs)
        while len(theirs) < count + 2:
            time.sleep(0.001)
        return cost(5), draws_too and DRAWS[kind]()

    with in_the_background(lambda: theirs.append(DRAWS[kind]())):
        sweep = nbtime.sweep(dict.fromkeys("ab", wait_for_a_draw), number=1, repeat=3)
        for _ in range(20):
            wait_for_a_draw()
    assert len(set(theirs)) == len(theirs) and "another thread" in " ".join(sweep.notes)


def test_random_state_is_restored_beside_a_thread_that_draws_nothing(monkeypatch):
    monkeypatch.setattr(randomness, "WATCH_S", 2.0)  # for a busy machine
    before = torch.get_rng_state()
    with in_the_background(int):
        timing = nbtime.measure(lambda: [cost(5), time.sleep(0.005), torch.rand(1)], repeat=2)
    assert torch.equal(torch.get_rng_state(), before) and timing.notes == []


def test_once_keeps_every_effect():
    training = Training()
    nbtime.measure(training.step, once=True)
    assert training.scheduler.last_epoch == 2


def test_a_lazy_module_stays_initialised_but_untrained():
    model = nn.LazyBatchNorm1d()

    def step():
        cost(10)
        model(torch.randn(4, 3)).square().sum().backward()
        torch.optim.SGD(model.parameters(), 1).step()

    assert "Lazy" in nbtime.measure(step).notes[-1]
    assert model.weight.tolist() == [1, 1, 1]


@pytest.mark.parametrize("mode", [torch.inference_mode, contextlib.nullcontext])
def test_models_made_in_inference_mode_and_sparse_gradients(mode):
    with mode():
        norm, table = nn.BatchNorm1d(2), nn.Embedding(3, 2, sparse=True)

        def step():
            out = norm(table(torch.tensor([0, 1])))
            return cost(10), out.requires_grad and out.square().sum().backward()

        step()
        before = (
            norm.running_mean.clone(),
            [p.grad.to_dense() for p in table.parameters() if p.grad is not None],
        )
        assert nbtime.measure(step).notes == []
        after = (
            norm.running_mean,
            [p.grad.to_dense() for p in table.parameters() if p.grad is not None],
        )
    assert_identical(after, before)


def test_a_compiled_training_step_does_not_train_or_keep_recompiling(compiler, size):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), torch.randn(3, 4)
    optimizer = torch.optim.Adam(model.parameters())

    @torch.compile(backend=compiler)
    def step():
        model(x).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    nbtime.measure(step, number=1, repeat=2)
    count = compiler.count
    nbtime.measure(step, number=1, repeat=2)
    assert_identical(dict(model.state_dict()), before)
    step()
    assert compiler.count == count
