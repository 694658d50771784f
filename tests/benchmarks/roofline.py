"""Whether work that is known to be at a ceiling is reported there."""

import time
from unittest import mock

import torch

import nbtime
from nbtime import units
from nbtime.capture.core import devices, session
from nbtime.capture.profilers.operators import ceilings
from tests.benchmarks.tools import Figure, at_most, must_miss, one_thread, seconds

TOLERANCE = 1.25


def afresh():
    """Ceilings are kept for each clock."""
    return mock.patch.object(session, "clock", lambda: time.perf_counter())


def distance(what, work):
    """The factor between an operator's rate and its ceiling, either way."""
    with afresh():
        efficiency = nbtime.operators(work).rows[0].efficiency
    return at_most(what, max(efficiency, 1 / efficiency), TOLERANCE)


def roofline():
    """a large product and a large negation, against the ceilings of one thread"""
    left, right = torch.randn(1500, 1200), torch.randn(1200, 1400)
    source, target = torch.ones(2, devices.cache_bytes(torch.device("cpu")))
    small = torch.ones(8, 8)

    def product():
        return left @ right

    def negation():
        return torch.neg(source, out=target)

    with one_thread():
        yield (sound := distance("the product, from the compute ceiling", product))
        with mock.patch.multiple(ceilings, FIRST_SIDE=16, LARGEST_SIDE_ON_CPU=16):
            yield must_miss("a ceiling from a small product", distance("", product), sound)
        yield (sound := distance("the negation, from the memory ceiling", negation))
        with mock.patch.object(ceilings, "MAX_COPY_BYTES", 2**18):
            yield must_miss("a ceiling from a copy in the cache", distance("", negation), sound)
        with afresh():
            first, later = (seconds(lambda: nbtime.operators(lambda: small @ small)) for _ in "12")
        yield Figure("measuring both ceilings", units.seconds(first - later))


ALL = [roofline]
