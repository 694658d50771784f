"""What a result says, apart from how it is drawn. Text, HTML and reports all draw these blocks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from nbtime import units
from nbtime.notes import Code, code_of, leads
from nbtime.results.base import Point, Result, Value

#: Readable on white and on black, and distinct to the common kinds of colour blindness.
PALETTE = ("#2b86c5", "#e08a00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#8c8c8c", "#a08c2c")
FORWARD, BACKWARD, OTHER = PALETTE[0], PALETTE[1], PALETTE[6]
#: With less room than this, a detail is left out rather than cut.
MIN_DETAIL_CHARACTERS = 8
#: The most rows of a table that a screen shows.
MAX_ROWS = 200
VERDICT_COLOURS = {
    "faster": PALETTE[2],
    "slower": PALETTE[4],
    "added": PALETTE[3],
    "removed": PALETTE[5],
}


@dataclass(frozen=True)
class Selection:
    """What of a result is on show, and how."""

    #: Values of further axes. Those left out are all shown.
    where: Point = field(default_factory=dict)
    #: The x value that is read out.
    at: Value | None = None
    kind: str | None = None
    #: None lets the values decide.
    log: bool | None = None
    #: Whether fitted exponents, cliffs and crossovers are marked and listed.
    findings: bool = True
    #: A notebook lists only the first few.
    lists_all_findings: bool = False
    #: One of `units.TIME_UNITS`, for all times. None lets the values decide.
    unit: str | None = None
    #: A table's columns, as the user named them.
    columns: tuple[str, ...] | None = None
    #: The levels that a file was asked to hold. A tree's own depth only limits what is shown.
    depth: int | None = None
    #: A figure's width and height in inches.
    size: tuple[float, float] | None = None


@dataclass
class Table:
    columns: list[str]
    rows: list[list[str]]
    #: The columns that hold words; the others hold numbers and are set flush right.
    words: frozenset[str]
    title: str | None = None
    is_folded: bool = False
    #: Rows that exist but are not listed.
    more: int = 0
    #: The call that gives them, if one does.
    full_listing: str | None = ".to_dataframe()"
    #: The most characters that a column shows on a screen; files hold the whole text.
    widths: dict[str, int] = field(default_factory=dict)
    #: A column that a narrow window goes without.
    minor: str | None = None

    def shortened(self, column: str, cell: str) -> str:
        width = self.widths.get(column, len(cell))
        return cell if len(cell) <= width else cell[: width - 1] + "…"


def table(
    rows: Sequence[dict[str, str]],
    words: str,
    title: str | None = None,
    limit: int | None = None,
    is_folded: bool = False,
) -> Table:
    """A table without the columns that say nothing. `words` names the text columns, by commas."""
    shown = rows[:limit]
    names = dict.fromkeys(name for row in shown for name in row)
    columns = [n for n in names if any(row.get(n, "") not in ("", units.UNKNOWN) for row in shown)]
    cells = [[row.get(name, "") for name in columns] for row in shown]
    return Table(
        columns, cells, frozenset(words.split(",")), title, is_folded, len(rows) - len(shown)
    )


@dataclass
class Entry:
    """A row of an outline."""

    name: str
    #: Set after the name, in a lighter ink.
    detail: str
    cells: dict[str, str]
    #: The name in full, where the one above is shortened.
    full_name: str = ""
    parts: list[Entry] = field(default_factory=list)
    #: Parts that exist but are not listed.
    more: int = 0
    #: How many of the parts a medium that cannot unfold shows.
    parts_in_text: int = 0

    def label(self, width: int) -> tuple[str, str]:
        """The name and the detail, within so many characters together."""
        name = units.clip(self.name, width)
        room = width - len(name) - 2 if name else width
        if len(self.detail) <= room:
            return name, self.detail
        return name, self.detail[: room - 1] + "…" if room >= MIN_DETAIL_CHARACTERS else ""


@dataclass
class Outline:
    """A table of totals, each of which unfolds into its parts."""

    heading: str
    columns: list[str]
    #: The columns that hold words; the others hold numbers and are set flush right.
    words: frozenset[str]
    entries: list[Entry]
    #: Entries that exist but are not listed, and the call that gives all that is left out.
    more: int
    full_listing: str | None
    #: With a title, it is folded under that.
    title: str | None = None


@dataclass
class TreeLine:
    """A row of a tree."""

    name: str
    detail: str = ""
    #: For each column, its text and the number to sort by.
    cells: dict[str, tuple[str, float | None]] = field(default_factory=dict)
    #: Shares of the whole: forward, backward, and the rest.
    bar: tuple[float, float, float] = (0.0, 0.0, 0.0)
    children: list[TreeLine] = field(default_factory=list)
    is_open: bool = False
    is_muted: bool = False
    full_name: str = ""


@dataclass
class Tree:
    columns: list[str]
    lines: list[TreeLine]
    heading: str = "module"
    #: The columns that hold words; the others hold numbers and are set flush right.
    words: frozenset[str] = frozenset({"output"})
    #: A sentence on the rows that are not listed.
    left_out: str = ""


@dataclass
class CodeLine:
    """A line of source or, with no number, a word on the lines that are skipped there."""

    number: int | None
    code: str
    #: A text for each column; none for a line that did not run.
    cells: list[str] = field(default_factory=list)
    #: Lengths up to 1 in all: its own forward time, its own backward time, and its deeper lines'.
    bar: tuple[float, float, float] = (0.0, 0.0, 0.0)
    is_muted: bool = False
    is_costliest: bool = False


@dataclass
class Passage:
    """The lines of one function or cell."""

    name: str
    detail: str
    file: str
    lines: list[CodeLine]
    is_open: bool


@dataclass
class Source:
    columns: list[str]
    passages: list[Passage]
    #: A sentence on the passages that are not listed.
    left_out: str = ""
    full_listing: str | None = ".to_dataframe()"

    @property
    def closing(self) -> str:
        if self.left_out and self.full_listing:
            return f"{self.left_out}; {self.full_listing} has every line"
        return self.left_out

    def widths(self) -> list[int]:
        """The characters that each column needs."""
        rows = [line.cells for passage in self.passages for line in passage.lines if line.cells]
        return [max(map(len, column)) for column in zip(self.columns, *rows, strict=True)]


@dataclass
class Histogram:
    counts: list[int]
    low: str
    high: str


@dataclass(frozen=True)
class Picture:
    """The plot of a result. It is drawn only by something that shows it."""

    result: Result
    selection: Selection
    description: str


@dataclass
class Sentences:
    lines: list[str]


@dataclass
class View:
    title: str
    #: Beside the title: conditions and totals.
    facts: list[str]
    blocks: list[Block]
    notes: list[str] = field(default_factory=list)
    #: The title is a figure, to be set large.
    is_figure: bool = False

    @property
    def leading_notes(self) -> list[str]:
        return [note for note in self.notes if leads(note)]

    @property
    def closing_notes(self) -> list[str]:
        return [note for note in self.notes if not leads(note)]


Block = Table | Outline | Tree | Source | Histogram | Picture | Sentences | View


def more_text(count: int, full_listing: str | None) -> str:
    return f"and {count:,} more" + (f"; {full_listing} has them all" if full_listing else "")


def listed_by(block: Block, full_listing: str | None) -> None:
    """Name the call that gives the rows which this block, and those in it, leave out."""
    if isinstance(block, Table | Outline | Source):
        block.full_listing = full_listing
    elif isinstance(block, View):
        for inner in block.blocks:
            listed_by(inner, full_listing)


def unlist_parts(view: View) -> None:
    """For a point of a sweep that `.operators`, `.lines` and their like do not give."""
    for block in view.blocks:
        if isinstance(block, View | Outline):
            listed_by(block, None)


def conditions(result: Result) -> list[str]:
    """The device and threads, and anything unusual about how the result was measured."""
    known = result.environment
    device, threads = known.get("device"), known.get("threads")
    facts = [str(device)] if device else []
    if device and device != "cpu" and known.get("device_name"):
        facts[0] += f" ({known['device_name']})"
    if facts and isinstance(threads, int):
        facts[0] += f", {units.plural(threads, 'thread')}"
    facts += [f"autocast to {known['autocast']}"] if known.get("autocast") else []
    facts += ["sustained over many calls"] if known.get("sustained") else []
    facts += ["state put back between calls"] if known.get("reset") else []
    return [*facts, "cold caches"] if known.get("cold") else facts


def caption(result: Result) -> str:
    """The hardware and versions, for a figure that travels without its notebook."""
    known = result.environment
    is_partial = {Code.INTERRUPTED, Code.STOPPED_EARLY} & set(map(code_of, result.notes))
    parts = ["stopped early", *conditions(result)] if is_partial else conditions(result)
    parts += (
        [str(known["device_name"])]
        if known.get("device") == "cpu" and known.get("device_name")
        else []
    )
    parts += [f"{name} {known[name]}" for name in ("torch", "python", "nbtime") if known.get(name)]
    return " · ".join(parts)
