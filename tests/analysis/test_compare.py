import random

import numpy
import pytest
import torch
from pytest import approx
from torch import nn

import nbtime
from nbtime.results.tree import Row
from tests.zoo import MS, Calls, Layer, cost

pytestmark = pytest.mark.usefixtures("clock")
X = torch.ones(1)


def tree(**costs):
    model = nn.Sequential()
    for name, ms in costs.items():
        model.add_module(name, Layer(ms))
    return nbtime.profile(lambda: model(X), repeat=4)


def verdicts(comparison):
    return {r["path"]: r["verdict"] for r in comparison.to_records() if r["path"]}


@pytest.mark.parametrize(
    "ms, verdict",
    [
        (10, "same"),
        (10.15, "same"),
        (10.3, "unclear"),
        (10.9, "unclear"),
        (9.7, "unclear"),
        (11.5, "unclear"),
        (20, "slower"),
        (5, "faster"),
    ],
)
def test_timings_need_a_margin_for_drift(ms, verdict):
    (record,) = nbtime.compare(
        nbtime.measure(lambda: cost(10)), nbtime.measure(lambda: cost(ms))
    ).to_records()
    assert (record["ratio"], record["verdict"]) == (approx(ms / 10), verdict)


def test_a_module_is_not_the_same_when_its_mean_moved():
    def of(samples):
        mean = sum(samples) / len(samples)
        row = Row(kind="module", model="m", path="", total_s=mean, self_samples=samples)
        return nbtime.ModuleTree(rows=[row], runs=len(samples))

    (change,) = nbtime.compare(of([1.0] * 10), of([1.0] * 9 + [2.0])).rows
    assert (change.ratio, change.verdict) == (approx(1.1), "unclear")


def test_one_sample_gives_no_verdict():
    before, after = (nbtime.measure(lambda ms=ms: cost(ms), once=True) for ms in (1, 9))
    assert nbtime.compare(before, after).rows[0].verdict == "unclear"


def test_sweeps_are_matched_point_by_point_and_conditions_are_noted():
    before = nbtime.sweep(lambda n: cost(n), axes={"n": [5, 6]}, threads=1)
    after = nbtime.sweep({"new": lambda n: cost(2 * n)}, axes={"n": [6, 7]}, threads=3)
    after.environment["torch"] = "99.0"
    comparison = nbtime.compare(before, after)
    assert [(r["n"], r["verdict"]) for r in comparison.to_records()] == [(6, "slower")]
    assert all(
        words in " ".join(comparison.notes)
        for words in ("2 points", "thread count", "torch version")
    )


def test_trees_biggest_change_first_with_added_and_removed():
    comparison = nbtime.compare(tree(a=3, b=3, c=3, d=3, old=1), tree(a=3, b=5, c=3, d=3, new=0.5))
    assert list(verdicts(comparison).items())[:3] == [
        ("b", "slower"),
        ("old", "removed"),
        ("new", "added"),
    ]
    assert {verdicts(comparison)[path] for path in "acd"} == {"same"}
    assert (comparison.rows[1].after_s, comparison.rows[1].ratio) == (None, None)


def test_a_shift_common_to_all_modules_is_called_only_when_it_is_large():
    before = tree(a=2, b=2, c=2)
    assert set(verdicts(nbtime.compare(before, tree(a=3, b=3, c=3))).values()) == {"unclear"}
    assert set(verdicts(nbtime.compare(before, tree(a=6, b=6, c=6))).values()) == {"slower"}


def test_decorated_models_are_compared_per_call():
    model, trees = nbtime.decorate(Layer(10)), []
    for calls in (80, 160):
        nbtime.reset(model)
        [model(X) for _ in range(calls)]
        trees.append(nbtime.tree(model))
    (change,) = nbtime.compare(*trees).rows
    assert (change.after_s, change.verdict) == (approx(10 * MS), "same")


def test_unlike_results_are_refused():
    with pytest.raises(nbtime.UsageError, match="not a Timing and a ModuleTree"):
        nbtime.compare(nbtime.measure(lambda: cost(9)), tree(a=1))


def timing(ms, spread=0.0, runs=21, **environment):
    """Its middle half spans `spread` of its median."""
    samples = ms * MS * numpy.linspace(1 - spread, 1 + spread, runs)
    return nbtime.Timing(samples=samples.tolist(), environment=environment)


def slower_names(before, after, margin=0.1):
    records = nbtime.compare(before, after, margin).slower
    return [r["kind"] if r["path"] is None else r["path"] for r in records]


@pytest.mark.parametrize(
    "ms, spread, margin, verdict",
    [
        (12, 0.15, 0.1, "slower"),  # Beyond each, though not beyond their product.
        (12, 0.25, 0.1, "unclear"),
        (11.1, 0, 0.1, "slower"),
        (11, 0, 0.1, "unclear"),
        (10, 0.01, 0.1, "same"),
        (8, 0.15, 0.1, "faster"),
        (14, 0, 0.5, "unclear"),
        (10.05, 0, 0, "slower"),
        (10.05, 0.01, 0, "same"),
        (10, 0, 0, "same"),
    ],
)
def test_a_change_must_be_beyond_both_the_margin_and_the_spread(ms, spread, margin, verdict):
    (change,) = nbtime.compare(timing(10, spread), timing(ms, spread), margin=margin).rows
    assert change.verdict == verdict


@pytest.mark.filterwarnings("error")
def test_slower_lists_records_with_or_without_a_margin_and_prints_briefly():
    comparison = nbtime.compare(timing(10), timing(20))
    assert comparison.slower == comparison.to_records()
    assert repr(slower := comparison.slower) == "[main 2.00× (10.0 ms → 20.0 ms)]"
    slower.clear()
    assert repr(slower) == "[]"
    assert nbtime.compare(timing(10), timing(12)).slower == []
    assert nbtime.compare(timing(10), timing(10.5), 0.1).slower == []


@pytest.mark.parametrize(
    "margin", [-0.1, float("nan"), float("inf"), True, "10%", "0.1", [0.1], 1j, 10**400], ids=type
)
def test_bad_margins_are_refused(margin):
    with pytest.raises(nbtime.UsageError, match="margin must be a number from 0 to 1"):
        nbtime.compare(timing(1), timing(1), margin)


def test_a_margin_in_percent_is_told_its_share():
    with pytest.raises(nbtime.UsageError, match="11 times as long.*for 10%, write 0.1"):
        nbtime.compare(timing(1), timing(1), margin=10)


def test_the_margin_is_saved_and_shown(tmp_path):
    nbtime.compare(timing(10), timing(10.5), numpy.float32(0.125)).save(tmp_path / "c.json")
    loaded = nbtime.load(tmp_path / "c.json")
    assert loaded.margin == 0.125 and "margin 12.5%" in repr(loaded)
    (note,) = loaded.notes
    assert "12.5% margin" in note


def reported(ms, **columns):
    return nbtime.Sweep.from_records(
        [{"n": 1, "variant": "a", "median_s": ms * MS, **columns}], "n"
    )


def briefly_decorated(ms):
    model = nbtime.decorate(Layer(ms))
    model(X)
    return nbtime.tree(model)


@pytest.mark.parametrize("margin", [None, 0.1])
@pytest.mark.parametrize(
    "measure",
    [
        lambda ms: nbtime.measure(lambda: cost(ms), once=True),
        lambda ms: nbtime.measure(lambda: cost(ms), repeat=2),
        lambda ms: nbtime.sweep(lambda n: cost(ms), axes={"n": [1]}, repeat=1),
        lambda ms: nbtime.profile(lambda layer=Layer(ms): layer(X), once=True),  # noqa: B008
        briefly_decorated,
        reported,
        lambda ms: reported(ms, iqr_s=0, runs=1),
    ],
)
def test_too_few_runs_do_not_pass_as_no_slowdown(measure, margin):
    comparison = nbtime.compare(measure(5), measure(50), margin)
    advice = "call the decorated model" if measure is briefly_decorated else "measure with -r 8"
    with pytest.raises(nbtime.UsageError, match=f"Cannot tell.*a change from noise.*: {advice}"):
        assert not comparison.slower


def test_records_with_a_spread_are_judged():
    assert nbtime.compare(reported(10, iqr_s=MS), reported(12, iqr_s=MS), 0.1).slower


def test_a_point_that_is_lost_is_an_error_and_a_new_one_a_warning():
    def of(*sizes, broken=None, slow=None):
        def run(n):
            cost(12 if n == slow else 10)
            return 1 / (n != broken)

        return nbtime.sweep(run, axes={"n": sizes}, repeat=3)

    assert [r["n"] for r in nbtime.compare(of(1, 2), of(1, 2, slow=2), 0.1).slower] == [2]
    for after, cause in ((of(1), "not in the sweep"), (of(1, 2, broken=2), "ZeroDivisionError")):
        comparison = nbtime.compare(of(1, 2), after, 0.1)
        with pytest.raises(nbtime.UsageError, match=f"n=2 \\({cause}"):
            assert not comparison.slower
        assert cause in comparison.notes[0]
    with pytest.warns(UserWarning, match="Not checked.*n=3"):
        assert not nbtime.compare(of(1), of(1, 3), 0.1).slower


@pytest.mark.parametrize(
    "name, value",
    [("device", "cuda"), ("device_name", "B"), ("threads", 2), ("cold", True), ("autocast", "f16")],
)
def test_other_conditions_do_not_pass_as_no_slowdown(name, value):
    usual = {"device": "cpu", "device_name": "A", "threads": 1}
    comparison = nbtime.compare(timing(10, **usual | {name: value}), timing(10, **usual), 0.1)
    with pytest.raises(nbtime.UsageError, match=f"differs: {value} before"):
        assert not comparison.slower
    assert sum("differs" in note for note in comparison.notes) == 1


def test_another_torch_and_a_noisy_excess_are_warned_of():
    with pytest.warns(UserWarning, match="torch version"):
        assert not nbtime.compare(timing(1, torch="2.6"), timing(1, torch="2.7"), 0.1).slower
    with pytest.warns(UserWarning, match="over 10% longer, but that may be noise: main 1.20×"):
        assert not nbtime.compare(timing(10, 0.3), timing(12, 0.3), 0.1).slower


def test_a_baseline_with_backward_does_not_excuse_a_forward_pass():
    model = Layer(2, 5)
    before, after = (nbtime.profile(lambda: model(X), backward=b, repeat=3) for b in (True, False))
    with pytest.raises(nbtime.UsageError, match="backward pass"):
        slower_names(before, after)


def test_a_margin_catches_what_all_modules_share_and_what_one_has():
    before = tree(a=5, b=5, c=5, d=5)
    assert set(slower_names(before, tree(a=6, b=6, c=6, d=6))) == {"whole", "", *"abcd"}
    assert slower_names(before, tree(a=5, b=6, c=5, d=5)) == ["b"]
    assert slower_names(before, tree(a=3, b=6, c=5, d=5)) == ["b"]
    assert slower_names(before, tree(a=5, b=5, c=5, d=5), margin=0) == []


def test_a_module_counts_however_many_calls_share_its_slowdown():
    def of(ms):
        model = Calls(
            lambda m, x: [m.big(x), *map(m.small, [x] * 50)], big=Layer(5), small=Layer(ms)
        )
        return nbtime.profile(lambda: model(X), repeat=3)

    assert slower_names(of(0.05), of(0.06)) == ["small"]


def test_added_work_counts_in_the_whole():
    with pytest.warns(UserWarning, match=r"Added.*model\.new \(500 µs\)"):
        assert slower_names(tree(a=10), tree(a=10, new=0.5)) == []
    assert slower_names(tree(a=10), tree(a=10, new=2)) == ["whole", ""]
    first, second = Layer(10), Layer(2)
    before = nbtime.profile(lambda: first(X), repeat=8)
    comparison = nbtime.compare(before, nbtime.profile(lambda: second(first(X)), repeat=8), 0.1)
    assert repr(comparison.slower) == "[the whole 1.20× (10.0 ms → 12.0 ms)]"


def test_the_cost_of_tracing_does_not_dilute_the_whole():
    def of(seconds):
        row = Row(kind="outside", total_s=seconds + 2, self_samples=[seconds + 2] * 8)
        return nbtime.ModuleTree(rows=[row], runs=8, untraced_samples=[seconds] * 8)

    assert slower_names(of(1.0), of(1.2)) == ["whole"]


@pytest.mark.filterwarnings("error")
def test_hundreds_of_small_rows_may_wander():
    def of(seed):
        rng = random.Random(seed)
        times = [rng.uniform(0.5, 1.5) * MS for _ in range(300)]
        rows = [
            Row(kind="module", model=f"m{i}", path="", total_s=time, self_samples=[time] * 8)
            for i, time in enumerate(times)
        ]
        return nbtime.ModuleTree(rows=rows, runs=8)

    assert slower_names(of(0), of(1)) == []


def test_a_decorated_models_slow_first_call_does_not_hide_a_slowdown():
    def of(ms, first_ms):
        model = nbtime.decorate(nn.Sequential(Layer(first_ms), Layer(ms)))
        for _ in range(40):
            model(X)
            model[0].forward_ms = ms
        return nbtime.tree(model)

    assert set(slower_names(of(10, 1000), of(12, 12))) == {"whole", "", "0", "1"}
    assert slower_names(of(10, 10), of(10, 1000)) == []
