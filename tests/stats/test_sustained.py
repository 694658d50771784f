"""Blocks of samples whose means are the sustained time."""

import pytest
from pytest import approx

from nbtime.stats import sustained


@pytest.mark.parametrize("period", [2, 4, 8])
def test_blocks_that_agree_are_whole_cycles(period):
    agreed = 0
    for count in range(2 * period, 80):
        samples = [1.0 if index % period else 200.0 for index in range(count)]
        if (blocks := sustained.blocks(samples)).do_agree:
            agreed += 1
            assert blocks.means(samples)[0] == approx((199 + period) / period)
    assert agreed > 40


def test_one_stall_does_not_recur():
    assert not sustained.slow_calls_recur([1.0] * 20 + [50.0] + [1.0] * 20)
    assert sustained.slow_calls_recur(([1.0] * 7 + [50.0]) * 4)
