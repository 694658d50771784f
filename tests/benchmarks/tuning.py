"""Tuning: whether the pasted code is as fast as reported, near the best there is, and harmless."""

import contextlib
import functools
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile

from tests.benchmarks.tools import PERCENT, Figure, at_least, at_most, must_miss, ratios_to_first
from tests.benchmarks.tuning_workloads import BY_HAND, NOTHING_TO_GAIN, REUSE_MEMORY, WORKLOADS

ROUNDS, SAMPLE_S = 9, 0.25
#: So many of the fastest combinations are timed again, since one try of each is noisy.
FINALISTS = 2
STEPS, TOLERANCE, TRIALS = 50, 0.02, 20


@contextlib.contextmanager
def fresh_process(cache, *sources):
    """Yields a function that calls one of `tuning_process`'s. `cache` is the compiler's."""
    ours, theirs = multiprocessing.Pipe()
    command = [sys.executable, "-m", "tests.benchmarks.tuning_process", str(theirs.fileno())]
    environment = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": cache}

    def call(name, *args, **kwargs):
        ours.send((name, args, kwargs))
        return ours.recv()

    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(command, pass_fds=[theirs.fileno()], env=environment, stderr=errors),
        ours,
    ):
        theirs.close()
        try:
            call("load", *sources)
            yield call
        except EOFError:
            errors.seek(0)
            raise RuntimeError(errors.read()[-3000:]) from None


def _speedups(processes):
    """Each process's speed-up over the first, by a plain clock, in samples that take turns."""
    timers = {
        name: functools.partial(call, "seconds_per_call", SAMPLE_S)
        for name, call in processes.items()
    }
    return {name: 1 / ratio for name, ratio in ratios_to_first(timers, ROUNDS).items()}


def _curve_gap(plain, other):
    gap = max(abs(a - b) for a, b in zip(plain, other, strict=True)) / statistics.fmean(plain)
    return at_most(f"  largest gap between the loss curves, {STEPS} steps", gap, TOLERANCE, PERCENT)


def _promise(reported, measured):
    what = f"  pasted code: {measured:.2f}×, reported as {reported:.2f}×"
    return at_most(what, abs(measured / reported - 1), 0.15, PERCENT)


def _nearness(measured, best):
    return at_least(f"  share of the best combination's {best:.2f}×", measured / best, 0.9, PERCENT)


def _restored(is_restored):
    return Figure(
        "  state afterwards", "the same" if is_restored else "changed", "the same", is_restored
    )


def _check(name, workload, has_faults):
    cell = workload.cell
    with contextlib.ExitStack() as stack:
        ours, theirs = (stack.enter_context(tempfile.TemporaryDirectory()) for _ in range(2))
        with fresh_process(ours, cell) as call:
            reported, code, kept, tuning_s, is_restored = call("tune")
        with fresh_process(theirs) as call:
            ranked, trying_s = call("try_all", cell, workload.changes)
            allowed = (one for one in ranked if call("error_of", cell, one) <= TOLERANCE)
            finalists = [next(allowed) for _ in range(FINALISTS)]
        sources = {"plain": (ours,), "pasted": (ours, code), "plain again": (ours,)}
        sources |= {one: (theirs, REUSE_MEMORY, *map(BY_HAND.get, one)) for one in finalists}
        if has_faults:
            with fresh_process(ours, cell) as call:
                faulty = call("tune", "edit_and_state_lost", skip="compile")
            sources["faulty"] = (ours, faulty[1])
            sources["no reuse"] = (ours, code.replace('== "glibc"', "is None"))
        processes = {
            key: stack.enter_context(fresh_process(cache, cell, *more))
            for key, (cache, *more) in sources.items()
        }
        curves = [processes[key]("losses", STEPS) for key in ("plain", "pasted") if workload.trains]
        speedups = _speedups(processes)
        best = max(finalists, key=speedups.get)
        yield Figure(
            f"{name}: kept {kept}; the best is {list(best)}",
            "",
        )
        yield (promise := _promise(reported, speedups["pasted"]))
        yield Figure("    a second process with the plain code", f"{speedups['plain again']:.2f}×")
        yield (nearness := _nearness(speedups["pasted"], speedups[best]))
        what = f"  {tuning_s:.0f} s, over {trying_s:.0f} s for all {len(ranked)} combinations"
        yield at_most(what, tuning_s / trying_s, 0.25, PERCENT)
        yield (restored := _restored(is_restored))
        if curves:
            yield (gap := _curve_gap(*curves))
        if has_faults:
            fault = "an edit missing from the code"
            yield must_miss(f"{fault} (pasted)", _promise(faulty[0], speedups["faulty"]), promise)
            yield must_miss(
                f"{fault} (best)", _nearness(speedups["faulty"], speedups[best]), nearness
            )
            no_reuse = _promise(reported, speedups["no reuse"])
            yield must_miss("malloc's settings missing from the code", no_reuse, promise)
            yield must_miss("no restoring", _restored(faulty[4]), restored)
            with fresh_process(ours, cell, "optimizer.param_groups[0]['lr'] *= 2") as call:
                yield must_miss(
                    "twice the learning rate", _curve_gap(curves[0], call("losses", STEPS)), gap
                )


def _benchmark(name):
    def benchmark():
        yield from _check(name, WORKLOADS[name], has_faults=name == "CNN training")

    benchmark.__name__ = f"tuning_{name.lower().replace(' ', '_')}"
    benchmark.__doc__ = "nbtime.tune, against its own report and against trying every combination"
    return benchmark


def tuning_with_nothing_to_gain():
    """How often a change is kept in code that none can speed up."""

    def trials(call, fault=None):
        for number in range(TRIALS):
            call("load", NOTHING_TO_GAIN[number % len(NOTHING_TO_GAIN)])
            yield call("tune", fault)[2]

    def figure(kept):
        what = f"trials of {len(kept)} that kept something {[one for one in kept if one]}"
        return at_most(what, sum(map(bool, kept)), 1, str)

    with tempfile.TemporaryDirectory() as cache, fresh_process(cache) as call:
        yield (sound := figure(list(trials(call))))
        kept = []
        for one in trials(call, "kept_after_one_round"):
            kept.append(one)
            if not figure(kept).is_met:
                break
        yield must_miss(f"one round deciding, in {len(kept)} trials", figure(kept), sound)


ALL = [*map(_benchmark, WORKLOADS), tuning_with_nothing_to_gain]
