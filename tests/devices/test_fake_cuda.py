"""nbtime keeps CUDA's rules, as far as a fake `torch.cuda` can show."""

import gc
import inspect
import os
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import nbtime
from nbtime.capture.core import devices, machine, scratch
from nbtime.capture.distributed import coordinator
from nbtime.capture.profilers.kineto import events
from nbtime.capture.profilers.kineto.events import Kind, Span
from nbtime.capture.profilers.operators import ceilings, waits
from nbtime.capture.state.records import memory
from nbtime.capture.torch_private import private
from tests.devices import fake_cuda
from tests.devices.fake_cuda import capture, launch, place
from tests.devices.images import Images
from tests.zoo import MS

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork on this system")
pytestmark = [
    pytest.mark.skipif(os.name == "nt", reason="the fake reads a pipe without blocking"),
    pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu checks the real device"),
]


@pytest.fixture
def cuda(clock, monkeypatch):
    # These two gauge the real machine, which takes real time.
    monkeypatch.setattr(ceilings, "add_to", lambda table, clock: None)
    monkeypatch.setattr(machine, "OPERATIONS", 0)
    fake = fake_cuda.FakeCuda(clock, monkeypatch)
    yield fake
    broken = fake.broken_rules()
    fake.close()
    assert broken == []


def about(ms):
    return pytest.approx(ms * MS, rel=0.05)


def codes(result):
    return {note.code.value for note in result.notes}


def time_of(result):
    return result.total_s if isinstance(result, nbtime.ModuleTree) else result.median


class Net(nn.Module):
    def __init__(self, ms=2, **slow):
        super().__init__()
        self.weight, self.ms, self.slow = nn.Parameter(torch.ones(4)), ms, slow

    def forward(self, x):
        launch(self.ms, **self.slow)
        return x * self.weight


both = pytest.mark.parametrize("run", [nbtime.measure, nbtime.profile], ids=["timing", "tree"])


# The fake itself.


@needs_fork
def test_the_fake_refuses_a_forked_child(cuda):
    if not (child := os.fork()):
        try:
            torch.cuda.synchronize()
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert cuda.broken_rules() == [fake_cuda.FORKED]


def test_the_fake_refuses_a_wait_during_capture(cuda):
    with capture(), pytest.raises(RuntimeError):
        torch.cuda.synchronize()
    assert cuda.broken_rules() == [fake_cuda.CAPTURING]


def test_the_fake_has_limited_memory(cuda):
    cuda.capacity = 1000
    held = torch.empty(200, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(200, device="cuda")
    del held
    torch.empty(200, device="cuda")
    assert cuda.broken_rules() == [fake_cuda.FULL]


# Forked workers.


@needs_fork
@both
@pytest.mark.parametrize("way", ["numpy", "held module", "new module"])
def test_a_forked_worker_does_not_touch_cuda(cuda, run, way):
    net = Net()
    loader = DataLoader(
        Images(way, width=4), num_workers=1, multiprocessing_context="fork", timeout=30
    )

    def epoch():
        for batch in loader:
            net(batch)

    assert time_of(run(epoch, device="cuda", repeat=1, budget=0.001)) == about(4)


@both
def test_no_event_is_left_for_a_later_worker_to_collect(cuda, run):
    net, x = Net(), torch.ones(4)
    gc.disable()
    try:
        run(lambda: net(x), device="cuda", repeat=3, budget=0.01)
        left = len(cuda.events)
    finally:
        gc.enable()
    assert cuda.events_made > 0
    assert left == 0


# Work that leaves no tensor behind.


def test_a_replayed_graph_is_waited_for_and_has_a_note(cuda):
    graph = torch.cuda.CUDAGraph(lambda: launch(5))
    timing = nbtime.measure(lambda: graph.replay(), repeat=3, budget=0.01)
    assert (timing.device, timing.median) == ("cuda:0", about(5))
    assert "cuda-graph" in codes(timing)


def test_a_graphs_steps_do_not_stay_in_a_notebooks_weights(cuda, notebook):
    model = nn.Linear(2, 2)
    before = model.weight.detach().clone()
    graph = torch.cuda.CUDAGraph(lambda: (launch(5), model.weight.data.add_(1)))
    notebook.shell.user_ns.update(model=model, graph=graph)
    notebook.shell.run_line_magic("optime", "-q -r 3 graph.replay()")
    assert cuda.launches["kernel"] > 3
    assert torch.equal(model.weight, before)


@pytest.mark.parametrize("has_counts", [True, False], ids=["caching allocator", "cudaMallocAsync"])
def test_work_that_allocates_nothing_is_waited_for(cuda, has_counts):
    cuda.has_counts = has_counts
    timing = nbtime.measure(lambda: launch(5), repeat=3, budget=0.01)
    assert (timing.device, timing.median) == ("cuda:0", about(5))


def test_code_that_leaves_the_device_idle_is_on_the_cpu(cuda, clock):
    assert nbtime.measure(lambda: clock.advance(MS), repeat=3, budget=0.01).device == "cpu"


# Capture.


def capturing(net):
    def record():
        net(torch.ones(4)).sum().backward()
        with capture():
            net(torch.ones(4)).sum().backward()
        return ()

    return record


@pytest.mark.parametrize("device", [None, "cuda"])
def test_no_wait_in_a_set_up_that_captures(cuda, device):
    result = nbtime.sweep(
        lambda: launch(1), setup=capturing(Net()), device=device, repeat=2, budget=0.01
    )
    assert [(row["error"], row["median_s"]) for row in result.to_records()] == [(None, about(1))]


@both
@pytest.mark.parametrize("profiler", [None, "ops", "memory", "lines", "timeline"])
def test_no_wait_in_timed_code_that_captures(cuda, run, profiler):
    options = {profiler: True} if profiler else {}
    result = run(capturing(Net()), device="cuda", repeat=2, budget=0.01, **options)
    assert time_of(result) == about(2)


# Slow first calls.


@pytest.mark.parametrize(("second_ms", "ms"), [(1200, 2), (50, 0.02)])
def test_a_slow_second_call_is_no_sample_and_does_not_set_the_count(cuda, second_ms, ms):
    timing = nbtime.measure(
        lambda: launch(ms, first_ms=3000, second_ms=second_ms), device="cuda", budget=0.03
    )
    assert timing.first_call == about(3000)
    assert timing.max == pytest.approx(ms * MS, rel=0.2)
    assert len(timing.samples) > 3
    assert timing.number > 1 or ms > 1


@pytest.mark.parametrize("second_ms", [500, 3500])
def test_a_slow_second_call_is_not_in_a_tree(cuda, second_ms):
    net, x = Net(first_ms=3000, second_ms=second_ms), torch.ones(4)
    tree = nbtime.profile(lambda: net(x), device="cuda", budget=0.1)
    assert (tree.total_s, tree.untraced_s) == (about(2), about(2))


@pytest.mark.parametrize("scales", [False, True], ids=["plain", "scaler"])
@pytest.mark.parametrize("kind", ["foreach", "fused"])
def test_a_cold_device_is_not_taken_for_work_done_only_once(cuda, kind, scales):
    net = Net(5, first_ms=400)
    optimizer = torch.optim.AdamW(net.parameters(), **{kind: True})
    scaler = torch.amp.GradScaler("cpu", enabled=scales)

    def step():
        optimizer.zero_grad()
        scaler.scale(net(torch.ones(4)).sum()).backward()
        scaler.step(optimizer)
        scaler.update()

    timing = nbtime.measure(step, device="cuda", repeat=6, number=1)
    assert (timing.first_call, timing.median) == (about(405), about(5))
    assert "first-call-only" not in codes(timing)


# Memory.


def training_step(model, optimizer):
    def step():
        optimizer.zero_grad()
        model(torch.ones(1, model.in_features)).sum().backward()
        place(model.weight.grad)
        optimizer.step()
        launch(1)

    return step


@both
def test_a_step_that_just_fits_runs(cuda, run):
    model = nn.Linear(256, 256, bias=False)
    cuda.capacity = 2.5 * place(model.weight).nbytes
    step = training_step(model, torch.optim.SGD(model.parameters(), lr=0.1))
    step()
    gradient = model.weight.grad.clone()
    assert time_of(run(step, device="cuda", repeat=3, budget=0.01)) == about(1)
    assert torch.equal(model.weight.grad, gradient)


def test_copies_do_not_exceed_the_hosts_free_memory(cuda, monkeypatch):
    model = nn.Linear(1024, 1024)
    step = training_step(model, torch.optim.Adam(model.parameters()))
    step()
    before, copied, take = model.weight.detach().clone(), [], memory.Memory.take_copy

    def counted(self):
        copied.append(0 if self.has_copy else self.nbytes)
        take(self)

    monkeypatch.setattr(scratch, "_free_on_host", lambda: [2**20])
    monkeypatch.setattr(memory.Memory, "take_copy", counted)
    assert nbtime.measure(step, device="cuda", repeat=2, number=1).median == about(1)
    assert sum(copied) <= 2**20
    assert torch.equal(model.weight, before)


# The profiler.


def test_the_reason_that_cupti_did_not_start_is_shown(cuda, monkeypatch, capfd):
    prefix = "2025-05-11 17:23:45 39046:39046 init.cpp:156]"
    log = f"STAGE:{prefix} Completed Stage\nWARNING:{prefix} CUPTI initialization failed\n"
    enter = torch.autograd.profiler.profile.__enter__

    def enter_and_log(self):
        os.write(2, log.encode())
        return enter(self)

    monkeypatch.setattr(torch.autograd.profiler.profile, "__enter__", enter_and_log)
    nbtime.operators(lambda: torch.ones(2) + 1)
    shown = capfd.readouterr().err
    assert "CUPTI initialization failed" in shown
    assert "Completed Stage" not in shown


@pytest.mark.parametrize(("way", "blocks"), [("DtoD", False), ("PtoP", False), ("DtoH", True)])
def test_a_quick_copy_between_devices_is_no_wait(way, blocks):
    copy = Span(f"Memcpy {way}", Kind.KERNEL, 11_000, 1_500)
    assert waits._blocks(Span("cudaMemcpyAsync", Kind.DRIVER, 0, 14_000, children=[copy])) is blocks


# Several devices and backends.


@pytest.mark.parametrize("is_bound", [True, False], ids=["bound", "current"])
def test_collectives_go_on_the_ranks_own_device(cuda, monkeypatch, is_bound):
    own = torch.device("cuda:1")
    cuda.count, cuda.current = 2, 0 if is_bound else 1
    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda group: "cuda:nccl")
    used = devices.Devices()
    used.add([torch.device("cuda:0"), own])
    assert (
        coordinator._device_for(SimpleNamespace(bound_device_id=own if is_bound else None), used)
        == own
    )


def test_collectives_of_both_backends_of_a_group_are_counted(monkeypatch):
    def counting(name, count):
        return type(name, (), {private._COLLECTIVES: lambda self: count})()

    backends = {"cpu": counting("Gloo", 3), "cuda": counting("Nccl", 4)}
    group = counting("Group", 4)
    group._device_types, group._get_backend = list(backends), backends.get
    monkeypatch.setattr(private, "_groups", SimpleNamespace(get=lambda: [group]))
    assert private.collectives_so_far() == {group: 7}


@both
def test_work_on_the_second_device_starts_no_context_on_the_first(cuda, run):
    cuda.count, cuda.current = 2, 1
    net, x = Net(), torch.ones(4)
    assert run(lambda: net(x), repeat=2, budget=0.01, ops=True).device == "cuda:1"
    assert cuda.contexts == {1}


def test_the_profiler_starts_and_stops_on_the_device_that_it_records(cuda, monkeypatch):
    cuda.count = 2

    class OnDevice:
        def __init__(self, device):
            self.index = device.index

        def __enter__(self):
            cuda.current = self.index

        def __exit__(self, *_):
            cuda.current = 0

    class Profiler:
        """Like torch's, it waits for the current device."""

        def __init__(self, **_):
            pass

        def __enter__(self, *_):
            torch.cuda.synchronize()

        __exit__ = __enter__

    monkeypatch.setattr(torch.cuda, "device", OnDevice)
    monkeypatch.setattr(torch.autograd.profiler, "profile", Profiler)
    endings = []
    undo = SimpleNamespace(keep_item=lambda *_: None, push=endings.append)
    events.Profile(undo, [torch.device("cuda:1")]).start(with_arguments=False)
    with monkeypatch.context() as running:
        running.setattr(private, "profiler_is_running", lambda: True)
        endings.pop()()
    assert (cuda.contexts, cuda.current) == ({1}, 0)


# Every option.


def column(result, name):
    return result.to_records()[0][name]


def ops_of(result):
    return {row["op"] for row in result.operators.to_records()}


#: Each option's value, and what it must bring about in the result and on the device.
OPTIONS = {
    "number": (4, lambda r, cuda: cuda.launches["kernel"] > 4 * 3),
    "repeat": (5, lambda r, cuda: getattr(r, "runs", None) == 5 or column(r, "runs") == 5),
    "each": (lambda: launch(30, "each"), lambda r, cuda: cuda.launches["each"] > 3),
    "budget": (0.02, lambda r, cuda: cuda.launches["kernel"] < 40),
    "max_call": (0.001, lambda r, cuda: cuda.launches["kernel"] < 5),
    "once": (True, lambda r, cuda: cuda.launches["kernel"] == 1),
    "device": ("cuda:0", lambda r, cuda: cuda.contexts == {0}),
    "threads": (1, lambda r, cuda: cuda.launches["on 1 threads"] == cuda.launches["kernel"]),
    "cold": (True, lambda r, cuda: cuda.peak >= 2048),
    "items": (10, lambda r, cuda: 10 / column(r, "items_per_s") == about(2)),
    "flops": (10, lambda r, cuda: 10 / column(r, "flops_per_s") == about(2)),
    "bytes": (10, lambda r, cuda: 10 / column(r, "bytes_per_s") == about(2)),
    "ops": (True, lambda r, cuda: "aten::mul" in ops_of(r)),
    "memory": (True, lambda r, cuda: r.allocations.peak_bytes >= 16),
    "lines": (True, lambda r, cuda: any("launch(" in x["code"] for x in r.lines.to_records())),
    "timeline": (True, lambda r, cuda: "cuda:0" in {x["track"] for x in r.timeline.to_records()}),
    "save": (
        "saved.json",
        lambda r, cuda: nbtime.load("saved.json").to_records() == r.to_records(),
    ),
    "static": (True, lambda r, cuda: len(r.to_records()) > 0),
    "axes": ({"n": [1, 2]}, lambda r, cuda: {x["n"] for x in r.to_records()} == {1, 2}),
    "setup": (lambda **_: launch(30, "setup") or (), lambda r, cuda: cuda.launches["setup"] == 1),
    "backward": (True, lambda r, cuda: cuda.launches["backward"] > 3),
    "compiled": (True, lambda r, cuda: r.graph_breaks is not None),
    "samples": (4, lambda r, cuda: column(r, "per_sample_s") == about(0.5)),
    "depth": (1, lambda r, cuda: column(r, "type") == "Net"),
}
#: These have tests of their own below.
APART = {"fn", "variants", "group", "fit", "vs", "skip_steps", "steps"}
CASES = [
    pytest.param(run, option, id=f"{run.__name__}-{option}")
    for run in (nbtime.measure, nbtime.sweep, nbtime.profile)
    for option in inspect.signature(run).parameters
    if option not in APART
]


def seconds_in(result):
    row = result.to_records()[0]
    return row["median_s"] if "median_s" in row else row["total_s"]


@pytest.mark.parametrize(("run", "option"), CASES)
def test_each_option_gives_the_devices_time(cuda, monkeypatch, tmp_path, run, option):
    monkeypatch.chdir(tmp_path)
    net, x = Net(), torch.ones(4)
    value, holds = OPTIONS[option]

    def call(**_):
        launch(0, f"on {torch.get_num_threads()} threads")
        out = net(x)
        out.register_hook(lambda _: launch(0, "backward"))
        return out

    usual = {} if option in ("budget", "max_call", "once") else {"repeat": 3, "budget": 0.01}
    if run is nbtime.sweep:
        usual["axes"] = {"n": [1]}
    result = run(call, **{"device": "cuda", **usual, option: value})
    assert seconds_in(result) == about(2)
    assert holds(result, cuda)


def test_chosen_steps_have_only_their_own_device_time(cuda):
    net, x = Net(), torch.ones(4)
    options = {"once": True, "skip_steps": 3, "steps": 4, "device": "cuda"}
    tree = nbtime.profile(lambda: [net(x) for _ in range(20)], **options)
    assert seconds_in(tree) == about(8)


def test_a_p95_is_of_calls_that_were_waited_for_one_by_one(cuda):
    timing = nbtime.measure(lambda: launch(0.2), device="cuda")
    assert timing.number > 1 and timing.p95 >= timing.median


def test_vs_compares_the_devices_times(cuda):
    net, x = Net(), torch.ones(4)
    before = nbtime.profile(lambda: net(x), repeat=3, budget=0.01)
    net.ms = 6
    comparison = nbtime.profile(lambda: net(x), repeat=3, budget=0.01, vs=before)
    assert column(comparison, "ratio") == pytest.approx(3, rel=0.05)


def test_fit_finds_the_largest_size(cuda):
    def call(n):
        launch(2)
        return torch.empty(n, 256, device="cuda")

    result = nbtime.sweep(
        call, axes={"n": [16, 32, 64, 128]}, fit=100 * 1024, repeat=2, budget=0.01
    )
    (found,) = (finding for finding in result.findings if finding.kind == "fit")
    assert found.value == pytest.approx(100, abs=2)
    assert seconds_in(result) == about(2)


@pytest.mark.skipif(not torch.distributed.is_available(), reason="no torch.distributed")
@pytest.mark.parametrize("run", [nbtime.measure, nbtime.sweep, nbtime.profile])
def test_a_named_group_gives_the_devices_time(cuda, run):
    net, x = Net(), torch.ones(4)
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        result = run(
            lambda: net(x),
            device="cuda",
            repeat=3,
            budget=0.01,
            group=torch.distributed.group.WORLD,
        )
    finally:
        torch.distributed.destroy_process_group()
    assert seconds_in(result) == about(2)
