import weakref

import numpy
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import nbtime
from nbtime.capture.benchmark.values import same_values
from nbtime.capture.core.storages import sparse_parts
from nbtime.notes import Code
from tests.zoo import cost

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def uncoalesced(x):
    halves = (x / 2).to_sparse()
    indices, values = halves.indices().flip(1).repeat(1, 2), halves.values().flip(0).repeat(2)
    return torch.sparse_coo_tensor(indices, values, x.shape)


def per_channel(x):
    scales, zeros = torch.ones(len(x)), torch.zeros(len(x), dtype=torch.long)
    return torch.quantize_per_channel(x, scales, zeros, 0, torch.qint8)


FORMS = {
    "plain": torch.clone,
    "transposed": lambda x: x.mT.contiguous().mT,
    "half": torch.Tensor.half,
    "integer": torch.Tensor.long,
    "complex": torch.Tensor.cfloat,
    "coo": torch.Tensor.to_sparse,
    "hybrid": lambda x: x.to_sparse(1),
    "uncoalesced": uncoalesced,
    "csr": torch.Tensor.to_sparse_csr,
    "csc": torch.Tensor.to_sparse_csc,
    "bsr": lambda x: x.to_sparse_bsr((2, 4)),
    "bsc": lambda x: x.to_sparse_bsc((4, 2)),
    "quantized": lambda x: torch.quantize_per_tensor(x, 1, 0, torch.qint8),
    "per channel": per_channel,
    "nested": lambda x: torch.nested.nested_tensor(list(x)),
    "jagged": lambda x: torch.nested.nested_tensor(list(x), layout=torch.jagged),
    "reversed array": lambda x: numpy.array(x.numpy()[::-1])[::-1],
}


def difference(expected, actual):
    baseline = same_values.freeze(same_values.contents(expected))
    return same_values.difference(baseline, same_values.contents(actual))


@pytest.mark.parametrize("name", FORMS)
def test_one_wrong_element_is_found_in_any_form(name):
    form, right = FORMS[name], torch.randint(0, 4, (80, 100)).float()
    right[-1, -2] = 0
    wrong = right.clone()
    wrong[-1, -2] = 9
    for baseline in (right, form(right)):
        assert difference(baseline, form(right)) is None
        assert difference(baseline, form(wrong)).startswith(("differences up to 9 ", "1 of 8,000"))


def test_sparse_values_are_never_made_dense():
    def vast(column, value):
        return torch.sparse_coo_tensor([[5], [column]], [value], (10**8, 10**8))

    assert difference(vast(1, 2.0), vast(1, 2.0)) is None
    assert "up to 2 " in difference(vast(1, 2.0), vast(2, 2.0))
    batch = torch.arange(1.0, 49).reshape(2, 4, 2, 3)
    assert difference(batch, batch.to_sparse_csc(dense_dim=1)) is None
    assert difference(torch.zeros(2, 2).to_sparse_csr(), torch.zeros(2, 2).to_sparse()) is None


def test_every_tensor_of_a_long_or_deep_value_counts():
    one, two = torch.ones(1), torch.full([1], 2.0)
    assert difference([one] * 1500, [one] * 1499 + [two]).startswith("differences up to 1 ")
    assert difference((one, [[[[[one]]]]]), (one, [[[[[two]]]]])).startswith("differences")
    assert difference((one, one), (one, one.clone())) is None


def storages(tensor):
    parts = sparse_parts(tensor) or [tensor]
    return [part.untyped_storage() for part in parts]


class Peak(TorchDispatchMode):
    """The most bytes alive at once, in the tensors that operators return, views included."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        value = function(*args, **(kwargs or {}))
        for tensor in value if isinstance(value, tuple) else [value]:
            if isinstance(tensor, torch.Tensor):
                self.alive.update({storage: storage.nbytes() for storage in storages(tensor)})
        self.peak = max(self.peak, sum(self.alive.values()))
        return value


@pytest.mark.parametrize("name", ["plain", "transposed", "half", "coo", "csr", "uncoalesced"])
def test_comparing_needs_at_most_three_times_the_size(name):
    value = FORMS[name](torch.rand(2, 200_000) + 1).clone()
    size = sum(storage.nbytes() for storage in storages(value))
    with Peak() as watch:
        assert difference(value, value) is None
    assert 2 * size <= watch.peak <= 3 * size


class Sealed(torch.Tensor):
    def cpu(self):
        raise AssertionError("sealed")


@pytest.mark.parametrize(
    "make, why",
    [
        (lambda: torch.ones(2, device="meta"), "a meta tensor has no elements"),
        (lambda: torch.ones(2).as_subclass(Sealed), "AssertionError: sealed"),
        (torch.nn.ReLU, "it is a module"),
    ],
)
def test_a_value_that_cannot_be_compared_says_so(clock, make, why):
    variants = {"a": lambda: cost(5) or torch.ones(2), "b": lambda: cost(5) or make()}
    (note,) = nbtime.sweep(variants, repeat=1).notes
    assert (note.code, note) == (Code.NOT_COMPARED, f"b · Its value was not compared ({why}).")
