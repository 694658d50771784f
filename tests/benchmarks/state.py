"""What leaving no trace costs. Each case runs in a fresh process, which reads its own peak size."""

import contextlib
import functools
import gc
import json
import re
import resource
import statistics
import subprocess
import sys
from pathlib import Path

import torch
from torch import nn

import nbtime
from nbtime import units
from tests.benchmarks import faults
from tests.benchmarks.tools import PERCENT, Figure, at_least, at_most, must_miss, seconds

LAYERS, WIDTH = 120, 2048
TRAINED_LAYERS, CAP = 24, 1.2
VALUE_ELEMENTS = 50_000_000


def status_bytes(name):
    return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def peak_bytes():
    """Not `ru_maxrss`, which starts at the peak of the process that started this one."""
    return status_bytes("VmHWM")


def inference():
    model, x = (
        nn.Sequential(*[nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)]),
        torch.ones(1, WIDTH),
    )
    infer = torch.no_grad()(lambda: model(x))
    plain = min(seconds(lambda: [infer() for _ in range(3)]) for _ in range(3))
    before = peak_bytes()
    timed = seconds(lambda: nbtime.measure(infer, number=1, repeat=2))
    size = sum(weight.nbytes for weight in model.parameters())
    return {"growth": (peak_bytes() - before) / size, "added_s": timed - plain, "size": size}


def capped_training():
    """What the plain step needs is the growth of the address space, from before its model."""

    def job(layers):
        model = nn.Sequential(*[nn.Linear(WIDTH, WIDTH) for _ in range(layers)])
        optimizer, x = torch.optim.AdamW(model.parameters()), torch.ones(4, WIDTH)

        def step():
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

        return model, step

    nbtime.profile(job(1)[1], repeat=1)  # Imports and threads are no part of the step.
    gc.collect()
    base = status_bytes("VmSize")
    model, step = job(TRAINED_LAYERS)
    plain = min(seconds(step) for _ in range(3))
    needed, before = status_bytes("VmPeak") - base, [w.sum().item() for w in model.parameters()]
    resource.setrlimit(resource.RLIMIT_AS, (base + int(CAP * needed), resource.RLIM_INFINITY))
    tools = (
        nbtime.measure,
        nbtime.profile,
        lambda fn, **rest: nbtime.sweep({"a": fn, "b": fn}, **rest),
    )
    ran, waits = 0, []
    for tool in tools:
        with contextlib.suppress(RuntimeError, MemoryError):
            waits.append(seconds(functools.partial(tool, step, repeat=2, max_call=60)))
            ran += before == [w.sum().item() for w in model.parameters()]
    peak = (status_bytes("VmPeak") - base) / needed
    return {"ran": ran, "needed": needed, "peak": peak, "steps": (waits or [0])[0] / plain}


def values():
    a = torch.ones(VALUE_ELEMENTS)
    before = peak_bytes()
    nbtime.sweep({"mul": lambda: a * 2, "add": lambda: a + a}, number=1, repeat=1)
    return {"growth": (peak_bytes() - before) / a.nbytes}


def in_processes(case, fault="", count=1):
    command = [sys.executable, "-m", "tests.benchmarks.state", case.__name__, fault]
    runs = [json.loads(subprocess.check_output(command)) for _ in range(count)]
    return {name: statistics.median(run[name] for run in runs) for name in runs[0]}


def guarding():
    """three calls of a 2 GB model under nbtime against three plain ones, median of 3 processes"""
    sound, faulty = in_processes(inference, count=3), in_processes(inference, "copying_everything")
    yield Figure("the weights", units.size(sound["size"]))
    for what, name, limit, spell in (
        ("growth of the process, over the weights", "growth", 0.05, PERCENT),
        ("time added", "added_s", 1, units.seconds),
    ):
        yield (figure := at_most(what, sound[name], limit, spell))
        yield must_miss(
            "all weights copied at once", at_most(what, faulty[name], limit, spell), figure
        )


def memory_cap():
    """an AdamW step with its address space capped at 1.2 times what the plain step needs"""

    def figure(run):
        return at_least(
            "timing, tree and two variants that ran, of 3", run["ran"], 3, "{:.0f}".format
        )

    run = in_processes(capped_training)
    yield Figure("what the plain step needs", units.size(run["needed"]))
    yield (sound := figure(run))
    yield Figure("their peak, over that", f"{run['peak']:.3f}×")
    yield Figure("the wait for two samples, in plain steps", f"{run['steps']:.1f}")
    for fault in ("copying_everything", "dropped_tensors_kept"):
        yield must_miss(
            fault.replace("_", " "), figure(in_processes(capped_training, fault)), sound
        )


def comparing_values():
    """two variants that each give 200 MB; the live value counts too"""
    sound, faulty = (
        at_most("growth of the process, over one value", in_processes(values, fault)["growth"], 3)
        for fault in ("", "comparing_all_at_once")
    )
    yield sound
    yield must_miss("values compared in one piece", faulty, sound)


ALL = [guarding, memory_cap, comparing_values]

if __name__ == "__main__":
    case, fault = sys.argv[1:]
    with getattr(faults, fault, contextlib.nullcontext)():
        print(json.dumps(globals()[case]()))
