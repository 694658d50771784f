import copy
import gc
import inspect
import pickle
import sys
import threading
import weakref

import pytest
import torch
from torch import nn

import nbtime
from nbtime.capture.core import session
from tests import zoo
from tests.zoo import Branches, Calls, ClockPerThread, Layer, Spin, assert_identical, cost, rows

pytestmark = pytest.mark.usefixtures("clock")
X = torch.ones(2)


def test_totals_accumulate_and_reset():
    net = nbtime.decorate(Branches())
    for _ in range(50):
        net(X)["out"].sum().backward()
    found = rows(nbtime.tree(net, samples=100))["left"]
    assert [
        found[n] for n in ("model", "calls", "forward_s", "backward_s", "per_sample_s", "iqr_s")
    ] == ["net", 50, 150, 200, 3.5, 0]
    nbtime.reset(net)
    assert rows(nbtime.tree(net))["left"]["total_s"] is None


def test_work_between_and_around_calls_is_not_counted():
    model = nbtime.decorate(nn.Sequential(Layer(1, 2)))
    before = Spin.apply(torch.ones(2, requires_grad=True), 50)
    first = Spin.apply(model(before), 50)
    Spin.apply(first + model(X) + model(first), 50).sum().backward()
    assert rows(nbtime.tree(model))[""]["backward_s"] == 6


def test_a_gradient_that_is_only_read_at_the_output_counts_no_backward():
    model = nbtime.decorate(nn.Sequential(Layer(1, 2), Layer(1, 2)))
    x = torch.ones(2, requires_grad=True)
    other, out = Spin.apply(x, 50), model(X)
    torch.autograd.grad((out + other).sum(), [out, x])
    assert rows(nbtime.tree(model))[""]["backward_s"] is None


def test_a_model_may_be_fed_its_own_output():
    model = nbtime.decorate(nn.Sequential(Layer(1, 2)))
    x = torch.ones(2, requires_grad=True)
    for inputs in (None, [x]):
        model(model(Spin.apply(x, 50))).sum().backward(inputs=inputs)
    assert rows(nbtime.tree(model))["0"]["backward_s"] == 8


def test_a_backward_pass_that_fails_leaves_no_clock_running():
    model = nbtime.decorate(nn.Sequential(Layer(1, 2), Layer(1, "fails")))
    with pytest.raises(TypeError):
        model(X).sum().backward()
    cost(500)
    model[1].backward_ms = 3
    model(X).sum().backward()
    assert [rows(nbtime.tree(model))[""][n] for n in ("forward_s", "backward_s")] == [4, 5]


def test_a_pass_from_an_inner_tensor_is_not_taken_for_one_that_failed():
    model, inner = nn.Sequential(Layer(1, 2), Layer(1, "fails"), Layer(1, 0)), []
    model[0].register_forward_hook(lambda module, args, output: inner.append(output))
    with pytest.raises(TypeError):
        nbtime.decorate(model)(X).sum().backward(retain_graph=True)
    cost(500)
    inner[0].sum().backward()
    assert rows(nbtime.tree(model))[""]["backward_s"] == 2


def test_a_named_method_gets_a_row():
    model = nbtime.decorate(Branches(), methods=["generate"])
    model.generate(X, steps=2)[0]["out"].sum().backward()
    found = rows(nbtime.tree(model))
    assert [found["generate"][n] for n in ("kind", "calls", "forward_s", "forward_self_s")] == [
        "method",
        1,
        29,
        7,
    ]
    assert (found["left"]["calls"], found["left"]["backward_s"]) == (2, 4)
    assert list(inspect.signature(model.generate).parameters) == ["x", "steps"]
    assert model.generate.__doc__ == Branches.generate.__doc__


def test_a_method_has_backward_time_and_may_run_backward_itself():
    class Trainer(nn.Sequential):
        def encode(self, x):
            return Spin.apply(self(Spin.apply(x, 4)), 5)

        def fit(self, x):
            self(x).sum().backward()
            cost(6)

    model = nbtime.decorate(Trainer(Layer(1, 2)), methods=["encode", "fit"])
    model.encode(torch.ones(2, requires_grad=True)).sum().backward()
    model.fit(X)
    found = rows(nbtime.tree(model))
    assert (found["encode"]["backward_s"], found["0"]["backward_s"], found["fit"]["self_s"]) == (
        9,
        4,
        6,
    )


def test_as_a_class_decorator_it_covers_subclasses_too():
    @nbtime.decorate
    class Base(nn.Sequential):
        def __init__(self):
            super().__init__(Layer(1))

    class Longer(Base):
        def __init__(self):
            super().__init__()
            self.append(Layer(2))

    short, long = Base(), Longer()
    short(X), long(X), long(X)
    assert (rows(nbtime.tree(short))["0"]["calls"], rows(nbtime.tree(long))["1"]["total_s"]) == (
        1,
        4,
    )


def parametrized():
    return nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))


@pytest.mark.parametrize(
    "make, duplicate",
    [
        (make, duplicate)
        for make in (lambda: nn.LSTM(2, 2), lambda: nn.Linear(2, 2))
        for duplicate in (copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)))
    ]
    + [(parametrized, copy.deepcopy), (nn.ReLU, lambda m: m._replicate_for_data_parallel())],
)
def test_a_copy_never_calls_the_original(make, duplicate):
    model = nbtime.decorate(make())
    assert_identical(duplicate(model)(X[None]), model(X[None]))
    assert rows(nbtime.tree(model))[""]["calls"] == 1


def test_pickles_and_state_dicts_are_those_of_a_plain_model():
    model = Branches()
    plain, keys = set(vars(model)), list(model.state_dict())
    nbtime.decorate(model, methods=["generate"])
    assert b"nbtime" not in pickle.dumps(model)
    assert list(model.state_dict()) == keys
    clone = copy.deepcopy(model)
    clone.generate(X)
    assert set(vars(clone)) == plain
    assert rows(nbtime.tree(model))["generate"]["calls"] == 0
    assert set(vars(nbtime.undecorate(model))) == plain


def test_decorating_twice_counts_once_and_hooks_survive():
    model, seen = Layer(2), []
    model.register_forward_hook(lambda *_: seen.append(1))
    nbtime.decorate(model)(X)
    nbtime.decorate(model)(X)
    assert rows(nbtime.tree(model))[""]["total_s"] == 4
    nbtime.undecorate(model)(X)
    assert len(seen) == 3
    with pytest.raises(nbtime.UsageError, match="not decorated"):
        nbtime.tree(model)


def test_hooks_added_in_the_middle_of_a_loop_run():
    model, seen = nbtime.decorate(nn.Sequential(nn.ReLU())), []
    [model(X) for _ in range(3)]
    with model[0].register_forward_pre_hook(lambda *_: seen.append("own")):
        model(X)
    with nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(m)):
        model(X)
    assert seen == ["own", model[0], model]


def test_a_child_and_its_parent_are_decorated_independently():
    model = nn.Sequential(nbtime.decorate(Layer(2)))
    nbtime.decorate(model)(X)
    assert rows(nbtime.tree(model[0]))[""]["total_s"] == 2
    nbtime.undecorate(model[0])
    model(X)
    assert rows(nbtime.tree(model))["0"]["total_s"] == 4


def test_a_module_added_later_is_noted():
    model = nbtime.decorate(nn.Sequential(Layer())).append(Layer())
    assert "Added after decorate()" in nbtime.tree(model).notes[0]


def test_timing_a_decorated_model_adds_nothing_to_its_totals():
    model = nbtime.decorate(Layer(2))
    model(X)
    nbtime.measure(lambda: model(X))
    assert rows(nbtime.profile(lambda: model(X)))[""]["total_s"] == 2
    assert rows(nbtime.tree(model))[""]["calls"] == 1


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("with_hook", [False, True])
def test_it_compiles_as_a_plain_model_would(compiler, in_place, with_hook):
    model = Calls(lambda self, x: self.a(x).relu(), a=nn.Linear(2, 2))
    if with_hook:
        model.a.register_forward_hook(lambda module, args, out: out + 1)
    expected = nbtime.decorate(model)(X)
    compiled = model if in_place else torch.compile(model, backend=compiler, fullgraph=True)
    if in_place:
        model.compile(backend=compiler, fullgraph=True)
    assert_identical([compiled(X), compiled(X)], [expected] * 2)
    tree = nbtime.tree(compiled)
    assert (compiler.count, rows(tree)["a"]["calls"]) == (1, 1)
    assert "their compiled calls are not counted" in tree.notes[0]


def test_it_keeps_no_tensor_and_no_model_alive():
    gc.disable()
    try:
        model, x = nbtime.decorate(Branches(), methods=["generate"]), torch.ones(2)
        out = model(x)["out"]
        out.sum().backward()
        references = [weakref.ref(value) for value in (x, out, model, model.first.weight)]
        del x, out, model
        assert [reference() for reference in references] == [None] * 4
    finally:
        gc.enable()


def test_memory_stays_flat_over_100_000_steps():
    model = nbtime.decorate(nn.Sequential(nn.PReLU()))
    lasting = torch.ones(2, requires_grad=True).clone()

    def steps(count):
        for step in range(count):
            out = model(lasting)
            if step % 10 == 0:
                out.sum().backward()
        gc.collect()
        return sys.getallocatedblocks()

    early = steps(5_000)
    assert steps(95_000) - early < 500
    assert rows(nbtime.tree(model))["0"]["calls"] == 100_000


def test_threads_do_not_corrupt_it(monkeypatch):
    clock = ClockPerThread()
    monkeypatch.setattr(session, "clock", clock)
    monkeypatch.setattr(zoo, "spend", clock.advance)
    model = nbtime.decorate(nn.Sequential(nn.Sequential(Layer(1, 2)), Layer(3, 4)))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    threads = [
        threading.Thread(target=lambda: [model(X).sum().backward() for _ in range(500)])
        for _ in range(4)
    ]
    try:
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    finally:
        sys.setswitchinterval(interval)
    assert {
        path: (row["calls"], round(row["forward_self_s"]), round(row["backward_self_s"] or 0))
        for path, row in rows(nbtime.tree(model)).items()
    } == {"": (2000, 0, 0), "0": (2000, 0, 0), "0.0": (2000, 2000, 4000), "1": (2000, 6000, 8000)}


@pytest.mark.parametrize(
    "arguments, cause", [((3,), "not int"), ((Layer(), ["nope"]), "no method 'nope'")]
)
def test_bad_arguments(arguments, cause):
    with pytest.raises(nbtime.UsageError, match=cause):
        nbtime.decorate(*arguments)


@pytest.mark.parametrize("calls, ms, windows", [(5, 4, 3), (1000, 0.04, 7), (400, 50, 32)])
def test_windows_grow_and_keep_up_with_the_calls(clock, calls, ms, windows):
    layer = nbtime.decorate(zoo.Calls(lambda self, times: zoo.cost(times * ms)))
    for call in range(calls):
        layer(1 if call < 0.6 * calls else 2)
    each = [sample / calls / (ms * zoo.MS) for sample in nbtime.tree(layer).rows[0].self_samples]
    assert (len(each), each[0], each[-1]) == pytest.approx((windows, 1, 2), rel=1e-3)


def test_a_module_compiled_in_place_later_is_not_said_to_be_unused():
    model = nbtime.decorate(nn.Sequential(nn.Sequential(nn.Linear(2, 2)), Layer()))
    model[0].compile(backend="eager")
    model(torch.ones(2))
    tree = nbtime.tree(model)
    assert [rows(tree)[path]["status"] for path in ("0", "0.0")] == ["compiled"] * 2
    (note,) = tree.notes
    assert "compiled calls are not counted: model.0" in note
