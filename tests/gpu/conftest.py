"""The accelerator suite: `python -m pytest tests/gpu -s`. It needs no IPython."""

import pytest
import torch

KINDS = ("cuda", "xpu", "mps")


@pytest.fixture(params=KINDS)
def device(request):
    if not getattr(torch, request.param).is_available():
        pytest.skip(f"no {request.param} device")
    return torch.device(request.param, 0)


@pytest.fixture
def cuda():
    if not torch.cuda.is_available():
        pytest.skip("no cuda device")
    return torch.device("cuda", 0)


@pytest.fixture
def kernel(cuda):
    """`kernel(ms)` queues a kernel that runs for that long, by the GPU's own events."""
    cycles = 200_000_000
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(3):
        start.record()
        torch.cuda._sleep(cycles)
        end.record()
        end.synchronize()
    per_ms = cycles / start.elapsed_time(end)
    return lambda ms: torch.cuda._sleep(int(ms * per_ms))
