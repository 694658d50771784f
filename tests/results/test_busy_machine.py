"""`compare` gives no verdict that the machine could explain."""

import os
import subprocess
import sys

import pytest

import nbtime
from nbtime.capture.core import machine
from nbtime.notes import Code
from tests.zoo import cost

pytestmark = pytest.mark.usefixtures("clock")


def timed(ms, reference_s=1e-4, cpu_wait=0.0):
    timing = nbtime.measure(lambda: cost(ms), repeat=10)
    timing.environment |= {"reference_s": reference_s, "cpu_wait": cpu_wait}
    return timing


def test_on_a_quiet_machine_slower_code_is_slower():
    assert nbtime.compare(timed(10), timed(15), margin=0.1).slower


def test_a_slower_machine_explains_as_much_as_it_slowed():
    found = nbtime.compare(timed(10), timed(15, reference_s=1.5e-4), margin=0.1)
    assert not found.slower and Code.BUSY_MACHINE in [note.code for note in found.notes]
    assert nbtime.compare(timed(10), timed(30, reference_s=1.5e-4), margin=0.1).slower


def test_a_busy_machine_gives_no_verdict():
    found = nbtime.compare(timed(10), timed(15, cpu_wait=0.4), margin=0.1)
    with pytest.raises(nbtime.UsageError, match="busy"):
        _ = found.slower


def test_the_wait_is_that_of_the_thread_that_waited_most(monkeypatch):
    ticks, waits = iter([0, 0, 1, 1, 10]), iter([{"a": 1, "b": 0}, {"a": 3, "b": 6}])
    monkeypatch.setattr(machine, "waits_by_thread", lambda: next(waits))
    observed = machine.Machine(lambda: next(ticks))
    observed.time_reference()
    assert observed.conditions() == {"reference_s": 1, "cpu_wait": 0.6}


@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
def test_the_reference_workload_starts_no_thread():
    script = """
import os, time
from nbtime.capture.core.machine import Machine
before = os.listdir("/proc/self/task")
Machine(time.perf_counter).time_reference()
assert os.listdir("/proc/self/task") == before
"""
    environment = {**os.environ, "OMP_NUM_THREADS": "2", "MKL_NUM_THREADS": "2"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
