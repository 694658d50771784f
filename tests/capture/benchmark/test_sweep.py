import itertools
import random
import weakref

import numpy
import pytest
import torch
import torch.nn.functional as F
from pytest import approx

import nbtime
from tests.zoo import MS, Training, cost

pytestmark = pytest.mark.usefixtures("clock")


def column(sweep, name):
    return [record[name] for record in sweep.to_records()]


def test_a_grid_with_x_changing_fastest():
    sweep = nbtime.sweep(
        lambda n, k: cost(n * k), axes={"n": [1, 2], "k": [3, 5]}, items=lambda n, k: n
    )
    assert [(r["n"], r["k"]) for r in sweep.to_records()] == [(1, 3), (2, 3), (1, 5), (2, 5)]
    assert column(sweep, "median_s") == approx([3 * MS, 6 * MS, 5 * MS, 10 * MS])
    assert column(sweep, "items_per_s") == approx([1000 / 3, 1000 / 3, 200, 200])


def test_set_up_gives_arguments_and_is_not_timed():
    seen = set()
    for made in [(1, 2), [3]]:
        sweep = nbtime.sweep(
            lambda *args: seen.add(str(args)) or cost(5), setup=lambda made=made: cost(90) or made
        )
        assert column(sweep, "max_s") == approx([5 * MS])
    assert seen == {"(1, 2)", "([3],)"}


def test_values_become_labels_and_fill_their_columns():
    axes = {
        "shape": [(2, 3)],
        "dtype": [torch.float64],
        "device": [torch.device("cpu")],
        "act": {"soft": F.gelu},
        "p": numpy.array([0.5]),
    }
    record = nbtime.sweep(lambda **_: cost(5) or torch.ones(7), axes=axes).to_records()[0]
    assert [record[name] for name in axes] == ["2×3", "float64", "cpu", "soft", 0.5]


def test_several_thread_counts_make_an_axis():
    sweep = nbtime.sweep(lambda: cost(12 / torch.get_num_threads()), threads=[1, 3])
    assert (column(sweep, "threads"), column(sweep, "median_s")) == (
        [1, 3],
        approx([12 * MS, 4 * MS]),
    )


@pytest.mark.parametrize(
    "axes, cause",
    [
        ({"n": itertools.count()}, "endless"),
        ({"n": range(101), "m": range(100)}, "10,100 points"),
        ({"n": []}, "no values"),
        ({"n": [1, 1]}, "twice"),
        ({"n": 3}, "list of values"),
        ({"ratio": [1]}, "column"),
    ],
)
def test_bad_axes_are_refused_at_once(axes, cause):
    with pytest.raises(nbtime.UsageError, match=cause):
        nbtime.sweep(lambda **_: pytest.fail("it ran"), axes=axes)


def test_interleaving_sees_through_a_machine_that_slows_down(clock):
    noise = random.Random(0)

    def work(ms):
        return lambda: cost(ms * (1 + clock.now) * noise.uniform(0.99, 1.01))

    sweep = nbtime.sweep({"a": work(2), "twin": work(2), "more": work(2.1), "less": work(1)})
    assert column(sweep, "verdict") == [None, "same", "slower", "faster"]
    more = sweep.to_records()[2]
    assert more["ratio_low"] < 1.05 < more["ratio_high"]


def test_a_verdict_gets_the_rounds_it_needs_beyond_the_budget():
    sweep = nbtime.sweep({"a": lambda: cost(900), "b": lambda: cost(1000)})
    assert (column(sweep, "runs"), column(sweep, "verdict")) == ([6, 6], [None, "slower"])


def test_a_variant_past_max_call_skips_larger_sizes():
    variants = {"slow": lambda n: cost(100 * n), "quick": lambda n: cost(5)}
    sweep = nbtime.sweep(variants, axes={"n": [1, 4, 8, 2]}, max_call=0.3)
    slow = [record for record in sweep.to_records() if record["variant"] == "slow"]
    assert [record["runs"] for record in slow][1:3] == [1, None]
    assert ["skipped" in (record["error"] or "") for record in slow] == [False, False, True, False]
    assert "slow at n=8 · Skipped" in " ".join(sweep.notes)


@pytest.mark.parametrize("in_setup", [False, True])
def test_one_failing_size_is_kept_as_an_error_and_its_memory_freed(in_setup):
    held = []

    def work(n):
        assert all(reference() is None for reference in held)
        if n == 2:
            big = torch.ones(9)
            held.append(weakref.ref(big))
            raise torch.OutOfMemoryError("out of memory")
        cost(5)

    options = {"setup": work, "variants": lambda _: cost(5)} if in_setup else {"variants": work}
    sweep = nbtime.sweep(axes={"n": [1, 2, 3]}, **options)
    assert column(sweep, "error") == [None, "OutOfMemoryError: out of memory", None]
    assert column(sweep, "median_s")[1] is None


@pytest.mark.parametrize(
    "first, second, count",
    [
        ("shapes cannot be multiplied (2x3 and 4x5)", "can't allocate memory: 64 bytes", 2),
        ("not implemented for float16", "not implemented for float64", 2),
        ("mat1 and mat2 (2x3 and 4x5)", "mat1 and mat2 (20x30 and 40x50)", 1),
        ("Tried to allocate 512.00 MiB", "Tried to allocate 2.00 GiB", 1),
        ("shape (3,) at 0x7f3a2c00, by -1.5e-05", "shape (3, 40) at 0x7f3abb10, by 2", 1),
        ("size 8" + " is wrong" * 50, "size 1024" + " is wrong" * 50, 1),
    ],
)
def test_each_distinct_error_has_one_note(first, second, count):
    def work(n):
        if n:
            raise RuntimeError(first if n == 1 else second)
        cost(5)

    notes = nbtime.sweep(work, axes={"n": [0, 1, 2]}).notes
    places = ["At n=1", "At n=2"] if count == 2 else ["At n=1 and 1 more point"]
    assert [note.split(" · ")[0] for note in notes] == places


def test_an_error_at_every_point_is_raised_and_the_rest_is_kept():
    with pytest.raises(ZeroDivisionError):
        nbtime.sweep({"good": lambda n: cost(5), "bad": lambda n: 1 / 0}, axes={"n": [1, 2]})
    assert column(nbtime.last(), "median_s") == [approx(5 * MS), None] * 2


def mismatches(**variants):
    sweep = nbtime.sweep(
        {name: lambda f=f: cost(5) or f() for name, f in variants.items()}, repeat=1
    )
    return [note.split(" · ")[0] for note in sweep.notes if "Mismatch" in note]


def test_only_a_wrong_variant_earns_a_mismatch_note():
    q = torch.randn(1, 4, 256, 64)
    assert mismatches(
        naive=lambda: (q @ q.mT / 8).softmax(-1) @ q,
        fused=lambda: F.scaled_dot_product_attention(q, q, q),
        half=lambda: F.scaled_dot_product_attention(*[q.bfloat16()] * 3),
        unscaled=lambda: (q @ q.mT / 16).softmax(-1) @ q,
        flat=lambda: q.flatten(),
    ) == ["unscaled", "flat"]
    assert mismatches(a=lambda: 3, b=lambda: torch.tensor(3), c=lambda: 4) == ["c"]
    assert mismatches(a=lambda: torch.full([2], 1e-9), b=lambda: torch.full([2], 2e-9)) == ["b"]


def test_values_are_compared_from_the_same_state():
    training = Training()

    def step():
        training.step()
        return training.model(training.x)

    assert mismatches(a=step, b=step) == []


def test_points_where_a_compiled_function_fell_back_are_flagged(compiler):
    compiled = torch.compile(lambda x: x + 1, backend=compiler, dynamic=False)
    sweep = nbtime.sweep(
        lambda n: [cost(5), compiled(torch.ones(n))], axes={"n": range(2, 12)}, repeat=1
    )
    flagged = [
        cell.point["n"] for cell in sweep.cells if "fell back" in " ".join(cell.timing.notes)
    ]
    assert flagged == [10, 11]
    assert "At n=10 and 1 more point" in sweep.notes[-1]


def test_planted_exponents_and_their_crossover():
    variants = {"linear": lambda n: cost(n / 10), "quadratic": lambda n: cost(n * n / 200)}
    findings = nbtime.sweep(variants, axes={"n": [4, 8, 16, 32, 64, 128]}).findings
    assert [(f.kind, f.variant, f.between, round(f.value, 2)) for f in findings] == [
        ("slope", "linear", (32, 128), 1),
        ("slope", "quadratic", (32, 128), 2),
        ("crossover", "linear", (16, 32), 20),
    ]


def test_memory_adds_a_column_and_operators_say_where_they_ran():
    sweep = nbtime.sweep(
        lambda n: cost(5) or torch.ones(n), axes={"n": [8, 2]}, memory=True, ops=True
    )
    assert (column(sweep, "peak_bytes"), sweep.allocations.peak_bytes) == ([32, 8], 32)
    assert column(sweep.operators, "n") == [8, 2]
    assert sweep.plot(kind="memory").axes[0].get_ylabel() == "peak memory"


def test_an_operator_or_comparison_column_gives_way_to_an_axis():
    x = torch.ones(2)
    axes = {"model": ["s", "l"], "op": [1], "op_": [2], "dtype": ["low"], "after_s": ["warm"]}
    sweep = nbtime.sweep(lambda **_: cost(5) or x.neg(), axes=axes, ops=True, repeat=3)
    operator = sweep.operators.to_records()[-1]
    change = nbtime.compare(sweep, sweep).to_records()[-1]
    for record in (operator, change):
        assert [record[name] for name in axes] == ["l", 1, 2, "low", "warm"]
    assert [operator[name] for name in ("model_", "op__", "dtype_")] == [
        None,
        "aten::neg",
        "float32",
    ]
    assert change["after_s_"] == approx(5 * MS)
