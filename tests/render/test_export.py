import csv
import html
import re
from xml.etree import ElementTree

import matplotlib
import pypdf
import pytest
import torch
from matplotlib import pyplot
from matplotlib.figure import Figure

import nbtime
from nbtime.render.export.targets import SUFFIXES
from nbtime.render.plots.chart import SERIES_COLOURS
from tests import samples
from tests.tables import every_kind

NAME = " ".join(samples.HOSTILE[::-1])


@pytest.fixture(scope="module")
def results():
    return every_kind(NAME)


def svg_text(path):
    return [e.text for e in ElementTree.parse(path).iter("{http://www.w3.org/2000/svg}text")]


@pytest.mark.parametrize("kind", samples.KINDS)
def test_every_result_saves_in_every_format(results, kind, tmp_path):
    result, settings = results[kind], dict(matplotlib.rcParams)
    for suffix in SUFFIXES:
        result.save(tmp_path / f"r{suffix}")
    assert dict(matplotlib.rcParams) == settings and not pyplot.get_fignums()
    assert (tmp_path / "r.png").read_bytes().startswith(b"\x89PNG")
    assert "torch" in pypdf.PdfReader(tmp_path / "r.pdf").pages[0].extract_text()
    assert any("torch" in text for text in svg_text(tmp_path / "r.svg"))
    with (tmp_path / "r.csv").open(newline="", encoding="utf-8") as file:
        assert (
            len(list(csv.DictReader(file)))
            == len(result.to_records())
            == len(result.to_dataframe())
        )
    markdown, latex, page = (
        (tmp_path / f"r.{s}").read_text("utf-8") for s in ("md", "tex", "html")
    )
    assert (
        len(
            {
                len(re.findall(r"(?<!\\)\|", line))
                for line in markdown.splitlines()
                if line[:1] == "|"
            }
        )
        == 1
    )
    assert (
        len(
            {
                len(re.findall(r"(?<!\\)&", line))
                for line in latex.splitlines()
                if line[-2:] == r"\\"
            }
        )
        == 1
    )
    assert "<b>x</b>" not in markdown + page and not re.search("https?://", page)
    loaded = nbtime.load(tmp_path / "r.json")
    assert (loaded, repr(loaded)) == (result, repr(result))
    assert all(
        isinstance(v, bool | int | float | str | None)
        for r in result.to_records()
        for v in r.values()
    )


@pytest.mark.parametrize("name", samples.HOSTILE)
def test_a_name_stays_text(name, tmp_path):
    rows = [{"n": n, "variant": v, "median_s": n} for n in (1, 2) for v in (name, "b")]
    sweep = nbtime.Sweep.from_records(rows, x="n")
    for suffix in (".svg", ".csv", ".md", ".tex"):
        sweep.save(tmp_path / f"r{suffix}")
    index = samples.HOSTILE.index(name)
    assert name in svg_text(tmp_path / "r.svg")
    assert f">{html.escape(name)}</td>" in sweep._repr_html_()
    assert (
        f",{['<b>x</b>', chr(39) + '=1+1', '$a_b$', '_x', '50%'][index]},"
        in (tmp_path / "r.csv").read_text()
    )
    markdown = ["&lt;b&gt;x&lt;/b&gt;", "=1+1", r"\$a\_b\$", r"\_x", "50%"]
    latex = [
        r"\textless{}b\textgreater{}x\textless{}/b\textgreater{}",
        "=1+1",
        r"\$a\_b\$",
        r"\_x",
        r"50\%",
    ]
    assert f"| {markdown[index]} " in (tmp_path / "r.md").read_text("utf-8")
    assert f"n & {latex[index]} & b" in (tmp_path / "r.tex").read_text("utf-8")


def test_the_sweep_plot_shows_what_it_found(results):
    ax = results["Sweep"].plot().axes[0]
    legend = [text.get_text() for text in ax.get_legend().get_texts()]
    assert (ax.get_xscale(), ax.get_yscale()) == ("log", "log")
    assert legend[-2:] == ["one overtakes another", "failed"]
    assert ax.lines[0].get_color() == SERIES_COLOURS[0]


def test_too_many_lines_become_panels():
    rows = [
        {"n": n, "k": k, "variant": v, "median_s": n}
        for n in (1, 2)
        for k in range(4)
        for v in "abc"
    ]
    assert len(nbtime.Sweep.from_records(rows, x="n").plot().axes) == 4


def test_plotting_into_the_users_figure_follows_their_style(results):
    with matplotlib.rc_context(
        {"axes.prop_cycle": matplotlib.cycler(color=["red", "blue"]), "lines.linewidth": 4}
    ):
        figure = Figure()
        left, right = figure.subplots(1, 2)
        assert results["Sweep"].plot(ax=right) is figure
    assert (right.lines[0].get_color(), right.lines[0].get_linewidth(), left.has_data()) == (
        "red",
        4,
        False,
    )


def test_the_caption_can_be_turned_off(results, tmp_path):
    for caption in (True, False):
        results["Timing"].save(tmp_path / f"{caption}.svg", caption=caption)
    captioned, plain = (set(svg_text(tmp_path / f"{caption}.svg")) for caption in (True, False))
    assert f"torch {torch.__version__}" in " ".join(captioned - plain)
    assert plain and not any("torch" in text for text in plain)


def test_an_unknown_kind_of_plot(results):
    with pytest.raises(nbtime.UsageError, match="icicle, top or steps"):
        results["ModuleTree"].plot(kind="pie")


def test_reports(results, tmp_path):
    nbtime.report(results.values(), tmp_path / "r.html", title="A <title>")
    nbtime.report(results, tmp_path / "r.pdf", title=NAME)
    page = (tmp_path / "r.html").read_text("utf-8")
    assert (
        page.count("<section>")
        == page.count("<summary>Code")
        == page.count("<summary>Environment")
        == len(results)
    )
    assert "A &lt;title&gt;" in page and "becomes faster than other between n=1 and 4" in page
    texts = [sheet.extract_text() for sheet in pypdf.PdfReader(tmp_path / "r.pdf").pages]
    assert len(texts) >= 7 and all(NAME in text for text in texts)
    for bad, path, cause in [
        ([], "r.html", "at least one"),
        ([3], "r.html", "not int"),
        (results, "r.csv", "suffix"),
    ]:
        with pytest.raises(nbtime.UsageError, match=cause):
            nbtime.report(bad, tmp_path / path)
