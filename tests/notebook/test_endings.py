import pytest

from nbtime.notes import Code

ENDINGS = [
    "with torch.no_grad(): VALUE",
    "with torch.no_grad():\n  with torch.autocast('cpu'):\n    if True: VALUE",
    "if False: raise ValueError\nelif False: 0\nelse: VALUE",
    "try: VALUE\nfinally: 0",
    "try: 1 / 0\nexcept ZeroDivisionError: VALUE",
    "try: 0\nexcept ValueError: pass\nelse: VALUE",
    "match 1:\n  case 0: 0\n  case 1: VALUE",
]


def mismatches(notebook, ending):
    notebook.run("import torch; from tests.zoo import cost")
    cell = "%%optime -q -n 2 -r 2\n"
    for name, fill in {"base": 1, "right": 1, "wrong": 2}.items():
        code = ending.replace("VALUE", f"torch.full([3], {fill})")
        cell += f"# optime: {name}\ncost(5)\n{code}\n"
    sweep = notebook.result(cell)
    assert [record["median_s"] for record in sweep.to_records()] == pytest.approx([0.005] * 3)
    return [note.split(" · ")[0] for note in sweep.notes if note.code is Code.MISMATCH]


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_value_inside_a_block_is_compared(notebook, ending):
    assert mismatches(notebook, ending) == ["wrong"]


@pytest.mark.parametrize(
    "ending", ["with torch.no_grad(): y = VALUE", "if True: y = VALUE\nelse: 0"]
)
def test_an_assignment_is_not_compared(notebook, ending):
    assert mismatches(notebook, ending) == []
