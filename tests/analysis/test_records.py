import csv
import io
import random

import pandas
import pytest
import torch
from pytest import approx

import nbtime
from nbtime.notes import Code
from nbtime.results.sweep import SweepCell
from tests.zoo import cost

HEADER = "n,variant,median_s\n"


def read(text):
    return nbtime.Sweep.from_records(csv.DictReader(io.StringIO(text)), "n")


@pytest.mark.parametrize(
    "text",
    [
        HEADER + "512,a,1\n   \n,,\n1024,a,2\n",
        "\ufeffn, variant ,median_s\n512, a,1\n 1024,a ,2.0\n",
        HEADER + "512,a,1,,\n1024.00,a,2E0\n",
        ",n,variant,median_s\n0,512,a,1\n1,1024,a,2\n",
    ],
)
def test_untidy_rows_give_the_clean_result(text):
    assert read(text) == read(HEADER + "512,a,1\n1024,a,2\n")


@pytest.mark.parametrize(
    "text, cause",
    [
        (HEADER + "512,a,0,0012", "Row 1 has '0012' after its last column, 'median_s'"),
        (HEADER + '512,a,"0,0012"', "Row 1: median_s is '0,0012'"),
        (HEADER + "512,a,1_0", "Row 1: median_s is '1_0'"),
        (HEADER + '512,a,1\n"1,024",a,2', "Row 2: n is '1,024'"),
        (HEADER + "512,a,1\n1 024,a,2", "Row 2: n is '1 024'"),
        (HEADER + "512,a,1\n1.024,a,2", "Row 2: n is '1.024'"),
        (HEADER + "512,a,1\n1024,,2", "Row 2 has no value for 'variant'"),
        (HEADER + "512,a,1\n512.0,a,2", "Rows 1 and 2 have the same variant and n"),
        ("n,variant,median_s,runs\n1,a,1,2.5", "Row 1: runs is '2.5'"),
        ("n,variant,median_s,median_s\n1,a,1,2", "'median_s' twice"),
        ("n;variant;median_s\n1;a;1", "are 'n;variant;median_s'. Give .* delimiter"),
    ],
)
def test_what_is_unclear_is_refused_by_row_and_column(text, cause):
    with pytest.raises(nbtime.UsageError, match=cause):
        read(text)


@pytest.mark.parametrize("labels", [["2.9", "2.10"], ["2.1", "2.10"], ["7", "007"], [512, "1k"]])
def test_labels_stay_as_written_and_say_so(labels):
    sweep = read(HEADER + "".join(f"{label},a,1\n" for label in labels))
    (note,) = sweep.notes
    assert sweep.axes["n"] == labels
    assert note.code is Code.READ_AS_LABELS and f"{labels[1]!r} in row 2" in note


@pytest.mark.parametrize("other", ["Café", "café.", "cafe\u0301"])
def test_what_may_be_one_variant_in_two_spellings_earns_a_note(other):
    (note,) = read(HEADER + f"1,café,1\n2,{other},2").notes
    assert note.code is Code.SIMILAR_VARIANTS and "in row 2" in note
    assert read(HEADER + f"1,café,1\n1,{other},2").notes == []


@pytest.fixture
def measured(clock):
    def work(factor):
        def call(n, **_):
            cost(5 * n * factor)
            return torch.ones(8 // (n - 2))

        return call

    axes = {"n": [3, 2, 4], "sign": ["-x"], "bias": [True, False], "p": [0.125]}
    variants = {"base": work(1), "+fused": work(1.05), "1": work(0.5)}
    return nbtime.sweep(variants, axes=axes, repeat=6, items=3)


@pytest.mark.parametrize("reader", [csv.DictReader, pandas.read_csv])
def test_our_own_csv_reads_back_unchanged(measured, reader, tmp_path):
    measured.save(tmp_path / "s.csv")
    with (tmp_path / "s.csv").open(encoding="utf-8") as file:
        again = nbtime.Sweep.from_records(reader(file), "n")
    assert (again.variants, again.notes) == (measured.variants, [])
    assert again.to_records() == [approx(record) for record in measured.to_records()]


def test_a_ratio_is_worked_out_again_when_its_baseline_is_gone_or_edited(measured):
    records = [r for r in measured.to_records() if r["n"] == 3 and r["bias"]]

    def ratios(rows):
        return [r["ratio"] for r in nbtime.Sweep.from_records(rows, "n").to_records()]

    assert ratios(records[1:]) == [None, approx(0.5 / 1.05)]
    records[0]["median_s"] *= 2
    assert ratios(records) == [None, approx(0.525), approx(0.25)]


def sampled(pairs):
    cells = [
        SweepCell(point={"n": n}, variant=name, timing=nbtime.Timing(samples=samples))
        for n, pair in enumerate(pairs)
        for name, samples in zip("ab", pair, strict=True)
    ]
    return nbtime.Sweep(axes={"n": list(range(len(pairs)))}, variants=["a", "b"], cells=cells)


def test_ratios_read_back_however_noisy_the_samples():
    draw = random.Random(0)

    def samples(count):
        levels = [draw.lognormvariate(0, 3) for _ in range(draw.choice([2, 3, 50]))]
        return draw.choices(levels + [0.0] * (draw.random() < 0.1), k=count)

    counts = draw.choices([1, 2, 3, 4, 6, 7, 8, 13, 30], k=1500)
    records = sampled([(samples(n), samples(n + (n == 13))) for n in counts]).to_records()
    assert nbtime.Sweep.from_records(records, "n").to_records() == records


@pytest.mark.parametrize("edited", [0, 1])
@pytest.mark.parametrize("factor", [0.9, 1.1, 3])
@pytest.mark.parametrize("columns", [["median_s"], ["median_s", "iqr_s", "min_s", "max_s"]])
def test_an_edit_is_seen_despite_an_outlier(edited, factor, columns):
    steady = [1.0, 1.01, 1.02, 1.0, 1.01, 1.02]
    records = sampled([([*steady, 1.0, 9.0, 1.0] * 3, [1.0, *steady, 1.0, 9.0] * 3)]).to_records()
    records[edited].update({name: factor * records[edited][name] for name in columns})
    again = nbtime.Sweep.from_records(records, "n").to_records()
    assert again[1]["ratio"] == approx(factor if edited else 1 / factor)


def test_a_column_that_varies_and_is_no_axis_is_named():
    rows = [
        {"": i, "n": n, "variant": "a", "batch": 64 // n, "gpu": "A100", "median_s": n}
        for i, n in enumerate((1, 2, 4))
    ]
    (note,) = nbtime.Sweep.from_records(rows, "n").notes
    assert note.code is Code.COLUMNS_LEFT_OUT and "left out: 'batch'." in note
