"""Whatever runs plainly also runs traced, with true counts, and draws and exports."""

import collections
import dataclasses
import sys
import types

import pytest
import torch
from torch import nn

import nbtime
from nbtime.capture.core import objects
from tests.capture.tracing.trees import column, decorated, traced
from tests.zoo import Calls, Layer, rows

pytestmark = pytest.mark.usefixtures("clock")
X = torch.ones(2)


def probed(model, run):
    return nbtime.profile(lambda: run(model), repeat=2, ops=True, memory=True)


def once(model, run):
    return nbtime.profile(lambda: run(model), once=True, ops=True, memory=True)


@pytest.fixture(params=[traced, decorated, probed, once])
def tree_of(request):
    return request.param


def train(model):
    model(X).sum().backward()


def forgiving_getattr(self, name):
    try:
        return nn.Module.__getattr__(self, name)
    except AttributeError:
        if name.startswith("__"):
            raise
        return None


ODDITIES = {
    "unhashable": {"__hash__": None},
    "equal": {"__eq__": lambda self, other: True, "__hash__": lambda self: 1},
    "falsy": {"__bool__": lambda self: False},
    "sized": {"__len__": lambda self: 0},
    "call": {"__call__": lambda self, x: nn.Module.__call__(self, x)},
    "bypassing call": {"__call__": lambda self, x: self.forward(x)},
    "getattr": {"__getattr__": forgiving_getattr},
    "children": {"children": lambda self: ["Ann"], "modules": lambda self: 3},
    "parameters": {"parameters": lambda self: {"rate": 0.1}},
}


@pytest.mark.parametrize("oddity", ODDITIES)
def test_a_module_with_odd_methods(tree_of, oddity):
    model = Calls(lambda self, x: self.b(self.b(self.a(x))), a=Layer(1, 2), b=Layer(3, 4))
    leaf, parent = (type("Odd", (base,), ODDITIES[oddity]) for base in (Layer, Calls))
    model.a.__class__, model.b.__class__, model.__class__ = leaf, leaf, parent
    found = column(tree_of(model, train), "calls", "forward_s", "backward_s", "parameters")
    assert [found[path] for path in ("", "a", "b")] == [(1, 7, 10, 2), (1, 1, 2, 1), (2, 6, 8, 1)]
    assert vars(leaf).get("__call__") is ODDITIES[oddity].get("__call__")


def test_equal_models_are_decorated_apart():
    first, second = (type("Odd", (Layer,), ODDITIES["equal"])(ms) for ms in (1, 2))
    nbtime.decorate(first)(X), nbtime.decorate(second)(X)
    assert [rows(nbtime.tree(model))[""]["total_s"] for model in (first, second)] == [1, 2]


def test_a_cyclic_model(tree_of):
    model = nn.Sequential(Layer(1, 2), nn.Sequential(Layer(3, 4)))
    model[0].me, model[1][0].owner = model[0], model
    found = column(tree_of(model, train), "calls", "total_s", "parameters")
    assert [found[path] for path in ("", "0", "1.0")] == [(1, 10, 2), (1, 3, 1), (1, 7, 1)]


def nested(depth):
    model = Layer(1, 2)
    for _ in range(depth):
        model = nn.Sequential(model)
    return model


def test_200_levels_are_traced(tree_of):
    limit = sys.getrecursionlimit()
    found = column(tree_of(nested(200), train), "calls", "total_s")
    assert [found[".".join("0" * level)] for level in range(201)] == [(1, 3)] * 201
    assert sys.getrecursionlimit() == limit


@pytest.mark.parametrize("suffix", ["html", "json", "csv", "md", "tex", "png"])
def test_200_levels_are_drawn_and_exported(tmp_path, suffix):
    tree = decorated(nested(200), train)
    tree.save(tmp_path / f"tree.{suffix}")
    assert "Layer" in str(tree)
    assert suffix != "html" or (tmp_path / "tree.html").read_text().count('"nbtime-row"') == 201


@dataclasses.dataclass
class Callable:
    tensor: torch.Tensor

    def __call__(self):
        raise AssertionError


class Hostile(list):
    __iter__ = __len__ = __getitem__ = __bool__ = __eq__ = None


def deep(tensor):
    for _ in range(5_000):
        tensor = [tensor]
    return tensor


def cyclic(tensor):
    value = {"items": [tensor]}
    value["items"].insert(0, value)
    return value


OUTPUTS = {
    "deep": deep,
    "cyclic": cyclic,
    "huge": lambda t: [list(range(1_000_000)), *range(5_000), t],
    "callable": Callable,
    "hostile": lambda t: Hostile([t]),
    "proxy": lambda t: types.MappingProxyType({object(): t}),
    "user dict": lambda t: collections.UserDict(a=collections.deque([{t}])),
}


@pytest.mark.parametrize("kind", OUTPUTS)
def test_an_odd_output(tree_of, kind):
    kept = []

    def forward(self, x):
        kept[:] = [self.a(x)]
        return OUTPUTS[kind](kept[0])

    def run(model):
        value = model(X)
        kept.pop().sum().backward()
        return value

    found = rows(tree_of(Calls(forward, a=Layer(1, 2)), run))
    assert (found[""]["output"], found["a"]["backward_s"]) == ("2", 2)


def test_an_outputs_modules_and_caches_are_not_its_shape():
    cache = types.SimpleNamespace(layers=[types.SimpleNamespace(keys=torch.ones(3))])
    assert [name for name, _ in objects.tensors_in((X, Layer(), X, cache))] == [
        "[0]",
        "[3].layers[0].keys",
    ]
    assert [objects.output_label(value) for value in ((X, cache), cache)] == ["2", "3"]
