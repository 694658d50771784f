"""Fits a table to a width in em: by wrapping, by leaving extras out, and then by splitting it."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

from nbtime.render.views.blocks import TableColumn

#: Gives the width of a text.
Measure = Callable[[str], float]
GAP, ROUNDING = 1.0, 1e-6
#: Extras make way until words have this much room; the table is split if they have less than this.
ROOMY_WORDS, NARROW_WORDS = 13.0, 6.5
#: The same for a heading's longest word.
ROOMY_HEADING, NARROW_HEADING = 6.0, 4.4
#: The share of the width that repeated columns may take.
MAX_KEY_SHARE = 0.7
_BREAK_POINTS = re.compile(
    r"(?<=\w\w[._/:,=×(\-])(?=[^._/:,=)]..)|(?<=[^\w-]\d[.×])|(?<=[a-z])(?=[A-Z])"
)


def groups(columns: Sequence[TableColumn]) -> Iterator[tuple[str, int, int]]:
    """Each shared heading, or "" for none, with the start and the end of its columns."""
    start = 0
    for group, members in itertools.groupby(column.group for column in columns):
        end = start + len(list(members))
        yield group, start, end
        start = end


def span(columns: Sequence[TableColumn]) -> float:
    """The width of fitted columns side by side."""
    return sum(column.width for column in columns) + GAP * (len(columns) - 1)


@functools.lru_cache(maxsize=4096)
def advance(character: str, font: FontProperties) -> float:
    def width(text: str) -> float:
        return text_to_path.get_text_width_height_descent(text, font, False)[0]

    return (width(f"H{character}H") - width("HH")) / font.get_size_in_points()


def segments(word: str, width: float, measure: Measure) -> list[str]:
    """A word cut where it may break: after punctuation, and elsewhere only if it must."""
    if measure(word) <= width + ROUNDING:
        return [word]
    found = []
    for segment in filter(None, _BREAK_POINTS.split(word)):
        found.append("")
        used = 0.0
        for character in segment:
            if found[-1] and used + measure(character) > width:
                found.append("")
                used = 0.0
            found[-1] += character
            used += measure(character)
    return found


def wrap(text: str, width: float, measure: Measure) -> list[str]:
    if measure(text) <= width + ROUNDING:
        return [text]
    lines, used = [""], 0.0
    for number, word in enumerate(text.split(" ")):
        for index, segment in enumerate(segments(word, width, measure)):
            joined = f" {segment}" if number and not index else segment
            if lines[-1].strip() and used + measure(joined) > width:
                lines.append("")
                joined, used = segment, 0.0
            lines[-1] += joined
            used += measure(joined)
    return lines


class _Need(NamedTuple):
    """A column's widths: the least, a roomy one, with no cell wrapped, and with nothing wrapped."""

    column: TableColumn
    steps: tuple[float, float, float, float]

    @classmethod
    def of(cls, column: TableColumn, measure: Measure, is_alone: bool) -> "_Need":
        cells = max(map(measure, set(column.cells)), default=0.0)
        headings = [column.heading, column.group] if is_alone else [column.heading]
        word = max(measure(word) for heading in headings for word in heading.split(" "))
        # A character may be spelled out, and even then it cannot be cut.
        letter = max(map(measure, set("".join(headings))), default=0.0)
        narrow, roomy = (NARROW_WORDS, ROOMY_WORDS) if column.is_words else (cells, cells)
        steps = (
            max(min(cells, narrow), min(word, NARROW_HEADING), letter),
            max(min(cells, roomy), min(word, ROOMY_HEADING)),
            max(cells, min(word, ROOMY_HEADING)),
            max(cells, *map(measure, headings)),
        )
        return cls(column, steps)


def _total(needs: Sequence[_Need], step: int) -> float:
    return sum(need.steps[step] for need in needs) + GAP * (len(needs) - 1)


def _shared_out(needs: Sequence[_Need], width: float) -> list[TableColumn]:
    """The columns with widths. At each step, room goes first to the columns that lack least."""
    widths = [need.steps[0] for need in needs]
    room = max(width - _total(needs, 0), 0.0)
    for step in (1, 2, 3):
        lacking = sorted((need.steps[step] - widths[i], i) for i, need in enumerate(needs))
        for done, (lack, index) in enumerate(lacking):
            given = min(lack, room / (len(needs) - done))
            widths[index] += given
            room -= given
    return [replace(need.column, width=own) for need, own in zip(needs, widths, strict=True)]


def _split(needs: list[_Need], width: float) -> Iterator[list[_Need]]:
    keys = [need for need in needs if need.column.is_key]
    while _total(keys, 0) > MAX_KEY_SHARE * width:
        keys.pop()
    rest = [need for need in needs if not any(need is key for key in keys)]
    step = 1 if _total(keys, 1) <= MAX_KEY_SHARE * width else 0
    runs: list[list[_Need]] = [[]]
    for _, members in itertools.groupby(rest, lambda need: need.column.group or id(need)):
        group = list(members)
        for index, need in enumerate(group):
            # A group starts a new part rather than be cut, and the keys get room if they can.
            coming = [need] if index else group
            if runs[-1] and _total([*keys, *runs[-1], *coming], step) > width:
                runs.append([])
            runs[-1].append(need)
    return ([*keys, *run] for run in runs)


def fit(columns: Sequence[TableColumn], width: float, measure: Measure) -> list[list[TableColumn]]:
    headings = [column.group for column in columns]
    needs = [_Need.of(column, measure, headings.count(column.group) == 1) for column in columns]
    while _total(needs, 1) > width and (last := max(need.column.rank for need in needs)):
        needs = [need for need in needs if need.column.rank < last]
    while _total(needs, 0) > width and (last := max(need.column.spare for need in needs)):
        needs = [need for need in needs if need.column.spare < last]
    parts = [needs] if _total(needs, 0) <= width else _split(needs, width)
    return [_shared_out(part, width) for part in parts if part]
