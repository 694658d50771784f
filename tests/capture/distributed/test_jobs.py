"""Measuring in distributed jobs: real gloo ranks on loopback, and torch's fake process group."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing._internal.distributed.fake_pg import FakeStore

import nbtime
from nbtime.capture.distributed import coordinator
from tests.capture.distributed import four_ranks
from tests.zoo import MS, Layer, cost

ROOT = Path(__file__).parents[3]
LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "OMP_NUM_THREADS": "1",
}
CASES = [case.__name__ for case in four_ranks.CASES]


def start(script, *arguments):
    return subprocess.Popen(
        [sys.executable, "-m", f"tests.capture.distributed.{script}", *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | LOOPBACK,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


@pytest.mark.parametrize("job", ["two_ranks", "sharded"])
def test_two_ranks_stay_in_step(job, tmp_path):
    if job == "sharded" and not hasattr(torch.cpu.Stream, "record_event"):
        pytest.skip("this torch cannot run FSDP2 on the CPU")
    ranks = [start(job, rank, tmp_path / "store") for rank in range(2)]
    try:
        outputs = [rank.communicate(timeout=300) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0], "\n".join(errors for _, errors in outputs)
    assert outputs[0][0].splitlines()[-1] == outputs[1][0].splitlines()[-1]


@pytest.fixture(scope="session")
def four_rank_job(tmp_path_factory):
    """The cases that passed, the exit status and stderr, of one job for all xdist workers."""
    if sys.platform != "linux":
        pytest.skip("the ranks are forked")
    import fcntl

    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    with open(shared / "four_ranks.json", "a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        if not (outcome := file.read()):
            job = start("four_ranks")
            try:
                passed, errors = job.communicate(timeout=300)
            finally:
                job.kill()
            file.write(outcome := json.dumps([passed.split(), job.returncode, errors]))
    return json.loads(outcome)


@pytest.mark.parametrize("case", CASES)
def test_four_ranks(case, four_rank_job):
    passed, _, errors = four_rank_job
    if missing := [earlier for earlier in CASES[: CASES.index(case)] if earlier not in passed]:
        pytest.skip(f"the job stopped at {missing[0]}")
    assert case in passed, errors


def test_four_ranks_run_every_case_and_exit_cleanly(four_rank_job):
    passed, status, errors = four_rank_job
    assert (passed, status) == (CASES, 0), errors


@pytest.mark.parametrize("when", ["between", "inside"])
def test_a_rank_whose_peer_is_killed_raises(when, tmp_path):
    """The job's own timeout is half an hour."""
    ranks = [start("killed_rank", when, tmp_path / "store", rank) for rank in range(2)]
    try:
        said, errors = ranks[0].communicate(timeout=120)
    finally:
        for rank in ranks:
            rank.kill()
            rank.communicate()
    assert "Rank 1 has exited or was killed" in said, errors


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


def test_outside_a_job_the_local_coordinator_gives_the_same_samples(clock, monkeypatch):
    model, x = Layer(2), torch.ones(2)

    def counts():
        sweep = nbtime.sweep({"a": lambda: cost(0.3), "b": lambda: cost(0.7)}, each=lambda: None)
        tree = nbtime.profile(lambda: model(x), budget=0.1)
        return [(c.timing.number, len(c.timing.samples)) for c in sweep.cells], tree.runs

    expected, clock.now = counts(), 0.0
    monkeypatch.setattr(coordinator, "create", lambda *_: coordinator.Coordinator())
    assert counts() == expected
