"""Sampling whole runs of a statement, traced and untraced in turn, and when to stop."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from nbtime.capture.benchmark.point import PointRun
from nbtime.capture.benchmark.sampling import weights
from nbtime.capture.benchmark.sampling.rounds import PRECISION, WARM_UP_S, Meter, Rounds
from nbtime.capture.benchmark.variant import VariantRun
from nbtime.capture.tracing import rows
from nbtime.capture.tracing.nodes import TreeNode
from nbtime.capture.tracing.statement import StatementTracer
from nbtime.results.steps import Step
from nbtime.stats.summary import is_tight

#: A comparison needs a spread, so this many runs may take up to three times the budget.
MIN_RUNS = 5
#: From here on, sampling stops as soon as the total is known closely.
ENOUGH_RUNS, ENOUGH_S = 20, 0.3
MAX_RUNS = 200
#: With work in the background, up to so many traced runs follow one another for about this long.
MAX_BACK_TO_BACK, BACK_TO_BACK_S = 16, 0.05


@dataclass(frozen=True)
class Run:
    #: The nodes that there were after it, and their accounts.
    nodes: list[TreeNode]
    counters: rows.CounterSnapshot
    #: Each region's time with all that it calls, and each phase's time in regions.
    enclosed: dict[TreeNode, float]
    steps: list[Step]
    #: The time in collectives, of the nodes that made any.
    waits: dict[TreeNode, float]


class _RunMeter(Meter):
    def __init__(self, point: PointRun, variant: VariantRun, call: Callable[[], Any]) -> None:
        super().__init__(variant)
        self._point, self._now, self._call = point, point.session.now, call
        #: For each sample, its position in the variant's `WorkLog`.
        self.turns: list[int] = []

    @property
    def columns(self) -> list[list[Any]]:
        return [self.samples, self.turns]

    @property
    def may_be_sustained(self) -> bool:
        """Runs that differ by their optimizer steps are weighted instead; see weights.py."""
        return not (self.variant.work and self.variant.work.period())

    def rehearse(self) -> None:
        """A run before all samples, which is not one of them."""
        if self._point.is_active(self.variant):
            try:
                with self._point.later_calls(self.variant, 1):
                    self.sample()
                    self._point.agree()
            finally:
                self.keep(0)

    def _run(self) -> float:
        code, used = self.variant.code, self.variant.used
        self._point.prepare(self.variant)
        with self.variant.pace.of_calls(1, self._call):
            used.wait()
            start = self._now()
            value = self._call()
            used.wait()
            took = self._now() - start
        del value  # Only now, since a traced run's clock has stopped by then too.
        code.reset()
        self.turns.append(len(self.variant.work.samples) if self.variant.work else 0)
        return took


class UntracedMeter(_RunMeter):
    judges_slowness = False

    def sample(self) -> None:
        self.samples.append(self._run())


class TracedMeter(_RunMeter):
    def __init__(
        self, point: PointRun, variant: VariantRun, call: Callable[[], Any], tracer: StatementTracer
    ) -> None:
        super().__init__(point, variant, functools.partial(tracer.run, call))
        self._tracer = tracer
        self.runs: list[Run] = []

    def read(self) -> Run:
        """The accounts of the latest run."""
        if device_timer := self._tracer.thread_clock.device_timer:
            device_timer.read(wait=True)
        nodes = list(self._tracer.roots.nodes())
        enclosed = {node: node.inclusive.seconds for node in nodes if node.inclusive.host_s}
        waits = {node: node.waiting.seconds for node in nodes if node.waiting.calls}
        return Run(nodes, rows.read(nodes), enclosed, self._tracer.steps.steps(), waits)

    def sample(self) -> None:
        with self._tracer.patched() if self.number > 1 else contextlib.nullcontext():
            for _ in range(self.number):
                self._run()
                self.runs.append(run := self.read())
                self.samples.append(run.counters.total_s)
        self.number = self._back_to_back()

    def _back_to_back(self) -> int:
        """A loader's workers get ahead during all that nbtime does between two runs."""
        variant, latest = self.variant, self.samples[-MAX_BACK_TO_BACK:]
        is_alone = not (variant.needs_preparing or self._point.ranks.are_several)
        if not (variant.has_background_work and is_alone and len(latest) == MAX_BACK_TO_BACK):
            return 1
        fitting = BACK_TO_BACK_S / max(fmean(latest), BACK_TO_BACK_S / MAX_BACK_TO_BACK)
        return max(int(fitting), 1)

    def start_again(self) -> None:
        super().start_again()
        self.number = 1

    @property
    def columns(self) -> list[list[Any]]:
        return [*super().columns, self.runs]


def sample_runs(point: PointRun, pairs: Sequence[tuple[TracedMeter, UntracedMeter]]) -> None:
    rounds: Rounds[Meter] = Rounds(point, [meter for pair in pairs for meter in pair])
    rounds.sample(lambda: _sample(point, rounds, pairs))


def _sample(
    point: PointRun, rounds: Rounds[Meter], pairs: Sequence[tuple[TracedMeter, UntracedMeter]]
) -> None:
    if rounds.are_sustained():
        return _sustain(point, rounds)
    if repeat := point.options.repeat:
        rounds.run_while(lambda: rounds.count < repeat)
    else:
        _sample_within_budget(point, rounds, pairs)
    for _, untraced in pairs:
        untraced.is_wanted = False
    # A rare step may have fallen into untraced runs only.
    for _ in range(MAX_RUNS):
        is_lacking = any(
            weights.lacks_a_kind(t.variant.work, t.turns) for t, _ in pairs if t in rounds.live
        )
        if not point.agree(is_lacking)[0]:
            break
        rounds.run_one()


def _sustain(point: PointRun, rounds: Rounds[Meter]) -> None:
    meters = rounds.live
    for meter in meters:
        meter.join(rounds.sustain(meter, point.budget / len(meters)))
        if repeat := point.options.repeat:
            while len(meter.samples) < repeat and meter in rounds.live:
                rounds.take(meter)
            meter.drop(max(len(meter.samples) - repeat, 0))


def _sample_within_budget(
    point: PointRun, rounds: Rounds[Meter], pairs: Sequence[tuple[TracedMeter, UntracedMeter]]
) -> None:
    for traced, _ in pairs:
        rounds.steady(traced)
    warm_up = min(WARM_UP_S, point.budget / 4)
    first_calls = [v.first_call - v.compile_s for v in point.active() if v.first_call]
    if point.agree(min(first_calls, default=0.0))[0] < warm_up:
        rounds.run_until(warm_up)
        for meter in rounds.live:
            meter.keep(0)

    def is_known_closely() -> bool:
        if rounds.count < ENOUGH_RUNS or rounds.elapsed < ENOUGH_S:
            return False
        meters = [traced for traced, _ in pairs if point.is_active(traced.variant)]
        is_loose = any(m.may_show_more or not is_tight(m.samples, PRECISION) for m in meters)
        return not point.agree(is_loose)[0]

    rounds.run_one()
    rounds.run_while(
        lambda: rounds.elapsed < point.budget and rounds.count < MAX_RUNS and not is_known_closely()
    )
    for _, untraced in pairs:
        untraced.is_wanted = False
    rounds.run_while(lambda: rounds.count < MIN_RUNS and rounds.elapsed < 3 * point.budget)
