"""--compiled on a small GPT-2's training step, with Inductor on the CPU.

The twin's wall time is read by the step itself, on a plain clock, so it includes nbtime's pauses.
"""

import contextlib
import statistics
from unittest import mock

import torch
from torch._dynamo.utils import counters

import nbtime
from nbtime import units
from nbtime.capture.compiled import owners
from nbtime.capture.tracing.statement import StatementTracer
from tests.benchmarks import faults, tools
from tests.benchmarks.tools import PERCENT, Figure, at_least, at_most, must_miss, one_thread

RUNS = 60


class Job:
    def __init__(self):
        from transformers import GPT2Config, GPT2LMHeadModel

        sizes = {"n_layer": 2, "n_embd": 128, "n_head": 4, "vocab_size": 2000, "n_positions": 128}
        model = GPT2LMHeadModel(
            GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False)
        )
        model.loss_type = "ForCausalLM"  # Looking for it logs a warning, which breaks the graph.
        self.model, self.ids = torch.compile(model), torch.randint(2000, (4, 128))
        self.optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step(self):
        self.optimizer.zero_grad()
        self.model(self.ids, labels=self.ids).loss.backward()
        self.optimizer.step()


def traced(job, runs):
    """The tree, the traced runs' wall time over the untraced ones', and each kernel's owners."""
    times, kernels, is_traced = {False: [], True: []}, [], [False]
    run, of_kernel = StatementTracer.run, owners.of_kernel

    def flagged_run(tracer, call):
        is_traced[0] = True
        try:
            return run(tracer, call)
        finally:
            is_traced[0] = False

    def logged(*args):
        kernels.append(of_kernel(*args))
        return kernels[-1]

    with (
        mock.patch.object(StatementTracer, "run", flagged_run),
        mock.patch.object(owners, "of_kernel", logged),
    ):
        tree = nbtime.profile(
            lambda: times[is_traced[0]].append(tools.seconds(job.step)), compiled=True, repeat=runs
        )
    pairs = zip(times[True][-runs:], times[False][-runs:], strict=True)
    return tree, statistics.median(twin / own for twin, own in pairs), kernels


def figures(job, fault=contextlib.nullcontext, runs=RUNS):
    with fault():
        tree, ratio, kernels = traced(job, runs)
    model = next(row for row in tree.rows if row.status == "compiled")
    shared = sum(row.total_s for row in tree.rows if row.kind == "shared")
    return tree, [
        at_most("the twin's step over the user's own", ratio, 1.05),
        at_least("the model's time with one owner", 1 - shared / model.total_s, 0.75, PERCENT),
        at_least(
            f"kernels with owners, of {len(kernels)}",
            statistics.fmean(map(bool, kernels)),
            1,
            PERCENT,
        ),
    ]


def compiled_step():
    """a small GPT-2's training step under --compiled"""
    with one_thread():
        job = Job()
        job.step()
        job.step()
        graphs = counters["stats"]["unique_graphs"]
        tree, sound = figures(job)
        job.step()
        recompiled = counters["stats"]["unique_graphs"] - graphs
        _, faulty = figures(job, lambda: faults.slow_and_confused_markers(0.2), runs=10)
    faults_named = ("0.2 ms for each marker", "the root in every kernel", "no owner for some")
    for figure, spoilt, fault in zip(sound, faulty, faults_named, strict=True):
        yield figure
        yield must_miss(fault, spoilt, figure)
    yield at_most("graphs that Dynamo compiled meanwhile or afterwards", recompiled, 0, str)
    yield at_most(
        "the tree's total, off the untraced", abs(tree.total_s / tree.untraced_s - 1), 0.05, PERCENT
    )
    yield Figure("the user's own step", units.seconds(tree.untraced_s))


ALL = [compiled_step]
