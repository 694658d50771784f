"""The sampling loop: meters take turns, each round in a new random order."""

import contextlib
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from nbtime.capture.benchmark.point import PointRun, StartAgain
from nbtime.capture.benchmark.status import Status
from nbtime.capture.benchmark.variant import VariantRun
from nbtime.capture.core import machine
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


class Meter:
    """One way to sample one variant."""

    #: Whether it takes part in the rounds to come.
    is_wanted = True
    #: Whether a first sample beyond `max_call` ends all sampling of the variant.
    judges_slowness = True
    #: Calls in a sample.
    number = 1

    def __init__(self, variant: VariantRun) -> None:
        self.variant = variant
        #: Seconds per call, in the order taken.
        self.samples: list[float] = []

    def sample(self) -> None:
        raise NotImplementedError

    @property
    def may_be_sustained(self) -> bool:
        return True

    @property
    def may_show_more(self) -> bool:
        return self.variant.work is not None and self.variant.work.may_show_more(self.samples)

    @property
    def columns(self) -> list[list[Any]]:
        """The lists that gain an item with each sample."""
        return [self.samples]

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

    def start_again(self) -> None:
        self.keep(0)
        self.is_wanted = True
        self.variant.code.reset()

    @contextlib.contextmanager
    def whole_or_not_at_all(self) -> Iterator[None]:
        """Round one sample, of which an interrupt must leave nothing."""
        finished = len(self.samples)
        try:
            yield
        except KeyboardInterrupt:
            self.keep(finished)
            self.variant.code.reset()
            raise


_Meter = TypeVar("_Meter", bound=Meter)


def _recurs(meter: Meter, preempted_s: float) -> bool:
    """Whether it has slow calls that other processes do not account for."""
    samples, work = meter.samples, meter.variant.work
    if work and work.period():
        return True
    if not sustained.slow_calls_recur(samples):
        return False
    tail_s = meter.number * sum(samples[position] for position in heavy_tail(samples))
    return not tail_s or preempted_s < tail_s / 4


class Rounds(Generic[_Meter]):
    """All that it decides by is agreed between the ranks of a distributed job."""

    def __init__(self, point: PointRun, meters: Sequence[_Meter]) -> None:
        self._point, self._meters = point, meters
        self._order = random.Random(0)
        self._start = point.session.now()
        self.elapsed = 0.0
        #: How long each meter's latest turn took.
        self._took: dict[Meter, float] = {}
        #: How long this thread had waited for a CPU when the sampling started.
        self._waited: float | None = None

    def sample(self, take_samples: Callable[[], None]) -> None:
        """Have `take_samples` run the rounds, up to an interrupt."""
        if not self._point.interrupt:
            with self._point.until_interrupted(), self._kept_whole():
                self._point.choose_resets()
                self._start = self._point.session.now()
                if not self._point.options.once:
                    self._point.machine = machine.Machine(self._point.session.clock)
                while not self._finishes(take_samples):
                    self._start_again()
                if self._point.machine:
                    self._point.machine_conditions = self._point.machine.conditions()

    def _finishes(self, take_samples: Callable[[], None]) -> bool:
        try:
            self._point.ranks.is_sampling = True
            self._waited = machine.seconds_waited()
            take_samples()
            for meter in self.live:
                self._point.check_calls(meter.variant, meter.samples)
            self._check_for_slow_calls()
        except StartAgain:
            return False
        finally:
            self._point.ranks.is_sampling = False
        return True

    def _check_for_slow_calls(self) -> None:
        """Where slow calls recur, start again for the sustained time."""
        waited = machine.seconds_waited()
        preempted_s = 0.0 if waited is None or self._waited is None else waited - self._waited
        variants = [
            m.variant for m in self.live if m.may_be_sustained and not m.variant.is_sustained
        ]
        recur = [
            any(_recurs(m, preempted_s) for m in self._meters if m.variant is variant)
            for variant in variants
        ]
        agreed = self._point.agree(*recur, lines_up=False) if variants else []
        for variant in itertools.compress(variants, agreed):
            variant.is_sustained = True
        if any(agreed):
            raise StartAgain

    def are_sustained(self) -> bool:
        """Whether the meters must be sampled one after another, and not in turns.

        Workers get ahead while another meter has its turn, and a slow call may always fall in the
        same meter's.
        """
        variants = list(dict.fromkeys(meter.variant for meter in self.live))
        own = [variant.is_sustained or variant.has_background_work for variant in variants]
        agreed = self._point.agree(*own, lines_up=False) if variants else []
        for variant, is_sustained in zip(variants, agreed, strict=True):
            variant.is_sustained = bool(is_sustained)
        return any(agreed)

    def sustain(self, meter: _Meter, seconds: float) -> sustained.Blocks:
        """Sample one meter with no break, until blocks of its samples agree."""
        start, next_look = self.elapsed, seconds
        while self._is_live(meter):
            # Workers would get ahead during the reference, so it keeps to the part left out.
            is_left_out = self.elapsed - start < seconds / 4
            self.take(meter, times_machine=is_left_out or not meter.variant.has_background_work)
            spent, count = self.elapsed - start, len(meter.samples)
            is_due = (spent >= next_look and count > 1) or count >= MAX_ROUNDS
            if is_due and self._is_live(meter):
                next_look = spent + seconds / 4
                is_late = spent >= SUSTAINED_BUDGETS * seconds or count >= MAX_ROUNDS
                is_open = not (is_late or sustained.blocks(meter.samples).do_agree)
                if not self._point.agree(is_open, lines_up=False)[0]:
                    break
        blocks = sustained.blocks(meter.samples)
        first, length = self._point.agree(blocks.start, blocks.length, lines_up=False)
        first = max(min(int(first), len(meter.samples) - int(length)), 0)
        return sustained.Blocks(first, int(length), blocks.do_agree)

    def steady(self, meter: _Meter) -> None:
        """Call until a call is no slower than the next, as one that records a CUDA graph is.

        Those before are a warm-up, and no part of the budget. The last two stay as samples.
        """
        for _ in range(MAX_UNSTEADY_CALLS):
            while len(meter.samples) < 2 and self._is_live(meter):
                self.take(meter)
            if not self._is_live(meter):  # Then the ranks may differ in their samples.
                return
            earlier, later = meter.samples
            is_unsteady = earlier > UNSTEADY_FACTOR * later + UNSTEADY_S
            spent = self._point.agree(earlier * meter.number * is_unsteady, lines_up=False)[0]
            if not spent:
                return
            meter.drop(1)
            self._start, self.elapsed = self._start + spent, self.elapsed - spent

    def _start_again(self) -> None:
        for meter in self._meters:
            meter.start_again()
        self._point.agree_on_variants()
        for variant in self._point.active():
            self._level_calls(variant)
        self._order.seed(0)
        self._start, self.elapsed = self._point.session.now(), 0.0

    def _level_calls(self, variant: VariantRun) -> None:
        """Have all ranks make equally many, so that they next communicate in the same one."""
        point = self._point
        most = int(point.agree(variant.pace.calls)[0])
        point.switch_to(variant)
        with point.attempt(variant):
            for _ in range(most - variant.pace.calls):
                variant.prepare()
                variant.code.loop(1)
            variant.pace.calls = most
            point.agree()

    @contextlib.contextmanager
    def _kept_whole(self) -> Iterator[None]:
        """After an interrupt, forget the round under way, so that the variants stay paired."""
        try:
            yield
        except KeyboardInterrupt:
            live = self.live
            for meter in live:
                meter.keep(min(len(other.samples) for other in live if type(other) is type(meter)))
            raise

    def _status(self) -> Status:
        count, wanted = self.count, self._point.options.repeat
        if wanted is None:
            left_s = self._point.budget - self.elapsed
        else:
            left_s = (wanted - count) * sum(self._took.get(meter, 0.0) for meter in self.live)
        return Status("sampling", count, wanted, left_s if left_s > 0 else None)

    @property
    def live(self) -> list[_Meter]:
        return [meter for meter in self._meters if self._is_live(meter)]

    def _is_live(self, meter: _Meter) -> bool:
        return meter.is_wanted and self._point.is_active(meter.variant)

    @property
    def count(self) -> int:
        """The complete rounds that have not been dropped."""
        return min((len(meter.samples) for meter in self.live), default=0)

    def drop(self, count: int) -> None:
        for meter in self.live:
            meter.drop(count)

    def take(self, meter: _Meter, times_machine: bool = True) -> float:
        """Take one sample. Returns how long that took, untimed parts included."""
        point, took, is_slow = self._point, 0.0, 0.0
        if point.has_listener:
            point.tell(self._status())
        if times_machine and point.machine and point.machine.is_due:
            with point.session.pause():
                point.machine.time_reference()
        with meter.whole_or_not_at_all(), point.later_calls(meter.variant, meter.number):
            began = point.session.now()
            meter.sample()
            now, is_too_long = point.session.now(), meter.samples[-1] > point.options.max_call
            took, is_slow, self.elapsed = point.agree(now - began, is_too_long, now - self._start)
        point.check_samples()
        self._took[meter] = took
        # One slow call among many, such as a pause of the whole process, does not end sampling.
        if meter.judges_slowness and len(meter.samples) == 1 and is_slow:
            meter.variant.is_slow = True
        return took

    def took(self, meter: _Meter) -> float:
        """How long its latest turn took."""
        return self._took.get(meter, 0.0)

    def run_one(self) -> None:
        live = self.live
        for meter in self._order.sample(live, len(live)):
            if self._is_live(meter):
                self.take(meter)

    def run_while(self, needs_more: Callable[[], bool]) -> None:
        while self.live and needs_more():
            self.run_one()

    def run_until(self, seconds: float) -> None:
        self.run_while(lambda: self.elapsed < seconds and self.count < MAX_ROUNDS)
