"""Notes that follow from what a result stores, and so can be worked out for a loaded file too."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean, median
from typing import Any

from nbtime import units
from nbtime.analysis import folding
from nbtime.analysis.folding import Sharing
from nbtime.notes import Code, Note, code_of, leading_first
from nbtime.results.base import Result
from nbtime.results.comparability import BUSY
from nbtime.results.timing import Timing
from nbtime.results.tree import ModuleTree
from nbtime.stats.summary import TAIL_FACTOR, TAIL_SHARE, drift, heavy_tail, summarize

#: Samples are noisy when their middle half spans more than this share of the median.
NOISY = 0.2
#: Code is launch-bound when the host is busy for more than this share of its time.
LAUNCH_BOUND = 0.9
#: Shorter calls are mostly the wait for the device, which its own clock leaves out.
SHORT_CALL_S = 100e-6
#: Tracing is heavy when it adds more than this share, beyond the spread of so many runs.
HEAVY_TRACING, RUNS_TO_JUDGE_TRACING = 0.15, 5


def _cause(result: Result) -> str:
    """A sentence on why the samples may differ."""
    waited = result.environment.get("cpu_wait")
    if not units.is_number(waited):
        return "The machine may have been busy, or the calls differ."
    if waited > BUSY:
        return (
            f"The machine was busy: the code waited for a CPU {units.percent(waited)} of the time."
        )
    return "The machine was not busy: either the calls differ, or its speed varies."


def _unsteady(samples: Sequence[float], cause: str) -> Iterator[Note]:
    if len(samples) < 4:
        return
    summary = summarize(samples)
    if (change := drift(samples)) is not None:
        direction = "slower" if change > 1 else "faster"
        yield Note(
            Code.DRIFTING,
            f"Drifting: calls became {direction} while they were timed. The last third took "
            f"{units.ratio(change)} the time of the first.",
        )
    elif summary.iqr and summary.iqr > NOISY * summary.median > 0:
        yield Note(
            Code.NOISY,
            f"Noisy: the typical range is {units.percent(summary.iqr / summary.median)} of the "
            f"median. {cause}",
        )


def unsteady_calls(timing: Timing) -> Iterator[Note]:
    """Noise goes without saying after the note on slow samples, which gives the same cause."""
    has_tail = any(note.code is Code.HEAVY_TAIL for note in slow_calls(timing))
    for note in _unsteady(timing.samples, _cause(timing)):
        if not (has_tail and note.code is Code.NOISY):
            yield note


def unsteady_runs(tree: ModuleTree) -> Iterator[Note]:
    if not tree.environment.get("sustained"):  # Then the runs are known to differ.
        yield from _unsteady(tree.traced_samples, _cause(tree))


def slow_calls(timing: Timing) -> Iterator[Note]:
    slow = heavy_tail(timing.samples)
    if len(slow) < 2:
        return
    mean = f"the mean is {units.seconds(timing.mean)}"
    gaps = {later - earlier for earlier, later in itertools.pairwise(slow)}
    if len(slow) > 2 and len(gaps) == 1 and (gap := gaps.pop()) > 1 and timing.number == 1:
        yield Note(
            Code.PERIODIC,
            f"One call in every {gap} is far slower, which the median leaves out: {mean}. "
            f"Use -n {gap} (number={gap}) to put one slow call in each sample.",
        )
    elif Code.PERIODIC not in map(code_of, timing.notes):
        yield Note(
            Code.HEAVY_TAIL,
            f"Noisy: {len(slow):,} of {len(timing.samples):,} samples took over {TAIL_FACTOR} "
            f"times the median, and {mean}. {_cause(timing)}",
        )


def slow_runs(tree: ModuleTree) -> Iterator[Note]:
    totals = tree.traced_samples
    slow, left_out = heavy_tail(totals), len(totals) - tree.runs
    if len(slow) > 1 and left_out >= len(slow) and fmean(totals) > tree.total_s / (1 - TAIL_SHARE):
        yield Note(
            Code.HEAVY_TAIL,
            f"{len(slow):,} of {len(totals):,} runs took over {TAIL_FACTOR} times the "
            "median, and were left out as outliers. With them the mean is "
            f"{units.seconds(fmean(totals))}.",
        )


def busy_host(timing: Timing) -> Iterator[Note]:
    wall, device = timing.median, timing.device_time
    if timing.activity:  # Kernel records tell more.
        return
    if timing.host_samples and median(timing.host_samples) > LAUNCH_BOUND * wall:
        yield Note(
            Code.LAUNCH_BOUND,
            "The CPU was busy for nearly the whole call, launching kernels or waiting for them. "
            "The time on the device therefore includes idle gaps.",
        )
    elif timing.host_samples and device is not None and device < wall / 2 and wall > SHORT_CALL_S:
        yield Note(
            Code.OTHER_STREAM,
            "The device's time covers the current stream, but most of this work ran on others.",
        )


def launch_bound_models(tree: ModuleTree) -> Iterator[Note]:
    models = [row for row in tree.rows if row.kind == "module" and row.parent is None]
    host = folding.add(row.host_s for row in models)
    device = folding.add(row.total_s for row in models)
    if not tree.activity and host and device and host > LAUNCH_BOUND * device:
        yield Note(
            Code.LAUNCH_BOUND,
            f"The CPU took {units.seconds(host)} to launch (or wait for) {units.seconds(device)} "
            "of work on the device, so these times mostly measure the CPU. Add --ops (ops=True) "
            "to see the kernels' own times.",
        )


def fused_layers(tree: ModuleTree) -> Iterator[Note]:
    sharing = Sharing(tree)
    fused = (row for row in tree.rows if row.status == "fused" and not sharing.seconds([row.key]))
    parents = {row.parent_key for row in fused}
    if layers := [row.name for row in tree.rows if row.key in parents and row.status != "fused"]:
        yield Note(
            Code.FUSED,
            f"{units.listing(layers)} ran as one fused operator, as TransformerEncoderLayer does "
            "in eval mode without gradients, so its submodules have no times of their own.",
        )


def opaque_rows(tree: ModuleTree) -> Iterator[Note]:
    compiled = [row.name for row in tree.rows if row.status == "compiled" and row.calls != 0]
    if compiled and tree.graph_breaks is None:
        yield Note(
            Code.COMPILED_ROW,
            f"A compiled module is timed as one row: {units.listing(compiled)}. "
            "%modeltree --compiled shows the modules in it.",
        )
    if names := [row.name for row in tree.rows if row.status == "scripted"]:
        text = f"A scripted module is timed as one row: {units.listing(names)}."
        yield Note(Code.SCRIPTED_ROW, text)


def shared_kernels(tree: ModuleTree) -> Iterator[Note]:
    if shared := folding.add(row.total_s for row in tree.rows if row.kind == "shared"):
        yield Note(
            Code.SHARED_KERNELS,
            f"{units.percent(shared / tree.total_s)} of the time is in kernels fused from several "
            "modules. Each is a row under their common parent, and is not in their own totals.",
        )


def method_rows(tree: ModuleTree) -> Iterator[Note]:
    if any(row.kind == "method" and row.calls for row in tree.rows):
        yield Note(
            Code.METHOD_ROW,
            "For a method, the forward column includes the modules it calls; self does not.",
        )


def shared_modules(tree: ModuleTree) -> Iterator[Note]:
    shared = {row.key: row for row in tree.rows if row.shared_as}
    # What is inside a shared module is shared too, and goes without saying.
    outermost = {row.shared_as for row in shared.values() if row.parent_key not in shared}
    used = (row.shared_as for row in shared.values() if row.total_s is not None)
    if names := [name for name in dict.fromkeys(used) if name and name in outermost]:
        yield Note(
            Code.SHARED_MODULE,
            f"Used in several places in the model: {units.listing(names)}. Each call counts once, "
            "in the row nearest its caller.",
        )


def recomputation(tree: ModuleTree) -> Iterator[Note]:
    again = {row.key: row for row in tree.rows if row.recomputed_calls}
    if names := [row.name for row in again.values() if row.parent_key not in again]:
        yield Note(
            Code.RECOMPUTED,
            f"Recomputed during backward, as under checkpointing: {units.listing(names)}. That "
            "counts as backward time, and not as calls.",
        )


def heavy_tracing(tree: ModuleTree) -> Iterator[Note]:
    fewest = min(len(tree.traced_samples), len(tree.untraced_samples))
    if Code.SUMMED_OVER_THREADS in map(code_of, tree.notes):
        return
    if not (tree.untraced_s and fewest):
        return
    if fewest < RUNS_TO_JUDGE_TRACING:
        is_heavy = min(tree.traced_samples) > 2 * max(tree.untraced_samples)
    else:
        traced, untraced = summarize(tree.traced_samples), summarize(tree.untraced_samples)
        is_heavy = traced.band[0] > (1 + HEAVY_TRACING) * untraced.band[1]
    if is_heavy:
        extra = units.percent(tree.total_s / tree.untraced_s - 1)
        yield Note(
            Code.HEAVY_TRACING,
            f"Profiling added {extra} to each run, so small modules look slower than they are.",
        )


_DIAGNOSES: dict[type[Result], list[Callable[[Any], Iterator[Note]]]] = {
    Timing: [slow_calls, unsteady_calls, busy_host],
    ModuleTree: [
        fused_layers,
        opaque_rows,
        shared_kernels,
        method_rows,
        shared_modules,
        recomputation,
        launch_bound_models,
        slow_runs,
        unsteady_runs,
        heavy_tracing,
    ],
}


def diagnose(result: Result) -> list[Note]:
    """The notes that follow from the result's own figures."""
    return [note for look in _DIAGNOSES.get(type(result), ()) for note in look(result)]


def add_to(result: Result) -> list[Note]:
    """Give a result the diagnoses that it lacks, and return those."""
    present = set(map(code_of, result.notes))
    lacking = [note for note in diagnose(result) if note.code not in present]
    result.notes = leading_first([*result.notes, *lacking])
    return lacking
