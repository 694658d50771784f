import re

import pytest

import nbtime
from nbtime.notebook.parsing.line import OPTIONS
from tests import samples
from tests.project.doc_examples import ROOT, examples
from tests.shell import Notebook

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_each_example_runs_as_a_cell(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Notebook(start="") as notebook:
        for example in examples(page):
            run = notebook.attempt(example)
            assert run.error is None, example + run.printed


def test_links_lead_somewhere():
    for page in PAGES:
        prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
        for target in re.findall(r"\]\(([^)#:]+)[)#]", prose):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def test_the_reference_has_every_public_name_and_option():
    reference = (ROOT / "docs" / "reference.md").read_text("utf-8")
    names = [*nbtime.__all__, *OPTIONS["optime"], *OPTIONS["modeltree"]]
    assert [name for name in names if not re.search(rf"`{name}[`( ]", reference)] == []
    assert all(getattr(nbtime, name) for name in nbtime.__all__)


def test_the_reference_defines_every_column(clock):
    reference = (ROOT / "docs" / "reference.md").read_text("utf-8")
    for kind, result in samples.results().items():
        (section,) = [part for part in reference.split("\n\n**") if f"`{kind}`" in _bold(part)]
        lead, table = section.split("\n\n")[:2]
        names = lead + " ".join(line.split("|")[1] for line in table.splitlines())
        columns = set(result.to_records()[0]) - set(getattr(result, "axes", ()))
        assert columns - set(re.findall(r"`(\w+)`", names)) == set(), kind


def _bold(part):
    return " ".join(re.findall(r"(?:^|\*\*)(`[^*\n]+`)\*\*", part))
