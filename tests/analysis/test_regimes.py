import pickle

import pytest
import torch
from pytest import approx

import nbtime
from nbtime.notes import Code, Note
from tests.analysis.sweeps import line
from tests.zoo import Calls, cost

pytestmark = pytest.mark.usefixtures("clock")
SIZES = [1, 2, 4, 8, 16, 32]


def mark(sweep, code, sizes, text="Something changed."):
    for cell in sweep.cells:
        if cell.point["n"] in sizes:
            cell.result.notes.append(Note(code, text))
    return sweep


def spans(sweep):
    return [(finding.kind, finding.variant, finding.between) for finding in sweep.findings]


def jumping():
    variants = {"a": lambda n: cost(n * (20 if n > 8 else 1)), "b": lambda n: cost(4 * n)}
    return nbtime.sweep(variants, axes={"n": SIZES}, repeat=6)


@pytest.mark.parametrize("code", [Code.FELL_BACK, Code.CHANGED_SINCE])
def test_nothing_is_found_across_a_change_of_regime(code, tmp_path):
    sweep = jumping()
    assert {kind for kind, _, _ in spans(sweep)} == {"slope", "cliff", "crossover"}
    mark(sweep, code, [16, 32]).save(tmp_path / "s.json")
    expected = [("slope", "a", (2, 8)), ("slope", "b", (2, 8))]
    assert spans(sweep) == spans(nbtime.load(tmp_path / "s.json")) == expected


def test_a_second_change_starts_another_regime():
    sweep = mark(jumping(), Code.CHANGED_SINCE, SIZES[2:])
    assert ("cliff", "a", (8, 16)) in spans(sweep)
    assert spans(mark(sweep, Code.CHANGED_SINCE, [16, 32], "And again.")) == []


@pytest.mark.parametrize("marked", [[16, 32], [16]])
def test_a_tree_gets_exponents_from_its_own_regime(marked):
    model = Calls(lambda self, n: cost(n * (2 if n in marked else 1)) or torch.ones(1))
    sweep = nbtime.profile(lambda n: model(n), axes={"n": SIZES}, repeat=3)
    records = mark(sweep, Code.FELL_BACK, marked).to_records()
    found = {r["n"]: r["exponent"] for r in records if r["path"] == ""}
    assert found == {n: None if n in marked else approx(1, abs=1e-3) for n in SIZES}


def slope_text(rows):
    sweep = nbtime.Sweep.from_records(rows, x="n")
    return [text.strip() for text in repr(sweep).splitlines() if "grows" in text]


def test_a_sharp_drop_ends_the_fit_and_a_steady_fall_does_not():
    assert slope_text(line("a", lambda n: n / (20 if n > 8 else 1))) == [
        "Time grows as n^1.00 from 2 to 8."
    ]
    assert slope_text(line("a", lambda n: 1 / n)) == ["Time grows as n^-1.00 from 8 to 32."]


@pytest.mark.parametrize(
    "spread, words",
    [(0.01, "as n^1.00"), (0.25, "as n^1.0"), (0.8, None), (1.5, None)],
)
def test_an_exponent_has_the_digits_that_the_spread_supports(spread, words):
    rows = [{**row, "iqr_s": spread * row["median_s"]} for row in line("a", float)]
    assert slope_text(rows) == ([f"Time grows {words} from 8 to 32."] if words else [])


def test_residuals_cost_digits_too():
    assert slope_text(line("a", lambda n: n * (1.2 if n == 16 else 1))) == [
        "Time grows as n^1.0 from 8 to 32."
    ]
    assert slope_text(line("a", {100: 1.0, 101: 1.2, 102: 1.1}.get, sizes=(100, 101, 102))) == []


def test_findings_survive_a_pickle():
    findings = nbtime.Sweep.from_records(line("a", float, iqr_s=3), x="n").findings
    (again,) = pickle.loads(pickle.dumps(findings))
    assert [again] == findings and again.value.error == findings[0].value.error > 0


def test_a_few_scattered_samples_show_no_crossover():
    wide = {"iqr_s": 8, "runs": 2}
    rows = line("a", lambda n: 10, **wide) + line("b", lambda n: 13 if n < 8 else 7, **wide)
    assert "crossover" not in [f.kind for f in nbtime.Sweep.from_records(rows, x="n").findings]
