import csv
import os
import re
import shutil
import subprocess

import pandas
import pypdf
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import nbtime
from nbtime.render.export import save
from nbtime.render.export.latex import latex_text
from nbtime.render.views.blocks import Selection
from tests import samples, tables

LONG_NAMES = [
    "flash_attention_v2_with_causal_mask_and_dropout",
    "memory efficient attention (xformers)",
    "α Ω naïve ß ą 中文 🚀 Жук",
    'torch.compile(mode="max-autotune")',
    "W" * 70,
    "[a--b] *~^\\{50%} #1 & <x|y> ?` ''",
]


def saved(result, path, **arguments):
    result.save(path, **arguments)
    return path.read_text("utf-8")


def cells(markdown):
    rows = [line[1:-1].split(" | ") for line in markdown.splitlines() if line.startswith("|")]
    return [[cell.strip() for cell in row] for row in [rows[0], *rows[2:]]]


def test_variants_stand_side_by_side_and_failures_give_their_reason(tmp_path):
    text = saved(tables.sweep(), tmp_path / "t.md", where={"heads": 8}, columns=["median", "ratio"])
    assert cells(text) == [
        ["n", "a median (ms)", "b median (ms)", "b ratio"],
        ["1", "8.00", "16.0", "2.00×"],
        ["2", "16.0", "64.0", "4.00×"],
        ["4", "32.0", "256", "8.00×"],
        ["8", "64.0", "failed (1)", "–"],
    ]
    assert text.startswith("heads=8\n") and "(1) out of memory" in text and "heads=4" not in text


def test_every_slice_has_its_findings_unless_they_are_turned_off(tmp_path):
    sweep = tables.sweep(heads=range(1, 10))
    found = re.findall(r"heads=(\d): (\w) grows", saved(sweep, tmp_path / "t.md"))
    assert found == [(str(heads), variant) for heads in range(1, 10) for variant in "ab"]
    for name in ("t.md", "t.tex", "t.html"):
        only = {"where": {"heads": 1}}
        assert "grows" in saved(sweep, tmp_path / name, **only)
        assert "grows" not in saved(sweep, tmp_path / name, findings=False, **only)
    for name in ("t.md", "t.html"):
        only = {"where": {"heads": 4}}
        assert "exponent" in saved(tables.tree_sweep(), tmp_path / name, **only)
        assert "exponent" not in saved(tables.tree_sweep(), tmp_path / name, findings=False, **only)


def test_columns_come_in_the_order_given_by_either_name(tmp_path):
    arguments = {"columns": ["variant", "spread", "median_s", "n"], "where": {"heads": 4}}
    assert cells(saved(tables.sweep(), tmp_path / "t.md", **arguments))[:2] == [
        ["variant", "spread (µs)", "median (ms)", "n"],
        ["a", "40.0", "4.00", "1"],
    ]
    lines = saved(tables.sweep(), tmp_path / "t.csv", **arguments).splitlines()
    assert lines[:2] == ["variant,iqr_s,median_s,n", "a,4e-05,0.004,1"]


@pytest.mark.parametrize("suffix", ["md", "tex", "csv"])
def test_an_unknown_column_is_refused_with_the_choices(suffix, tmp_path):
    with pytest.raises(nbtime.UsageError, match=r"mean 'median'\? .* spread \(iqr_s\)"):
        tables.sweep().save(tmp_path / f"t.{suffix}", columns=["medain"])
    assert list(tmp_path.iterdir()) == []


def test_a_small_time_keeps_its_digits_in_a_large_unit(tmp_path):
    rows = [{"n": n, "variant": "a", "median_s": s} for n, s in enumerate([2.5e-9, 1.234e-3, 70])]
    text = saved(nbtime.Sweep.from_records(rows, "n"), tmp_path / "t.md", unit="s")
    assert [row[1] for row in cells(text)] == ["median (s)", "2.50e-09", "0.00123", "70.0"]


def test_a_csv_in_another_unit_says_so_and_reads_back(tmp_path):
    text = saved(tables.sweep(), tmp_path / "t.csv", unit="us")
    assert text.startswith("n,heads,variant,median_us,iqr_us,") and "\n1,4,a,4000" in text
    again = nbtime.Sweep.from_records(csv.DictReader(text.splitlines()), "n")
    assert again.to_records() == [pytest.approx(row) for row in tables.sweep().to_records()]


def test_depth_cuts_trees_and_their_comparison(tmp_path):
    tree = tables.tree(3)
    for result in (tree, nbtime.compare(tree, tree)):
        names = [row[0] for row in cells(saved(result, tmp_path / "t.md", depth=1))[1:]]
        assert sorted(names) == ["net", "net.block0", "net.block1", "net.block2"]
        assert len(saved(result, tmp_path / "t.csv", depth=1).splitlines()) == 5
    tree.depth = 1
    assert len(saved(tree, tmp_path / "t.csv").splitlines()) == 8


def test_saving_a_view_writes_that_view(tmp_path):
    view = Selection(where={"heads": 8}, at=2)
    for name in ("t.md", "t.tex", "t.csv", "t.json"):
        save.save(tables.tree_sweep(), tmp_path / name, view)
    text = (tmp_path / "t.md").read_text("utf-8")
    assert text.startswith("n=2, heads=8\n")
    assert cells(text)[1][:4] == ["net8", "Net", "16.0", "32.0"]
    assert "n=2, heads=8" in (tmp_path / "t.tex").read_text("utf-8")
    frame = pandas.read_csv(tmp_path / "t.csv")
    assert set(zip(frame.n, frame.heads, strict=True)) == {(2, 8)}
    assert nbtime.load(tmp_path / "t.json") == tables.tree_sweep()


@pytest.fixture(scope="module")
def results():
    return tables.every_kind(LONG_NAMES[2])


@pytest.mark.parametrize("kind", samples.KINDS)
def test_any_column_of_the_records_can_be_chosen(results, kind, tmp_path):
    names = list(results[kind].to_records()[0])[::-1]
    header = saved(results[kind], tmp_path / "t.csv", columns=names).splitlines()[0]
    assert header.removeprefix("\ufeff").split(",") == names
    assert len(cells(saved(results[kind], tmp_path / "t.md", columns=names))[0]) == len(names)


@pytest.fixture
def typeset(tmp_path):
    """Compiles a document once, and gives the text of its pages."""
    if not shutil.which("pdflatex"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("these tests need pdflatex")

    def pages(body, packages="booktabs", options=""):
        start = rf"\documentclass[{options}]{{article}}\usepackage{{{packages}}}\begin{{document}}"
        (tmp_path / "paper.tex").write_text(f"{start}\n{body}\n\\end{{document}}", "utf-8")
        command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, check=False)
        log = (tmp_path / "paper.log").read_text("latin-1")
        assert run.returncode == 0, log[-1500:]
        assert re.findall(r"Overfull.*|Missing character.*|Float too large.*", log) == []
        return [page.extract_text() for page in pypdf.PdfReader(tmp_path / "paper.pdf").pages]

    return pages


def test_every_table_fits_an_article_with_booktabs_alone(results, typeset, tmp_path):
    body = ""
    for result in [*results.values(), tables.sweep(LONG_NAMES), tables.tree(30)]:
        body += saved(result, tmp_path / "t.tex")
        body += saved(result, tmp_path / "t.tex", columns=list(result.to_records()[0]))
    body += saved(
        tables.sweep(LONG_NAMES), tmp_path / "t.tex", columns=["median", "iqr_s", "ratio"]
    )
    body += saved(tables.sweep([f"🚀{digit}" for digit in "1234567"], [4]), tmp_path / "t.tex")
    text = "".join(typeset(body, options="12pt"))  # Its line holds the fewest letters.
    assert body.startswith(r"% Needs \usepackage{booktabs}.")
    assert "α" in text and "[U+4E2D]" in text and "out of memory" in text


def test_every_character_that_has_a_spelling_compiles(typeset):
    points = [*range(0x20, 0x530), *range(0x1E00, 0x2300), 0xD800, 0xFEFF, 0x1F680]
    words = (latex_text.escaped(latex_text.clean(chr(point))) for point in points)
    body = latex_text.MISSING_DEFINITION + r"\raggedright " + "\n".join(filter(None, words))
    assert "[U+1F680]" in typeset(body)[-1]


@pytest.mark.parametrize("packages", ["booktabs", "booktabs,longtable"])
def test_a_long_table_repeats_its_header_on_every_page(typeset, packages, tmp_path):
    pages = typeset(saved(tables.tree(60), tmp_path / "t.tex"), packages)
    assert len(pages) >= 3 and all("module" in page and "share" in page for page in pages)
    assert len(set(re.findall(r"net\.block\d+\b(?!\.)", "".join(pages)))) == 60


def test_tables_go_into_floats_and_two_columns(typeset, tmp_path):
    def floated(result, **arguments):
        table = saved(result, tmp_path / "t.tex", **arguments)
        return rf"\begin{{table}}\centering\caption{{Times}}{table}\end{{table}}"

    wide = tables.sweep(LONG_NAMES, heads=[4])
    body = floated(wide) + saved(tables.tree(60), tmp_path / "t.tex")
    assert "Table 1" in "".join(typeset(body, "booktabs,graphicx,longtable", "twocolumn"))
    narrow = floated(tables.sweep()) + floated(tables.tree(3), size=(3.1, 2))
    assert "Table 2" in "".join(typeset(narrow, "booktabs", "twocolumn"))


@pytest.mark.parametrize("label", ["2.10", "007", "1-2", "3/4", "1e3", "MAR1", "true", "=1+1"])
def test_a_spreadsheet_is_told_what_is_text(label, tmp_path):
    tree = tables.tree(1)
    tree.rows[-1].path = label
    assert f",'{label}," in saved(tree, tmp_path / "t.csv")


def test_only_a_csv_that_needs_it_has_a_byte_order_mark(tmp_path):
    assert saved(tables.sweep(), tmp_path / "t.csv").startswith("n,")
    assert saved(tables.sweep(["α", "µ"]), tmp_path / "t.csv").startswith("\ufeffn,")


AWKWARD = ["2.10", "007", "1-2", "1", "1.5", "1,024", "1 024", "NA", "None", "nan", "inf", "True"]
AWKWARD += ["", " a", "a ", "'", "'=x", "'7", "'tis", "=1+1", "-x", "α×µ", 'a,"b"', "a\nb", "1e3"]
TEXTS = st.sampled_from(AWKWARD) | st.text("a1.,-'\" =é\n", max_size=4)
AXES = st.lists(TEXTS, min_size=1, max_size=3, unique=True) | st.sampled_from(
    [[1, 2, 4], [0.125, 2.5], [1.125, 2], [True, False], [7]]
)


@st.composite
def sweeps(draw):
    names = st.sampled_from(["n", "α", 'a,"b"', "dtype", "shape", "kernel_s", "-k"])
    axes = draw(st.dictionaries(names, AXES, max_size=3))
    variants = draw(st.lists(TEXTS, min_size=1, max_size=3, unique=True))
    errors = st.lists(st.none() | st.none() | TEXTS.filter(bool), min_size=1, max_size=5)
    return tables.measured(axes, variants, draw(errors))


@settings(
    max_examples=40,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(sweep=sweeps())
def test_a_csv_reads_back_unchanged(sweep, tmp_path):
    sweep.save(path := tmp_path / "t.csv")
    with path.open(encoding="utf-8") as file:
        again = nbtime.Sweep.from_records(csv.DictReader(file), sweep.x)
    assert repr(again.to_records()) == repr(sweep.to_records())
    assert (again.axes, again.variants) == (sweep.axes, sweep.variants)
    again = nbtime.Sweep.from_records(pandas.read_csv(path), sweep.x)
    assert again.to_records() == [pytest.approx(record) for record in sweep.to_records()]


def test_a_ratio_that_is_not_that_of_the_medians_is_explained(tmp_path):
    sweep = tables.measured({"n": [1]}, ["a", "b"], [None])
    assert "back to back" not in saved(sweep, tmp_path / "t.md")
    sweep.cells[0].timing.samples, sweep.cells[1].timing.samples = [1, 2, 9], [2.1, 4.0, 19]
    text = saved(sweep, tmp_path / "t.md", columns=["median", "ratio"])
    assert cells(text)[1] == ["1", "2.00", "4.00", "(2.10×)"] and "back to back" in text
    # Further apart, the ratio is that of the medians.
    sweep.cells[1].timing.samples = [5, 10, 3]
    text = saved(sweep, tmp_path / "u.md", columns=["median", "ratio"])
    assert cells(text)[1] == ["1", "2.00", "5.00", "(2.50×)"] and "back to back" not in text


@pytest.mark.parametrize("kind", samples.KINDS)
def test_default_columns_make_one_narrow_table(results, kind, tmp_path):
    assert saved(results[kind], tmp_path / "t.tex", size=(3.1, 2)).count(r"\toprule") == 1


def test_a_narrow_tree_goes_without_its_types_unless_they_are_chosen(tmp_path):
    tree = tables.tree(2, ms=1234)
    text = saved(tree, tmp_path / "t.tex", size=(2.8, 2))
    assert text.count(r"\toprule") == 1 and "columns=: type" in text and "self (" in text
    columns = ["module", "type", "total", "share", "self"]
    text = saved(tree, tmp_path / "t.tex", size=(2.8, 2), columns=columns)
    assert text.count(r"\toprule") == 2 and "Left out" not in text


@pytest.mark.parametrize(
    "make, columns, header",
    [
        (tables.sweep, ["median"], "n,heads,variant,median_s"),
        (tables.tree_sweep, ["total"], "n,heads,variant,module,type,total_s"),
        (lambda: tables.tree(2), ["type", "total"], "module,type,total_s"),
        (lambda: tables.tree(2), ["path", "total"], "path,total_s"),
    ],
)
def test_a_csv_of_chosen_columns_names_its_rows(make, columns, header, tmp_path):
    assert saved(make(), tmp_path / "t.csv", columns=columns).splitlines()[0] == header


def test_a_csv_names_its_slice_unless_the_axes_are_chosen(tmp_path):
    def header(*columns):
        text = saved(tables.sweep(), tmp_path / "t.csv", where={"heads": 8}, columns=columns)
        return text.splitlines()[0]

    assert header("median") == "n,heads,variant,median_s"
    assert header("n", "variant", "median") == "n,variant,median_s"


def test_latex_prints_a_mismatch_and_the_exponent_of_a_long_axis(tmp_path):
    differing = nbtime.sweep({"a": lambda: torch.ones(1), "b": lambda: torch.zeros(1)}, budget=0.01)
    lines = saved(differing, tmp_path / "t.tex").splitlines()
    assert [line[0] for line in lines if "Mismatch" in line] == ["b"]
    x = "sequence_length_in_tokens"
    rows = [{x: 2**i, "variant": "a", "median_s": 4.0**i} for i in range(6)]
    assert re.search(
        r"tokens\$\^\{2", saved(nbtime.Sweep.from_records(rows, x), tmp_path / "t.tex")
    )
