"""Sampling for trees: whole runs of a statement, traced and untraced."""

import collections
import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from nbtime.capture.benchmark.point import PointRun
from nbtime.capture.benchmark.sampling.rounds import PRECISION, Rounds, Sampler, StopRule
from nbtime.capture.benchmark.sampling.work_log import WorkLog
from nbtime.capture.benchmark.variant import VariantRun
from nbtime.capture.distributed.coordinator import RestartSampling
from nbtime.capture.tracing import rows
from nbtime.capture.tracing.nodes import TreeNode
from nbtime.capture.tracing.statement import StatementTracer
from nbtime.results.tree import Step
from nbtime.stats.summary import is_tight, typical

#: A comparison needs a spread, so this many runs may take up to three times the budget.
MIN_RUNS = 5
MAX_RUNS = 200
STOP_RULE = StopRule(
    warm_up_share=1 / 4, max_rounds=MAX_RUNS, first_check_rounds=20, first_check_s=0.3
)
#: With work in the background, up to so many traced runs follow one another for about this long.
MAX_BACK_TO_BACK, BACK_TO_BACK_S = 16, 0.05


class Run(NamedTuple):
    """What one traced run recorded."""

    #: The nodes that there were after it, and their time counters.
    nodes: list[TreeNode]
    counters: rows.CounterSnapshot
    #: Each region's time with all that it calls, and each phase's time in regions.
    enclosed: dict[TreeNode, float]
    steps: list[Step]
    #: The time in collectives, of the nodes that made any.
    waits: dict[TreeNode, float]


class _RunSampler(Sampler):
    def __init__(self, point: PointRun, variant: VariantRun, call: Callable[[], Any]) -> None:
        super().__init__(point, variant)
        self._call = call
        #: For each sample, its position in the variant's `WorkLog`.
        self.log_indices: list[int] = []
        self.columns.append(self.log_indices)

    @property
    def may_be_sustained(self) -> bool:
        """Runs that differ by their optimizer steps are weighted instead; see weights.py."""
        return not (self.variant.work and self.variant.work.period())

    def weights(self, calls: Sequence[Hashable] = ()) -> dict[int, float]:
        """Each sample's weight by position, given the module calls of each where they are known."""
        count = len(self.samples)
        if self.variant.is_sustained:  # Consecutive runs make whole cycles, and have no outliers.
            return dict.fromkeys(range(count), 1 / max(count, 1))
        work = self.variant.work
        return of_runs(work, self.log_indices, self.samples, calls or [0] * count)

    def dry_run(self) -> None:
        """Make a run before all samples, and discard it."""
        if self._point.is_active(self.variant):
            try:
                with contextlib.suppress(RestartSampling), self._point.later_calls(self.variant, 1):
                    self.sample()
                    self._point.coordinator.agree()
            finally:
                self.keep(0)

    def _run(self) -> float:
        code, used = self.variant.code, self.variant.used
        self._point.prepare(self.variant)
        with self._point.coordinator.calls(self._call):
            used.wait()
            start = self._now()
            value = self._call()
            used.wait()
            took = self._now() - start
        del value  # Only now, since a traced run's clock has stopped by then too.
        code.reset()
        self.log_indices.append(len(self.variant.work.samples) if self.variant.work else 0)
        return took


class UntracedSampler(_RunSampler):
    judges_slowness = False

    def sample(self) -> None:
        self.samples.append(self._run())


class TracedSampler(_RunSampler):
    def __init__(
        self, point: PointRun, variant: VariantRun, call: Callable[[], Any], tracer: StatementTracer
    ) -> None:
        super().__init__(point, variant, functools.partial(tracer.run, call))
        self._tracer = tracer
        self.runs: list[Run] = []
        self.columns.append(self.runs)

    def read(self) -> Run:
        """Read the counters of the latest run."""
        if device_timer := self._tracer.thread_clock.device_timer:
            device_timer.read(wait=True)
        nodes = list(self._tracer.roots.nodes())
        enclosed = {node: node.inclusive.seconds for node in nodes if node.inclusive.host_s}
        waits = {node: node.waiting.seconds for node in nodes if node.waiting.calls}
        return Run(nodes, rows.CounterSnapshot(nodes), enclosed, self._tracer.steps.steps(), waits)

    def sample(self) -> None:
        with self._tracer.patched() if self.number > 1 else contextlib.nullcontext():
            for _ in range(self.number):
                self._run()
                self.runs.append(run := self.read())
                self.samples.append(run.counters.total_s)
        self.number = self._back_to_back()

    def _back_to_back(self) -> int:
        """How many runs to make in a row, as a loader's workers get ahead between samples."""
        variant, latest = self.variant, self.samples[-MAX_BACK_TO_BACK:]
        is_free = self._point.coordinator.is_alone and not variant.needs_preparing
        if not (variant.has_background_work and is_free and len(latest) == MAX_BACK_TO_BACK):
            return 1
        fitting = BACK_TO_BACK_S / max(fmean(latest), BACK_TO_BACK_S / MAX_BACK_TO_BACK)
        return max(int(fitting), 1)


def sample_runs(point: PointRun, pairs: Sequence[tuple[TracedSampler, UntracedSampler]]) -> None:
    rounds = Rounds[Sampler](point, [sampler for pair in pairs for sampler in pair], STOP_RULE)
    rounds.sample(lambda: _sample(point, rounds, pairs))


def _sample(
    point: PointRun, rounds: Rounds[Sampler], pairs: Sequence[tuple[TracedSampler, UntracedSampler]]
) -> None:
    if rounds.are_sustained():
        return rounds.sustain()

    def live_traced() -> list[TracedSampler]:
        return [traced for traced, _ in pairs if point.is_active(traced.variant)]

    if point.options.repeat is None:
        for traced, _ in pairs:
            rounds.skip_slow_start(traced)
        first_calls = [v.first_call - v.compile_s for v in point.active() if v.first_call]
        if rounds.agree(min(first_calls, default=0.0))[0] < rounds.warm_up_s:
            rounds.warm_up()
    rounds.finish(
        lambda: all(not m.may_show_more and is_tight(m.samples, PRECISION) for m in live_traced())
    )
    for _, untraced in pairs:
        untraced.is_wanted = False
    if point.options.repeat is None:
        rounds.run_while(lambda: rounds.count < MIN_RUNS and rounds.elapsed < 3 * point.budget)
    # A rare step may have fallen into untraced runs only.
    for _ in range(MAX_RUNS):
        lacking = (lacks_a_kind(m.variant.work, m.log_indices) for m in live_traced())
        if not rounds.any(any(lacking)):
            break
        rounds.run_one()


def _kinds(work: WorkLog | None) -> list[Hashable]:
    """For each run, the backward passes and optimizer steps that it made."""
    return [frozenset(events.items()) for _, events in work.samples] if work else []


def lacks_a_kind(work: WorkLog | None, indices: Sequence[int]) -> bool:
    """Whether a kind of run keeps coming, and never at one of these indices in the work log."""
    kinds = _kinds(work)
    recurring = {kind for kind, count in collections.Counter(kinds).items() if count > 1}
    return bool(recurring - {kinds[index] for index in indices})


def of_runs(
    work: WorkLog | None, indices: Sequence[int], totals: Sequence[float], calls: Sequence[Hashable]
) -> dict[int, float]:
    """The weight of each run that is no outlier, by position. The weights add up to 1.

    Only runs of one kind that made the same module `calls` are outliers to each other.
    """
    kinds = _kinds(work)
    period = (work and work.period()) or 1
    frequency = collections.Counter(kinds[len(kinds) % period :] or kinds)
    of_kind = collections.Counter(kinds[index] for index in indices)
    groups: dict[tuple[Hashable, Hashable], list[int]] = collections.defaultdict(list)
    for position, index in enumerate(indices):
        groups[kinds[index], calls[position]].append(position)
    weights = {}
    for (kind, _), members in groups.items():
        kept = [members[i] for i in typical([totals[position] for position in members])]
        share = max(frequency[kind], 1) * len(members) / of_kind[kind]
        weights.update(dict.fromkeys(kept, share / len(kept)))
    total = sum(weights.values())
    return {position: weights[position] / total for position in sorted(weights)}
