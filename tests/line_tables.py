"""What the tests of the line table share."""

from pathlib import Path

import pytest

from nbtime.capture.core import objects
from tests import zoo

SIMULATED = str(Path(zoo.__file__).parent / "devices" / "simulated.py")


@pytest.fixture(autouse=True)
def helpers_are_a_library(clock, monkeypatch):
    """So that a planted cost is the self time of the line that asks for it."""
    is_library, helpers = objects.is_library_file, (zoo.__file__, SIMULATED)
    monkeypatch.setattr(objects, "is_library_file", lambda p: p in helpers or is_library(p))


def by_code(table, *columns):
    """These columns of each line, by its text. Times are in milliseconds."""

    def figure(record, name):
        value = record[name]
        return round(value / zoo.MS, 3) if name.endswith("_s") and value is not None else value

    found = {r["code"]: tuple(figure(r, name) for name in columns) for r in table.to_records()}
    return found if len(columns) > 1 else {code: value for code, (value,) in found.items()}


def costly(table, *columns):
    """Likewise, of the lines that take any time."""
    totals = by_code(table, "total_s")
    return {code: value for code, value in by_code(table, *columns).items() if totals[code]}


def topics(table):
    return [(note.code.value, note.topic) for note in table.notes]
