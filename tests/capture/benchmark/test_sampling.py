import itertools
import random
import subprocess
import sys

import pytest
import torch
from pytest import approx

import nbtime
from nbtime.capture.benchmark.sampling import blocks
from nbtime.capture.core import devices
from tests.capture.wording import flat
from tests.zoo import MS, cost

pytestmark = pytest.mark.usefixtures("clock")


def costs(*first, then):
    amounts = itertools.chain(first, itertools.repeat(then))
    return lambda: cost(next(amounts))


@pytest.mark.parametrize("ms", [0.01, 1, 200])
def test_a_planted_cost_is_read_exactly(ms):
    assert nbtime.measure(lambda: cost(ms)).median == approx(ms * MS, rel=1e-4)


def test_timeit_passes_every_argument_on():
    assert nbtime.timeit(lambda a, budget, fn: cost(a + budget + fn), 1, budget=2, fn=4) == approx(
        7 * MS
    )


def test_a_clear_answer_comes_long_before_the_budget(clock):
    timing = nbtime.measure(lambda: cost(0.05), budget=10)
    assert clock.now < 0.2
    assert timing.number * 0.05 >= 1
    assert timing.notes == []


def test_noise_uses_the_budget_and_earns_a_note(clock):
    noise = random.Random(1)
    timing = nbtime.measure(lambda: cost(noise.uniform(1, 9)), budget=0.5)
    assert clock.now == approx(0.5, abs=0.02)
    assert "Noisy" in timing.notes[0]


def test_the_first_call_is_reported_apart():
    timing = nbtime.measure(costs(300, then=2))
    assert (timing.first_call, timing.max) == approx((300 * MS, 2 * MS))


def test_a_slow_first_150_ms_is_left_out_and_noted():
    timing = nbtime.measure(costs(*[3] * 50, then=1))
    assert timing.max == approx(1 * MS)
    assert "warm-up" in timing.notes[0]


def test_a_steady_slowdown_is_noted_as_drift():
    growing = itertools.count(1, 0.02)
    assert "became slower" in " ".join(nbtime.measure(lambda: cost(next(growing))).notes)


def test_number_and_repeat_fix_the_calls():
    calls = []
    timing = nbtime.measure(lambda: calls.append(cost(1)), number=3, repeat=4)
    assert (len(calls), len(timing.samples), timing.number) == (1 + 12, 4, 3)


def test_a_single_sample_has_no_spread():
    timing = nbtime.measure(lambda: cost(1), repeat=1)
    assert (timing.iqr, timing.stdev, timing.to_records()[0]["iqr_s"]) == (None, None, None)
    assert "typical range" not in flat(timing)


@pytest.mark.parametrize("options", [{"once": True}, {"max_call": 0.01}])
def test_once_and_a_slow_call_are_not_repeated(options):
    calls = []
    timing = nbtime.measure(lambda: calls.append(cost(50)), **options)
    assert len(calls) == 1
    assert timing.samples == approx([50 * MS])


def test_a_first_call_that_compiles_does_not_count_against_max_call(compiler):
    def slow_backend(graph, inputs):
        cost(9000)
        return graph.forward

    compiled, x = torch.compile(lambda x: x + 1, backend=slow_backend), torch.ones(1)
    timing = nbtime.measure(lambda: (cost(2), compiled(x)))
    assert timing.median == approx(2 * MS)
    assert "9.00 s of it compiling" in timing.notes[0]


def test_each_runs_untimed_before_every_call():
    order = []
    timing = nbtime.measure(
        lambda: order.append("call") or cost(1), each=lambda: order.append("each") or cost(5)
    )
    assert timing.median == approx(1 * MS)
    assert order == ["each", "call"] * (len(order) // 2)


def test_cold_flushes_before_every_call_outside_the_timed_span(monkeypatch):
    order = []
    monkeypatch.setattr(blocks.Flusher, "__call__", lambda self: order.append("flush") or cost(9))
    timing = nbtime.measure(lambda: order.append("call") or cost(1), cold=True, number=2, repeat=2)
    assert order == ["flush", "call"] * 5
    assert timing.median == approx(1 * MS)
    assert "cold caches" in repr(timing)


def test_the_flush_is_sized_from_the_largest_cache(tmp_path, monkeypatch):
    for index, size in enumerate(["48K\n", "2M\n"]):
        (tmp_path / f"index{index}").mkdir()
        (tmp_path / f"index{index}" / "size").write_text(size)
    monkeypatch.setattr(devices, "CPU_CACHES", tmp_path)
    assert blocks.cache_bytes(torch.device("cpu")) == 2 * 2**20


def test_threads_are_set_while_timing():
    seen = set()
    timing = nbtime.measure(lambda: seen.add(torch.get_num_threads()) or cost(5), threads=3)
    assert seen == {3} == {timing.environment["threads"]}


def test_the_card_names_the_tensors_used_and_given():
    a, b = torch.ones(2, 3), torch.ones(3, 5)
    timing = nbtime.measure(lambda: cost(5) or a @ b, flops=60)
    assert "a: 2×3 float32, b: 3×5 float32 → 2×5 float32" in repr(timing)
    record = timing.to_records()[0]
    assert (record["shape"], record["dtype"], record["device"]) == ("2×5", "float32", "cpu")
    assert record["flops_per_s"] == approx(12_000)


def test_only_the_first_run_prints(capsys):
    nbtime.measure(lambda: print("hello") or cost(5))
    assert capsys.readouterr().out == "hello\n"


def test_an_error_on_a_later_run_gets_a_hint():
    items = iter([1])
    with pytest.raises(StopIteration) as caught:
        nbtime.measure(lambda: next(items))
    assert "each=" in caught.value.__notes__[0]


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"number": 0}, "number"),
        ({"repeat": 1.5}, "repeat"),
        ({"budget": float("nan")}, "budget"),
        ({"max_call": -1}, "max_call"),
        ({"threads": 0}, "threads"),
        ({"device": "nowhere"}, "not a device"),
        ({"device": "cuda:99"}, "cuda:99"),
        ({"once": True, "repeat": 3}, "once"),
        ({"each": 3}, "each must be a function"),
        ({"items": -1}, "items"),
        ({"save": "no/such/folder/a.png"}, "does not exist"),
    ],
)
def test_bad_options_are_refused_before_anything_runs(options, cause):
    with pytest.raises(nbtime.UsageError, match=cause):
        nbtime.measure(lambda: pytest.fail("it ran"), **options)


def test_a_coroutine_is_refused():
    async def work():
        pass

    with pytest.raises(nbtime.UsageError, match="coroutine"):
        nbtime.measure(work)


def test_a_measurement_inside_another_is_refused_and_the_next_one_works():
    with pytest.raises(nbtime.UsageError, match="inside another"):
        nbtime.measure(lambda: nbtime.timeit(cost, 1))
    assert nbtime.timeit(cost, 1) == approx(1 * MS)


def test_the_core_loads_no_notebook_or_plotting_package_and_leaves_cuda_alone():
    script = """
import sys, torch, nbtime
model, x = torch.nn.Linear(2, 2), torch.ones(2)
print(nbtime.measure(lambda: model(x), budget=0.01), nbtime.profile(lambda: model(x), repeat=1))
assert not {"IPython", "ipywidgets", "matplotlib", "torch._dynamo"} & set(sys.modules)
assert not torch.cuda.is_initialized()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "cpu, " in done.stdout
