"""CUDA's rules on a real GPU. tests/devices/test_fake_cuda.py has the same cases on a fake one."""

import gc
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import nbtime
from nbtime.capture.core import scratch
from nbtime.capture.state.records import memory
from nbtime.capture.torch_private import private
from tests.devices.images import Images

MS = 1e-3
both = pytest.mark.parametrize("run", [nbtime.measure, nbtime.profile], ids=["timing", "tree"])


def codes(result):
    return {note.code.value for note in result.notes}


def time_of(result):
    return result.total_s if isinstance(result, nbtime.ModuleTree) else result.median


def in_new_process(folder, code, **environment):
    """The last line that the code prints, from a process in which CUDA has not started."""
    script = folder / "script.py"
    script.write_text("import torch, nbtime\n" + textwrap.dedent(code))
    paths = [str(Path(nbtime.__file__).parents[1]), *sys.path]
    done = subprocess.run(
        [sys.executable, script],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(paths), **environment},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()[-1]


def captured(work):
    """By torch's recipe: warm up on a side stream, then capture."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            work()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        work()
    return graph


@pytest.fixture
def second_cuda(cuda):
    if torch.cuda.device_count() < 2:
        pytest.skip("no second cuda device")


@pytest.fixture
def nccl(cuda):
    if not (torch.distributed.is_available() and torch.distributed.is_nccl_available()):
        pytest.skip("no NCCL")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork on this system")
@both
@pytest.mark.parametrize("way", ["numpy", "held module", "new module"])
def test_a_forked_worker_does_not_touch_cuda(cuda, run, way):
    model = nn.Linear(28, 2).to(cuda)
    loader = DataLoader(
        Images(way, width=28), num_workers=1, multiprocessing_context="fork", timeout=60
    )

    def epoch():
        for batch in loader:
            model(batch.to(cuda))

    assert run(epoch, repeat=2).device == "cuda:0"


@both
def test_no_event_is_left_for_a_later_worker_to_collect(cuda, run):
    def events():
        return sum(type(value) is torch.cuda.Event for value in gc.get_objects())

    model, x = nn.Linear(8, 8).to(cuda), torch.ones(1, 8, device=cuda)
    gc.collect()
    gc.disable()
    try:
        run(lambda: model(x), repeat=3)
        left = events()
        gc.collect()
        assert events() == left
    finally:
        gc.enable()


def test_a_replayed_graph_is_waited_for_and_has_a_note(kernel):
    graph = captured(lambda: kernel(5))
    timing = nbtime.measure(lambda: graph.replay(), repeat=5)
    assert (timing.device, timing.median) == ("cuda:0", pytest.approx(5 * MS, rel=0.25))
    assert "cuda-graph" in codes(timing)


def test_work_is_waited_for_under_cuda_malloc_async(cuda, tmp_path):
    if torch.version.hip:
        pytest.skip("no cudaMallocAsync")
    code = """
        def work():
            torch.ones(8, device="cuda")
            torch.cuda._sleep(20_000_000)
        work()
        timing = nbtime.measure(work, repeat=3)
        print(torch.cuda.get_allocator_backend(), timing.device, timing.median > 2e-3)
    """
    said = in_new_process(tmp_path, code, PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync")
    assert said == "cudaMallocAsync cuda:0 True"


# A capture that fails can leave CUDA unusable, so each of these has its own process.
CAPTURE = """
    model, x = torch.nn.Linear(8, 8).cuda(), torch.ones(1, 8, device="cuda")
    def capture():
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(3):
                model(x).sum().backward()
        torch.cuda.current_stream().wait_stream(stream)
        model.zero_grad()
        with torch.cuda.graph(graph):
            model(x).sum().backward()
        return graph
    print({})
"""


@pytest.mark.parametrize(
    "asked",
    [
        "nbtime.sweep(lambda g: g.replay(), setup=capture, repeat=2).to_records()[0]['device']",
        "nbtime.measure(capture, repeat=2, number=1).device",
        "nbtime.profile(capture, repeat=2).device",
    ],
    ids=["set-up", "timing", "tree"],
)
def test_no_wait_during_a_capture(cuda, tmp_path, asked):
    assert in_new_process(tmp_path, CAPTURE.format(asked)) == "cuda:0"


class SlowStart(nn.Module):
    """Its delays come from a generator, which nbtime cannot put back."""

    def __init__(self, kernel, delays):
        super().__init__()
        self.kernel, self.delays = kernel, delays

    def forward(self):
        time.sleep(next(self.delays, 0))
        self.kernel(2)


@both
def test_a_slow_second_call_is_no_sample(kernel, run):
    model = SlowStart(kernel, (seconds for seconds in (0.5, 1.2)))
    assert time_of(run(lambda: model(), device="cuda")) == pytest.approx(2 * MS, rel=0.5)


def test_a_cold_device_is_not_taken_for_work_done_only_once(cuda, tmp_path):
    code = """
        model, x = torch.nn.Linear(256, 256).cuda(), torch.ones(8, 256, device="cuda")
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        def step():
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
        timing = nbtime.measure(step, repeat=6, number=1)
        codes = {note.code.value for note in timing.notes}
        print(timing.first_call > 3 * timing.median, "first-call-only" in codes)
    """
    assert in_new_process(tmp_path, code) == "True False"


def training_step(model):
    x = torch.ones(1, model.in_features, device=model.weight.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)

    def step():
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    return step


@both
def test_a_step_needs_no_room_for_its_old_gradients(cuda, run):
    model = nn.Linear(8192, 8192, bias=False, device=cuda)
    step = training_step(model)
    step()
    gradient = model.weight.grad.cpu()
    gc.collect()
    torch.cuda.reset_peak_memory_stats(cuda)
    step()
    plain = torch.cuda.max_memory_allocated(cuda)
    run(step, repeat=3)
    assert torch.cuda.max_memory_allocated(cuda) < plain + model.weight.nbytes / 2
    assert torch.equal(model.weight.grad.cpu(), gradient)


def test_copies_do_not_exceed_the_hosts_free_memory(cuda, monkeypatch):
    model = nn.Linear(2048, 2048, device=cuda)
    step = training_step(model)
    step()
    before, copied, take = model.weight.detach().clone(), [], memory.Memory.take_copy

    def counted(self):
        copied.append(0 if self.has_copy else self.nbytes)
        take(self)

    monkeypatch.setattr(scratch, "_free_on_host", lambda: [2**20])
    monkeypatch.setattr(memory.Memory, "take_copy", counted)
    assert nbtime.measure(step, repeat=2, number=1).device == "cuda:0"
    assert sum(copied) <= 2**20
    assert torch.equal(model.weight, before)


def test_there_are_kernel_records_or_else_the_reason(cuda, capfd):
    x = torch.ones(1024, device=cuda)
    table = nbtime.operators(lambda: x + 1)
    shown = capfd.readouterr().err.lower()
    assert table.kernel_times or "cupti" in shown or "roctracer" in shown


def test_a_copy_within_the_device_is_no_stall(cuda):
    class Copies(nn.Module):
        def forward(self, x):
            for _ in range(50):
                x = x.clone()
            return x.sum().item()

    model, x = Copies(), torch.ones(16, device=cuda)
    tree = nbtime.profile(lambda: model(x), repeat=3, ops=True)
    if not tree.operators.kernel_times:
        pytest.skip("no kernel records")
    calls = {stall.call for stall in tree.activity.stalls}
    assert "aten::item" in calls
    assert not calls & {"aten::clone", "aten::copy_"}


def test_ops_on_the_second_device_start_no_context_on_the_first(second_cuda, tmp_path):
    code = """
        x = torch.ones(64, 64, device="cuda:1")
        timing = nbtime.measure(lambda: x @ x, repeat=2, ops=True)
        print(timing.device, torch._C._cuda_hasPrimaryContext(0))
    """
    assert in_new_process(tmp_path, code) == "cuda:1 False"


def test_collectives_go_on_the_ranks_own_device(nccl, second_cuda, tmp_path):
    code = """
        from nbtime.capture.core import devices
        from nbtime.capture.distributed import coordinator
        dist, own = torch.distributed, torch.device("cuda:1")
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=own)
        used = devices.Devices()
        used.add([torch.device("cuda:0"), own])
        chosen = coordinator._device_for(dist.group.WORLD, used)
        dist.destroy_process_group()
        print(chosen)
    """
    assert in_new_process(tmp_path, code, NCCL_DEBUG="WARN") == "cuda:1"


@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_collectives_of_both_backends_of_a_group_are_counted(nccl, where):
    dist, x = torch.distributed, torch.ones(1, device=where)
    dist.init_process_group("cpu:gloo,cuda:nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        dist.all_reduce(x)
        before = private.collectives_so_far()[dist.group.WORLD]
        dist.all_reduce(x)
        assert private.collectives_so_far()[dist.group.WORLD] > before
    finally:
        dist.destroy_process_group()


def test_random_draws_in_a_set_up_are_put_back(device):
    torch.manual_seed(0)
    expected = torch.rand(4, device=device)
    torch.manual_seed(0)
    nbtime.sweep(lambda x: x + 1, setup=lambda: torch.rand(64, device=device), repeat=2)
    assert torch.equal(torch.rand(4, device=device), expected)
