"""A small model, and the allocation log of one call."""

from torch import nn

import nbtime


def mlp(width=64):
    return nn.Sequential(nn.Linear(16, width, bias=False), nn.GELU(), nn.Linear(width, 16, False))


def log_of(function, **options):
    return nbtime.measure(function, memory=True, number=1, repeat=1, **options).allocations
