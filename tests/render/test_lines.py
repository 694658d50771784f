import dataclasses
import re

import pytest

import nbtime
from nbtime.render import text
from nbtime.render.views import lines as line_views
from nbtime.results.lines import LineTable, Listing, SourceLine
from tests.zoo import MS

HOSTILE = 'y = "<b>x</b> $a_b$ 50% \\ |"'


def row(line, code, self_ms, backward_ms=0, deeper_ms=0, listing=0, file="In[2]", calls=1):
    return SourceLine(
        file=file,
        line=line,
        code=code,
        function="forward",
        calls=calls,
        self_s=self_ms * MS,
        total_s=(self_ms + deeper_ms) * MS,
        forward_s=(self_ms + deeper_ms - backward_ms) * MS,
        backward_s=backward_ms * MS,
        backward_self_s=backward_ms * MS,
        listing=listing,
    )


@pytest.fixture
def table():
    cheap = [f"        a{i} = 0" for i in range(5)]
    body = ["        if x:", "            pass", "        else:", f"            {HOSTILE}"]
    file = "/home/me/net.py"
    return LineTable(
        rows=[
            row(2, "model(x)", 2, deeper_ms=8),
            *(row(11 + i, f"a{i} = 0", 0, listing=1, file=file) for i in range(5)),
            row(16, "if x:", 0, listing=1, file=file),
            row(19, HOSTILE, 8, backward_ms=6, listing=1, file=file, calls=3),
            row(31, "pass", 0, listing=2, file=file),
        ],
        listings=[
            Listing(name="", first_line=2, code=("model(x)",)),
            Listing(name="Net.forward", first_line=10, code=("    def f(x):", *cheap, *body)),
            Listing(name="idle", first_line=30, code=("def idle():", "    pass")),
        ],
        runs=5,
        observed_s=12 * MS,
        unobserved_s=9.5 * MS,
    )


def test_the_text_form(table, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    assert repr(table).splitlines() == [
        "Costliest line: net.py:19 in Net.forward, 80% of the time, most of it backward, "
        "over 3 calls.",
        "Lines · 5 runs · 9.50 ms per run; profiling added 5.3%",
        "   self    total  backward  calls              line",
        "▾ In[2]  20% of the time",
        "2.00 ms  10.0 ms                1  ██········     2  model(x)",
        "▾ Net.forward  net.py · 80% of the time",
        "                                                     … lines 10 to 17, 0% of the time",
        "                                                 18      else:",
        f"8.00 ms  8.00 ms   6.00 ms      3  ██▒▒▒▒▒▒      19          {HOSTILE}",
        "▸ idle  net.py · 0% of the time",
    ]


def test_html_keeps_code_as_text_and_sets_no_text_colour(table):
    html = re.sub(r"(?s)<style>.*?</style>", "", table._repr_html_())
    assert "<b>x</b>" not in html and "        y = &#34;&lt;b&gt;x&lt;/b&gt;" in html
    assert not re.search(r"[;\"]color:|<script", html)
    assert (html.count("<details open"), html.count("<details")) == (2, 3)
    assert "net.py" in html and "/home/me" not in html


def test_many_functions_and_lines_are_capped_with_a_word_on_the_rest():
    rows = [
        row(n, "work()", 5000 if (f, n) == (30, 77) else 1, listing=None, file=f"f{f}.py")
        for f in range(40)
        for n in range(1, 101)
    ]
    shown = line_views.source(LineTable(rows=rows))
    assert len(shown.passages) == line_views.MAX_PASSAGES
    assert shown.left_out.startswith("… and 28 more functions, 31% of the time")
    [costliest] = [line for line in shown.passages[1].lines if line.is_costliest]
    assert (costliest.number, shown.passages[1].is_open) == (77, True)
    assert len(repr(LineTable(rows=rows)).splitlines()) < 70


def test_without_a_backward_pass_its_columns_are_left_out(table):
    table.rows = [dataclasses.replace(r, backward_s=None, backward_self_s=None) for r in table.rows]
    assert line_views.source(table).headings == ["self", "total", "calls"]
    assert "> backward" not in table._repr_html_() and table.plot().axes[0].get_legend() is None


def test_time_outside_the_lines_is_named(table):
    table.outside_s = 10 * MS
    assert "50% is in no line of yours" in text.render(table)


def test_the_figure_shows_the_costliest_lines_with_their_code(table):
    [ax] = table.plot().axes
    assert [label.get_text() for label in ax.get_yticklabels()] == ["net.py:19", "In[2]:2"]
    assert [bar.get_width() / MS for bar in ax.patches] == pytest.approx([2, 2, 6, 0])
    [code] = [label for label in ax.texts if label.get_text() == HOSTILE]
    assert not code.get_parse_math()


@pytest.mark.parametrize(
    "suffix, expected",
    [
        ("csv", b"file,line,code,function,calls,self_s,total_s,forward_s,backward_s"),
        ("md", rb"&lt;b&gt;x&lt;/b&gt; \$a\_b\$ 50% \\ \|"),
        ("tex", rb"\$a\_b\$ 50\% \textbackslash{} \textbar{}"),
        ("html", b"Costliest line: net.py:19"),
        ("svg", b"$a_b$"),
        ("png", b"PNG"),
        ("pdf", b"%PDF"),
    ],
)
def test_exports(table, tmp_path, suffix, expected):
    table.save(path := tmp_path / f"lines.{suffix}")
    assert expected in path.read_bytes()


def test_a_saved_table_loads_equal_and_goes_into_reports(table, tmp_path):
    table.save(tmp_path / "lines.json")
    assert nbtime.load(tmp_path / "lines.json") == table
    nbtime.report([table, LineTable(rows=[])], tmp_path / "all.html", "Lines")
    assert "Net.forward" in (tmp_path / "all.html").read_text("utf-8")


def test_a_row_cannot_name_a_listing_that_is_not_there(table, tmp_path):
    table.listings.pop()
    table.save(tmp_path / "lines.json")
    with pytest.raises(nbtime.UsageError, match="listing"):
        nbtime.load(tmp_path / "lines.json")


def test_a_table_with_no_rows_or_no_time_still_shows():
    assert repr(LineTable(rows=[])).startswith("No time was recorded")
    assert LineTable(rows=[]).plot().axes[0].texts[0].get_text() == "no line of yours ran"
    assert "pass" in LineTable(rows=[row(1, "pass", 0, listing=None)])._repr_html_()
