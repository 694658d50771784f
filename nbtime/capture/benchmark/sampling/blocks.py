"""Sampling calls: how many go into one sample, when the warm-up is over, and when to stop."""

import math
from collections.abc import Callable
from statistics import median
from typing import Any

import torch

from nbtime import units
from nbtime.capture.benchmark.point import PointRun
from nbtime.capture.benchmark.sampling.rounds import MAX_ROUNDS, PRECISION, WARM_UP_S, Meter, Rounds
from nbtime.capture.benchmark.variant import VariantRun
from nbtime.capture.core import devices
from nbtime.capture.core.devices import cache_bytes
from nbtime.notes import Code, Note
from nbtime.stats import sustained, verdicts
from nbtime.stats.summary import MIN_FOR_INTERVAL, TAIL_FACTOR, drift, is_tight

#: A sample lasts at least this long, and a hundred times as long as an idle wait for the device.
BLOCK_S = 1e-3
MAX_NUMBER = 10**6
#: Switching between variants cools the caches, so a shorter call first runs once untimed.
REWARM_S = 10e-3
#: How long to sample after the warm-up: at the least, and when the warm-up did not count.
CONFIRM_S = 0.03
RESTART_S = 0.15
WARM_UP_TOLERANCE = 0.05
#: Calls in a block are like a single one unless they are this much slower, or unless that one
#: takes this many times as long, plus this share of a block for being timed alone.
BLOCK_TOLERANCE, BLOCK_FACTOR, SINGLE_CALL_SHARE = 1.2, 2, 0.02


class BlockMeter(Meter):
    """Times blocks of `number` calls, each waited for."""

    def __init__(self, point: PointRun, variant: VariantRun) -> None:
        super().__init__(variant)
        self.number = point.options.number or 1
        #: On an accelerator, the same calls until the host returned, and by the device's clock.
        self.host_samples: list[float] = []
        self.device_samples: list[float] = []
        self._point, self._now = point, point.session.now
        self._flush = Flusher(variant.used) if point.options.cold else None
        self._device = variant.used.with_events
        # Training is left alone, since a step that comes now and then could fall in that call.
        trains = variant.work is not None and bool(variant.work.first_events)
        is_free = point.options.number is None and not point.options.cold
        self._rewarms = len(point.variants) > 1 and is_free and not trains
        self._slow_rewarms = 0
        self._events = [devices.new_event(self._device) for _ in "ab"] if self._device else []

    def block_target(self) -> float:
        waits = []
        for _ in range(3):
            start = self._now()
            self.variant.used.wait()
            waits.append(self._now() - start)
        return max(BLOCK_S, 100 * min(waits))

    def sample(self) -> None:
        number = self.number
        rewarms = self._rewarms and not (self._point.ranks.are_several or self.variant.is_sustained)
        if rewarms and self.samples and self.samples[-1] < REWARM_S:
            # A slow call that recurs could fall in this one every time.
            self._slow_rewarms += self._single_call()[0] > TAIL_FACTOR * self.samples[-1] + BLOCK_S
            self._rewarms = self._slow_rewarms < 2
        if self.variant.needs_preparing or self._flush:
            spans = [self._single_call() for _ in range(number)]
        else:
            spans = [self._block(number)]
        wall, host, device = (sum(column) / number for column in zip(*spans, strict=True))
        self.samples.append(wall)
        if self.variant.used.used:
            self.host_samples.append(host)
        if self._device:
            self.device_samples.append(device)

    @property
    def columns(self) -> list[list[Any]]:
        return [self.samples, self.host_samples, self.device_samples]

    @property
    def may_be_sustained(self) -> bool:
        return self._point.options.number is None

    def join(self, blocks: sustained.Blocks) -> None:
        """Make each block one sample."""
        for column in self.columns:
            column[:] = blocks.means(column)
        self.number *= blocks.length

    def start_again(self) -> None:
        super().start_again()
        self.number = self._point.options.number or 1

    def try_blocks(self, target: float) -> None:
        """Timing short calls one at a time inflates them. So a reset comes only before each block,
        if calls in a block take as long as one straight after a reset."""
        variant = self.variant
        with self._point.later_calls(variant, 6):
            single = self._single_call()[0]
            if single < target:
                single = median(self._single_call()[0] for _ in range(5))
        if not (variant.may_run_in_blocks and self._point.is_active(variant) and single < target):
            return
        most_calls = self._point.options.number or MAX_NUMBER
        number = min(math.ceil(2 * target / max(single, 1e-7)), most_calls)
        with self._point.later_calls(variant, 3 * number):
            in_block = min(self._block(number)[0] for _ in range(3)) / number
            most = BLOCK_FACTOR * in_block + SINGLE_CALL_SHARE * target
            variant.runs_in_blocks = in_block / BLOCK_TOLERANCE <= single <= most

    def _block(self, number: int) -> tuple[float, float, float]:
        if self.variant.reset:
            self.variant.reset()
        return self._span(number)

    def _prepare(self) -> None:
        self._point.prepare(self.variant)
        if self._flush:
            self._flush()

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
        pace = self.variant.pace
        with pace.of_calls(number, self._call_after_an_error):
            return self._time(pace.counting(self.variant.code.loop), number, settle)

    def _call_after_an_error(self) -> None:
        self.variant.code.reset()
        self.variant.code.loop(1)

    def _time(
        self, loop: Callable[[int], None], number: int, settle: bool
    ) -> tuple[float, float, float]:
        now, used = self._now, self.variant.used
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


def sample_calls(point: PointRun) -> dict[VariantRun, BlockMeter]:
    """Sample the variants that may run again. Gives those that got a sample."""
    meters = [BlockMeter(point, variant) for variant in point.active()]
    rounds = Rounds(point, meters)
    rounds.sample(lambda: _sample(point, rounds))
    return {meter.variant: meter for meter in meters if meter.samples}


def _sample(point: PointRun, rounds: Rounds[BlockMeter]) -> None:
    options, warm_up = point.options, min(WARM_UP_S, point.budget / 2)
    for meter in rounds.live:
        if meter.variant.may_run_in_blocks and options.number != 1 and not point.ranks.are_several:
            meter.try_blocks(meter.block_target())
            point.check_samples()
    if options.number is None or options.repeat is None:
        for meter in rounds.live:
            rounds.steady(meter)
            if options.number is None:
                _calibrate(point, rounds, meter)
            if len(rounds.live) > 1:  # Samples pair by their place.
                meter.drop(len(meter.samples) - 1)
    if options.number is None and rounds.are_sustained():
        _sustain(point, rounds)
    elif (repeat := options.repeat) is None:
        _warm_up(point, rounds, warm_up)
        _settle(point, rounds)
    else:
        if options.number is None:
            rounds.run_until(warm_up)
            rounds.drop(rounds.count)
        rounds.run_while(lambda: rounds.count < repeat)


def _sustain(point: PointRun, rounds: Rounds[BlockMeter]) -> None:
    meters = rounds.live
    for meter in meters:
        blocks = rounds.sustain(meter, point.budget / len(meters))
        if meter.variant.is_sustained:
            meter.join(blocks)
        if repeat := point.options.repeat:
            meter.drop(max(len(meter.samples) - repeat, 0))
            while len(meter.samples) < repeat and meter in rounds.live:
                rounds.take(meter)


def _calibrate(point: PointRun, rounds: Rounds[BlockMeter], meter: BlockMeter) -> None:
    """Find the calls per sample, from the samples so far. The last try stays as a sample."""
    target = point.agree(meter.block_target())[0]
    took = rounds.took(meter)
    while took < target and meter.number < MAX_NUMBER and meter in rounds.live:
        growth = min(1.2 * target / took, 10) if took > 0 else 10
        meter.keep(0)
        meter.number = min(math.ceil(meter.number * growth), MAX_NUMBER)
        took = rounds.take(meter)


def _warm_up(point: PointRun, rounds: Rounds[BlockMeter], seconds: float) -> None:
    """Sample for a while, and keep those samples only if the next ones agree with them."""
    rounds.run_until(seconds)
    early, warm = rounds.count, rounds.elapsed
    rounds.run_until(min(warm + CONFIRM_S, point.budget))
    rounds.run_while(lambda: rounds.elapsed < point.budget and rounds.count < early + 3)
    if not rounds.count > early > 0:
        return
    differences = [_early_samples_differ(meter, early) for meter in rounds.live]
    if point.agree(any(differences))[0]:
        rounds.drop(early)
        for meter in rounds.live if point.options.number is None else ():
            if point.agree(rounds.took(meter) < meter.block_target() / 2)[0]:  # It has sped up.
                _calibrate(point, rounds, meter)
        for meter in rounds.live:
            meter.drop(len(meter.samples) - rounds.count)
        rounds.run_until(min(warm + RESTART_S, point.budget))


def _early_samples_differ(meter: BlockMeter, early: int) -> bool:
    first, later = median(meter.samples[:early]), median(meter.samples[early:])
    if first > 1.5 * later > 0:
        text = (
            f"Drifted at the start: the first calls took {units.ratio(first / later)} as "
            "long as later ones, and were left out as warm-up."
        )
        meter.variant.notes.append(Note(Code.WARM_UP, text))
    return abs(first - later) > WARM_UP_TOLERANCE * later


def _settle(point: PointRun, rounds: Rounds[BlockMeter]) -> None:
    next_look = 0.0

    def needs_more() -> bool:
        nonlocal next_look
        if rounds.count < (MIN_FOR_INTERVAL if len(rounds.live) > 1 else 1):
            return True
        if rounds.elapsed >= point.budget or rounds.count >= MAX_ROUNDS:
            return False
        if rounds.count < next_look:
            return True
        # Look again only after a quarter more: each look is a chance to stop on a fluke.
        next_look = 1.25 * rounds.count
        return bool(point.agree(not _is_settled(rounds.live))[0])

    rounds.run_while(needs_more)


def _is_settled(meters: list[BlockMeter]) -> bool:
    if any(meter.may_show_more for meter in meters):
        return False
    first, *others = everyone = [meter.samples for meter in meters]
    if not all(is_tight(samples, PRECISION) and not drift(samples) for samples in everyone):
        return False
    return all(verdicts.paired(first, samples).verdict != "unclear" for samples in others)


MAX_BUFFER_BYTES = 2**30


class Flusher:
    def __init__(self, used: devices.Devices) -> None:
        self._buffers = [
            torch.empty(min(2 * cache_bytes(d), MAX_BUFFER_BYTES) // 4, dtype=torch.int32, device=d)
            for d in used.used or [torch.device("cpu")]
        ]

    def __call__(self) -> None:
        for buffer in self._buffers:
            # Adding reads each line. A plain fill may use stores that bypass the cache.
            buffer.add_(1)
