"""The fewest bytes that a call must move."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nbtime
from tests.operator_tables import run_once

pytestmark = pytest.mark.usefixtures("clock")
X, Y, OUT, ROW, W = (torch.ones(s) for s in ((6, 4), (6, 4), (6, 4), (4,), (5, 4)))
TURNED, EXPANDED, STEPPED, WINDOWS = X.T, ROW.expand(6, 4), X[::2], torch.ones(10).unfold(0, 4, 1)
TABLE, PICKS, MASK, HALF = torch.ones(1000, 4), torch.tensor([1, 5, 3]), X > 0, X.half()
IMAGE, FILTER, QUERY, KEY = (
    torch.ones(s) for s in ((1, 2, 8, 8), (3, 2, 1, 1), (1, 4, 3, 8), (1, 2, 5, 8))
)
SPARSE, LSTM, STATE = X.to_sparse(), nn.LSTM(4, 8), (torch.ones(1, 8), torch.ones(1, 8))
#: The call, and the bytes that it reads and writes.
CASES = {
    "add": (lambda: X + Y, 96 + 96 + 96),
    "a number": (lambda: X * 2, 96 + 96),
    "the same tensor twice": (lambda: X * X, 96 + 96),
    "broadcast": (lambda: X + ROW, 96 + 16 + 96),
    "expanded": (lambda: X + EXPANDED, 96 + 16 + 96),
    "every other row": (STEPPED.neg, 48 + 48),
    "overlapping": (WINDOWS.neg, 40 + 112),
    "in place": (lambda: OUT.add_(Y), 96 + 96 + 96),
    "out": (lambda: torch.add(X, Y, out=OUT), 96 + 96 + 96),
    "promoted": (lambda: HALF + X, 48 + 96 + 96),
    "compared": (lambda: X > Y, 96 + 96 + 24),
    "where": (lambda: torch.where(MASK, X, Y), 24 + 96 + 96 + 96),
    "activation": (lambda: F.gelu(X), 96 + 96),
    "copy": (lambda: OUT.copy_(ROW), 16 + 96),
    "cast": (X.double, 96 + 192),
    "padding": (lambda: F.pad(X, (1, 1, 0, 2)), 96 + 8 * 6 * 4),
    "clone": (X.clone, 96 + 96),
    "zeros": (lambda: torch.zeros(6, 4), 96),
    "empty": (lambda: torch.empty(6, 4), 0),
    "view": (lambda: X.reshape(-1), 0),
    "needless cast": (lambda: X.to(torch.float32), 0),
    "reshape that copies": (lambda: TURNED.reshape(-1), 96 + 96),
    "dropout in evaluation": (lambda: F.dropout(X, training=False), 0),
    "dropout": (lambda: F.dropout(X), 96 + 96),
    "sum": (X.sum, 96 + 4),
    "sum of rows": (lambda: X.sum(-1), 96 + 24),
    "max with indices": (lambda: X.max(0), 96 + 16 + 32),
    "softmax": (lambda: X.softmax(1), 96 + 96),
    "layer norm": (lambda: F.layer_norm(X, (4,), ROW), 96 + 16 + 96),
    "linear": (lambda: F.linear(X, W), 96 + 80 + 120),
    "under autocast": (torch.autocast("cpu")(lambda: F.linear(X, W)), 96 + 80 + 60),
    "by a vector": (lambda: X @ ROW, 96 + 16 + 24),
    "strided convolution": (lambda: F.conv2d(IMAGE, FILTER, stride=2), 128 + 24 + 192),
    "pooling": (lambda: F.max_pool2d(IMAGE, 3, 2, ceil_mode=True), 512 + 128),
    "attention": (
        lambda: F.scaled_dot_product_attention(QUERY, KEY, KEY, enable_gqa=True),
        384 + 320 + 384,
    ),
    "embedding": (lambda: F.embedding(PICKS, TABLE), 24 + 48 + 48),
    "index_select": (lambda: TABLE.index_select(0, PICKS), 24 + 48 + 48),
    "cat": (lambda: torch.cat([X, W]), 2 * (96 + 80)),
    "foreach": (lambda: torch._foreach_add_([OUT], [Y]), 96 + 96 + 96),
    "indexing": (lambda: X[MASK], None),
    "sparse": (lambda: SPARSE * 2, None),
    "two views inside": (X.diff, None),
    "widened": (lambda: X.float_power(2), None),
    "no rule": (lambda: X.sort(), None),
    "a composite that fills its own result": (lambda: F.one_hot(PICKS, 6), None),
}


@pytest.mark.parametrize("case", CASES)
def test_bytes(case):
    work, expected = CASES[case]
    (record,) = run_once(work).to_records()
    assert record["bytes"] == expected


def test_bytes_are_per_run_and_cover_backward_and_recurrent_layers():
    weight = FILTER.clone().requires_grad_()

    def work():
        X + Y, X + Y, LSTM(X, STATE), F.conv2d(IMAGE, weight).sum().backward()

    moved = {row.op.removeprefix("aten::"): row.bytes for row in nbtime.operators(work).rows}
    weights = sum(parameter.nbytes for parameter in LSTM.parameters())
    assert (moved["add"], moved["lstm"]) == (2 * 288, 96 + weights + 4 * 32 + 192)
    assert moved["convolution_backward"] == 4 + 512 + 24
