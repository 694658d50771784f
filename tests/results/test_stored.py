import csv
import dataclasses
import io
import json
import pickle
import random
import types
import typing
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import nbtime
from nbtime.render.export import table_files
from nbtime.results import grid, stored
from nbtime.results.allocations import Site, Storage
from nbtime.results.columns import STEP_PARTS
from nbtime.results.lines import SourceLine
from nbtime.results.sweep import SweepCell
from nbtime.results.tree import Row
from nbtime.results.tree_sweep import TreeCell
from tests import samples

SAVED = Path(__file__).parents[1] / "data" / "format-1"
SCALARS = {
    types.NoneType: st.none(),
    bool: st.booleans(),
    int: st.integers(0, 2**70),
    float: st.floats(0, 1e9),
    str: st.text(st.characters(), max_size=4),
}
VALUES = st.integers() | st.floats(-1e9, 1e9) | st.just(float("inf")) | st.text(max_size=3)


def of_type(hint):
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (list, tuple):
        return st.lists(of_type(arguments[0]), max_size=2).map(origin)
    if origin is typing.Literal:
        return st.sampled_from(arguments)
    if origin is dict:
        return st.dictionaries(SCALARS[str], of_type(arguments[1]), max_size=2)
    if origin:
        return st.one_of(*map(of_type, arguments))
    return SCALARS[hint] if hint in SCALARS else CONSISTENT.get(hint, instances)(hint)


def instances(cls, **given):
    hints = typing.get_type_hints(cls)
    rest = {f.name: of_type(hints[f.name]) for f in dataclasses.fields(cls) if f.name not in given}
    return st.builds(cls, **rest, **given)


@st.composite
def grids(draw, cls):
    axes = draw(
        st.dictionaries(
            SCALARS[str], st.lists(VALUES, min_size=1, max_size=2, unique=True), max_size=2
        )
    )
    cell = SweepCell if cls is nbtime.Sweep else TreeCell
    cells = st.lists(
        instances(cell, point=st.sampled_from(grid.points(axes)), variant=st.just("a")), max_size=2
    )
    given = {"axes": st.just(axes), "rank_axis": st.sampled_from([None, *axes])}
    return draw(instances(cls, **given, variants=st.just(["a"]), cells=cells))


def trees(cls):
    rows = instances(
        Row, parent=st.none(), self_samples=st.lists(SCALARS[float], min_size=2, max_size=2)
    )
    step = st.fixed_dictionaries(dict.fromkeys(["index", "total_s", *STEP_PARTS], SCALARS[float]))
    unique = st.lists(rows, max_size=2, unique_by=lambda row: row.key)
    return instances(cls, rows=unique, steps=st.lists(step, max_size=2))


CONSISTENT = {
    nbtime.Timing: lambda cls: instances(
        cls, samples=st.lists(SCALARS[float], min_size=1, max_size=3), work=st.just({"flops": 2.0})
    ),
    nbtime.AllocationLog: lambda cls: instances(
        cls,
        sites=st.lists(of_type(Site), min_size=1, max_size=1),
        storages=st.lists(instances(Storage, site=st.just(0)), max_size=2),
    ),
    SourceLine: lambda cls: instances(cls, listing=st.none()),
    nbtime.Sweep: grids,
    nbtime.TreeSweep: grids,
    nbtime.ModuleTree: trees,
}


@pytest.mark.parametrize("kind", samples.KINDS)
@settings(max_examples=15, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_any_result_survives_a_round_trip(kind, tmp_path, data):
    result = data.draw(of_type(getattr(nbtime, kind)))
    result.save(tmp_path / "r.json")
    assert stored.read(tmp_path / "r.json") == result


@pytest.mark.parametrize("kind", samples.RELEASED_KINDS)
def test_files_of_format_1_open_whole_and_draw(kind):
    result = nbtime.load(SAVED / f"{kind}.json")
    expected = list(csv.DictReader(io.StringIO((SAVED / f"{kind}.csv").read_text("utf-8"))))
    actual = list(csv.DictReader(io.StringIO(table_files.to_csv(result.to_records()))))
    assert len(actual) == len(expected) > 0
    for ours, theirs in zip(actual, expected, strict=True):
        assert {name: number(ours[name]) for name in theirs} == pytest.approx(
            {n: number(v) for n, v in theirs.items()}
        )
    assert type(result).__name__ == kind and result.source and result.environment["torch"]
    assert result.plot().axes[0].has_data()


def number(text):
    try:
        return float(text)
    except ValueError:
        return text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_bom_crlf_and_reformatting_are_accepted(tmp_path, encoding):
    text = json.dumps(
        json.loads((SAVED / "Sweep.json").read_text(), parse_int=float),
        indent=2,
        sort_keys=True,
        ensure_ascii=False,
    )
    (tmp_path / "r.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    loaded = nbtime.load(tmp_path / "r.json")
    assert (loaded, loaded.x) == (nbtime.load(SAVED / "Sweep.json"), "n")


@pytest.mark.parametrize(
    "damage, cause",
    [
        (lambda text: "", "empty"),
        (lambda text: text[:500], "truncated"),
        (lambda text: "n,seconds\n1,2", "not JSON"),
        (lambda text: '{"cells": []}', "not an nbtime result"),
        (lambda text: text.replace('"version":1', '"version":2'), "newer"),
        (lambda text: text.replace('"version":1', f'"version":{10**400}'), "no valid format"),
        (lambda text: "[" * 100_000, "nested too deeply"),
        (lambda text: text + " " * 200_000, "larger than 256 MB"),
        (
            lambda text: text.replace('"Sweep"', '"os.system"'),
            "result should have one of the types",
        ),
        (
            lambda text: text.replace('"samples":[', '"samples":["x",'),
            "result.cells.timing.samples should be float",
        ),
        (lambda text: text.replace('"samples":[', '"samples":[NaN,'), "finite"),
        (lambda text: text.replace('"variants"', '"other"'), "incomplete"),
        (lambda text: text.replace('"variants":["mine"', '"variants":["x"'), "inconsistent"),
    ],
)
def test_a_bad_file_gets_an_error_naming_the_cause(tmp_path, monkeypatch, damage, cause):
    monkeypatch.setattr(stored, "MAX_BYTES", 150_000)
    (tmp_path / "r.json").write_text(damage((SAVED / "Sweep.json").read_text()))
    with pytest.raises(nbtime.UsageError, match=cause):
        nbtime.load(tmp_path / "r.json")


def places_in(value):
    """Each container in a document, with each of its keys."""
    for key in value if isinstance(value, dict) else range(min(len(value), 2)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places_in(value[key])


@pytest.mark.parametrize("kind", samples.KINDS)
def test_a_file_with_one_wrong_value_shows_or_is_refused(kind, clock, tmp_path):
    document, chooser = json.loads(stored.dumps(samples.results()[kind])), random.Random(0)
    places, outcomes = list(places_in(document)), set()
    for holder, key in chooser.sample(places, min(len(places), 150)):
        right, holder[key] = holder[key], chooser.choice([None, "zzz", [], 0, -1, 1e299, 10**400])
        (tmp_path / "r.json").write_text(json.dumps(document))
        holder[key] = right
        try:
            loaded = nbtime.load(tmp_path / "r.json")
            loaded.save(tmp_path / "r.md")
            outcomes.add(type(repr(loaded)))
        except nbtime.UsageError:
            outcomes.add("refused")
    assert outcomes == {str, "refused"}


def test_an_unknown_role_is_refused_by_name(clock, tmp_path):
    text = stored.dumps(samples.results()["AllocationLog"])
    (tmp_path / "r.json").write_text(text.replace('"role":"parameters"', '"role":"cache"'))
    with pytest.raises(nbtime.UsageError, match="role should be one of parameters"):
        nbtime.load(tmp_path / "r.json")


def test_a_sweep_that_was_pickled_without_a_newer_field_still_shows():
    sweep = nbtime.load(SAVED / "Sweep.json")
    shown = repr(sweep)
    del vars(sweep)["further"]
    assert repr(pickle.loads(pickle.dumps(sweep))) == shown
