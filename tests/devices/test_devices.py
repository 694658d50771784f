import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils import backend_registration

import nbtime
from nbtime.capture.core import devices
from tests.capture.distributed import four_ranks
from tests.zoo import MS, cost

ROOT = Path(__file__).parents[2]
LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "OMP_NUM_THREADS": "1",
}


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


@pytest.mark.parametrize("job", ["two_ranks", "sharded"])
def test_two_ranks_stay_in_step(job, tmp_path):
    if job == "sharded" and not hasattr(torch.cpu.Stream, "record_event"):
        pytest.skip("this torch cannot run FSDP2 on the CPU")
    ranks = [
        subprocess.Popen(
            [
                sys.executable,
                "-m",
                f"tests.capture.distributed.{job}",
                str(rank),
                str(tmp_path / "store"),
            ],
            cwd=ROOT,
            env={**os.environ, **LOOPBACK},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        outputs = [rank.communicate(timeout=300) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0], "\n".join(errors for _, errors in outputs)
    assert outputs[0][0].splitlines()[-1] == outputs[1][0].splitlines()[-1]


@pytest.mark.skipif(sys.platform != "linux", reason="the ranks are forked")
def test_four_ranks_agree_and_fail_together():
    command = [sys.executable, "-m", "tests.capture.distributed.four_ranks"]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | LOOPBACK, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.split() == [case.__name__ for case in four_ranks.CASES]


@pytest.mark.parametrize("when", ["between", "inside"])
def test_a_rank_whose_peer_is_killed_raises(when, tmp_path):
    """The job's own timeout is half an hour."""
    command = [
        sys.executable,
        "-m",
        "tests.capture.distributed.killed_rank",
        when,
        str(tmp_path / "store"),
    ]
    ranks = [
        subprocess.Popen(
            [*command, rank], cwd=ROOT, env=os.environ | LOOPBACK, stdout=subprocess.PIPE
        )
        for rank in "01"
    ]
    try:
        said = ranks[0].communicate(timeout=120)[0].decode()
    finally:
        for rank in ranks:
            rank.kill()
            rank.communicate()
    assert "Rank 1 has exited or was killed" in said


def test_a_group_is_checked_before_the_code_runs(notebook):
    with pytest.raises(nbtime.UsageError, match="call init_process_group first"):
        nbtime.measure(pytest.fail, group=1)
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        notebook.run("import torch; world = torch.distributed.group.WORLD")
        timing = notebook.result("%optime -o -n 1 -r 2 --group world 1")
        assert len(timing.samples) == 2
        assert "must be a process group" in notebook.refusal("%modeltree --group [0,1] 1 / 0")
        group = torch.distributed.new_group([0])
        torch.distributed.destroy_process_group(group)
        with pytest.raises(nbtime.UsageError, match="group was destroyed"):
            nbtime.sweep(pytest.fail, group=group)
    finally:
        torch.distributed.destroy_process_group()


def test_a_process_group_without_sequence_numbers_does_not_stop_a_measurement(clock):
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        assert nbtime.measure(lambda: cost(2), repeat=2).median == pytest.approx(2 * MS)
    finally:
        torch.distributed.destroy_process_group()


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
