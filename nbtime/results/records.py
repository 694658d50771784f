"""Reads the rows given to `Sweep.from_records`, and escapes CSV text so that it reads back."""

import itertools
import math
import numbers
import re
import unicodedata
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nbtime import units
from nbtime.errors import UsageError
from nbtime.notes import Code, Note
from nbtime.results.base import Point, Value
from nbtime.results.columns import RESERVED_BY_TIMINGS, TIMING
from nbtime.stats.summary import Summary
from nbtime.stats.verdicts import DRIFT_MARGIN, Ratio

_READ = [column for column in TIMING.values() if column.when != "never"]
_WORDS = [column.name for column in _READ if column.is_words and column.name != "variant"]
FIGURES = [column.name for column in _READ if not column.is_words]
_TIMES = [column.name for column in _READ if column.unit == "time"]
_COUNTS = [column.name for column in _READ if column.unit in ("number", "bytes")]
_INTEGER = re.compile(r"[-+]?\d+")
_NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|inf)")
#: 1,024 or 0,5 or 1 024: what it means depends on the writer's country.
_WITH_SEPARATOR = re.compile(r"[-+]?\d+([.,'’_\s]\d+)+([eE][-+]?\d+)?")
_MAYBE_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.\d{3}")
#: 2.10 or 007: as a number it would lose a digit, which a version or a code needs.
_PADDED = re.compile(r"\d+\.\d*[1-9]0+|0\d+")
#: What pandas and R call the column of row numbers.
INDEX = re.compile(r"(Unnamed: \d+)?")
_AMBIGUOUS = "which can be read in two ways; write numbers like 1024 or 0.5"
_BOOLEANS = {"true": True, "false": False}
#: A spreadsheet may save figures with three digits.
_ROUNDING = 1.01
_MONTH = (
    "(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?"
    "|oct(ober)?|nov(ember)?|dec(ember)?)"
)
#: What a spreadsheet would run, or show as something else, and what pandas takes for no value.
_CHANGED = re.compile(
    "|".join([
        r" *[-=+@\t\r].*",
        r"\s.*|.*\s",
        r"0\d+(\.\d*)?|\d*\.(\d*0)?|\.\d+|[\d.]{16,}|\d[\d.]*e[-+]?\d+|\([\d.]+\)",
        r"\d+([-/:]\d+)+([ t][\d:.]+)?|\d+(:\d+)* ?[ap]m|\d+ \d+/\d+",
        rf"{_MONTH}[-/ ]?\d+|\d+[-/ ]?{_MONTH}([-/ ]\d+)?",
        r"true|false|none|null|nan|na|n/a|<na>|#n/a( n/a)?|#na|1\.#(ind|qnan)",
    ]),
    re.IGNORECASE | re.DOTALL,
)  # fmt: skip
#: What would come back as a number, or as nothing.
_NUMERIC = re.compile(r"\d+([.,'’_\s]\d+)*(e[-+]?\d+)?|inf|infinity|", re.IGNORECASE)


def _needs_escape(text: str) -> bool:
    bare = text.lstrip("'")
    return bool(_CHANGED.fullmatch(bare) or _NUMERIC.fullmatch(bare))


def escaped(text: str, is_label: bool) -> str:
    """Text for a CSV cell, with an apostrophe before what a reader would change.

    Only a label is kept from becoming a number that looks the same.
    """
    if is_label or text.startswith("'"):
        return f"'{text}" if _needs_escape(text) else text
    return f"'{text}" if text and _CHANGED.fullmatch(text) else text


def _is_escaped(text: str) -> bool:
    return text.startswith("'") and _needs_escape(text)


def time_column(name: str, unit: str) -> str:
    """What a column of seconds is called in another unit, as `median_us` is."""
    bare = name.rstrip("_")
    return f"{bare.removesuffix('_s')}_{unit.replace('µ', 'u')}{name[len(bare) :]}"


@dataclass
class RecordEntry:
    """One variant at one point. A figure or word that its row lacks is left out."""

    point: Point
    variant: str
    figures: dict[str, float]
    words: dict[str, str]


def free_name(column: str, axes: Container[str]) -> str:
    """A timing's column in a sweep's records, where it may have to give way to an axis."""
    is_taken = column in axes and column in TIMING and column not in RESERVED_BY_TIMINGS
    return f"{column}_" if is_taken else column


@dataclass
class _Row:
    number: int
    values: dict[str, Value | None]
    seconds_per_unit: float = 1.0

    def refusal(self, column: str, problem: str) -> UsageError:
        return UsageError(f"Row {self.number}: {column} is {self.values[column]!r}, {problem}.")

    def required(self, column: str) -> Value:
        if (value := self.values.get(column)) is None:
            raise UsageError(f"Row {self.number} has no value for {column!r}.")
        return value


def _plain(raw: object) -> Value | None:
    if raw is None or isinstance(raw, bool):
        return raw
    if isinstance(raw, numbers.Integral):
        return int(raw)
    if isinstance(raw, numbers.Real):
        return None if math.isnan(raw) else float(raw)
    if _is_escaped(str(raw)):
        return str(raw)
    text = str(raw).strip()
    return None if text in ("", "<NA>") else text  # The second is pandas' missing value.


def _text(value: Value) -> str:
    text = str(value)
    return text[1:] if _is_escaped(text) else text


def _column_name(name: object) -> str:
    return _text(_plain(str(name).removeprefix("\ufeff")) or "")


def _in_seconds(row: _Row) -> None:
    """Convert the times of a file that was saved in another unit."""
    if "median_s" in row.values:
        return
    for unit, size in units.TIME_UNITS.items():
        if time_column("median_s", unit) in row.values:
            names = {time_column(name, unit): name for name in _TIMES}
            row.values = {names.get(name, name): value for name, value in row.values.items()}
            row.seconds_per_unit = size
            return


def check_header(names: Iterable[object]) -> None:
    named = list(filter(None, map(_column_name, names)))
    for name in named:
        if named.count(name) > 1:
            raise UsageError(f"The header has the column {name!r} twice.")


def _row(raw: object, number: int, x: str | None) -> _Row | None:
    """One row with plain values and column names, or None if it is blank."""
    if not isinstance(raw, Mapping):
        raise UsageError(f"Row {number} is a {type(raw).__name__}, not a dict.")
    row = _Row(number, {_column_name(k): _plain(v) for k, v in raw.items() if k is not None})
    # csv.DictReader keeps the cells that have no column under None.
    surplus = [cell for cell in raw.get(None) or () if _plain(cell) is not None]
    if not surplus and all(value is None for value in row.values.values()):
        return None
    _in_seconds(row)
    for column in filter(None, (x, "variant", "median_s")):
        if column not in row.values:
            names = ", ".join(map(repr, row.values))
            is_unsplit = any(re.search(r"[;\t]", name) for name in row.values)
            hint = " Give the CSV reader the file's delimiter." if is_unsplit else ""
            raise UsageError(f"Row {number} has no {column!r}; its columns are {names}.{hint}")
    if surplus:
        raise UsageError(
            f"Row {number} has {surplus[0]!r} after its last column, {list(row.values)[-1]!r}. "
            "Write numbers without commas, and quote text that has one."
        )
    return row


def _parsed(value: Value) -> Value:
    """The number or boolean that a text spells, or else the text."""
    if not isinstance(value, str):
        return value
    if _NUMBER.fullmatch(value):
        return int(value) if _INTEGER.fullmatch(value) else float(value)
    return _BOOLEANS.get(value.lower(), _text(value))


def _figures(row: _Row, axes: Sequence[str]) -> dict[str, float]:
    figures: dict[str, float] = {}
    for name in FIGURES:
        column = free_name(name, axes)
        value = row.values.get(column)
        if value is None or str(value).lower() == "nan":
            continue
        figure = _parsed(value)
        if isinstance(figure, str) and _WITH_SEPARATOR.fullmatch(figure):
            raise row.refusal(column, _AMBIGUOUS)
        if not (units.is_number(figure) and figure >= 0):
            raise row.refusal(column, "not a number of 0 or more, such as 0.0012")
        if name in _COUNTS and figure != int(figure):
            raise row.refusal(column, "not a whole number")
        figures[name] = figure * row.seconds_per_unit if name in _TIMES else figure
    return figures


def _words(row: _Row) -> dict[str, str]:
    given = {name: value for name in _WORDS if (value := row.values.get(name)) is not None}
    # pandas reads a column of one-dimensional shapes as numbers.
    return {name: _text(int(v) if units.is_number(v) else v) for name, v in given.items()}


def _refuse_ambiguous_numbers(texts: Mapping[str, _Row], column: str, is_own: bool) -> None:
    plain = [text for text in texts if _NUMBER.fullmatch(text)]
    separated = [text for text in texts if text not in plain and _WITH_SEPARATOR.fullmatch(text)]
    # Beside 2.9, 2.9.1 is a version; and where no cell is a plain number, all are labels.
    unclear = [text for text in separated if not text.replace(".", "").isdigit()] if plain else []
    dotted = [text for text in plain if not _INTEGER.fullmatch(text)]
    if dotted and not is_own and all(map(_MAYBE_THOUSANDS.fullmatch, dotted)):
        as_written = [float(text) for text in plain]
        as_thousands = [int(text.replace(".", "")) for text in plain]
        if as_thousands == sorted(as_thousands) and as_written != sorted(as_written):
            unclear += dotted
    if unclear:
        raise texts[unclear[0]].refusal(column, _AMBIGUOUS)


def _labels(rows: Sequence[_Row], column: str, notes: list[str], is_own: bool) -> list[Value]:
    """An axis's value in each row. In nbtime's own records a point is a decimal point."""
    given = [row.required(column) for row in rows]
    texts: dict[str, _Row] = {}
    for value, row in zip(given, rows, strict=True):
        if isinstance(value, str) and not _is_escaped(value):
            texts.setdefault(value, row)
    _refuse_ambiguous_numbers(texts, column, is_own)
    labels: list[Value]
    if padded := next(filter(_PADDED.fullmatch, texts), None):
        labels = list(map(_text, given))
        cause, why = padded, "would lose a zero as a number"
    else:
        labels = list(map(_parsed, given))
        words = [text for text in texts if isinstance(_parsed(text), str)]
        if not any(map(units.is_number, labels)):
            words = list(filter(_WITH_SEPARATOR.fullmatch, words))
        if not words:
            return labels
        cause, why = words[0], "is not a plain number"
    text = (
        f"{column} was read as text, not as numbers: {cause!r} in row {texts[cause].number} {why}."
    )
    notes.append(Note(Code.READ_AS_LABELS, text))
    return labels


def _own_axes(header: Sequence[str]) -> list[str] | None:
    """The columns before `variant`, if the rest are laid out as in nbtime's own records."""
    start = header.index("variant")
    expected = [name for name in TIMING.recorded() if name in RESERVED_BY_TIMINGS]
    expected = [name for name in expected if name not in header[:start] or name == "median_s"]
    is_own = list(header[start : start + len(expected)]) == expected
    return list(header[:start]) if is_own else None


def _axis_names(rows: Sequence[_Row], x: str | None) -> list[str]:
    def distinct(names: list[str]) -> int:
        return len({tuple(row.values.get(name) for name in ["variant", *names]) for row in rows})

    header = list(rows[0].values)
    own = _own_axes(header) or []
    names = [x] if x else []
    # A result's shape may follow an axis, and so tell the same rows apart.
    for name in sorted(header, key=lambda name: name in _WORDS and name not in own):
        is_measured = name in ("variant", "error", "verdict", *FIGURES) and name not in own
        if name == x or is_measured or INDEX.fullmatch(name):
            continue
        is_complete = all(row.values.get(name) is not None for row in rows)
        if is_complete and (name in own or distinct([*names, name]) > distinct(names)):
            names.append(name)
    return names


def _spelling_notes(entries: Sequence[RecordEntry], rows: Sequence[_Row]) -> Iterator[Note]:
    """Notes on variants that are spelled nearly alike and share no point, and so may be one."""
    points: dict[str, set[object]] = defaultdict(set)
    first_rows: dict[str, int] = {}
    for entry, row in zip(entries, rows, strict=True):
        points[entry.variant].add(tuple(entry.point.values()))
        first_rows.setdefault(entry.variant, row.number)
    spellings: dict[str, str] = {}
    for name, number in first_rows.items():
        folded = unicodedata.normalize("NFKC", name).casefold().rstrip(".\0")
        other = spellings.setdefault(folded, name)
        if points[name].isdisjoint(points[other]):
            yield Note(
                Code.SIMILAR_VARIANTS,
                f"The variants {other!a} in row {first_rows[other]} and {name!a} in row {number} "
                "are kept apart. If they are one, spell them alike.",
            )


def _left_out_notes(rows: Sequence[_Row], axes: Sequence[str]) -> Iterator[Note]:
    """A note on columns that vary but are no axis, since they may separate experiments."""
    kept = {"variant", *_WORDS, *FIGURES}
    left_out = [
        repr(name)
        for name in rows[0].values
        if not (name in axes or name.rstrip("_") in kept or INDEX.fullmatch(name))
        if len({row.values.get(name) for row in rows} - {None}) > 1
    ]
    if left_out:
        yield Note(
            Code.COLUMNS_LEFT_OUT,
            f"These columns vary, and are left out: {units.listing(left_out)}. A column becomes "
            "an axis only if it is needed to tell rows apart.",
        )


def read(
    records: Iterable[Mapping[str, Any]], x: str | None, first_row: int = 1
) -> tuple[list[RecordEntry], list[str]]:
    """The rows as entries whose points start with `x`, and notes on how they were read.

    Messages count rows from `first_row`.
    """
    check_header(getattr(records, "fieldnames", None) or ())
    if to_dict := getattr(records, "to_dict", None):
        records = to_dict("records")
    rows = [row for number, raw in enumerate(records, first_row) if (row := _row(raw, number, x))]
    if not rows:
        raise UsageError("There are no rows with data.")
    axes, is_own = _axis_names(rows, x), _own_axes(list(rows[0].values)) is not None
    entries = [
        RecordEntry({}, _text(r.required("variant")), _figures(r, axes), _words(r)) for r in rows
    ]
    notes: list[str] = []
    for name in axes:
        labels = _labels(rows, name, notes, is_own)
        for entry, label in zip(entries, labels, strict=True):
            entry.point[name] = label
    first_rows: dict[object, _Row] = {}
    for entry, row in zip(entries, rows, strict=True):
        first = first_rows.setdefault((entry.variant, *entry.point.values()), row)
        if first is not row:
            alike = f"variant and {x}" if x else "variant"
            gaps = (
                f" Row {one.number} has no value for {name!r}."
                for name in row.values
                if name not in TIMING and row.values[name] != first.values.get(name)
                for one in rows
                if one.values.get(name) is None
            )
            raise UsageError(
                f"Rows {first.number} and {row.number} have the same {alike}, and no "
                f"column that is filled in every row tells them apart.{next(gaps, '')}"
            )
    return entries, [*notes, *_spelling_notes(entries, rows), *_left_out_notes(rows, axes)]


def _rises(*values: float) -> bool:
    return all(a <= b * _ROUNDING for a, b in itertools.pairwise(values))


def could_give(before: Summary, after: Summary, ratio: Ratio) -> bool:
    """Whether samples with these figures can have that median of their rounds' ratios.

    Each bound holds however the samples are paired, so figures that break one were edited.
    Without the extremes nothing is bounded, and the ratio must be near that of the medians.
    """
    if (value := ratio.value) is None:
        return False
    if before.min is None or before.max is None or after.min is None or after.max is None:
        shorter, longer = sorted((value * before.median, after.median))
        return longer <= shorter * DRIFT_MARGIN
    if not (
        _rises(before.min, before.median, before.max) and _rises(after.min, after.median, after.max)
    ):
        return False
    if before.min == 0:  # Such rounds have no ratio, so the medians are of other rounds.
        return _rises(after.min, value * before.max)
    # The quartiles and the middle samples lie within one spread of the median.
    before_spread, after_spread = (math.inf if s.iqr is None else s.iqr for s in (before, after))
    before_low, before_high = before.median - before_spread, before.median + before_spread
    after_low, after_high = after.median - after_spread, after.median + after_spread
    return (
        _rises(value * before.min, after.median, value * before.max)
        and _rises(after.min, value * before.median)
        and _rises(value * before_low, after.max)
        # Nearly half of the rounds lie within the quartiles of both, and so reach the interval.
        and (ratio.low is None or _rises(ratio.low * before_low, after_high))
        and (ratio.high is None or _rises(after_low, ratio.high * before_high))
    )
