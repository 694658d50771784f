"""The sampling loop: meters take turns, each round in a new random order."""

import contextlib
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from nbtime.capture.run.point import PointRun, StartAgain
from nbtime.capture.run.status import Status
from nbtime.capture.run.variant import VariantRun

MAX_ROUNDS = 20_000
#: Samples from this long after the first call may belong to a warm-up.
WARM_UP_S = 0.155
#: Sampling stops early once every median is known to within this share of itself.
PRECISION = 0.01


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


class Rounds(Generic[_Meter]):
    """All that it decides by is agreed between the ranks of a distributed job."""

    def __init__(self, point: PointRun, meters: Sequence[_Meter]) -> None:
        self._point, self._meters = point, meters
        self._order = random.Random(0)
        self._start = point.session.now()
        self.elapsed = 0.0
        #: How long each meter's latest turn took.
        self._took: dict[Meter, float] = {}

    def sample(self, take_samples: Callable[[], None]) -> None:
        """Have `take_samples` run the rounds, up to an interrupt."""
        if not self._point.interrupt:
            with self._point.until_interrupted(), self._kept_whole():
                self._point.choose_resets()
                self._start = self._point.session.now()
                while not self._finishes(take_samples):
                    self._start_again()

    def _finishes(self, take_samples: Callable[[], None]) -> bool:
        try:
            self._point.ranks.is_sampling = True
            take_samples()
            for meter in self.live:
                self._point.check_calls(meter.variant, meter.samples)
        except StartAgain:
            return False
        finally:
            self._point.ranks.is_sampling = False
        return True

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

    def take(self, meter: _Meter) -> float:
        """Take one sample. Returns how long that took, untimed parts included."""
        point, took, is_slow = self._point, 0.0, 0.0
        if point.has_listener:
            point.tell(self._status())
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
