"""What runs in each fresh process of the tuning benchmarks. Only `tune` loads nbtime."""

import contextlib
import importlib
import io
import itertools
import statistics
import sys
import time
from multiprocessing.connection import Connection
from unittest import mock

import torch

from tests.benchmarks.tuning_workloads import BY_HAND, REUSE_MEMORY

#: Each combination is timed for so many seconds, and at least so many calls.
TRY_S, TRY_CALLS = 1.0, 3
THREADS = torch.get_num_threads()
variables = {}


def load(*sources):
    torch.set_num_threads(THREADS)
    variables.clear()
    variables["__name__"] = "__main__"
    for source in sources:
        exec(source, variables)


def seconds_per_call(at_least_s, at_least_calls=1):
    step, times = variables["step"], []
    while len(times) < at_least_calls or sum(times) < at_least_s:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.fmean(times)


def losses(steps):
    found, backward = [], torch.Tensor.backward

    def recording(loss, *args, **kwargs):
        found.append(loss.item())
        backward(loss, *args, **kwargs)

    with mock.patch.object(torch.Tensor, "backward", recording):
        while len(found) < steps:
            variables["step"]()
    return found[:steps]


def _state():
    model, file = variables["model"], io.BytesIO()
    saved = [variables[name].state_dict() for name in ("model", "optimizer") if name in variables]
    torch.save([saved, [p.grad for p in model.parameters()], torch.get_rng_state()], file)
    holders = [*model.modules(), *(variables[n] for n in ["loader"] if n in variables)]
    holders += [
        getattr(model, name) for name in ("config", "generation_config") if hasattr(model, name)
    ]
    attributes = [{name: id(value) for name, value in vars(one).items()} for one in holders]
    return file.getvalue(), attributes, torch.get_num_threads(), torch.is_autocast_enabled("cpu")


def tune(fault=None, **options):
    """The speed-up, the code, the kept changes, the seconds taken and whether the state is back."""
    import nbtime

    faults = fault and importlib.import_module("tests.benchmarks.faults")
    before, start = _state(), time.perf_counter()
    with getattr(faults, fault)() if fault else contextlib.nullcontext():
        tuning = eval(
            "tune(step, **options)", {**variables, "tune": nbtime.tune, "options": options}
        )
    seconds = time.perf_counter() - start
    return tuning.speedup, tuning.code, tuning.kept, seconds, _state() == before


def try_all(cell, changes):
    """Each combination's time per call, fastest first, and the seconds that trying them took."""
    found, spent = [], 0.0
    load(cell, REUSE_MEMORY)
    for count in range(len(changes) + 1):
        for combination in itertools.combinations(changes, count):
            torch.compiler.reset()
            load(cell)
            start = time.perf_counter()
            with contextlib.suppress(Exception):
                for name in combination:
                    exec(BY_HAND[name], variables)
                seconds_per_call(0, 2)
                found.append((seconds_per_call(TRY_S, TRY_CALLS), combination))
            spent += time.perf_counter() - start
    return [combination for _, combination in sorted(found)], spent


def error_of(cell, combination):
    """The relative error of the first output and gradients, without dropout or compiling."""
    computed = []
    for names in ((), combination):
        load(cell, *(BY_HAND[name] for name in names if name in ("autocast", "int8")))
        model = variables["model"]
        for module in model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
        output = torch.as_tensor(variables["step"]()).detach().double()
        gradients = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
        computed.append([output, *([torch.cat(gradients)] if gradients else [])])
    return max(float((b - a).norm() / a.norm()) for a, b in zip(*computed, strict=True))


if __name__ == "__main__":
    connection = Connection(int(sys.argv[1]))
    with contextlib.suppress(EOFError):
        while True:
            name, args, kwargs = connection.recv()
            connection.send(globals()[name](*args, **kwargs))
