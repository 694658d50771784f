"""decorate(model, every=N)."""

import collections
import copy
import gc
import pickle
import random
import threading
import weakref

import numpy
import pytest
import torch
from pytest import approx
from torch import nn
from torch.utils.checkpoint import checkpoint

import nbtime
from nbtime.capture.core import session
from nbtime.capture.decorate import call_sampler
from nbtime.capture.torch_private import private
from nbtime.notes import Code
from tests import zoo
from tests.zoo import MS, Branches, Calls, ClockPerThread, Layer, assert_identical, cost, rows

pytestmark = pytest.mark.usefixtures("clock")
X = torch.ones(2)


def is_wrapped(module):
    return getattr(module, private.CALL_SLOT) is not None


class Witness(Layer):
    """Notes for each call whether a wrapper stood in its way."""

    def __init__(self):
        super().__init__(1, 2)
        self.wrapped = []

    def forward(self, x):
        self.wrapped.append(is_wrapped(self))
        return super().forward(x)


def train(model, steps):
    for _ in range(steps):
        model(X).sum().backward()


def figures(model, path, *names):
    row = rows(nbtime.tree(model))[path]
    return tuple(row[name] for name in names or ("calls", "forward_s", "backward_s"))


def codes(model):
    return [note.code for note in nbtime.tree(model).notes]


@pytest.mark.parametrize("every", [2, 3, 8, 50])
def test_no_cycle_is_locked_onto(every):
    calls = [call_sampler.timed_call(block, every) for block in range(10_000)]
    assert [(call - 1) // every for call in calls] == list(range(10_000))
    for cycle in (2, 3, 4, 7, 16, 50, 51, 100, every, 2 * every):
        counts = collections.Counter(call % cycle for call in calls)
        assert [counts[phase] * cycle / 10_000 for phase in range(cycle)] == approx(
            [1] * cycle, abs=0.4
        )


def test_totals_are_estimates_for_all_calls_and_say_so(tmp_path):
    model = nbtime.decorate(Branches(), every=10)
    for _ in range(201):
        model(X)["out"].sum().backward()
        cost(4)
    tree = nbtime.tree(model, samples=402)
    for path, (forward, backward) in Branches.PLANTED.items():
        found = figures(model, path, "calls", "forward_self_s", "backward_self_s")
        assert found == (201, 201 * forward, 201 * backward)
    assert (tree.runs, tree.timed_runs, tree.steps) == (201, 21, [])
    assert (tree.between_s, rows(tree)["left"]["per_sample_s"]) == (approx(800 * MS), 3.5)
    assert tree.rows[1].self_samples == approx([603 * MS] * 4)
    assert "about 4.22 s in 201 calls, 21 of them timed" in repr(tree)
    tree.save(tmp_path / "tree.json")
    loaded = nbtime.load(tmp_path / "tree.json")
    assert (loaded.timed_runs, [note.code for note in loaded.notes]) == (21, [Code.ESTIMATED])
    every_call = nbtime.decorate(Branches())
    every_call(X)["out"].sum().backward()
    ratios = [r["ratio"] for r in nbtime.compare(nbtime.tree(every_call), tree).to_records()]
    assert ratios[:3] == approx([1] * 3, rel=1e-3)


def test_a_slow_first_call_counts_once():
    model = nbtime.decorate(nn.Sequential(Layer(500, 300)), every=10)
    train(model, 1)
    cost(700)
    model[0].forward_ms, model[0].backward_ms = 1, 2
    train(model, 35)
    assert figures(model, "0") == (36, 535, 370)
    assert figures(model, "0", "first_call_s", "later_call_s") == (500, 1)
    assert nbtime.tree(model).between_s == approx(0.7)


def test_calls_before_the_first_sample_are_named_and_left_out():
    model = nbtime.decorate(nn.Sequential(Layer(1, 2)), every=10**6)
    assert codes(model) == [Code.NOTHING_RECORDED]
    train(model, 5)
    tree = nbtime.tree(model)
    assert (tree.runs, tree.timed_runs, figures(model, "0")) == (1, None, (1, 1, 2))
    assert "Left out: 4 calls" in tree.notes[0]


def timed_steps(after_step):
    model = nbtime.decorate(nn.Sequential(witness := Witness()), every=5)
    timed = []
    for step in range(51):
        train(model, 1)
        timed += [step] if witness.wrapped[-1] else []
        after_step(model, step)
    return timed


@pytest.mark.parametrize(
    "meanwhile",
    [
        lambda model, step: None,
        lambda model, step: torch.no_grad()(model)(X),
        lambda model, step: (model.eval()(X), model.train()),
        lambda model, step: step % 10 or nbtime.measure(lambda: train(model, 1), repeat=3),
    ],
)
def test_only_the_scheduled_steps_meet_wrappers_whatever_else_a_rank_does(meanwhile):
    assert timed_steps(meanwhile) == [
        0,
        *(call_sampler.timed_call(block, 5) for block in range(10)),
    ]


def test_no_random_generator_moves():
    def state():
        return (
            random.getstate(),
            numpy.random.get_state()[1].tolist(),
            torch.get_rng_state().tolist(),
        )

    before = state()
    train(nbtime.decorate(Layer(), every=7), 30)
    assert state() == before


def test_a_reset_keeps_the_place_in_the_schedule():
    timed = timed_steps(lambda model, step: step == 22 and nbtime.reset(model))
    assert timed == sorted({23, *timed_steps(lambda *_: None)})
    model = nbtime.decorate(nn.Sequential(Layer(1, 2)), every=5)
    train(model, 22)
    nbtime.reset(model)
    train(model, 17)
    assert figures(model, "0") == (17, 17, 34)


def test_each_kind_of_call_is_estimated_from_its_own():
    model = nbtime.decorate(nn.Sequential(Layer(1, 2)), every=10)
    train(model, 37)
    model[0].forward_ms = 5
    with torch.inference_mode():
        [model(X) for _ in range(14)]
    assert figures(model, "0") == (51, 37 + 70, 74)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("calls_per_pass", [1, 2])
def test_checkpoints_and_gradients_come_out_as_with_every_call(reentrant, whole, calls_per_pass):
    def again(function, x):
        return checkpoint(function, x, use_reentrant=reentrant)

    def run(every):
        def forward(self, x):
            return self.last(self.block(x) if whole else again(self.block, x))

        model = Calls(forward, block=nn.Sequential(Layer(1, 2), Layer(3, 4)), last=Layer(5, 6))
        nbtime.decorate(model, every=every)
        x = torch.ones(2, requires_grad=True)
        for _ in range(15):
            outputs = [again(model, x) if whole else model(x) for _ in range(calls_per_pass)]
            sum(outputs).sum().backward()
        return rows(nbtime.tree(model)), [p.grad for p in model.parameters()]

    (estimated, gradients), (full, expected) = run(4), run(1)
    for path in ("", "block.0", "block.1", "last"):
        assert estimated[path] | {"iqr_s": 0} == approx(full[path] | {"iqr_s": 0}, abs=1e-6)
    assert_identical(gradients, expected)


def test_the_time_between_calls_is_unknown_if_it_may_hold_untimed_passes():
    model = nbtime.decorate(Layer(1, 2), every=4)
    for _ in range(20):
        (model(X) + model(X)).sum().backward()
    assert (figures(model, ""), nbtime.tree(model).between_s) == ((40, 40, 80), None)


def test_submodules_that_are_called_directly():
    model = nbtime.decorate(nn.ModuleList([nn.Sequential(Layer(1, 2)), Layer(3, 4)]), every=5)
    for _ in range(23):
        model[1](model[0](X)).sum().backward()
    assert (figures(model, "0.0"), figures(model, "1")) == ((23, 23, 46), (23, 69, 92))
    assert codes(model) == [Code.ESTIMATED]


def test_one_that_is_first_called_directly_later_on_is_named():
    model = nbtime.decorate(Calls(lambda self, x: self.a(x), a=Layer(), b=Layer()), every=5)
    train(model, 12)
    for _ in range(20):
        model.b(model(X))
    seen_at = min(call for block in (2, 3) if (call := call_sampler.timed_call(block, 5)) >= 12)
    assert figures(model, "b")[0] == 32 - seen_at
    assert "Also called directly: model.b." in nbtime.tree(model).notes[-1]


def test_a_method_is_timed_whole_or_not_at_all():
    model = nbtime.decorate(Branches(), ["generate"], every=5)
    for _ in range(16):
        model.generate(X, steps=2)[0]["out"].sum().backward()
    assert figures(model, "generate", "calls", "forward_s", "self_s") == (16, 16 * 29, 16 * 7)
    assert figures(model, "left") == (32, 96, 64)
    assert (nbtime.tree(model).runs, nbtime.tree(model).timed_runs) == (32, 8)


@pytest.mark.parametrize("where", ["forward_ms", "backward_ms"])
def test_errors_leave_no_wrapper_behind(where):
    model = nbtime.decorate(nn.Sequential(witness := Witness()), every=5)
    setattr(witness, where, "fails")
    for _ in range(11):
        with pytest.raises(TypeError):
            train(model, 1)
    witness.forward_ms, witness.backward_ms = 1, 2
    nbtime.reset(model)
    train(model, 20)
    assert sum(witness.wrapped[:11]) == 3 and sum(witness.wrapped[11:]) <= 5
    assert figures(model, "0") == (20, 20, 40)


def test_decorating_again_keeps_the_estimates():
    model, total = nn.Sequential(Layer(1, 2)), 0
    plain = set(vars(model[0]))
    for every in (1, 5, 3, 1):
        train(nbtime.decorate(model, every=every), 16)
        total += 16
        assert figures(model, "0") == (total, total, 2 * total)
    assert (nbtime.tree(model).timed_runs, len(nbtime.tree(model).steps)) == (42, 16)
    train(nbtime.decorate(model, every=1000), 2)
    assert not is_wrapped(model[0])
    assert set(vars(nbtime.undecorate(model)[0])) == plain


def test_a_child_may_be_decorated_while_its_wrapper_is_out():
    model = nbtime.decorate(nn.Sequential(Layer(1, 2)), every=10)
    train(model, 12)
    assert not is_wrapped(model[0])
    child = nbtime.decorate(model[0])
    train(model, 20)
    assert (figures(child, ""), figures(model, "0")) == ((20, 20, 40), (32, 32, 64))
    nbtime.undecorate(child)
    train(model, 20)
    assert figures(model, "0") == (52, 52, 104)


def test_a_class_and_copies(compiler):
    @nbtime.decorate(every=3)
    class Sampled(nn.Sequential):
        pass

    train(model := Sampled(Layer(1, 2)), 10)
    assert nbtime.tree(model).timed_runs == 4
    model = nbtime.decorate(nn.Sequential(nn.Linear(2, 2)), every=3)
    compiled = torch.compile(model, backend=compiler, fullgraph=True)
    vars(model).pop("_compile_kwargs", None)  # Lightning, once imported, leaves the backend here.
    for _ in range(7):
        assert b"nbtime" not in pickle.dumps(model)
        for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), compiled):
            assert_identical(clone(X), model[0].forward(X))
        model(X)
    assert (figures(model, "0")[0], compiler.count) == (7, 1)


@pytest.mark.parametrize("steps", [0, 1, 7, 12])
def test_measuring_sees_no_change_and_makes_none(steps):
    model = nbtime.decorate(nn.Sequential(Layer(1, 2)), every=5)
    train(model, steps)
    before, was_wrapped = nbtime.tree(model), is_wrapped(model[0])
    assert nbtime.measure(lambda: train(model, 1), repeat=12).notes == []
    assert rows(nbtime.profile(lambda: train(model, 1), repeat=12))["0"]["total_s"] == 3
    after = nbtime.tree(model)
    assert (after.rows, after.notes, is_wrapped(model[0])) == (
        before.rows,
        before.notes,
        was_wrapped,
    )
    train(model, 20)
    assert figures(model, "0") == (steps + 20, steps + 20, 2 * steps + 40)


@pytest.mark.parametrize("before, inside", [(1, 5), (5, 1), (5, 3)])
def test_a_measurement_takes_back_its_own_decorating(before, inside):
    model = nbtime.decorate(nn.Sequential(Layer(1, 2)), every=before)
    train(model, 12)
    nbtime.measure(lambda: train(nbtime.decorate(model, every=inside), 2), repeat=2)
    train(model, 20)
    assert figures(model, "0") == (32, 32, 64)


def test_threads(monkeypatch):
    clock = ClockPerThread()
    monkeypatch.setattr(session, "clock", clock)
    monkeypatch.setattr(zoo, "spend", clock.advance)
    together = threading.Barrier(3)

    def forward(self, x):
        together.wait()
        return self.a(x)

    model = nbtime.decorate(Calls(forward, a=Layer(1, 2)), every=4)
    threads = [threading.Thread(target=train, args=(model, 30)) for _ in range(3)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert (figures(model, "a"), codes(model)) == ((90, 90, 180), [Code.ESTIMATED])


def test_it_keeps_no_model_alive():
    gc.disable()
    try:
        train(model := nbtime.decorate(nn.Sequential(Layer()), every=3), 8)
        references = [weakref.ref(value) for value in (model, model[0], model[0].weight)]
        del model
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()


@pytest.mark.parametrize("every", [0, -1, 1.5, 2.0, True, "2", None])
def test_a_bad_every_is_refused_and_changes_nothing(every):
    for target in (model := Layer(), type("Model", (nn.Module,), {})):
        with pytest.raises(nbtime.UsageError, match="every must be a whole number"):
            nbtime.decorate(target, every=every)
    assert not is_wrapped(model)


def test_a_number_in_place_of_methods_points_to_every():
    with pytest.raises(nbtime.UsageError, match="write every=50"):
        nbtime.decorate(nn.Linear(2, 2), 50)
