"""The sampling loop and its stop rule. A round takes one sample from each sampler."""

import collections
import contextlib
import itertools
import math
import random
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from nbtime.capture.benchmark.point import PointRun, Status
from nbtime.capture.benchmark.variant import VariantRun
from nbtime.capture.core import machine
from nbtime.capture.distributed.coordinator import RestartSampling
from nbtime.stats import sustained
from nbtime.stats.summary import heavy_tail

MAX_ROUNDS = 20_000
#: Samples from this long after the first call may belong to a warm-up.
WARM_UP_S = 0.155
#: Sampling stops early once every median is known to within this share of itself.
PRECISION = 0.01
#: A call is part of the warm-up if the next is this many times quicker, and by this much.
UNSTEADY_FACTOR, UNSTEADY_S, MAX_UNSTEADY_CALLS = 2, 1e-4, 5
#: Sustained sampling may take this many times its share of the budget, until its blocks agree.
SUSTAINED_BUDGETS = 3


class StopRule(NamedTuple):
    """How long to warm up and to sample, where the user gave no `repeat`."""

    #: The warm-up lasts WARM_UP_S, or this share of the budget if that is less.
    warm_up_share: float
    #: The least rounds where there are several samplers, whatever the budget. Otherwise it is one.
    min_rounds: int = 1
    max_rounds: int = MAX_ROUNDS
    #: Stopping early is first considered after this many rounds and this long.
    first_check_rounds: int = 0
    first_check_s: float = -math.inf
    #: It is considered again once the rounds have grown by this factor.
    check_growth: float = 1.0


class Sampler:
    """Takes and holds one kind of sample of one variant."""

    #: Whether it takes part in the rounds to come.
    is_wanted = True
    #: Whether a first sample beyond `max_call` ends all sampling of the variant.
    judges_slowness = True

    def __init__(self, point: PointRun, variant: VariantRun, number: int = 1) -> None:
        self._point, self.variant, self._now = point, variant, point.session.now
        #: Calls in a sample.
        self.number = self._first_number = number
        #: Seconds per call, in the order taken.
        self.samples: list[float] = []
        #: The lists that gain an item with each sample.
        self.columns: list[list[Any]] = [self.samples]

    def sample(self) -> None:
        raise NotImplementedError

    @property
    def may_be_sustained(self) -> bool:
        return self._point.options.number is None

    @property
    def may_show_more(self) -> bool:
        return self.variant.work is not None and self.variant.work.may_show_more(self.samples)

    def drop(self, count: int) -> None:
        """Forget the first samples."""
        for column in self.columns:
            del column[:count]

    def join(self, blocks: sustained.Blocks) -> None:
        """Keep the samples of these blocks."""
        self.drop(blocks.start)

    def keep(self, count: int) -> None:
        """Forget all but the first samples."""
        for column in self.columns:
            del column[count:]

    def restart(self) -> None:
        self.keep(0)
        self.is_wanted = True
        self.number = self._first_number
        self.variant.code.reset()


_Sampler = TypeVar("_Sampler", bound=Sampler)


def _recurs(sampler: Sampler, preempted_s: float) -> bool:
    """Whether it has slow calls that other processes do not account for."""
    samples, work = sampler.samples, sampler.variant.work
    if work and work.period():
        return True
    if not sustained.slow_calls_recur(samples):
        return False
    tail_s = sampler.number * sum(samples[position] for position in heavy_tail(samples))
    return not tail_s or preempted_s < tail_s / 4


class Rounds(Generic[_Sampler]):
    """Interleaves the samplers, each round in a new random order.

    `count`, `elapsed` and `took` are the same in all coordinated processes. A decision that rests
    on any other figure must pass it through `agree`.
    """

    def __init__(self, point: PointRun, samplers: Sequence[_Sampler], rule: StopRule) -> None:
        self._point, self._samplers, self._rule = point, samplers, rule
        self.agree, self.any = point.coordinator.agree, point.coordinator.any
        self._order = random.Random(0)
        self._start = point.session.now()
        self.elapsed = 0.0
        #: How long each sampler's latest sample took, untimed parts included.
        self.took: dict[Sampler, float] = collections.defaultdict(float)
        #: How long this thread had waited for a CPU when the sampling started.
        self._waited: float | None = None

    def sample(self, take_samples: Callable[[], None]) -> None:
        """Call `take_samples`, again after each restart, until it finishes or is interrupted."""
        point = self._point
        if point.interrupt:
            return
        with point.until_interrupted():
            try:
                if self.live:
                    point.report(Status("taking samples", 0))
                point.choose_resets()
                self._start = point.session.now()
                if not point.options.once:
                    point.machine = machine.Machine(point.session.clock)
                while not self._finishes(take_samples):
                    self._restart()
                if point.machine:
                    point.machine_conditions = point.machine.conditions()
            except KeyboardInterrupt:
                self._drop_partial_round()
                raise

    def _finishes(self, take_samples: Callable[[], None]) -> bool:
        with contextlib.suppress(RestartSampling), self._point.coordinator.sampling():
            self._waited = machine.seconds_waited()
            take_samples()
            for sampler in self.live:
                self._point.check_calls(sampler.variant, sampler.samples)
            self._check_for_slow_calls()
            return True
        return False

    def _check_for_slow_calls(self) -> None:
        """Where slow calls recur, start again for the sustained time."""
        waited = machine.seconds_waited()
        preempted_s = 0.0 if waited is None or self._waited is None else waited - self._waited
        possible = (sampler.variant for sampler in self.live if sampler.may_be_sustained)
        variants = [variant for variant in possible if not variant.is_sustained]
        recur = [
            any(_recurs(m, preempted_s) for m in self._samplers if m.variant is variant)
            for variant in variants
        ]
        if self._mark_sustained(variants, recur):
            raise RestartSampling

    def _mark_sustained(self, variants: list[VariantRun], flags: list[bool]) -> bool:
        agreed = self.agree(*flags) if variants else []
        for variant in itertools.compress(variants, agreed):
            variant.is_sustained = True
        return any(agreed)

    def are_sustained(self) -> bool:
        """Whether the samplers must run one after another, and not interleaved.

        Workers get ahead while another sampler runs, and a periodic slow call may always fall to
        the same sampler.
        """
        variants = list(dict.fromkeys(sampler.variant for sampler in self.live))
        flags = [variant.is_sustained or variant.has_background_work for variant in variants]
        return self._mark_sustained(variants, flags)

    def sustain(self) -> None:
        """Run the samplers one after another, each for its share of the budget."""
        samplers = self.live
        for sampler in samplers:
            sampler.join(self._sustain(sampler, self._point.budget / len(samplers)))
            if repeat := self._point.options.repeat:
                while len(sampler.samples) < repeat and self._is_live(sampler):
                    self.take(sampler)
                sampler.drop(max(len(sampler.samples) - repeat, 0))

    def _sustain(self, sampler: _Sampler, seconds: float) -> sustained.Blocks:
        """Take samples with no break, until blocks of them agree."""
        start, next_check = self.elapsed, seconds
        while self._is_live(sampler):
            # Workers would get ahead during the reference, so it keeps to the part left out.
            is_left_out = self.elapsed - start < seconds / 4
            self.take(sampler, times_machine=is_left_out or not sampler.variant.has_background_work)
            spent, count = self.elapsed - start, len(sampler.samples)
            is_due = (spent >= next_check and count > 1) or count >= MAX_ROUNDS
            if is_due and self._is_live(sampler):
                next_check = spent + seconds / 4
                is_late = spent >= SUSTAINED_BUDGETS * seconds or count >= MAX_ROUNDS
                blocks = sustained.blocks(sampler.samples)
                needs_more = not (is_late or blocks.do_agree)
                agreed = self.agree(needs_more, blocks.start, blocks.length)
                goes_on, first, length = map(int, agreed)
                if not goes_on:
                    return blocks._replace(start=max(min(first, count - length), 0), length=length)
        return sustained.blocks(sampler.samples)

    def skip_slow_start(self, sampler: _Sampler) -> None:
        """Call until a call is no slower than the next, as one that records a CUDA graph is.

        Those before are a warm-up, and no part of the budget. The last two stay as samples.
        """
        for _ in range(MAX_UNSTEADY_CALLS):
            while len(sampler.samples) < 2 and self._is_live(sampler):
                self.take(sampler)
            if not self._is_live(sampler):  # It may then have fewer samples.
                return
            earlier, later = sampler.samples
            is_unsteady = earlier > UNSTEADY_FACTOR * later + UNSTEADY_S
            spent = self.agree(earlier * sampler.number * is_unsteady)[0]
            if not spent:
                return
            sampler.drop(1)
            self._start, self.elapsed = self._start + spent, self.elapsed - spent

    def _restart(self) -> None:
        for sampler in self._samplers:
            sampler.restart()
        self._point.start_sampling(is_restart=True)
        self._order.seed(0)
        self._start, self.elapsed = self._point.session.now(), 0.0

    def _drop_partial_round(self) -> None:
        """Forget the round under way, so that the variants stay paired."""
        live = self.live
        for sampler in live:
            sampler.keep(min(len(other.samples) for other in live if type(other) is type(sampler)))

    def _status(self) -> Status:
        count, wanted = self.count, self._point.options.repeat
        if wanted is None:
            left_s = self._point.budget - self.elapsed
        else:
            left_s = (wanted - count) * sum(self.took[sampler] for sampler in self.live)
        return Status("taking samples", count, wanted, left_s if left_s > 0 else None)

    @property
    def live(self) -> list[_Sampler]:
        return [sampler for sampler in self._samplers if self._is_live(sampler)]

    def _is_live(self, sampler: _Sampler) -> bool:
        return sampler.is_wanted and self._point.is_active(sampler.variant)

    @property
    def count(self) -> int:
        """The complete rounds that have not been dropped."""
        return min((len(sampler.samples) for sampler in self.live), default=0)

    def take(self, sampler: _Sampler, times_machine: bool = True) -> None:
        """Take one sample. An interrupt discards it."""
        point, took, is_slow = self._point, 0.0, 0.0
        if point.listener:
            point.report(self._status())
        if times_machine and point.machine and point.machine.is_due:
            with point.session.pause():
                point.machine.time_reference()
        finished = len(sampler.samples)
        try:
            with point.later_calls(sampler.variant, sampler.number):
                began = point.session.now()
                sampler.sample()
                now, is_long = point.session.now(), sampler.samples[-1] > point.options.max_call
                took, is_slow, self.elapsed = self.agree(now - began, is_long, now - self._start)
        except KeyboardInterrupt:
            sampler.keep(finished)
            sampler.variant.code.reset()
            raise
        self.took[sampler] = took
        # One slow call among many, such as a pause of the whole process, does not end sampling.
        if sampler.judges_slowness and len(sampler.samples) == 1 and is_slow:
            sampler.variant.is_slow = True

    def run_one(self) -> None:
        live = self.live
        for sampler in self._order.sample(live, len(live)):
            if self._is_live(sampler):
                self.take(sampler)

    def run_while(self, needs_more: Callable[[], bool]) -> None:
        while self.live and needs_more():
            self.run_one()

    def run_until(self, seconds: float) -> None:
        self.run_while(lambda: self.elapsed < seconds and self.count < MAX_ROUNDS)

    @property
    def warm_up_s(self) -> float:
        return min(WARM_UP_S, self._point.budget * self._rule.warm_up_share)

    def warm_up(self) -> None:
        """Run for `warm_up_s`, and discard all samples."""
        self.run_until(self.warm_up_s)
        for sampler in self.live:
            sampler.keep(0)

    def finish(self, is_settled: Callable[[], bool]) -> None:
        """Run until there are `repeat` rounds, or else until the stop rule is met."""
        if repeat := self._point.options.repeat:
            return self.run_while(lambda: self.count < repeat)
        rule = self._rule
        next_check: float = rule.first_check_rounds

        def needs_more() -> bool:
            nonlocal next_check
            if (count := self.count) < (rule.min_rounds if len(self.live) > 1 else 1):
                return True
            if self.elapsed >= self._point.budget or count >= rule.max_rounds:
                return False
            if count < next_check or self.elapsed < rule.first_check_s:
                return True
            next_check = rule.check_growth * count
            return self.any(not is_settled())

        self.run_while(needs_more)
