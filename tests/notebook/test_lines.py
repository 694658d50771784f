import pytest

from tests.line_tables import by_code, helpers_are_a_library  # noqa: F401

MODEL = """class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = Layer(1, 2)

    def forward(self, x):
        cost(3)
        return self.layer(x)

model, x = Net(), torch.ones(2)"""


def places(table):
    return by_code(table, "file", "line", "function")


@pytest.mark.parametrize("magic", ["optime", "modeltree"])
def test_cells_are_named_and_numbered_as_in_the_editor(notebook, magic):
    notebook.run(MODEL)
    run = notebook.run(f"%%{magic} --lines \\\n  -r 1 -o\ncost(5)\n\ny = model(x)")
    assert places(run.value.lines) == {
        "cost(5)": ("In[3]", 3, "<module>"),
        "y = model(x)": ("In[3]", 5, "<module>"),
        "cost(3)": ("In[2]", 7, "forward"),
        "return self.layer(x)": ("In[2]", 8, "forward"),
    }
    assert set(by_code(run.value.lines, "calls").values()) == {1}
    assert "Costliest line: In[3]:3, 56% of the time." in run.text


@pytest.mark.parametrize("magic", ["optime", "modeltree"])
def test_a_line_magic_has_the_number_of_its_line(notebook, magic):
    table = notebook.result(f"{MODEL}\n%{magic} --lines -r 1 model(x)").lines
    assert places(table)["model(x)"] == ("In[2]", 11, "<module>")
    assert places(table)["cost(3)"] == ("In[2]", 7, "forward")


def test_the_backward_flag_adds_to_the_cells_line(notebook):
    notebook.run(MODEL)
    table = notebook.result("%modeltree --lines --backward -r 1 model(x)").lines
    assert by_code(table, "forward_s", "backward_s")["model(x)"] == (4, 2)


def test_each_variant_shows_its_own_lines_without_the_set_up(notebook):
    cell = "cost(9)\n# optime-each\ncost(7)\n# optime: a\ncost(n)\n# optime: b\ncost(2 * n)"
    run = notebook.run(f"%%optime --lines --static -r 1 -o n=[1,2]\n{cell}")
    tables = [by_code(cell.timing.lines, "line", "self_s") for cell in run.value.cells]
    assert tables[2:] == [{"cost(n)": (6, 2)}, {"cost(2 * n)": (8, 4)}]
    assert "Lines of a at n=2" in run.text and "Lines of b at n=2" in run.text
    assert "at n=1" not in run.text
