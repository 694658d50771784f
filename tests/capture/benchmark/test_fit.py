"""The largest size that fits, against the answer found by trying."""

import bisect

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import nbtime
from nbtime.options import Options
from nbtime.stats import capacity
from tests.capture.profilers.allocation_logs import log_of, mlp
from tests.capture.wording import flat

pytestmark = pytest.mark.usefixtures("clock")


def attention(model, x):
    q = model(x)
    return torch.softmax(q @ q.mT, -1) @ q


def step_of(forward, device="cpu"):
    model = mlp(2048).to(device)
    optimizer = torch.optim.Adam(model.parameters())

    def step(n):
        forward(model, torch.ones(n, 16, device=device)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def fitted(step, sizes, limit):
    sweep = nbtime.sweep(step, axes={"n": sizes}, fit=limit, number=1, repeat=1)
    return sweep, [finding for finding in sweep.findings if finding.kind == "fit"]


@pytest.mark.parametrize("forward, limit", [(nn.Sequential.__call__, 9e6), (attention, 4e7)])
def test_from_three_small_sizes_whose_peak_is_in_the_optimizer(forward, limit):
    step, ran = step_of(forward), set()
    sweep, [finding] = fitted(lambda n: ran.add(n) or step(n), [2, 4, 8], limit)
    totals = [record["total_peak_bytes"] for record in sweep.to_records()]
    largest = finding.value
    assert 8 < max(ran) <= largest and len(set(totals)) == 1
    peaks = [log_of(lambda n=n: step(n)).total_peak_bytes for n in (largest, largest + 1)]
    assert peaks[0] <= limit < peaks[1] and finding.is_prediction
    assert (
        f"is {largest:,}, predicted from runs at n=2 to {max(ran)}, some of which nbtime added."
        in flat(sweep)
    )


def test_the_meta_device_gives_the_same_answer():
    real, meta = (fitted(step_of(attention, d), [2, 4, 8], "40MB")[1] for d in ("cpu", "meta"))
    assert meta == real != []


@pytest.mark.parametrize(
    "limit, values, words",
    [
        (30, [7], "fits in 30 B is 7."),
        (3, [0], "No n fits in 3 B"),
        (4000, [1000], "is 1,000, predicted from runs at n=2"),
    ],
)
def test_answers_among_below_and_beyond_the_sizes(limit, values, words, tmp_path):
    sweep, found = fitted(lambda n: torch.ones(n), [2, 4, 16], limit)
    assert [finding.value for finding in found] == values and words in repr(sweep)
    sweep.save(tmp_path / "s.json")
    assert nbtime.load(tmp_path / "s.json").findings == sweep.findings
    assert sweep.plot(kind="memory").axes[0].get_ylabel() == "peak memory"


def test_memory_that_does_not_grow_has_no_largest_size():
    sweep, found = fitted(lambda n: torch.ones(4), [2, 4, 8], 99)
    assert found == [] and "does not grow" in repr(sweep)


def test_a_loop_that_runs_x_times():
    assert fitted(lambda n: [torch.ones(2) for _ in range(n)], [2, 4, 8], 800)[1][0].value == 100


@given(
    st.lists(st.tuples(*[st.integers(0, 10**4)] * 2, st.integers(0, 9)), min_size=1, max_size=4),
    st.integers(0, 10**7),
)
def test_the_highest_of_several_parabolas(parabolas, limit):
    def totals(x):
        return [x, *(a + b * x + c * x * x for a, b, c in parabolas)]

    measured = [capacity.Measured(x, max(totals(x)), {"here": totals(x)}) for x in (3, 5, 16)]
    by_trying = bisect.bisect(range(1, limit + 2), limit, key=lambda x: max(totals(x)))
    assert capacity.largest(measured, limit) == by_trying


def test_a_fourth_size_shows_cubic_growth():
    measured = [capacity.Measured(x, x**3, {"here": [x**3]}) for x in (2, 4, 8, 16)]
    assert capacity.largest(measured, 10**6) == 100


@pytest.mark.parametrize(
    "given, nbytes",
    [("16GB", 16 * 10**9), ("512MiB", 2**29), ("1.5 gib", 3 * 2**29), ("2000", 2000), (1e3, 1000)],
)
def test_sizes(given, nbytes):
    options = Options(fit=given)
    assert (options.fit, options.memory) == (nbytes, True)


@pytest.mark.parametrize(
    "given", ["lots", "-1GB", 0, True, "1..2GB", "16 GiG", float("inf"), "1e999"]
)
def test_what_is_no_size_is_refused(given):
    with pytest.raises(nbtime.UsageError, match="a size such as 16GB"):
        Options(fit=given)


@pytest.mark.parametrize("axes", [None, {"n": [4]}, {"n": ["a", "b"]}])
def test_fit_needs_sizes(axes):
    with pytest.raises(nbtime.UsageError, match="two or more positive numbers"):
        nbtime.sweep(lambda **_: pytest.fail("it ran"), axes=axes, fit="1GB")


def test_memory_that_falls_or_levels_off_has_no_largest_size():
    assert fitted(lambda n: torch.ones(64 // n), [1, 2, 4, 8], 99)[1] == []
    assert fitted(lambda n: torch.ones(min(n, 64)), [32, 64, 128, 256], 999)[1] == []


def test_further_sizes_mend_a_prediction_and_stay_within_the_limit():
    ran = set()
    _, [finding] = fitted(lambda n: ran.add(n) or torch.ones(n**4), [2, 3, 4, 6, 8], "4MB")
    assert 0.9 * 31 <= finding.value <= 31 and 8 < max(ran) <= 31
