import pytest
import torch
from pytest import approx
from torch import nn

import nbtime
from nbtime.results.tree import Row
from tests.zoo import MS, Layer, cost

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
