"""Unusual tensors, modules and holders, and what belongs to the whole process."""

import array
import collections
import copy
import dataclasses
import functools
import io
import itertools
import pathlib
import queue
import random
import subprocess
import sys
import threading
import time
import weakref

import numpy
import pandas
import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import _get_current_dispatch_mode
from torch.utils.flop_counter import FlopCounterMode

import nbtime
from nbtime.capture.state import reach
from nbtime.capture.state.records import memory
from nbtime.notes import Code
from tests.zoo import Training, assert_identical, cost

pytestmark = pytest.mark.usefixtures("clock")


def measure(function, **options):
    return nbtime.measure(lambda: [cost(5), function()], **{"number": 1, "repeat": 2, **options})


def codes(result):
    return [note.code for note in result.notes]


def holding(tensor):
    module = nn.Module()
    module.register_buffer("held", tensor)
    return module


def nested(layout):
    return torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(1, 3)], layout=layout)


@pytest.mark.parametrize(
    "make, write, read",
    [
        (
            lambda: torch.eye(3).to_sparse(),
            lambda t: t.add_(torch.ones(3, 3).to_sparse()),
            torch.Tensor.to_dense,
        ),
        (lambda: torch.eye(3).to_sparse_csr(), lambda t: t.mul_(2), torch.Tensor.to_dense),
        (
            lambda: torch.eye(4).to_sparse_bsc(2),
            lambda t: t.values().mul_(2),
            torch.Tensor.to_dense,
        ),
        (lambda: nested(torch.strided), lambda t: t.mul_(2), lambda t: torch.cat(t.unbind())),
        (lambda: nested(torch.jagged), lambda t: t.values().mul_(2), lambda t: t.values()),
        (lambda: torch.ones(3, dtype=torch.cfloat).conj(), lambda t: t.mul_(1j), torch.clone),
        (lambda: torch.ones(9, dtype=torch.bool)[1:], lambda t: t.zero_(), torch.clone),
        (lambda: torch.ones(1).expand(5), lambda t: t[0].add_(1), torch.clone),
        (lambda: torch.ones(2), lambda t: t.resize_(50).zero_(), torch.clone),
        (lambda: torch.ones(2), lambda t: t.untyped_storage().resize_(0), torch.clone),
        (lambda: torch.arange(4.0 * 1018).view(4, -1), lambda t: t.copy_(t.flip(0)), torch.clone),
        (
            lambda: TwoTensor(torch.ones(2), torch.zeros(2)),
            lambda t: t.add_(1),
            lambda t: t.a + t.b,
        ),
        (
            lambda: torch.ones(2, device="meta"),
            lambda t: t.add_(1),
            lambda t: torch.tensor(t.shape),
        ),
    ],
)
def test_any_kind_of_tensor_is_restored(make, write, read, size):
    model = holding(make())
    before = read(model.held).clone()
    assert measure(lambda: write(model.held), repeat=1).notes == []
    assert_identical(read(model.held), before)


def test_freed_and_opaque_tensors_are_not_read(size):
    freed = torch.ones(10**6)
    freed.untyped_storage().resize_(0)
    model = nn.Sequential(holding(freed), holding(torch.ones(2).to_mkldnn()))
    assert measure(lambda: model[0].held.untyped_storage().resize_(4 * 10**6)).notes == []
    assert freed.untyped_storage().nbytes() == 0


def test_quantizing_in_place_and_editing_a_graph_are_undone():
    model, x = nn.Sequential(nn.Linear(2, 2), nn.ReLU()), torch.randn(5, 2)
    traced, expected = torch.fx.symbolic_trace(model), model(x)

    def edit():
        for node in traced.graph.nodes:
            node.target = "0" if node.target == "1" else node.target
        traced.recompile()

    assert measure(edit).notes == []
    assert_identical(traced(x), expected)
    traced.recompile()
    assert_identical(traced(x), expected)
    if quantize := getattr(getattr(torch.ao, "quantization", None), "quantize_dynamic", None):
        assert measure(lambda: quantize(model, inplace=True)(x)).notes == []
        assert_identical(model(x), expected)


def test_a_parameter_that_was_swapped_is_restored(size):
    model = nn.Linear(2, 2)
    weight, before = model.weight, model.weight.clone().detach()

    def convert():
        torch.__future__.set_swap_module_params_on_conversion(True)
        model.to("meta")

    assert measure(convert).notes == [] and model.weight is weight and weight.requires_grad
    assert_identical(weight.detach(), before)


@pytest.mark.parametrize("tool", [nbtime.measure, nbtime.profile])
@pytest.mark.parametrize("memory", [False, True])
def test_a_step_can_swap_its_parameters_and_gradients_in_every_call(tool, memory):
    model, x = nn.Linear(2, 2), torch.ones(1, 2)
    before = model.weight.clone().detach()

    def step():
        model.double().zero_grad()
        model(x.double()).sum().backward()
        model.float()
        cost(10)

    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        step()
        tool(step, memory=memory, budget=0.05)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert_identical(model.weight.detach(), before)


def test_a_patched_class_is_restored():
    model, forward = nn.ReLU(), nn.ReLU.forward
    measure(lambda: setattr(type(model), "forward", lambda self, x: x))
    assert nn.ReLU.forward is forward


def test_a_model_nested_beyond_the_recursion_limit():
    model = innermost = nn.Linear(1, 1)
    for _ in range(1500):
        model = nn.Sequential(model)
    held, weight = [model], innermost.weight.item()
    measure(lambda: functools.reduce(lambda m, _: m[0], range(1501), held).weight.data.add_(1))
    assert innermost.weight.item() == weight


def test_an_alias_of_a_model_that_the_code_does_not_name(size):
    model = nn.Linear(2, 2)
    model.config = config = {"k": 1}
    saved, before = model.state_dict(), copy.deepcopy(model.state_dict())
    timing = nbtime.measure(lambda: [cost(5), saved["weight"].zero_(), config.update(k=2)])
    assert (timing.notes, config) == ([], {"k": 1})
    assert_identical(model.state_dict(), before)


def test_an_average_and_the_object_that_holds_it_are_restored_whole():
    class Average:
        def __init__(self):
            self.model, self.updates = nn.Linear(1, 1), 0

        def update(self):
            self.updates += 1
            self.model.bias.data += 1

    @dataclasses.dataclass
    class Things:
        average: Average
        model: nn.Module
        calls: int = 0

    things = Things(average := Average(), average.model)
    timing = measure(lambda: [average.update(), setattr(things, "calls", things.calls + 1)])
    assert (average.updates, things.calls, timing.notes) == (0, 0, [])


def test_closure_variables_and_class_members_that_hold_tensors_are_restored():
    class Cache:
        keys = torch.ones(1)

    hidden, total = (first := torch.zeros(1)), 0

    def work():
        nonlocal hidden, total
        hidden, total, Cache.keys = hidden + 1, total + first, Cache.keys + 1

    assert measure(work).notes == []
    assert (hidden is first, total, Cache.keys.item()) == (True, 0, 1)


def test_a_dict_is_restored_once_a_tensor_replaces_one_of_its_values():
    best, seen = {"loss": 9.0, "weights": None}, {"calls": "many"}
    timing = measure(lambda: [best.update(loss=1.0, weights=torch.ones(1)), seen.update(x=best)])
    assert best == {"loss": 9.0, "weights": None} and timing.notes[0].topic == "seen"


def test_an_iterator_goes_on_and_the_batches_that_it_gives_are_restored(size):
    data = torch.zeros(50, 2)
    batches = iter(data.unbind())
    (note,) = measure(lambda: next(batches).add_(1)).notes
    assert note.topic == "batches" and not data.any() and len(list(batches)) < 50


@pytest.mark.filterwarnings("ignore")
def test_a_loader_with_workers_goes_on_with_no_batch_lost():
    def collate(rows):
        time.sleep(0.02 * (rows[0] % 3 == 0))  # The other workers' batches arrive out of order.
        return torch.tensor(rows[0])

    batches = iter(torch.utils.data.DataLoader(range(40), num_workers=3, collate_fn=collate))
    seen = []
    for _ in range(4):
        measure(lambda: seen.append(int(next(batches))), repeat=3)
    assert seen + list(map(int, batches)) == list(range(40))


def test_the_buffer_of_a_running_job_is_left_alone():
    class Prefetcher:
        def __init__(self):
            self.requests, self.ready = queue.Queue(), [torch.full((1,), i) for i in range(9)]

    prefetcher = Prefetcher()
    assert codes(measure(lambda: prefetcher.ready.pop(0))) == [Code.NOT_PUT_BACK]
    assert prefetcher.ready[0] == 3


def test_a_write_to_more_tensors_than_are_examined(monkeypatch):
    monkeypatch.setattr(reach, "MAX_OBJECTS", 300)
    data, positions = [torch.zeros(1) for _ in range(2000)], itertools.count(1500)
    assert codes(measure(lambda: data[-1].neg().add_(1))) == [Code.UNEXAMINED]
    (note,) = measure(lambda: data[next(positions)].add_(1)).notes
    assert note.topic == "positions" and not torch.cat(data).any()
    rows, positions = [{"x": numpy.ones(1)} for _ in range(2000)], itertools.count(0, 500)
    measure(lambda: rows[next(positions)]["x"].fill(0))
    assert all(row["x"] for row in rows)


def test_a_teacher_updated_only_on_later_calls(large):
    training = Training()
    teacher = copy.deepcopy(training.model).requires_grad_(False)
    before = copy.deepcopy(teacher.state_dict())

    def step():
        training.step()
        if training.scheduler.last_epoch % 4 == 0:
            teacher[0].weight.data.mul_(0.5)

    assert measure(step, repeat=5).notes == []
    assert_identical(teacher.state_dict(), before)


def test_an_average_that_is_timed_alone_and_skips_its_first_calls(large):
    average, calls = nn.Linear(2, 2).requires_grad_(False), itertools.count(1)
    weight = average.weight.clone()
    measure(lambda: next(calls) % 3 or average.weight.mul_(0.5), repeat=4)
    assert_identical(average.weight, weight)


def test_a_worker_that_was_already_waiting(large):
    model, jobs = nn.Linear(2, 2), queue.Queue()
    weight = model.weight.clone()

    def serve():
        while job := jobs.get():
            job()
            jobs.task_done()

    (worker := threading.Thread(target=serve)).start()
    try:
        measure(lambda: [jobs.put(model.reset_parameters), jobs.join()])
    finally:
        jobs.put(None)
        worker.join()
    assert_identical(model.weight, weight)


def test_a_thread_that_outlives_the_timing_is_left_with_no_mode(large):
    model, go, modes = nn.Linear(2, 2), threading.Lock(), []
    go.acquire()

    def later():
        with go:
            torch.ones(1).neg()
            modes.append(_get_current_dispatch_mode())

    thread = threading.Thread(target=later)
    measure(lambda: [model, thread.ident or thread.start()])
    go.release()
    thread.join()
    assert modes == [None]


def test_the_users_own_mode_and_the_fused_path_are_undisturbed(large):
    layer, x = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval(), torch.ones(1, 3, 8)
    with torch.no_grad():
        tree = nbtime.profile(lambda: [cost(9), layer(x)], max_call=0.001)
    assert "fused" in [row.status for row in tree.rows]
    globals()["HIDDEN"] = nn.Linear(8, 2)

    def count():
        with FlopCounterMode(display=False) as counter:
            globals()["HIDDEN"](x)
        assert counter.get_total_flops() == 96

    assert measure(count).notes == []


def test_compiled_writes_are_restored_and_nothing_compiles_twice(compiler, large):
    model, graphs = nn.Linear(2, 2).requires_grad_(False), []
    weight, backend = model.weight.clone(), torch._dynamo.lookup_backend("aot_eager")
    update = torch.compile(
        lambda: model.weight.mul_(2), backend=lambda *args: graphs.append(1) or backend(*args)
    )
    measure(update)
    assert_identical(model.weight, weight)
    update()
    assert len(graphs) == 1


def test_code_that_is_the_first_to_load_the_compiler():
    script = """
import sys, torch, nbtime
model, made = torch.nn.Linear(3000, 3000).requires_grad_(False), []
def update():
    made[:] = made or [torch.compile(lambda: model.weight.mul_(2), backend="aot_eager")]
    made[0]()
before = model.weight.clone()
assert "torch._dynamo" not in sys.modules
torch.set_num_threads(1)
nbtime.sweep(lambda _: update(), setup=lambda: None, number=1, repeat=1)
assert torch.equal(model.weight, before)
update()
assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
from nbtime.capture.torch_private import private_state
print(private_state.config_overrides())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.fixture
def copies(monkeypatch, large):
    """The addresses of the memory that was copied."""
    found, read = set(), memory.Memory.read
    monkeypatch.setattr(memory.Memory, "read", lambda m: found.add(m.value.data_ptr()) or read(m))
    return found


def test_code_that_changes_nothing_has_no_large_weight_copied(copies):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), torch.ones(2, 4)
    measure(lambda: [sum(p.numel() for p in model.parameters()), model.eval()(x).relu_()])
    assert copies.isdisjoint(tensor.data_ptr() for tensor in (x, *model.parameters()))


@pytest.mark.parametrize("cause", ["attribute", "list", "iterator", "draw", "file"])
def test_a_write_that_comes_only_in_a_later_call(cause, size, tmp_path):
    model, calls, numbers = nn.Linear(2, 2), [], itertools.count()
    model.calls, weight = 0, model.weight.clone()
    random.seed(1)

    def append_to_file():
        with open(tmp_path / "log", "a") as file:
            return file.write("x") and file.tell() > 2

    is_due = {
        "attribute": lambda: setattr(model, "calls", model.calls + 1) or model.calls > 1,
        "list": lambda: calls.append(1) or len(calls) > 2,
        "iterator": lambda: next(numbers) > 2,
        "draw": lambda: random.random() > 0.5,
        "file": append_to_file,
    }[cause]
    timing = measure(lambda: [model(weight), is_due() and model.weight.data.zero_()], repeat=5)
    assert Code.LOST not in codes(timing)
    assert_identical(model.weight, weight)


def test_a_late_write_that_nothing_foretells(size, clock):
    model = nn.Linear(2, 2)
    weight, due = model.weight.clone(), clock.now + 0.012
    timing = measure(lambda: clock.now > due and model.weight.data.zero_())
    if size == "large":
        assert repr(timing).splitlines()[1] == "Note: Could not be restored: model.weight."
    else:
        assert timing.notes == [] and torch.equal(model.weight, weight)


def test_an_error_carries_the_note():
    calls = []
    with pytest.raises(ZeroDivisionError) as caught:
        measure(lambda: [calls.append(1), 1 / 0])
    assert caught.value.__notes__ == ["Changed and not restored: calls."]


def test_closures_files_generators_and_caches_are_named():
    count, file, lazy = 0, io.StringIO(), (i for i in range(99))
    cached, recent = functools.cache(abs), collections.deque(maxlen=2)

    def work():
        nonlocal count
        count += 1
        file.write("x"), next(lazy), cached(count), recent.append(1)

    (note,) = measure(work).notes
    assert set(note.topic.split(", ")) == {"count", "file", "lazy", "cached", "recent"}


def test_a_data_frame_is_restored():
    frame = pandas.DataFrame({"a": [1, 2], "b": ["x", "y"]})
    assert measure(lambda: [frame.a.sum(), frame.index.is_unique, frame.T]).notes == []
    assert measure(lambda: [frame.at.__setitem__((0, "a"), 5), frame.pop("b")]).notes == []
    assert frame.to_dict("list") == {"a": [1, 2], "b": ["x", "y"]}


def test_looking_is_no_change():
    class Data:
        @functools.cached_property
        def size(self):
            return 3

    data, path, model, x = Data(), pathlib.Path("a") / "b", nn.Linear(3, 1), torch.ones(2, 3)
    weights, rows = dict(model.named_parameters()), nested(torch.strided).requires_grad_()
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x), shuffle=True)

    def work():
        torch.func.grad(lambda w: torch.func.functional_call(model, w, x).sum())(weights)
        return data.size, str(path), hash(path), model(rows), list(loader)

    assert measure(work).notes == []


def test_too_much_to_check_is_said_and_a_model_beside_it_is_not_missed(monkeypatch):
    monkeypatch.setattr(reach, "MAX_OBJECTS", 300)
    data, models = [[i] for i in range(2000)], [[[nn.Linear(1, 1)]]]
    timing = measure(lambda: [data[0], models[0][0][0].eval()])
    assert (
        timing.notes == ["Too large or too unusual to check, so any change to it stays: data."]
        and models[0][0][0].training
    )


def test_what_the_set_up_made_is_no_loss():
    sweep = nbtime.sweep(lambda log: [cost(5), log.append(1)], setup=list, repeat=2)
    assert Code.NOT_PUT_BACK not in codes(sweep)


def switches():
    """Every flag of torch's C++ side that has a getter and a setter, and some in Python."""
    found = {}
    for name in dir(torch._C):
        if name.startswith("_get_") and hasattr(torch._C, name.replace("get", "set", 1)):
            try:
                found[name] = repr(getattr(torch._C, name)())
            except (TypeError, RuntimeError):
                continue
    found["python"] = (
        *(torch.get_default_dtype(), torch.get_default_device(), torch.is_anomaly_enabled()),
        *(torch.is_autocast_enabled("cpu"), torch.backends.cuda.flash_sdp_enabled()),
        *(torch.backends.mha.get_fastpath_enabled(), repr(torch.tensor(1 / 3))),
        *(torch.tensor(1e-40).item() * 1e30, torch._dynamo.config.suppress_errors),
        *(len(nn.modules.module._global_forward_hooks), torch.is_grad_enabled()),
        torch._dynamo.eval_frame._stance,
    )
    return found


@pytest.mark.parametrize(
    "change",
    [
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
        lambda: setattr(torch.backends.cudnn, "allow_tf32", False),
        lambda: setattr(torch.backends.cudnn, "benchmark", True),
        lambda: setattr(torch.backends.mkldnn, "enabled", False),
        lambda: setattr(torch.utils.deterministic, "fill_uninitialized_memory", False),
        lambda: setattr(torch._dynamo.config, "suppress_errors", True),
        lambda: torch.use_deterministic_algorithms(True, warn_only=True),
        lambda: torch.autograd.set_detect_anomaly(True),
        lambda: torch.backends.cuda.enable_flash_sdp(False),
        lambda: torch.backends.mha.set_fastpath_enabled(False),
        lambda: torch.backends.nnpack.set_flags(False),
        lambda: torch.compiler.set_stance("force_eager"),
        lambda: torch.set_autocast_enabled("cpu", True),
        lambda: torch.set_default_device("meta"),
        lambda: torch.set_default_dtype(torch.float64),
        lambda: torch.set_flush_denormal(True),
        lambda: torch.set_grad_enabled(False),
        lambda: torch.set_printoptions(precision=1),
        lambda: torch.set_warn_always(True),
        lambda: nn.modules.module.register_module_forward_hook(print),
    ],
)
def test_a_process_wide_setting_is_restored(change):
    before, during = switches(), []

    def work():
        change()
        during.append(torch.get_default_device().type == "meta" or switches() != before)

    measure(work)
    assert len(during) >= 3 and all(during) and switches() == before


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="needs torch 2.9")
def test_the_newer_precision_switches_are_restored():
    before = switches()
    measure(lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"))
    measure(lambda: setattr(torch.backends, "fp32_precision", "ieee"))
    assert switches() == before and torch.backends.cuda.matmul.fp32_precision == "none"


def test_rarer_holders_of_state_are_restored():
    model, norm, generator = nn.Module(), nn.BatchNorm1d(1), numpy.random.default_rng(0)
    model.local, model.weak = threading.local(), weakref.WeakKeyDictionary()
    model.numbers, model.things = array.array("i", [0]), numpy.array([0, None])
    held, checks = [weakref.proxy(norm)], torch.distributions.Distribution._validate_args

    def work():
        model.local.n = model.weak[model] = model.numbers[0] = model.things[0] = 1
        held[0].running_mean.add_(1), generator.spawn(1)
        torch.distributions.Distribution.set_default_validate_args(not checks)

    assert measure(work).notes == []
    assert (vars(model.local), len(model.weak), model.numbers[0], model.things[0]) == ({}, 0, 0, 0)
    assert norm.running_mean == 0 and torch.distributions.Distribution._validate_args is checks
    assert generator.spawn(1)[0].random() == numpy.random.default_rng(0).spawn(1)[0].random()
