"""One point of a measurement: set-up, the guard, the devices, and what its ranks agree on."""

import contextlib
import traceback
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch

from nbtime.capture.run.pace import Pace
from nbtime.capture.run.program import BoundVariant, Program
from nbtime.capture.run.status import Listener, Status
from nbtime.capture.run.variant import VariantRun
from nbtime.capture.runtime import (
    devices,
    environment,
    objects,
    patches,
    values,
)
from nbtime.capture.runtime.ranks import Ranks
from nbtime.capture.runtime.session import Session
from nbtime.capture.runtime.troubles import Extent
from nbtime.capture.state.guard import Guard
from nbtime.capture.state.reach import Reach
from nbtime.capture.tracing import registry
from nbtime.errors import RankError, UsageError, add_hint
from nbtime.options import Options
from nbtime.results.base import Value

_Result = TypeVar("_Result")


class Regrouped(BaseException):
    """Further ranks turned out to be linked in the middle of the sampling."""


class PointRun:
    """All variants at one point, from the set-up on.

    Build one inside an undo scope: when the scope ends, all is as it was before the set-up.
    """

    def __init__(
        self,
        session: Session,
        program: Program,
        point: Mapping[str, Any],
        options: Options,
        ranks: Ranks,
        listener: Listener | None = None,
    ) -> None:
        self.session, self.program, self.options = session, program, options
        self.ranks, self._listener = ranks, listener
        self.tell(Status("setting up"))
        self.reads: set[str] = set()
        self.used = devices.Devices(options.device)
        #: None with `once`, which puts nothing back.
        self.guard: Guard | None = None
        if not options.once:
            self.guard = Guard(session, self.used, program.namespace, registry.checkpoint)
        with ranks.links.hearing_pairs(session.undo):
            bound = self._set_up(point)
        self.work = program.work(point)
        with session.without_collection():
            self.variants = [self._variant(code) for code in bound]
            if self.guard:
                self.guard.remember(variant.reach for variant in self.variants)
        self._others_follow = bool(point) or len(self.variants) > 1
        #: How many ranks agreed on the state of the variants.
        self._agreed_ranks = 1
        self.budget = options.budget
        #: Set while other points are still to be timed.
        self.postpones_profiles = False
        #: Whether an interrupt is held in `interrupt`, so that the samples so far give results.
        self.holds_interrupt = False
        self.interrupt: KeyboardInterrupt | None = None
        #: Whether the sampling came to its own end.
        self.has_sampled = False

    @property
    def has_listener(self) -> bool:
        return self._listener is not None

    def tell(self, status: Status) -> None:
        """Call it only between timed spans. What the listener takes is not part of the budget."""
        if self._listener:
            with self.session.pause():
                self._listener(status)

    @contextlib.contextmanager
    def until_interrupted(self) -> Iterator[None]:
        """Hold the first interrupt, after which no code runs. A second one gives up."""
        try:
            yield
        except KeyboardInterrupt as interrupt:
            if self.interrupt or not self.holds_interrupt:
                raise
            with self.session.pause():
                self.ranks.share(interrupt, Extent.RUN)
            self.interrupt = interrupt

    def keeping_profile(self, variant: VariantRun, call: Callable[[], Any]) -> Callable[[], Any]:
        """With `once`, an interrupted `call` returns, so that all that watches it ends as usual.

        Not in a sweep, where part of a run would be compared with whole ones.
        """
        if not self.options.once or self._others_follow:
            return call

        def interruptible() -> Any:
            with self.until_interrupted():
                return call()
            variant.is_cut_short = True
            if self.options.memory and self.interrupt:  # Its frames' tensors would count as kept.
                traceback.clear_frames(self.interrupt.__traceback__)
            return None

        return interruptible

    def results(
        self, build: Callable[[VariantRun], _Result], sampled: Container[VariantRun]
    ) -> dict[VariantRun, _Result]:
        """Build one for each variant that is among the `sampled`, or is not to be repeated."""
        self.has_sampled = not self.interrupt
        found: dict[VariantRun, _Result] = {}
        for variant in self.variants:
            needs_no_more = variant.has_made_first_call and (self.options.once or variant.is_slow)
            if variant.error or (self.interrupt and not (variant in sampled or needs_no_more)):
                continue
            with self.until_interrupted():
                found[variant] = build(variant)
            if variant not in found:  # This time no probe runs.
                found[variant] = build(variant)
        return {variant: result for variant, result in found.items() if not variant.error}

    def _set_up(self, point: Mapping[str, Any]) -> list[BoundVariant]:
        undo, program, guard = self.session.undo, self.program, self.guard
        scope = program.bind(point, undo)
        reach = Reach([scope] if scope else [])
        self.reads |= reach.reads
        if guard:
            program.keep_names(undo)
        if not (scope and guard):
            return program.prepare(point)
        with self.session.without_collection():
            guard.remember([reach])
        with guard.observing():
            patches.module_calls(undo, guard.meet, {})
            return program.prepare(point)

    def _variant(self, code: BoundVariant) -> VariantRun:
        reach = Reach([code.scope])
        self.reads |= reach.reads
        variant = VariantRun(code, reach, devices.Devices(self.options.device), Pace(self.ranks))
        reached = (one.value for one in reach.found.values())
        found = {value.device for value in reached if objects.is_a(value, torch.Tensor)}
        found |= devices.mentioned(reach.words)
        variant.used.add(found)
        self.used.add(found)
        self.used.refuse_unwaitable()
        named = [(name, tensor) for name, tensor in reach.tensors if name.isidentifier()]
        owners = tuple(f"{name}." for name, _ in (*reach.modules, *reach.training_state))
        held = [(name, tensor) for name, tensor in reach.tensors if not name.startswith(owners)]
        variant.inputs = values.describe(named or held[:3])
        if not self.guard:  # The code may be about to free these.
            reach.found, reach.tensors = {}, []
        return variant

    def active(self) -> list[VariantRun]:
        """The variants that may run again."""
        return [variant for variant in self.variants if self.is_active(variant)]

    def is_active(self, variant: VariantRun) -> bool:
        return not (self.options.once or variant.error or variant.is_slow or self.interrupt)

    def switch_to(self, variant: VariantRun) -> None:
        """Put the variant's own state in place, as its calls so far have left it."""
        if self.guard:
            self.guard.switch(variant)

    def environment(self, variant: VariantRun) -> dict[str, Value | None]:
        conditions = environment.describe(variant.used)
        if variant.pace.communicates and self.ranks.are_several:
            conditions["ranks"] = self.ranks.count
        return conditions

    def agree(self, *numbers: float, lines_up: bool = True) -> list[float]:
        """Meet the linked ranks, and give each number's largest value among them."""
        agreed = self.ranks.largest(*numbers, lines_up=lines_up)
        self.check_ranks()
        return agreed

    def check_ranks(self) -> None:
        if self.ranks.is_sampling and self.ranks.count != self._agreed_ranks:
            raise Regrouped

    def prepare(self, variant: VariantRun, lines_up: bool = True) -> None:
        """Before a later call. No rank goes on alone into code that may communicate."""
        if variant.has_each:
            self.agree(lines_up=False)
        variant.prepare()
        if variant.has_each:
            self.agree(lines_up=lines_up)

    @contextlib.contextmanager
    def later_calls(self, variant: VariantRun, count: int) -> Iterator[None]:
        """Round one sample of so many calls, and the meeting that follows it."""
        assert self.guard and variant.work
        self.switch_to(variant)
        before = self.guard.events.copy()
        with self.attempt(variant):
            yield
            variant.work.add_sample(count, self.guard.events - before)
        if variant.accumulating and variant.work.has_stepped and not self.options.backward:
            variant.accumulating = []  # It accumulates on purpose.

    def finish_sampling(self, variant: VariantRun, times: Sequence[float]) -> None:
        """Note whether the later calls, which took these times, did what the first did."""
        if variant.work and variant.first_call is not None and times:
            self.switch_to(variant)
            # Compiling makes a first call slow, and says nothing of its work.
            first_call = None if variant.compiled else variant.first_call
            variant.notes += variant.work.notes(first_call, times, self.program.repeat_hint)

    @contextlib.contextmanager
    def attempt(self, variant: VariantRun) -> Iterator[None]:
        """Keep an error in the user's code with its variant, so that the others go on.

        The block must end with a meeting, at which the variant then fails on all linked ranks.
        """
        self.ranks.place["variant"] = f"variant {self.variants.index(variant) + 1}"
        try:
            with self.ranks.sharing(Extent.VARIANT):
                yield
        except UsageError:
            raise
        except Exception as error:
            if self.interrupt:  # None of the user's code has run since.
                raise
            if self.ranks.extent > Extent.VARIANT:
                raise
            if variant.has_made_first_call and not isinstance(error, RankError):
                add_hint(
                    error,
                    "The first run worked and a later one failed. If the code uses something up "
                    f"or makes it grow, {self.program.repeat_hint}.",
                )
            if self._others_follow:  # They may need the memory that its frames hold.
                traceback.clear_frames(error.__traceback__)
            variant.error = error
            variant.code.reset()
        finally:
            self.ranks.place.pop("variant", None)

    def agree_on_variants(self) -> None:
        self._agreed_ranks = self.ranks.count
        for variant in self.variants:
            own = variant.is_slow, bool(variant.code.each), bool(variant.error), not variant.error
            variant.is_slow, variant.has_each, fails, works = map(bool, self.agree(*own))
            if fails and works:  # It failed before these ranks knew of each other.
                self._share_failure(variant)
        if not self.options.once:
            self.ranks.choose_starting_lines(self.used)
        self.budget = self.agree(self.budget)[0]

    def _share_failure(self, variant: VariantRun) -> None:
        with self.attempt(variant):
            if variant.error:
                raise variant.error
            self.agree()

    def of(self, variant: VariantRun) -> str:
        """Words that name a variant in a status, if there are several."""
        return f" of {variant.code.name}" if len(self.variants) > 1 else ""
