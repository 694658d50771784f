"""Taking samples: how many calls go into one, when the warm-up is over, and when to stop."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import median

from nbtime import units
from nbtime.capture.run.cold import Flusher
from nbtime.capture.run.point import PointRun, VariantRun
from nbtime.capture.runtime import devices
from nbtime.stats import summary as stats
from nbtime.stats import verdicts

#: A sample lasts at least this long, and a hundred times as long as an idle wait for the device.
BLOCK_S = 1e-3
MAX_NUMBER = 10**6
MAX_ROUNDS = 20_000
#: Samples from this long after the first call count only if the later ones agree with them.
WARM_UP_S = 0.155
#: How long to sample after the warm-up: at the least, and when the warm-up did not count.
CONFIRM_S = 0.03
RESTART_S = 0.15
WARM_UP_TOLERANCE = 0.05
#: Sampling stops early once every median is known to within this share of itself.
PRECISION = 0.01


@dataclass
class Samples:
    """Seconds per call: waited for, until the host returned, and by the device's own clock."""

    number: int = 1
    wall: list[float] = field(default_factory=list)
    launch: list[float] = field(default_factory=list)
    device: list[float] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def drop(self, count: int) -> None:
        del self.wall[:count], self.launch[:count], self.device[:count]


class Meter:
    """Times blocks of calls of one variant."""

    def __init__(
        self, point: PointRun, variant: VariantRun, flush: Callable[[], None] | None
    ) -> None:
        self.variant, self._now, self._flush = variant, point.session.now, flush
        self.samples = Samples(point.options.number or 1)
        self._device = variant.used.with_events
        self._events = [devices.new_event(self._device) for _ in "ab"] if self._device else []

    def block_target(self) -> float:
        waits = []
        for _ in range(3):
            start = self._now()
            self.variant.used.wait()
            waits.append(self._now() - start)
        return max(BLOCK_S, 100 * min(waits))

    def sample(self) -> float:
        """Take one sample. Returns how long that took, untimed parts included."""
        began, number = self._now(), self.samples.number
        if self.variant.code.each or self._flush:
            spans = [self._single_call() for _ in range(number)]
        else:
            spans = [self._span(number)]
        wall, launch, device = (sum(column) / number for column in zip(*spans, strict=True))
        self.samples.wall.append(wall)
        self.samples.launch.append(launch)
        if self._device:
            self.samples.device.append(device)
        return self._now() - began

    def _prepare(self) -> None:
        for step in filter(None, (self.variant.code.each, self._flush)):
            step()

    def _single_call(self) -> tuple[float, float, float]:
        self._prepare()
        wall, launch, device = self._span(1)
        if self._flush and self._device:
            # A second call, queued while the flush still runs, so that the device's clock does not
            # count the wait for its launch.
            self._prepare()
            device = self._span(1, settle=False)[2]
        return wall, launch, device

    def _span(self, number: int, settle: bool = True) -> tuple[float, float, float]:
        now, loop, used = self._now, self.variant.code.loop, self.variant.used
        if not used.used:
            start = now()
            loop(number)
            return (span := now() - start), span, 0.0
        if settle:
            used.wait()
        start = now()
        if self._device:
            devices.record(self._events[0], self._device)
        loop(number)
        launched = now()
        if self._device:
            devices.record(self._events[1], self._device)
        used.wait()
        end = now()
        on_device = self._events[0].elapsed_time(self._events[1]) / 1e3 if self._device else 0.0
        return end - start, launched - start, on_device


class Sampler:
    """Samples all variants of a point in rounds, each round in a new random order."""

    def __init__(self, point: PointRun) -> None:
        self._point, self._options = point, point.options
        variants = point.active()
        self._meters = [
            Meter(point, variant, Flusher(variant.used) if point.options.cold else None)
            for variant in variants
        ]
        # Seeded, so that all ranks of a distributed job use the same order.
        self._order = random.Random(0)
        self._start, self._elapsed = point.session.now(), 0.0

    def run(self) -> dict[VariantRun, Samples]:
        options = self._options
        warm_up = min(WARM_UP_S, self._point.budget / 2)
        if options.number is None:
            self._calibrate()
        if options.repeat is None:
            self._until_settled(warm_up)
        else:
            if options.number is None:
                self._until(warm_up)
                self._drop(self._rounds())
            while self._live() and self._rounds() < options.repeat:
                self._round()
        return {meter.variant: meter.samples for meter in self._meters if meter.samples.wall}

    def _live(self) -> list[Meter]:
        return [m for m in self._meters if not (m.variant.error or m.variant.is_slow)]

    def _rounds(self) -> int:
        return min((len(meter.samples.wall) for meter in self._live()), default=0)

    def _drop(self, count: int) -> None:
        for meter in self._live():
            meter.samples.drop(count)

    def _sample(self, meter: Meter) -> float:
        point, took, call = self._point, 0.0, 0.0
        with point.attempt(meter.variant):
            took = meter.sample()
            call = meter.samples.wall[-1]
        elapsed = point.session.now() - self._start
        took, call, self._elapsed = point.ranks.largest(took, call, elapsed)
        # One slow call among many, such as a pause of the whole process, does not end sampling.
        meter.variant.is_slow = call > self._options.max_call and len(meter.samples.wall) == 1
        return took

    def _round(self) -> None:
        live = self._live()
        for meter in self._order.sample(live, len(live)):
            self._sample(meter)

    def _calibrate(self) -> None:
        """Find each variant's calls per sample. The last try of each makes the first round."""
        for meter in self._meters:
            target, samples = self._point.ranks.largest(meter.block_target())[0], meter.samples
            while (took := self._sample(meter)) < target and samples.number < MAX_NUMBER:
                if meter not in self._live():
                    break
                growth = min(1.2 * target / took, 10) if took > 0 else 10
                samples.number = min(math.ceil(samples.number * growth), MAX_NUMBER)
                samples.drop(1)

    def _until(self, seconds: float) -> None:
        while self._live() and self._elapsed < seconds and self._rounds() < MAX_ROUNDS:
            self._round()

    def _until_settled(self, warm_up: float) -> None:
        budget = self._point.budget
        self._until(warm_up)
        early, warm = self._rounds(), self._elapsed
        self._until(min(warm + CONFIRM_S, budget))
        while self._live() and self._elapsed < budget and self._rounds() < early + 3:
            self._round()
        if self._rounds() > early > 0 and self._point.ranks.largest(self._differs(early))[0]:
            self._drop(early)
            self._until(min(warm + RESTART_S, budget))
        while self._live() and self._rounds() < MAX_ROUNDS:
            rounds = self._rounds()
            if rounds >= (stats.MIN_FOR_INTERVAL if self._live()[1:] else 1):
                unsettled = self._point.ranks.largest(not self._is_settled())[0]
                if self._elapsed >= budget or not unsettled:
                    return
            # Look again only after a quarter more: each look is a chance to stop on a fluke.
            self._round()
            while self._live() and self._elapsed < budget and self._rounds() < 1.25 * rounds:
                self._round()

    def _differs(self, early: int) -> bool:
        """Whether the first rounds disagree with the later ones, and so were a warm-up."""
        differs = False
        for meter in self._live():
            wall = meter.samples.wall
            first, later = median(wall[:early]), median(wall[early:])
            differs |= abs(first - later) > WARM_UP_TOLERANCE * later
            if first > 1.5 * later > 0:
                meter.samples.notes.append(
                    f"Drifted at the start: the first calls took {units.ratio(first / later)} as "
                    "long as later ones, and were left out as warm-up."
                )
        return differs

    def _is_settled(self) -> bool:
        first, *others = everyone = [meter.samples.wall for meter in self._live()]
        if not all(stats.is_tight(wall, PRECISION) and not stats.drift(wall) for wall in everyone):
            return False
        return all(verdicts.paired(first, wall).verdict != "unclear" for wall in others)


def device_notes(samples: Samples, used: devices.Devices) -> list[str]:
    if not used.used:
        return []
    wall = median(samples.wall)
    if median(samples.launch) > devices.LAUNCH_BOUND * wall:
        return [
            "The host was busy for nearly the whole call: the code is launch-bound, or waits for "
            "the device itself. Device time then includes idle gaps."
        ]
    if samples.device and median(samples.device) < wall / 2 and wall > 100e-6:
        return ["Device time covers the current stream only; most of this work ran elsewhere."]
    return []
