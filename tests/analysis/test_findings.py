import csv
from pathlib import Path

import pytest
from pytest import approx

from nbtime import Sweep, UsageError
from tests.analysis.sweeps import line


def published(table):
    with (Path(__file__).parents[1] / "data" / "published-timings.csv").open() as file:
        rows = [{**row, "median_s": row["seconds"]} for row in csv.DictReader(file)]
    return Sweep.from_records([row for row in rows if row["table"] == table], x="n")


def found(sweep, kind):
    return [finding for finding in sweep.findings if finding.kind == kind]


def test_published_concatenation():
    sweep = published("cat")
    assert {f.variant: f.value for f in found(sweep, "slope")}["run2"] == approx(1.0, abs=0.1)
    last = sweep.to_records()[-1]
    assert (last["variant"], last["n"], round(last["ratio"])) == ("run2", 2048, 73)
    assert (last["verdict"], last["iqr_s"], found(sweep, "cliff")) == ("unclear", None, [])


def test_published_cpu_against_gpu():
    sweep = published("cpu_vs_gpu")
    assert [(f.variant, f.between) for f in found(sweep, "cliff")] == [("gpu", (1024, 2048))]
    assert found(sweep, "crossover") == []
    assert "gpu jumps 12.6× between n=1024 and 2048" in repr(sweep)


def test_a_steep_but_even_curve_has_no_cliff():
    sweep = Sweep.from_records(line("cubic", lambda n: 50 + n**3), x="n")
    assert [f.kind for f in sweep.findings] == ["slope"]


def test_the_exponent_is_not_fitted_across_a_cliff():
    sweep = Sweep.from_records(line("a", lambda n: n * (20 if n > 8 else 1)), x="n")
    assert [(f.kind, f.between, round(f.value, 2)) for f in sweep.findings] == [
        ("slope", (2, 8), 1),
        ("cliff", (8, 16), 40),
    ]


def test_lines_that_swap_within_noise_do_not_cross():
    rows = line("a", lambda n: 10, iqr_s=4) + line("b", lambda n: 13 if n < 8 else 7, iqr_s=4)
    assert found(Sweep.from_records(rows, x="n"), "crossover") == []


def test_records_with_a_further_axis_go_round():
    sweep = Sweep.from_records(
        line("a", float, k=1, iqr_s=0.5) + line("a", lambda n: n * n, k=2), x="n"
    )
    assert [(f.where, round(f.value)) for f in sweep.findings] == [({"k": 1}, 1), ({"k": 2}, 2)]
    assert Sweep.from_records(sweep.to_dataframe(), x="n").to_records() == sweep.to_records()


@pytest.mark.parametrize(
    "rows, cause",
    [
        ([], "no rows with data"),
        ([{"n": 1, "variant": "a"}], "no 'median_s'"),
        (line("a", lambda n: "slow"), "not a number"),
        (line("a", lambda n: -n), "not a number"),
        (line("a", float) * 2, "same variant"),
    ],
)
def test_bad_records(rows, cause):
    with pytest.raises(UsageError, match=cause):
        Sweep.from_records(rows, x="n")
