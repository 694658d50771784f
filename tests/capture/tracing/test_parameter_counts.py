"""A count of parameters is true or unknown."""

import pytest
import torch
from torch import nn

from nbtime.analysis import folding
from nbtime.results.tree import Row
from tests.capture.tracing.trees import column, decorated

pytestmark = [pytest.mark.usefixtures("clock"), pytest.mark.filterwarnings("ignore")]
X = torch.ones(1, 4)


def quantized(module):
    quantization = pytest.importorskip("torch.ao.quantization")
    if not hasattr(quantization, "quantize_dynamic"):
        pytest.skip("this torch has no eager quantization")
    return quantization.quantize_dynamic(nn.Sequential(module))


def scripted(module):
    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    return torch.jit.script(module.eval())


@pytest.mark.parametrize(
    "make, expected",
    [
        (lambda: quantized(nn.Linear(4, 4)), None),
        (lambda: quantized(nn.GRUCell(4, 4)), None),
        (lambda: scripted(quantized(nn.Linear(4, 4))), None),
        (lambda: scripted(nn.Sequential(nn.Linear(4, 4))), 20),
        (lambda: nn.LazyLinear(4), 20),
        (nn.ReLU, 0),
    ],
)
def test_unknown_is_not_zero_here_or_above(tree_of, make, expected):
    found = column(tree_of(nn.Sequential(make(), nn.LayerNorm(4)), lambda m: m(X)), "parameters")
    whole = None if expected is None else expected + 8
    assert [found[path] for path in ("0", "1", "")] == [(expected,), (8,), (whole,)]


def test_modules_that_are_lazy_or_only_hold_weights_are_named_plainly(tree_of):
    model = nn.Sequential(nn.LazyLinear(4))
    model[0].scales = nn.ParameterList([torch.ones(4)])
    tree = tree_of(model, lambda m: m(X))
    assert column(tree, "type")["0"] == ("Linear",)
    assert "ParameterList, timed in its parent" in repr(tree)


def test_a_frozen_module_has_an_unknown_count():
    script = scripted(nn.Linear(4, 4))
    tree = decorated(nn.Sequential(torch.jit.freeze(script)), lambda m: m(X))
    assert [row.parameters for row in tree.rows] == [None, None]


def test_a_group_with_an_unknown_count_has_none():
    known, unknown = Row(kind="module", parameters=3), Row(kind="module")
    assert [folding.merge([known, other]).parameters for other in (known, unknown)] == [6, None]
