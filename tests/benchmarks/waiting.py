"""How long a tree keeps the user waiting, and what a large model costs beside an earlier commit."""

import contextlib
import json
import statistics
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import torch
from IPython.core.interactiveshell import InteractiveShell

from nbtime.capture.benchmark import trees
from nbtime.capture.benchmark.sampling import run_rounds
from tests.benchmarks import tools
from tests.benchmarks.tools import Figure, at_most, must_miss, ratios_to_first, seconds
from tests.shell import Notebook, Publisher

ROOT = Path(__file__).parents[2]
EARLIER = "f5683c0"
GENERATION = """
from transformers import AutoModelForCausalLM
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
prompt = torch.arange(16)[None]
def generate():
    return model.generate(prompt, max_new_tokens=40, min_new_tokens=40, pad_token_id=0)
"""


def long_call():
    """%modeltree on 40 tokens from distilgpt2, beside torch.profiler with its table"""
    shown, publish = [], Publisher.publish

    def stamped(publisher, data, *args, **kwargs):
        if "lm_head" in data.get("text/html", ""):
            shown.append(tools.clock())
        publish(publisher, data, *args, **kwargs)

    InteractiveShell.clear_instance()  # An earlier benchmark's shell would take the outputs.
    with Notebook() as notebook, mock.patch.object(Publisher, "publish", stamped):
        notebook.run(GENERATION)
        generate, firsts = notebook.names["generate"], []

        def profiler():
            with torch.profiler.profile() as profile:
                generate()
            profile.key_averages().table()

        def tree():
            shown.clear()
            start = tools.clock()
            notebook.run("%modeltree generate()")
            firsts.append(shown[0] - start)
            return tools.clock() - start

        calls = []
        timers = {"profiler": lambda: seconds(profiler), "tree": tree}
        ratios = ratios_to_first(
            timers | {"call": lambda: calls.append(seconds(generate)) or calls[-1]}, 5
        )
        call_s = statistics.median(calls)
        yield Figure(
            "a plain call / the profiler, in calls", f"{call_s:.2f} s / {1 / ratios['call']:.2f}"
        )
        yield (whole := at_most("the whole tree, over the profiler", ratios["tree"], 1))
        what = "the first tree on screen, in calls"
        yield (first := at_most(what, statistics.median(firsts) / call_s, 2, "{:.2f}".format))
        with (
            mock.patch.object(run_rounds, "is_long", lambda point: False),
            mock.patch.object(trees, "is_long", lambda point: False),
        ):
            faulty = tree() / call_s
        fault = "long calls treated as short ones"
        yield must_miss(f"{fault} (whole)", at_most("", faulty * ratios["call"], 1), whole)
        yield must_miss(f"{fault} (first)", at_most("", firsts[-1] / call_s, 2), first)


#: Prints the seconds, and the bytes by which the process's peak grew.
LARGE_MODEL = """
import functools, json, sys, time, torch, nbtime
from torch import nn
def peak():
    return 1024 * next(int(l.split()[1]) for l in open("/proc/self/status") if "VmHWM" in l)
def tree(model, **options):
    found = nbtime.profile(lambda: model(x), **options)
    found._repr_html_(), repr(found)
def calls_alone(model):
    for _ in range(8):
        model(x)
def least(model):
    times, now = {}, time.perf_counter
    def timed(name, forward, x):
        start = now()
        y = forward(x)
        times.setdefault(name, []).append(now() - start)
        return y
    copies = [(weight, weight.detach().clone()) for weight in model.parameters()]
    model(x), model(x)
    for name, module in model.named_modules():
        module.forward = functools.partial(timed, name, module.forward)
    for _ in range(6):
        model(x)
    for module in model.modules():
        del module.forward
    assert all(torch.equal(*pair) for pair in copies)
    return [f"{name} {sum(spent) / len(spent):.3g}" for name, spent in times.items()]
def whole_pass(model, **options):
    from nbtime.capture.profilers.kineto import long_passes
    long_passes.PART_NODES = 10**9
    tree(model, **options)
def profiler(model, backward):
    with torch.profiler.profile(record_shapes=True):
        y = model(x)
        backward and y.sum().backward()
x, options = torch.ones(1, 4), json.loads(sys.argv[2])
model = nn.Sequential(*(nn.Sequential(*(nn.Linear(4, 4) for _ in range(99))) for _ in range(100)))
measure = globals()[sys.argv[1]]
measure(nn.Linear(4, 4), **options)
model(x)
before, start = peak(), time.perf_counter()
measure(model, **options)
print(json.dumps([time.perf_counter() - start, peak() - before]))
"""


def _large_model(folder, tool="tree", **options):
    command = [sys.executable, "-c", LARGE_MODEL, tool, json.dumps(options)]
    return json.loads(subprocess.check_output(command, cwd=folder, stderr=subprocess.DEVNULL))


@contextlib.contextmanager
def _earlier_commit():
    with tempfile.TemporaryDirectory() as folder:
        archive = f"{folder}/nbtime.tar"
        subprocess.run(["git", "archive", "-o", archive, EARLIER, "nbtime"], cwd=ROOT, check=True)
        with tarfile.open(archive) as files:
            files.extractall(folder, filter="data")
        yield folder


def large_model():
    """10,000 modules in fresh processes, over the same with commit f5683c0"""
    with _earlier_commit() as earlier:
        pairs = [[_large_model(folder)[0] for folder in (earlier, ROOT)] for _ in range(3)]
        then, now = map(statistics.median, zip(*pairs, strict=True))
        yield at_most(f"traced and drawn: {now:.2f} s over {then:.2f} s", now / then, 1 / 3)
        floor = _large_model(ROOT, "calls_alone")[0]
        yield Figure("    the same 8 calls of the model without nbtime", f"{floor / then:.3f}×")
        floor = _large_model(ROOT, "least")[0]
        what = (
            "    6 of them with wrappers that read the clock, and the weights copied and compared"
        )
        yield Figure(what, f"{floor / then:.3f}×")
        for backward in (False, True):
            then, now = (
                _large_model(one, ops=True, backward=backward)[1] for one in (earlier, ROOT)
            )
            flags = "--ops --backward" if backward else "--ops"
            what = f"memory added by {flags}: {now / 2**20:.0f} over {then / 2**20:.0f} MiB"
            yield (figure := at_most(what, now / then, 1 / 4))
            floor = _large_model(ROOT, "profiler", backward=backward)[1]
            yield Figure(
                "    torch.profiler with shapes, before parsing", f"{floor / 2**20:.0f} MiB"
            )
        faulty = _large_model(ROOT, "whole_pass", ops=True, backward=True)[1]
        yield must_miss("the pass recorded in one piece", at_most("", faulty / then, 1 / 4), figure)


ALL = [long_call, large_model]
