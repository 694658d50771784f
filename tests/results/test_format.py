"""Files that a release wrote open whole, and the format page describes all that is written."""

import json
import re
from pathlib import Path

import pytest

import nbtime
from nbtime.results.activity import Activity, Stall, Use
from tests import samples

ROOT = Path(__file__).parents[2]
SAVED = ROOT / "tests" / "data" / "format-1"
FILES = sorted(SAVED.rglob("*.json"))


def losses(old, new, place="file"):
    """Where `new` lacks or changes a value of `old`. Fields and notes may be added."""
    if place.endswith(".notes") and isinstance(new, list):
        new = new[: len(old)]
    if isinstance(old, dict) and isinstance(new, dict):
        return [
            loss
            for name, value in old.items()
            for loss in losses(value, new.get(name, ...), f"{place}.{name}")
        ]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [loss for pair in zip(old, new, strict=True) for loss in losses(*pair, place)]
    return [] if old == new else [place]


def saved_again(path, folder):
    nbtime.load(path).save(folder / "again.json")
    return json.loads((folder / "again.json").read_text())


@pytest.mark.parametrize("path", FILES, ids=lambda path: str(path.relative_to(SAVED)))
def test_every_key_survives_loading_and_saving(path, tmp_path):
    assert losses(json.loads(path.read_text()), saved_again(path, tmp_path)) == []


def test_a_renamed_field_is_a_loss(tmp_path):
    text = (SAVED / "ModuleTree.json").read_text().replace("self_samples", "own_samples")
    (tmp_path / "r.json").write_text(text)
    found = losses(json.loads(text), saved_again(tmp_path / "r.json", tmp_path))
    assert set(found) == {"file.result.rows.own_samples"}


def keys_in(value):
    if isinstance(value, dict):
        return set(value).union(*map(keys_in, value.values()))
    return set().union(*map(keys_in, value)) if isinstance(value, list) else set()


def test_the_format_page_defines_every_key_that_is_written(clock, tmp_path):
    page = (ROOT / "docs" / "internals" / "format.md").read_text("utf-8")
    first_cells = " ".join(re.findall(r"^\| (`[^|]+) \|", page, re.MULTILINE))
    written = keys_in([saved_again(path, tmp_path) for path in FILES])
    use = {"model": None, "module": None, "phase": "forward", "idle_s": 1.0}
    stall = Stall(**use, call="aten::item", line=None, calls=1, waited_s=1.0)
    activity = Activity(uses=[Use(**use, kernel_s=1.0)], idle_by_cause={}, stalls=[stall])
    for result in [*samples.results().values(), nbtime.Timing(samples=[1.0], activity=activity)]:
        result.save(tmp_path / "new.json")
        written |= keys_in(json.loads((tmp_path / "new.json").read_text()))
    assert written - {"float"} == set(re.findall(r"`(\w+)`", first_cells))
