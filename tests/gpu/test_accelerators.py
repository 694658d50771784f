"""Behaviour on real devices. Only test_agreement.py compares times closely."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import nbtime
from nbtime.capture.core import devices
from tests.zoo import assert_identical, rows


def is_idle(device):
    return torch.cuda.current_stream(device).query()


def test_the_output_names_the_device(device):
    a = torch.randn(512, 512, device=device)
    timing = nbtime.measure(lambda: a @ a, cold=True, budget=0.2)
    assert timing.device == str(device) and str(device) in repr(timing)
    assert (timing.device_time is None) == (device.type == "mps")


def test_a_training_step_leaves_no_trace_and_has_a_tree(device):
    model = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Dropout()).to(device)
    optimizer, x = torch.optim.AdamW(model.parameters()), torch.randn(8, 64, device=device)

    def step():
        model(x).square().sum().backward()
        optimizer.step()

    def state():
        tensors = [*model.state_dict().values(), getattr(torch, device.type).get_rng_state()]
        return [tensor.to("cpu", copy=True) for tensor in tensors]

    before = state()
    tree = nbtime.profile(step, ops=True, memory=True, budget=0.2)
    assert_identical(state(), before)
    assert rows(tree)["0"]["backward_s"] > 0 and rows(tree)["0"]["allocated_bytes"] > 0
    assert tree.operators.kernel_times == (device.type != "mps")


def test_values_are_compared_across_devices(device):
    a = torch.randn(64, 64)
    b = a.to(device)
    notes = nbtime.sweep(
        {"cpu": lambda: a @ a, "same": lambda: b @ b, "wrong": lambda: b * b}, repeat=1
    ).notes
    assert [note.split(" · ")[0] for note in notes if "Mismatch" in note] == ["wrong"]


def test_tensors_made_inside_the_code_give_the_device_away(cuda):
    assert nbtime.measure(lambda: torch.ones(9, device="cuda").shape, repeat=1).device == "cuda:0"


def test_a_side_stream_is_waited_for(cuda, kernel):
    side, idle = torch.cuda.Stream(), []

    def work():
        idle.append(side.query())
        with torch.cuda.stream(side):
            kernel(5)

    timing = nbtime.measure(work, device=cuda, number=1, repeat=5)
    assert all(idle) and side.query()
    assert "covers the current stream" in " ".join(timing.notes)


def test_a_second_gpu_is_waited_for_and_named(cuda):
    if torch.cuda.device_count() < 2:
        pytest.skip("one GPU only")
    a, b = (torch.randn(4096, 4096, device=f"cuda:{index}") for index in (0, 1))
    assert nbtime.measure(lambda: b @ b, repeat=2).device == "cuda:1" and is_idle(1)
    assert nbtime.measure(lambda: (a @ a, b @ b), repeat=2).device == "cuda:0, cuda:1"


def test_autocast_is_kept_and_named(cuda):
    a = torch.randn(64, 64, device=cuda)
    with torch.autocast("cuda", torch.float16):
        timing = nbtime.measure(lambda: a @ a, repeat=1)
    assert timing.outputs[0].dtype == "float16" and "autocast to float16" in repr(timing)


def test_the_flush_is_sized_from_the_cache(cuda):
    assert devices.cache_bytes(cuda) == torch.cuda.get_device_properties(cuda).L2_cache_size


def test_a_decorated_model_does_not_wait(cuda, kernel):
    model, x = nbtime.decorate(nn.Sequential(nn.Linear(4, 4)).to(cuda)), torch.ones(4, device=cuda)
    model(x).sum().backward()
    kernel(2000)
    model(x).sum().backward()
    assert not is_idle(cuda)
    assert rows(nbtime.tree(model))["0"]["calls"] == 2


def test_a_decorated_model_can_be_captured_in_a_graph(cuda):
    model, x = nbtime.decorate(nn.Sequential(nn.ReLU())), torch.ones(4, device=cuda)
    graph = torch.cuda.CUDAGraph()
    model(x)
    with torch.cuda.graph(graph):
        out = model(x)
    graph.replay()
    assert_identical(out, x)


def test_the_log_leaves_the_peak_counter_alone(cuda):
    torch.empty(2**26, device=cuda)
    peak = torch.cuda.max_memory_allocated()
    with nbtime.allocations() as log:
        torch.ones(2**20, device=cuda)
    assert (log.peak_bytes, torch.cuda.max_memory_allocated()) == (2**22, peak)


def test_cpu_code_leaves_cuda_uninitialised(cuda):
    script = "import torch, nbtime; x = torch.ones(2); t = nbtime.measure(x.sum, ops=True)\n"
    script += "print(t.device, torch.cuda.is_initialized())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == [
        "cpu",
        "False",
    ]


def test_large_weights_go_back(device):
    model = nn.Sequential(nn.Linear(4096, 4096), nn.BatchNorm1d(4096)).to(device)
    x, before = torch.randn(4, 4096, device=device), model[0].weight.detach().cpu()

    def prune():
        model[0].weight.data[:3] = 0
        return model(x)

    notes = nbtime.sweep({"plain": lambda: model(x), "pruned": prune}, repeat=3).notes
    assert_identical(model[0].weight.detach().cpu(), before)
    assert not [note for note in notes if "not restored" in note or "not be restored" in note]


def test_the_total_is_the_devices_and_the_reserve_is_beside_it(cuda):
    model, data = nn.Linear(1024, 1024, bias=False).to(cuda), torch.ones(2**14, 1024)
    log = nbtime.measure(lambda: model(data[:8].to(cuda)), memory=True, repeat=1).allocations
    assert log.total_peak_bytes == 2**22 + 2 * 8 * 4096
    assert log.devices[0].reserved_bytes >= log.total_peak_bytes and "reserved" in repr(log)
