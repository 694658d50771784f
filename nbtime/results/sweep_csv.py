"""Reads a sweep's CSV file, as nbtime wrote it or as a spreadsheet saved it again."""

import csv
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nbtime import units
from nbtime.errors import UsageError
from nbtime.results import records, stored
from nbtime.results.base import PathLike
from nbtime.results.columns import TIMING
from nbtime.results.sweep import Sweep, from_entries

SUFFIXES = (".csv", ".tsv")
_SEPARATORS = ",;\t|"
_TIMES = (name for name, column in TIMING.items() if column.unit == "time")
_FIGURES = {
    *records.FIGURES,
    *itertools.starmap(records.time_column, itertools.product(_TIMES, units.TIME_UNITS)),
}
_KNOWN = {*TIMING, *_FIGURES}
_HEADER = re.compile(r"(?=.*\bvariant\b)(?=.*\bmedian[-_ ][mun]?s\b)", re.IGNORECASE)
_WITH_COMMA = re.compile(r"[-+]?\d+,\d+([eE][-+]?\d+)?")
_WITH_POINT = re.compile(r"[-+]?\d*\.\d+([eE][-+]?\d+)?")
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_Row = dict[Any, Any]


def read(path: PathLike) -> Sweep:
    try:
        return _sweep(Path(path).expanduser())
    except UnicodeDecodeError:
        problem = 'It is not UTF-8 text. In a spreadsheet, save it as "CSV UTF-8".'
    except csv.Error as error:
        problem = f"It is not valid CSV with commas, semicolons or tabs ({error})."
    except UsageError as error:
        problem = str(error)
    raise UsageError(f"Cannot load {path}. {problem}")


def _sweep(path: Path) -> Sweep:
    if path.stat().st_size > stored.MAX_BYTES:
        raise UsageError("It is larger than 256 MB.")
    with path.open(encoding="utf-8-sig", newline="") as file:
        lines = list(file)
    start = next((number for number, line in enumerate(lines) if _HEADER.match(line)), None)
    if start is None:
        raise UsageError(
            "No row names the columns variant and median_s, so it is not a sweep's CSV. "
            "Other results load from .json files."
        )
    separator = csv.Sniffer().sniff(lines[start], _SEPARATORS).delimiter
    header, *body = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True)
    names = _names(header)
    records.check_header(names)
    rows: list[_Row] = [
        {**dict.fromkeys(names), **dict(zip(names, cells, strict=False)), None: cells[len(names) :]}
        for cells in body
    ]
    first_row = start + 2  # As a spreadsheet numbers it.
    _use_decimal_points(rows, names, first_row)
    return from_entries(*records.read(rows, _first_axis(rows, names), first_row))


def _names(header: Sequence[str]) -> list[str]:
    """nbtime's own columns in its own spelling. An axis keeps the name that it has here."""
    given, names = [name.strip() for name in header], []
    for name in given:
        own = re.sub("[- ]", "_", name.lower())
        is_axis = own in given and given.index(name) < given.index(own) and own not in _FIGURES
        names.append(own if own.rstrip("_") in _KNOWN and not is_axis else name)
    return names


def _use_decimal_points(rows: Sequence[_Row], names: Sequence[str], first_row: int) -> None:
    """Rewrites decimal commas, if some measurement has one that can be nothing else."""
    cells = ((row[name] or "").strip() for row in rows for name in names if name in _FIGURES)
    clear = [cell for cell in cells if not _MAYBE_THOUSANDS.fullmatch(cell)]
    if not any(map(_WITH_COMMA.fullmatch, clear)):
        return
    # A spreadsheet keeps the points of the cells that it took for text.
    is_mixed = any(map(_WITH_POINT.fullmatch, clear))
    numeric = [name for name in names if name and (name in _FIGURES or name not in _KNOWN)]
    for (number, row), name in itertools.product(enumerate(rows, first_row), numeric):
        cell = (row[name] or "").strip()
        if _MAYBE_THOUSANDS.fullmatch(cell) and (is_mixed or "." in cell):
            raise UsageError(
                f"Row {number}: {name} is {cell!r}, which can be read in two ways in this file. "
                "Save it without thousands separators, and with one kind of decimal mark."
            )
        if _WITH_COMMA.fullmatch(cell):
            row[name] = cell.replace(",", ".")


def _first_axis(rows: Sequence[_Row], names: Sequence[str]) -> str | None:
    """The first column before `variant`, or else the first full one that is not nbtime's own.

    Once a measurement stands before `variant`, the columns have been moved and their places say
    nothing.
    """
    own_end = names.index("variant") if "variant" in names else 0
    if any(name.startswith("median_") and name in _FIGURES for name in names[:own_end]):
        own_end = 0
    filled = [row for row in rows if (row.get("variant") or "").strip()]
    for place, name in enumerate(names):
        if name in _FIGURES or name == "variant" or records.INDEX.fullmatch(name):
            continue
        is_known = name.rstrip("_") in _KNOWN
        if place < own_end and not is_known:
            return name
        if (place < own_end or not is_known) and all(row[name] for row in filled):
            return name
    return None
