"""No export holds the author's folders."""

import dataclasses
from pathlib import Path

import pytest

import nbtime
from nbtime.render.export import portable
from nbtime.results.graph_breaks import GraphBreak
from tests import samples
from tests.zoo import cost

pytestmark = pytest.mark.usefixtures("clock")
ROOT = str(Path(__file__).parents[1])


@pytest.mark.parametrize("suffix", [".html", ".json", ".csv", ".md", ".tex", ".svg", ".trace.json"])
def test_no_export_holds_an_absolute_path(suffix, tmp_path):
    results, missing = samples.results(), Path(ROOT) / "my data" / "missing.pt"
    tree = results["ModuleTree"]
    tree.graph_breaks = [GraphBreak(file=__file__, line=1, reason=f"print() at {__file__}:1")]
    failing = nbtime.sweep(
        lambda n: cost(5) or n == 1 or missing.read_bytes(),
        axes={"n": [1, 2]},
        lines=True,
        repeat=2,
    )
    assert all(ROOT in text for text in (tree.lines.rows[0].file, failing.cells[1].error))
    for result in (tree, tree.lines, failing, results["Comparison"]):
        result.save(path := tmp_path / f"a{suffix}")
        assert ROOT not in path.read_text("utf-8") and "my data" not in path.read_text("utf-8")
    assert ROOT in tree.lines.rows[0].file


def test_a_report_and_a_notebooks_output_hold_none_either(tmp_path):
    table = samples.results()["LineTable"]
    nbtime.report(table, tmp_path / "r.html")
    for page in ((tmp_path / "r.html").read_text("utf-8"), table._repr_html_()):
        assert "samples.py" in page and ROOT not in page


def test_files_of_one_name_stay_apart():
    table = samples.results()["LineTable"]
    files = ["/home/me/a/model.py", "/home/me/b/model.py", r"C:\Users\me\train.py", "In[3]"]
    table.rows = [dataclasses.replace(table.rows[0], file=file) for file in files]
    assert [row.file for row in portable.of(table).rows] == [
        *("a/model.py", "b/model.py", "train.py", "In[3]")
    ]
