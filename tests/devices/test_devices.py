import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils import backend_registration

from nbtime.capture.core import devices

ROOT = Path(__file__).parents[2]


@pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="the simulated device needs torch 2.10",
)
def test_on_the_simulated_device():
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "tests/devices/on_simulated_device.py",
    ]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr


def test_with_a_pluggable_allocator_cuda_is_found_by_its_name(monkeypatch):
    def refuse(index):
        raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats.")

    stand_ins = {"is_initialized": True, "is_available": True, "device_count": 1}
    for name, value in {**stand_ins, "current_device": 0}.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    monkeypatch.setattr(torch.cuda, "memory_stats", refuse)
    found = devices.allocation_counts(), devices.mentioned(["ones", "cuda"])
    monkeypatch.undo()
    assert found == ({}, {torch.device("cuda:0")})


@pytest.mark.parametrize("hip, megabytes", [(None, 4), ("6.4", 256)])
def test_a_flush_covers_the_cache_that_amd_does_not_report(monkeypatch, hip, megabytes):
    properties = SimpleNamespace(L2_cache_size=4 * 2**20)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(torch.version, "hip", hip)
    assert devices.cache_bytes(torch.device("cuda:0")) == megabytes * 2**20
