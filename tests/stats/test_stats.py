import math

import pytest

from nbtime import units
from nbtime.stats import summary as stats
from nbtime.stats import verdicts


@pytest.mark.parametrize("n", [6, 7, 8, 9, 12, 17, 30, 100, 999])
def test_the_interval_has_the_confidence_it_claims(n):
    low, high = stats.median_interval(range(n))
    assert high == n - 1 - low
    missed = 2 * sum(math.comb(n, k) for k in range(low + 1)) / 2**n
    assert 0.001 < missed <= (0.01 if n >= 8 else 0.032)


@pytest.mark.parametrize(
    "ratios, verdict",
    [
        ([1.05] * 8, "slower"),
        ([0.9] * 8, "faster"),
        ([1.005] * 8, "same"),
        ([2] * 5, "unclear"),
        ([0.9, 1.1] * 4, "unclear"),
    ],
)
def test_paired_verdicts(ratios, verdict):
    baseline = [1.0 + i for i in range(len(ratios))]
    assert (
        verdicts.paired(baseline, [b * r for b, r in zip(baseline, ratios, strict=True)]).verdict
        == verdict
    )


def test_units():
    assert [units.seconds(s) for s in (None, 0, 4.2e-9, 0.0009996, 0.01234, 150)] == [
        "–",
        "0",
        "4.20 ns",
        "1.00 ms",
        "12.3 ms",
        "150 s",
    ]
    assert [units.size(n) for n in (1023, 1024, 5 * 2**20)] == ["1023 B", "1.00 KiB", "5.00 MiB"]
    assert (units.count(9999), units.count(82e6), units.rate(2e9, "flops")) == (
        "9,999",
        "82.0M",
        "2.00 GFLOP/s",
    )
