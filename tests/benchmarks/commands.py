"""The command line and tail latencies: verdicts on revisions, the cost of `run`, and `--fit`."""

import contextlib
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock

import numpy
import torch

import nbtime
from nbtime.capture.benchmark import timings
from tests.benchmarks import tools
from tests.benchmarks.tools import PERCENT, Figure, at_least, at_most, must_miss
from tests.cli.projects import BENCH, Project, environment
from tests.zoo import cost

TRIALS = 40
#: Twenty matrix products in five layers. The slower revision has three more in one of them.
MODEL = """
import torch

class Products(torch.nn.Module):
    def __init__(self, count):
        super().__init__()
        self.count, self.weight = count, torch.nn.Parameter(torch.randn(256, 256), False)

    def forward(self, x):
        for _ in range(self.count):
            y = x @ self.weight
        return y / 16

def build():
    return torch.nn.Sequential(*map(Products, [4, 4, {third}, 4, 4]))
"""


def command(*arguments, fault=""):
    start = f"{fault}\nimport sys; from nbtime.cli.main import main; sys.exit(main())"
    return [sys.executable, "-c", start, *map(str, arguments)]


@contextlib.contextmanager
def busy_neighbours():
    """As many busy processes as cores, each of which runs and rests for 0.1 to 2 s at a time."""
    done = threading.Event()

    def come_and_go(seed):
        pause = random.Random(seed)
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
            while not done.wait(pause.uniform(0.1, 2)):
                process.send_signal(signal.SIGSTOP)
                done.wait(pause.uniform(0.1, 2))
                process.send_signal(signal.SIGCONT)
            process.kill()

    threads = [threading.Thread(target=come_and_go, args=[n]) for n in range(os.cpu_count())]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        done.set()
        for thread in threads:
            thread.join()


def _compare(project, third, trials, fault=""):
    """Each trial's exit status, headline and seconds."""
    project.write({project.model: MODEL.format(third=third)})
    for _ in range(trials):
        start = time.perf_counter()
        words = command("compare", "main", "bench.py:setup", fault=fault)
        done = subprocess.run(
            words, cwd=project.folder, env=environment(), capture_output=True, text=True
        )
        yield done.returncode, done.stdout.partition("\n")[0], time.perf_counter() - start


def _caught(trials):
    count = sum(status == 1 and line.endswith("mostly in model.2.") for status, line, _ in trials)
    what = f"15% more work: status 1 and only the right module, of {len(trials)}"
    return at_least(what, count, len(trials) - 2, str)


def revisions():
    """`nbtime compare` with a margin of 5%, beside busy processes that come and go."""
    with tempfile.TemporaryDirectory() as folder, busy_neighbours():
        project = Project(Path(folder))
        bench = BENCH.replace("randn(3)", "randn(64, 256)")
        project.write({project.model: MODEL.format(third=4), "bench.py": bench})
        project.commit()
        same = list(_compare(project, 4, TRIALS))
        statuses = [status for status, _, _ in same]
        yield at_most(f"identical revisions: status 1, of {TRIALS}", statuses.count(1), 1, str)
        yield at_least(f"identical revisions: status 0, of {TRIALS}", statuses.count(0), 36, str)
        slower = list(_compare(project, 7, TRIALS))
        yield (caught := _caught(slower))
        seconds = [took for _, _, took in same + slower]
        yield Figure("seconds to a verdict, median", f"{statistics.median(seconds):.0f}")
        yield at_most("seconds to a verdict, longest", max(seconds), 60, "{:.0f}".format)
        fault = (
            "from nbtime.cli.revisions.checkouts import Repository as R\n"
            "R.export = lambda self, commit, folder: self.copy_working_tree(folder)"
        )
        yield must_miss(
            "the same code on both sides", _caught(list(_compare(project, 7, 3, fault))), caught
        )


#: It takes a step whenever it is told to, and answers with the time and its resident memory.
GPT2_SCRIPT = """
import sys, time, torch
from transformers import GPT2Config, GPT2LMHeadModel
layers, width, vocabulary, batch, length = map(int, sys.argv[1:])
config = GPT2Config(n_layer=layers, n_embd=width, n_head=4, vocab_size=vocabulary,
                    bos_token_id=0, eos_token_id=0)
model = GPT2LMHeadModel(config)
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
for line in sys.stdin:
    start = time.perf_counter()
    for _ in range(int(line)):
        ids = torch.randint(vocabulary, (batch, length))
        model(ids, labels=ids).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    print(time.perf_counter() - start, open("/proc/self/statm").read().split()[1], flush=True)
"""
_SLOW_SWITCHES = """
import time
from nbtime.capture.tracing.thread_clock import ThreadClock
switch = ThreadClock.switch
ThreadClock.switch = ThreadClock.switch_in_pass = lambda *args: time.sleep(1e-4) or switch(*args)
"""
_ALL_STEPS_KEPT = "from nbtime.capture.tracing.steps import step_log; step_log.FIRST_KEPT = 10**9"


@contextlib.contextmanager
def _training(launch, sizes, **variables):
    """Yields a function that makes so many steps, and returns the seconds and the bytes in use."""
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder) / "train.py").write_text(GPT2_SCRIPT)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        words = [*launch, str(script), *map(str, sizes)]
        with subprocess.Popen(words, env=environment(**variables), text=True, **pipes) as process:

            def steps(count):
                print(count, file=process.stdin, flush=True)
                seconds, pages = process.stdout.readline().split()
                return float(seconds), int(pages) * os.sysconf("SC_PAGE_SIZE")

            yield steps


def run_overhead():
    """A GPT-2 training script's steps under `nbtime run`, in turns with the plain script's."""
    launches = {"plain": [sys.executable], "run": command("run")}
    launches["faulty"] = command("run", fault=_SLOW_SWITCHES)
    for name, sizes in [
        ("6 layers of width 256, 4×128 tokens", (6, 256, 8000, 4, 128)),
        ("6 layers of width 128, 4×64 tokens", (6, 128, 2000, 4, 64)),
    ]:
        with contextlib.ExitStack() as stack:
            scripts = {k: stack.enter_context(_training(v, sizes)) for k, v in launches.items()}
            timers = {key: lambda steps=steps: steps(2)[0] for key, steps in scripts.items()}
            ratios = tools.ratios_to_first(timers, 21)
        yield (sound := at_most(name, ratios["run"], 1.1))
    yield must_miss("a slow switch", at_most(name, ratios["faulty"], 1.1), sound)


def run_memory():
    """The memory of `nbtime run` on a one-layer GPT-2, from step 20,000 to step 100,000."""

    def growth(total, fault=""):
        with _training(command("run", fault=fault), (1, 8, 16, 1, 2), OMP_NUM_THREADS="1") as steps:
            before = steps(total // 5)[1]
            grown = steps(total - total // 5)[1] - before
        return at_most(f"growth over {total:,} steps", grown / 2**20, 4, "{:.1f} MiB".format)

    yield (sound := growth(100_000))
    yield must_miss("every step kept, over 20,000", growth(20_000, _ALL_STEPS_KEPT), sound)


def _p95(call, calls):
    return numpy.percentile([tools.seconds(call) for _ in range(calls)], 95)


def tails():
    """The p95 of busy waits of which one in ten is twice as long, against a plain clock's."""

    def error(ms):
        lengths = random.Random(0)

        def call():
            cost(ms * (1 + (lengths.random() < 0.1)))

        return abs(nbtime.measure(call).p95 / _p95(call, 2000) - 1)

    def figure():
        return at_most(
            "worst error, for calls of 20 µs to 1 ms",
            max(map(error, (0.02, 0.1, 1))),
            0.05,
            PERCENT,
        )

    yield (sound := figure())
    with mock.patch.object(timings.BlockSampler, "single_calls", lambda sampler: sampler.samples):
        yield must_miss("the means of blocks", figure(), sound)


def fit_latency():
    """`--fit 50ms` against a bisection by hand, with 100 calls at each size."""
    mlp = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(6))).requires_grad_(
        False
    )
    encoder = (
        torch.nn.TransformerEncoderLayer(256, 4, batch_first=True).eval().requires_grad_(False)
    )
    lengths = random.Random(0)

    def with_a_tail(x):
        cost(len(x) / 4 * (1 + (lengths.random() < 0.15)))

    def by_hand(call, shape):
        low, high = 0, 512
        while high - low > 1:
            middle = (low + high) // 2
            x = torch.randn(middle, *shape)
            is_hopeless = min(tools.seconds(lambda x=x: call(x)) for _ in range(2)) > 0.05
            fits = not is_hopeless and _p95(lambda x=x: call(x), 100) <= 0.05
            low, high = (middle, high) if fits else (low, middle)
        return low

    def figure(name, call, shape, expected):
        sweep = nbtime.sweep(
            call, setup=lambda n: torch.randn(n, *shape), axes={"n": [1, 2, 4]}, fit="50ms"
        )
        [found] = [one.value for one in sweep.findings if one.kind == "fit"]
        return at_most(
            f"{name}: {found}, and {expected} by hand", abs(found / expected - 1), 0.1, PERCENT
        )

    for case in [
        ("MLP", mlp, [2048]),
        ("encoder layer", encoder, [64, 256]),
        ("busy wait with a tail", with_a_tail, [1]),
    ]:
        with tools.one_thread():
            expected = by_hand(*case[1:])
            yield (sound := figure(*case, expected))
    with mock.patch.object(timings, "percentile", lambda calls, _: statistics.median(calls or [0])):
        yield must_miss("the median in place of the p95", figure(*case, expected), sound)


ALL = [revisions, run_overhead, run_memory, tails, fit_latency]
