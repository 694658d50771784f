import copy
import json
import pickle

import pytest

import nbtime
from nbtime.analysis.diagnosis import diagnose
from nbtime.notes import Code, Note
from nbtime.results.note_merger import NoteMerger
from nbtime.results.tree import Row
from tests import samples

NOISY = [1.0, 2.0, 1.0, 2.0]


def tree(host_s=None, status=None, **fields):
    row = Row(kind="module", model="m", path="", total_s=1.0, host_s=host_s, status=status)
    return nbtime.ModuleTree(rows=[row], runs=5, **fields)


def codes(result):
    return [note.code for note in result.notes]


@pytest.mark.parametrize(
    "result, expected",
    [
        (nbtime.Timing(samples=[1.0], host_samples=[0.95]), [Code.LAUNCH_BOUND]),
        (nbtime.Timing(samples=[1.0], host_samples=[0.5], device_samples=[0.9]), []),
        (
            nbtime.Timing(samples=[1.0], host_samples=[0.1], device_samples=[0.1]),
            [Code.OTHER_STREAM],
        ),
        (nbtime.Timing(samples=NOISY), [Code.NOISY]),
        (nbtime.Timing(samples=[1 + i / 10 for i in range(9)]), [Code.DRIFTING]),
        (tree(host_s=0.95), [Code.LAUNCH_BOUND]),
        (tree(host_s=0.5), []),
        (tree(status="compiled"), [Code.COMPILED_ROW]),
        (
            tree(traced_samples=[1.0] * 5, untraced_samples=[0.5] * 5, untraced_s=0.5),
            [Code.HEAVY_TRACING],
        ),
    ],
)
def test_a_loaded_file_is_diagnosed_from_its_evidence_and_only_once(result, expected, tmp_path):
    assert [note.code for note in diagnose(result)] == expected and result.notes == []
    for _ in range(2):
        result.save(tmp_path / "r.json")
        result = nbtime.load(tmp_path / "r.json")
        assert codes(result) == expected


def test_a_diagnosis_that_the_first_release_stored_is_not_repeated(tmp_path):
    path, words = tmp_path / "r.json", ["Launch-bound: in the old words.", "Anything else."]
    tree(host_s=0.95, notes=words).save(path)
    document = json.loads(path.read_text())
    del document["result"]["note_codes"]
    path.write_text(json.dumps(document))
    loaded = nbtime.load(path)
    assert (loaded.notes, codes(loaded)) == (words, [Code.LAUNCH_BOUND, Code.OTHER])


def test_a_loaded_sweep_reports_what_its_points_show(clock, tmp_path):
    sweep = nbtime.sweep(lambda n: None, axes={"n": [1, 2]}, once=True)
    sweep.cells[1].timing.host_samples = sweep.cells[1].timing.samples
    sweep.save(tmp_path / "r.json")
    (note,) = nbtime.load(tmp_path / "r.json").notes
    assert note.code is Code.LAUNCH_BOUND and note.startswith("At n=2 · The CPU was busy")


def test_notes_are_grouped_by_code_whatever_their_words():
    merger = NoteMerger(name_variants=False)
    merger.add("a", {"n": 1}, Note(Code.COMPILED, "One wording."))
    merger.add("a", {"n": 2}, Note(Code.COMPILED, "Quite another."))
    merger.add("a", {"n": 3}, Note(Code.GENERATOR, "One wording."))
    assert merger.notes() == ["At n=1 and 1 more point · One wording.", "At n=3 · One wording."]


def test_every_note_has_a_code_that_survives_files_copies_and_pickles(clock, tmp_path):
    noted = [result for result in samples.results().values() if result.notes]
    assert noted
    for result in noted:
        result.save(tmp_path / "r.json")
        copies = nbtime.load(tmp_path / "r.json"), copy.deepcopy(result)
        for same in (*copies, pickle.loads(pickle.dumps(result))):
            assert codes(same) == codes(result) and Code.OTHER not in codes(same)
