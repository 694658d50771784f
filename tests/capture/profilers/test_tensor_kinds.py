"""No kind of tensor stops the allocation log or the operator table."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.capture.profilers.tensor_kinds import KINDS

#: The bytes that each kind's result keeps alive, where they are not one dense tensor's 64.
KEPT = {
    "coo": 256 + 64 + 64,
    "csr": 40 + 128 + 64 + 64,
    "csc": 40 + 128 + 64 + 64,
    "bsr": 24 + 32 + 64,
    "bsc": 24 + 32 + 64,
    "quantized": 16,
    "complex": 128,
    "wrapper": 128,
    "meta": 128,
    "mkldnn": 0,
}


@pytest.fixture(scope="module")
def done():
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    return subprocess.run(
        [sys.executable, "-m", "tests.capture.profilers.tensor_kinds"],
        cwd=Path(__file__).parents[3],
        env=os.environ | loopback,
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize("kind", KINDS)
def test_each_way_to_a_log_gives_the_bytes_kept(done, kind):
    outcomes = dict(map(json.loads, done.stdout.splitlines()))
    assert kind in outcomes, done.stderr
    if outcomes[kind] is None:
        pytest.skip("this torch cannot run it plainly")
    assert outcomes[kind] == [KEPT.get(kind, 64)] * 3
