import json
import re
from pathlib import Path

import pytest

import nbtime

DEMO = Path(__file__).parents[2] / "demo.ipynb"
WEIGHTS_ARE_UNCHANGED = "torch.equal(model.head.weight, weights)"


def test_the_committed_demo_has_its_outputs_and_no_widget_state():
    demo = json.loads(DEMO.read_text("utf-8"))
    magic = re.compile(r"^%%?(optime|modeltree)", re.MULTILINE)
    code = [cell for cell in demo["cells"] if cell["cell_type"] == "code"]
    timed = [cell for cell in code if magic.search("".join(cell["source"]))]
    assert len(timed) > 5 and all(cell["outputs"] for cell in timed)
    assert "widgets" not in demo["metadata"] and "widget-view" not in json.dumps(demo)


def test_the_demo_runs_in_a_real_kernel(tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    demo = nbformat.read(DEMO, 4)
    demo.cells.append(nbformat.v4.new_code_cell("scaling.save('scaling.json')"))
    demo.cells.append(nbformat.v4.new_code_cell(WEIGHTS_ARE_UNCHANGED))
    nbclient.execute(demo, cwd=str(tmp_path))
    outputs = [output for cell in demo.cells for output in cell.get("outputs", [])]
    # The demo asks after timing a training step. It then trains, and the last cell asks again.
    checks = [cell for cell in demo.cells if cell.source == WEIGHTS_ARE_UNCHANGED]
    assert [cell.outputs[0].data["text/plain"] for cell in checks] == ["True", "False"]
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
