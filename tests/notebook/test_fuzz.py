"""The parsers give an answer or a usage error, whatever they are given."""

import contextlib

from hypothesis import given, settings
from hypothesis import strategies as st

from nbtime import UsageError
from nbtime.capture.run.axes import MAX_POINTS
from nbtime.notebook import line, ranges, sections
from nbtime.notebook.cell import CellProgram

MANY = settings(max_examples=400)


def soup(*pieces):
    return st.lists(st.sampled_from(pieces) | st.text(max_size=2), max_size=10).map("".join)


OPTIONS = sorted(line.OPTIONS["optime"] | line.OPTIONS["modeltree"])


@MANY
@given(
    soup(*OPTIONS, *" = -- ' \" [ ] { } $ x 1 n= # \\".split(), " ", " "),
    st.sampled_from(sorted(line.OPTIONS)),
    st.booleans(),
)
def test_options(text, magic, is_cell):
    with contextlib.suppress(UsageError):
        parsed = line.parse(text, magic, is_cell, {"x": 1})
        assert text.strip().endswith(parsed.code)
        assert {*parsed.flags, *parsed.values} <= line.OPTIONS[magic]
        parsed.keywords()


@MANY
@given(soup(*".. .. : 1 0 64 - . 1e308 1e-320 1e999 1j k [ ] ( ) , ' {} None True".split()))
def test_axes(text):
    with contextlib.suppress(UsageError):
        assert 1 <= len(ranges.parse("n", text, {"k": 3}).values) <= MAX_POINTS


@MANY
@given(st.integers(1, 10**9), st.integers(0, 10**9))
def test_a_doubling_axis_rises_from_its_start_to_its_end(start, extra):
    values = list(ranges.parse("n", f"{start}..{start + extra}", {}).values)
    assert (values[0], values[-1]) == (start, start + extra)
    assert all(a < b <= 2 * a for a, b in zip(values, values[1:], strict=False))


LINES = [
    *["# optime:", "# optime: a", "# optime-each", "#optime", "x = 1", "del x", "x: int", "if x:"],
    *["  pass", "'''", "(", ")", "@f", "def f(): pass", "global x", "yield", "from a import *"],
    *["\\", "\x0c", "\r"],
]


@MANY
@given(st.lists(st.sampled_from(LINES) | st.text(max_size=3), max_size=8).map("\n".join))
def test_markers(cell):
    with contextlib.suppress(UsageError):
        found = sections.split(cell)
        assert found.variants and all(found.variants.values())
        assert CellProgram(found, "<cell>", {}, {}, {}, print).variants == list(found.variants)
