"""What is said about shared modules, recomputation, and compiled code in the allocation log."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import nbtime
from nbtime.notes import Code
from tests.zoo import Calls, Layer, cost

pytestmark = pytest.mark.usefixtures("clock")
X = torch.ones(2)


def said(result, code):
    return [note for note in result.notes if note.code is code]


def test_only_the_outermost_shared_modules_that_ran_are_named(tree_of, tmp_path):
    block, idle = nn.Sequential(Layer()), Layer()
    model = Calls(lambda self, x: self.b(self.a(x)), a=block, b=block, c=idle, d=idle, e=Layer())
    tree = tree_of(model, lambda m: m(X))
    marks = {row.path: row.shared_as for row in tree.rows}
    assert [marks[path] for path in ("a", "b", "b.0", "e")] == [*["model.a"] * 2, "model.a.0", None]
    [note] = said(tree, Code.SHARED_MODULE)
    assert ": model.a. " in note
    tree.notes.clear()
    tree.save(tmp_path / "tree.json")
    assert said(nbtime.load(tmp_path / "tree.json"), Code.SHARED_MODULE) == [note]


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_is_named(tree_of, reentrant):
    def forward(self, x):
        return checkpoint(self.block, self.first(x), use_reentrant=reentrant)

    model = Calls(forward, first=Layer(), block=nn.Sequential(Layer(), Layer()))
    tree = tree_of(model, lambda m: m(X).sum().backward())
    again = {row.path: (row.calls, row.recomputed_calls) for row in tree.rows}
    assert (again["first"], again["block.0"]) == ((1, None), (1, 1))
    assert ": model.block. " in said(tree, Code.RECOMPUTED)[0]


def test_an_ordinary_model_earns_neither_note(tree_of):
    tree = tree_of(nn.Sequential(Layer(), Layer()), lambda m: m(X).sum().backward())
    assert said(tree, Code.SHARED_MODULE) + said(tree, Code.RECOMPUTED) == []


@pytest.mark.parametrize("kind", ["function", "module", "in place", "disabled", "not called"])
def test_the_log_says_when_compiled_code_really_ran_uncompiled(kind, compiler):
    in_place = nn.Tanh()
    in_place.compile(backend=compiler)
    functions = {
        "function": torch.compile(lambda x: x.sin(), backend=compiler),
        "module": torch.compile(nn.Tanh(), backend=compiler),
        "in place": in_place,
        "disabled": torch.compiler.disable(lambda x: x.sin()),
        "not called": torch.sin,
    }
    timing = nbtime.measure(lambda: (cost(1), functions[kind](X)), repeat=2, memory=True)
    with nbtime.allocations() as log:
        functions[kind](X)
    expected = 0 if kind in ("disabled", "not called") else 1
    assert [len(said(r, Code.RAN_UNCOMPILED)) for r in (log, timing.allocations)] == [expected] * 2
