"""When variants are said to give the same value."""

import pytest
import torch

from nbtime.capture.benchmark.values import same_values

A, B = torch.linspace(1, 2, 16).view(4, 4), torch.linspace(3, 4, 16).view(4, 4)
MASK = torch.ones(4, 4, dtype=torch.bool).triu(1)


def difference(expected, actual):
    return same_values.difference(*map(same_values.contents, (expected, actual)))


@pytest.mark.parametrize(
    "expected, actual",
    [
        ({"a": A, "b": B}, {"b": B, "a": A}),
        ({"a": A, "b": B}, (A, B)),
        ((A, 0.5, float("nan")), (A, 0.5 + 6e-8, float("nan"))),
        (0.5, float(torch.tensor(0.5).nextafter(torch.tensor(1.0)))),
        (A.masked_fill(MASK, -1e9), (A + 1e-6).masked_fill(MASK, -1e9)),
    ],
)
def test_same(expected, actual):
    assert difference(expected, actual) is None


@pytest.mark.parametrize(
    "expected, actual, words",
    [
        ({"a": A, "b": B}, {"b": A, "a": B}, "differences up to 2"),
        ({"a": A, "loss": 0.5}, {"a": A, "loss": 5.0}, "['loss'] is 5.0 instead of 0.5"),
        ((A, "cat"), (A, "dog"), "[1] is 'dog' instead of 'cat'"),
        (A.masked_fill(MASK, -1e9), (A / 8).masked_fill(MASK, -1e9), "differences up to"),
    ],
)
def test_different(expected, actual, words):
    assert words in difference(expected, actual)
