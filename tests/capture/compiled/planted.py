"""Modules whose costs survive Inductor: each is a custom operator, which needs no C++ compiler."""

import torch
from torch import nn

from tests import zoo


@torch.library.custom_op("nbtime_tests::spin", mutates_args=())
def spin(x: torch.Tensor, forward_ms: int, backward_ms: int) -> torch.Tensor:
    zoo.cost(forward_ms)
    return x.clone()


@spin.register_fake
def _(x, forward_ms, backward_ms):
    return torch.empty_like(x)


spin.register_autograd(
    lambda ctx, grad: (spin(grad, ctx.backward_ms, 0), None, None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "backward_ms", inputs[2]),
)


class Spin(nn.Module):
    def __init__(self, forward_ms, backward_ms):
        super().__init__()
        self.forward_ms, self.backward_ms = forward_ms, backward_ms

    def forward(self, x):
        return spin(x, self.forward_ms, self.backward_ms)


class Block(nn.Module):
    #: Self times, forward and backward.
    PLANTED = {"": (1, 2), "first": (3, 4), "parts.a-b": (5, 6)}

    def __init__(self):
        super().__init__()
        self.first, self.parts = Spin(3, 4), nn.ModuleDict({"a-b": Spin(5, 6)})
        self.unused = Spin(9, 9)

    def forward(self, x):
        return spin(self.parts["a-b"](self.first(x)), 1, 2)


def self_times(tree):
    """Forward and backward milliseconds of the rows that have any, by name."""
    found = {
        name: (row["forward_self_s"] or 0, row["backward_self_s"] or 0)
        for name, row in zoo.named_rows(tree).items()
    }
    return {name: times for name, times in found.items() if any(times)}


def block_at(name, forward=1, backward=1):
    return {
        f"{name}.{path}".rstrip("."): (forward * times[0], backward * times[1])
        for path, times in Block.PLANTED.items()
    }
