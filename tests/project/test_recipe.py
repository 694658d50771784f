"""The manual's test against a saved baseline, run by pytest as its reader would run it."""

import sys

import pytest
from torch import nn

from tests.project.doc_examples import ROOT, examples
from tests.zoo import cost


def test_the_recipe_records_passes_and_fails(clock, tmp_path, monkeypatch, capsys, request):
    (recipe,) = examples(ROOT / "docs" / "how-to" / "test-speed.md")
    (tmp_path / "test_speed.py").write_text(recipe)
    (tmp_path / "pytest.ini").touch()
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.delenv("RECORD_BASELINE", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    request.addfinalizer(lambda: sys.modules.pop("test_speed", None))
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: cost(4) or x)

    def run(gelu_ms):
        monkeypatch.setattr(nn.GELU, "forward", lambda self, x: cost(gelu_ms) or x)
        return pytest.main([str(tmp_path), "-q", "--tb=short"]), capsys.readouterr().out

    status, printed = run(5)
    assert status == pytest.ExitCode.TESTS_FAILED and "AssertionError: No baseline" in printed
    assert not (tmp_path / "test_speed.json").exists()

    with monkeypatch.context() as recording:
        recording.setenv("RECORD_BASELINE", "1")
        assert "1 skipped" in run(5)[1]
    baseline = (tmp_path / "test_speed.json").read_bytes()

    status, printed = run(5.25)
    assert status == pytest.ExitCode.OK and "1 passed in" in printed

    status, printed = run(6)
    assert status == pytest.ExitCode.TESTS_FAILED
    assert "assert not [model.1 1.20× (5.00 ms → 6.00 ms)]" in printed and "margin 10%" in printed
    assert (tmp_path / "test_speed.json").read_bytes() == baseline
