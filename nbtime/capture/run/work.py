"""Noticing that a variant's calls do not all do the same work, and saying what to type."""

import collections
from collections.abc import Iterator, Sequence
from statistics import fmean, median

from nbtime import units
from nbtime.capture.state import footprint
from nbtime.capture.state.footprint import Change, Footprint
from nbtime.capture.state.guard import BACKWARD, Guard
from nbtime.notes import Code, Note
from nbtime.stats.summary import drift, heavy_tail

#: Warming up can make a first call several times slower. It did other work only beyond this.
FIRST_CALL_FACTOR, FIRST_CALL_EXCESS_S = 20, 1e-3
#: Samples did different work when one had fewer than this share of another's optimizer steps.
EVEN_SHARE = 0.75
#: A step that comes in more than this share of the calls is skipped at times, as a scaler does.
RARE = 0.6
#: Later calls with this many times fewer backward passes found the training done.
FEWER_PASSES = 2
#: So many rare steps show their rhythm.
CYCLES = 3
Events = collections.Counter[object]


class WorkLog:
    """What one variant's first call did, to hold against what its later calls do."""

    def __init__(self, guard: Guard, reaches_an_optimizer: bool) -> None:
        self._guard, self._reaches_an_optimizer = guard, reaches_an_optimizer
        self._before = footprint.of(guard.snapshot) if guard.has_run_code else {}
        self._events_before = guard.events.copy()
        self._first: Footprint = {}
        self.first_events: Events = collections.Counter()
        #: For each later sample, warm-up included: its calls, and its backward passes and steps.
        self.samples: list[tuple[int, Events]] = []
        self._samples_with_a_step = 0

    def first_call_ends(self) -> None:
        self._first = footprint.of(self._guard.snapshot)
        self.first_events = self._guard.events - self._events_before
        if self._first and not self.first_events:
            self._guard.expect_other_work()

    def add_sample(self, calls: int, events: Events) -> None:
        self.samples.append((calls, events))
        self._samples_with_a_step += _has_a_step(events)

    @property
    def has_stepped(self) -> bool:
        return _has_a_step(self.first_events) or self._samples_with_a_step > 0

    def may_show_more(self, times: Sequence[float]) -> bool:
        """Whether there are signs of a rare step that these samples do not yet show well."""
        if 0 < len(heavy_tail(times)) < CYCLES:
            return True
        if not (self._reaches_an_optimizer and self.first_events[BACKWARD]):
            return False
        return self._samples_with_a_step < CYCLES

    def period(self) -> int | None:
        """Every how many calls the rarest event comes, if the samples differ by it."""
        if not self.samples:
            return None
        number = self.samples[-1][0]
        alike = [events for calls, events in self.samples if calls == number]
        periods = []
        for key in {key for events in alike for key in events}:
            counts = [events[key] for events in alike]
            if min(counts) < EVEN_SHARE * max(counts) and fmean(counts) < RARE * number:
                periods.append(_period(counts, number))
        return max(periods, default=None)

    def notes(
        self, first_call: float | None, times: Sequence[float], advice: str
    ) -> Iterator[Note]:
        """Call it with the variant's own state in place, once its `times` are sampled."""
        last = footprint.of(self._guard.snapshot) if self._first else {}
        own = {
            r: change
            for r, change in self._first.items()
            if not change.is_same_as(self._before.get(r))
        }
        if why := self._why_only_the_first(own, last, first_call, median(times)):
            yield Note(
                Code.FIRST_CALL_ONLY,
                f"Only the first call did the work: {why}. The times here are those of the later "
                f"calls. If the code uses something up, {advice}.",
            )
        elif grown := self._grown(own, last, is_slowing=(drift(times) or 1) > 1):
            yield Note(
                Code.GROWING,
                f"The calls do not do the same work: {units.listing(grown)} grew with each of "
                f"them. To time one size, {advice}.",
            )

    def _why_only_the_first(
        self, first: Footprint, last: Footprint, first_call: float | None, later: float
    ) -> str | None:
        if self.first_events[BACKWARD] and not any(events for _, events in self.samples):
            trainers = list(self._guard.trainers.values())[-1:]
            return (
                f"{trainers[0] if trainers else 'the code'} ran no backward pass in the later ones"
            )
        most = max((events[BACKWARD] / calls for calls, events in self.samples), default=0.0)
        if most >= 1 and most * FEWER_PASSES <= self.first_events[BACKWARD]:
            return (
                f"it ran {self.first_events[BACKWARD]:,} backward passes, and no later one more "
                f"than {units.count(most)}"
            )
        if first_call is None or first_call < max(
            FIRST_CALL_FACTOR * later, later + FIRST_CALL_EXCESS_S
        ):
            return None
        # An optimizer makes its state in the first call, and that is only a part of each step.
        still_trains = any(
            change.is_owned and change.is_of_a_tensor and not change.is_same_as(first.get(record))
            for record, change in last.items()
        )
        names = {
            change.name: None
            for record, change in first.items()
            if change.is_same_as(last.get(record)) and not (change.is_owned and still_trains)
        }
        if not names:
            return None
        changed = units.listing(list(names))
        return f"it took {units.seconds(first_call)}, and was the only one to change {changed}"

    def _grown(self, first: Footprint, last: Footprint, is_slowing: bool) -> list[str]:
        names: dict[str, None] = {}
        for record, change in first.items():
            before = self._before.get(record) or Change("", False, False, False, 0, 0, ())
            if (later := last.get(record)) is None:
                continue
            has_more_elements = before.elements < change.elements < later.elements
            has_more_items = before.items < change.items < later.items
            # A list of the user's that merely logs the calls has its own note.
            is_models_own = change.is_owned and not change.is_in_library
            if has_more_elements or (has_more_items and (is_models_own or is_slowing)):
                names[change.name] = None
        return list(names)


def _has_a_step(events: Events) -> bool:
    return any(key != BACKWARD for key in events)


def _period(counts: Sequence[int], calls_per_sample: int) -> int:
    peaks = [i for i, count in enumerate(counts) if count > min(counts)]
    if calls_per_sample == 1 and len(peaks) > 1:
        return round((peaks[-1] - peaks[0]) / (len(peaks) - 1))
    return max(2, round(calls_per_sample / fmean(counts)))
