import json
from pathlib import Path

import pytest

import nbtime

DEMO = Path(__file__).parents[2] / "demo.ipynb"


def test_the_committed_demo_has_its_outputs_and_no_widget_state():
    demo = json.loads(DEMO.read_text("utf-8"))
    timed = [cell for cell in demo["cells"] if "".join(cell["source"]).startswith("%")]
    assert len(timed) > 5 and all(cell["outputs"] for cell in timed)
    assert "widgets" not in demo["metadata"] and "widget-view" not in json.dumps(demo)


def test_the_demo_runs_in_a_real_kernel(tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    demo = nbformat.read(DEMO, 4)
    demo.cells.append(nbformat.v4.new_code_cell("scaling.save('scaling.json')"))
    nbclient.execute(demo, cwd=str(tmp_path))
    outputs = [output for cell in demo.cells for output in cell.get("outputs", [])]
    assert "True" in [output.get("data", {}).get("text/plain") for output in outputs]
    assert [
        output.text
        for output in outputs
        if output.get("name") == "stderr" and "Warning" in output.text
    ] == []
    assert "By length" in (tmp_path / "demo-output" / "report.html").read_text("utf-8")
    records = nbtime.load(tmp_path / "scaling.json").to_records()
    assert {r["length"] for r in records if r["type"] == "Attention" and r["exponent"]} == {
        64,
        128,
        256,
        512,
        1024,
        2048,
    }
