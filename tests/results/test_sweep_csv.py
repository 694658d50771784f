"""`nbtime.load` of a sweep's CSV, as spreadsheets save it."""

import re
from pathlib import Path

import pytest
from pytest import approx

import nbtime
from tests import tables

CLEAN = "n,p,variant,median_s\n512,0.5,a,0.002\n1024,0.5,a,1.125\n512,0.25,a,0.004\n"
SAVED = Path(__file__).parents[1] / "data" / "format-1"


@pytest.fixture
def load(tmp_path):
    def loaded(content):
        (tmp_path / "s.CSV").write_bytes(content.encode() if isinstance(content, str) else content)
        return nbtime.load(tmp_path / "s.CSV")

    return loaded


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("variant,median_s", "Variant,MEDIAN_S"),
        "Each variant, by size; May\n,,,\n" + CLEAN.replace("\n", "\n\n,,,\n"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", ";").replace("0.002", "0,002").replace("1.125", "1.1250"),
        re.sub(r"(\d)\.(\d+)", r'"\1,\2"', CLEAN),
        "variant,median_ms,n,p\na,2,512,0.5\na,1125,1024,0.5\na,4,512,0.25\n",
        "median_s,n,p,variant\n0.002,512,0.5,a\n1.125,1024,0.5,a\n0.004,512,0.25,a\n",
        "dtype,runs,median_s,n,p,variant\n"
        "int8,5,0.002,512,0.5,a\nint8,6,1.125,1024,0.5,a\nint8,7,0.004,512,0.25,a\n",
    ],
)
def test_a_file_saved_again_gives_the_same_sweep(load, text):
    sweep = load(text)
    assert (sweep.axes, sweep.notes) == ({"n": [512, 1024], "p": [0.5, 0.25]}, [])
    assert [r["median_s"] for r in sweep.to_records()] == approx([0.002, 1.125, 0.004])


@pytest.mark.parametrize("axes", [{"Size": [1, 2], "Device": ["a;b", "2,5"]}, {}, {"dtype": ["x"]}])
@pytest.mark.parametrize("unit", [None, "us"])
def test_what_nbtime_saves_loads(axes, unit, tmp_path):
    sweep = tables.measured(axes, ["=é", "1,5"], [None, None, None, "no room"])
    sweep.save(tmp_path / "s.csv", unit=unit)
    again = nbtime.load(tmp_path / "s.csv")
    assert (again.axes, again.variants) == (sweep.axes, sweep.variants)
    assert again.to_records() == [approx(record) for record in sweep.to_records()]


def test_a_released_file_loads_with_its_throughput():
    ax = nbtime.load(SAVED / "Sweep.csv").plot(kind="throughput").axes[0]
    assert list(ax.lines[0].get_ydata()) == approx([1000 / 3] * 4)


@pytest.mark.parametrize(
    "content, cause",
    [
        ("", "not a sweep's CSV"),
        ((SAVED / "TreeSweep.csv").read_bytes(), "not a sweep's CSV"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("n variant median_s\n1 a 2\n", "commas, semicolons or tabs"),
        ("n,variant,median_s\n", "no rows with data"),
        ("n,variant,median_s,Median_S\n1,a,1,2\n", "'median_s' twice"),
        ("Title\nn;variant;median_ms\n\n1;a;1,024\n", "Row 4: median_s is '1,024', .* two ways"),
        ("n;variant;median_s\n1.024;a;0,5\n", "Row 2: n is '1.024', .* thousands separators"),
        ("n;variant;median_s\n1;a;0.5\n2;a;0,5\n3;a;1,024", "Row 4: median_s is '1,024'"),
        (CLEAN.replace("512,0.5", "512,"), "Row 2 has no value for 'p'"),
    ],
)
def test_a_refusal_names_the_file_and_the_cause(load, content, cause):
    with pytest.raises(nbtime.UsageError, match=rf"s\.CSV.*{cause}"):
        load(content)
