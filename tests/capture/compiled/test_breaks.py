"""Graph breaks, which need no Inductor."""

import atexit
import re

import pytest
import torch
from torch import nn

import nbtime
from nbtime.capture.compiled.graph_breaks import summary


class Branching(nn.Module):
    def forward(self, x, checks):
        x = x + 1
        if checks and x.sum() > 0:
            x = x * 2
        return x


class Looping(nn.Module):
    def forward(self, x):
        for _ in range(2):
            x = x + 1
            print(end="")
        return x


def breaks_of(function):
    return nbtime.profile(function, compiled=True, repeat=1).graph_breaks


def test_only_the_breaks_of_this_run_are_listed(compiler):
    model, x = torch.compile(Branching(), backend=compiler), torch.ones(2)
    model(x, True)
    count = compiler.count
    (found,) = breaks_of(lambda: model(x, True))
    assert (found.file, found.code) == (__file__, "if checks and x.sum() > 0:")
    assert found.line == Branching.forward.__code__.co_firstlineno + 2
    assert "Data-dependent branching" in found.reason and compiler.count == count
    assert breaks_of(lambda: model(x, False)) == []


@pytest.mark.skipif(torch.__version__ < "2.7", reason="torch 2.6 keeps no record of it")
def test_a_function_that_dynamo_gave_up_on_is_listed(compiler):
    model, x = torch.compile(Looping(), backend=compiler), torch.ones(2)
    model(x)
    (found,) = breaks_of(lambda: model(x))
    assert found.code == 'print(end="")' and found.reason.startswith("forward runs eagerly.")


def test_a_break_in_a_cell_has_its_label_and_stays_text(notebook, compiler):
    notebook.run(
        "import torch\n"
        "class Mine(torch.nn.Module):\n"
        "    def forward(self, x):\n"
        "        print('<b>', end='')\n"
        "        return x + 1\n"
        "model = torch.compile(Mine(), backend='eager')"
    )
    notebook.run("%modeltree --compiled -r 1 model(torch.ones(1))")
    tree = nbtime.last()
    (found,) = tree.graph_breaks
    assert re.fullmatch(r"In\[\d+\]|cell", found.file)
    assert found.line == 4 and "print" in found.reason
    assert f"{found.file}:4" in repr(tree) and "1 graph break" in repr(tree)
    html = tree._repr_html_()
    assert "<b>" not in html and "&lt;b&gt;" in html
    # At exit the shell would delete globals that Dynamo then wants to delete itself.
    atexit.unregister(notebook.shell.atexit_operations)


@pytest.mark.parametrize(
    "message, short",
    [
        ("Bad\n  Explanation: `a.b` is odd. Very.\n  Hint: no", "Bad: `a.b` is odd"),
        ("Bad\n  Explanation: It is odd\n  Hint: no", "Bad: It is odd"),
        ("Tensor.item\nmore", "Tensor.item"),
    ],
)
def test_a_reason_is_one_line(message, short):
    assert summary(message) == short
