"""The search: adding one change at a time to the best combination so far."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

from nbtime import units
from nbtime.capture.core.session import Session
from nbtime.capture.torch_private import private_state
from nbtime.results.tuning import ChangeRow
from nbtime.stats import ratios
from nbtime.tuning.changes.base import Change, NotApplicable
from nbtime.tuning.edits import Edit
from nbtime.tuning.executor import Candidate, Executor
from nbtime.tuning.trials import MIN_GAIN, MIN_ROUNDS, Outcome, Trial
from nbtime.tuning.workload import Workload

#: Compiling is not started with less time than this.
MIN_COMPILE_S = 10.0
#: Nor where this share of the time goes to waiting for data, which compiling cannot shorten.
DATA_BOUND = 0.75
#: A change that was no slower than this is tried again once others are kept.
SECOND_CHANCE = 0.75
#: The final comparison takes between so many rounds, until the speed-up is known this well.
FINAL_ROUNDS, FINAL_PRECISION, FINAL_CONFIDENCE = (7, 20), 1.05, 0.95
#: Fewer rounds will do once they have lasted so long, which outweighs a passing disturbance.
FINAL_S = 3.0


@dataclass
class Step:
    """A kept change. Its candidate has the earlier steps' edits too."""

    change: Change
    candidate: Candidate
    total_error: float | None


class Final(NamedTuple):
    """The times per call in the final comparison."""

    before_s: float
    #: As written, but reusing freed memory. None where that was not timed apart.
    reuse_s: float | None
    after_s: float


class Search:
    def __init__(
        self,
        session: Session,
        executor: Executor,
        trial: Trial,
        plain: Candidate,
        deadline: float,
        report: Callable[[str], None],
    ) -> None:
        self._session, self._executor, self._trial = session, executor, trial
        self._plain, self._deadline, self._report = plain, deadline, report
        self.steps: list[Step] = []
        #: The search reuses freed memory. Where that matters, this is the plain code without it.
        self.as_written = plain
        #: The changes that have been settled, by name.
        self.rows: dict[str, ChangeRow] = {}
        #: For each change that was tried, the candidate that it was to beat.
        self._tried_on: dict[str, Candidate] = {}
        self.final: Final | None = None
        #: The least time that the changes which were not started would have needed.
        self.lacking_s = 0.0
        self._compiled_before = private_state.compiled_code()

    @property
    def best(self) -> Candidate:
        return self.steps[-1].candidate if self.steps else self._plain

    @property
    def edits(self) -> list[Edit]:
        """All that it takes to make a fresh process as fast as the best candidate."""
        heap = self._executor.heap
        needs_reuse = self.steps and (self.as_written is not self._plain or heap.is_full)
        return [*([heap.edit] if heap.edit and needs_reuse else []), *self.best.edits]

    @property
    def speedup_so_far(self) -> float:
        speedup = 1.0
        for step in self.steps:
            speedup *= self.rows[step.change.name].speedup or 1.0
        return speedup

    def run(self, changes: Sequence[Change], workload: Workload) -> None:
        self._session.undo.push(self._forget_compiled_code)
        offers = dict(self._offers(changes, workload))
        self.as_written = self._executor.with_page_faults(self._plain) or self._plain
        ranked = sorted(offers, key=lambda change: -change.promise(workload))
        if workload.has_compiled_code:  # Any change to the model compiles it again.
            ranked.sort(key=lambda change: not change.part)
        cheap = [change for change in ranked if not offers[change][0].compiles]
        for change in cheap:
            self._try(change, offers[change], workload)
        for change in cheap:  # Changes help one another, and a shorter call shows smaller gains.
            if self._deserves_second_chance(change):
                self._try(change, offers[change], workload)
        for change in (change for change in ranked if change not in cheap):
            self._try(change, offers[change], workload)
            for other in cheap:
                row = self.rows[other.name]
                speedup, is_compiled = row.speedup or 0.0, self.best.compiles
                if row.status == "no gain" and other.may_gain_compiled(speedup, is_compiled):
                    self._try_compiled(other, offers[other], change, offers[change][0])
        self._confirm()

    def _offers(
        self, changes: Sequence[Change], workload: Workload
    ) -> Iterator[tuple[Change, list[Edit]]]:
        for change in changes:
            try:
                yield change, list(change.edits(workload))
            except NotApplicable as why:
                self.rows[change.name] = ChangeRow(change.name, "not applicable", reason=str(why))

    def _deserves_second_chance(self, change: Change) -> bool:
        row = self.rows[change.name]
        is_near = row.speedup >= SECOND_CHANCE if row.speedup else change.part is not None
        return row.status == "no gain" and is_near and self._tried_on[change.name] is not self.best

    def _try(self, change: Change, edits: Sequence[Edit], workload: Workload) -> None:
        self._tried_on[change.name] = self.best
        share = workload.shares[change.part] if change.part else 1.0
        if share * self.speedup_so_far < 1 - 1 / MIN_GAIN:
            reason = f"the {change.part} takes only {units.percent(share)} of the time"
            self.rows[change.name] = ChangeRow(change.name, "no gain", reason=reason)
            return
        if edits[0].compiles and self.best.data_share > DATA_BOUND:
            reason = f"waiting for data takes {units.percent(self.best.data_share)} of the time"
            self.rows[change.name] = ChangeRow(change.name, "not tried", reason=reason)
            return
        status, recompiles = "", workload.has_compiled_code and not change.part
        for edit in edits:
            if edit.after is None or status in edit.after:
                candidate = Candidate([*self._before(change).edits, edit])
                outcome = self._outcome(candidate, edit.title, edit.compiles or recompiles)
                self._settle(change, edit, candidate, outcome)
                status = outcome.status

    def _before(self, change: Change) -> Candidate:
        """The best candidate, less the edit of this change that its next edit would replace."""
        others = [step for step in self.steps if step.change is not change]
        return others[-1].candidate if others else self._plain

    def _try_compiled(
        self, change: Change, edits: Sequence[Edit], compiler: Change, compiling: Edit
    ) -> None:
        """Try a change that may gain only once the model is compiled."""
        if not (self.best.compiles or self.rows[compiler.name].status == "no gain"):
            return
        base, status = self._before(change), ""
        first = base.edits if base.compiles else [*base.edits, compiling]
        for edit in edits:
            if edit.after is None or status in edit.after:
                candidate = Candidate([*first, edit])
                outcome = self._outcome(candidate, f"{edit.title} with {compiling.title}", True)
                if (status := outcome.status) != "kept":
                    continue
                self._settle(change, edit, candidate, outcome)
                if not base.compiles:
                    reason = f"its gain is in the row for {change.name}"
                    row = ChangeRow(compiler.name, "kept", compiling.title, reason=reason)
                    self.rows[compiler.name] = row

    def _outcome(self, candidate: Candidate, title: str, compiles: bool) -> Outcome:
        best = self.best
        # A first run, a few rounds, and then the final comparison with this candidate in it.
        rounds_s = 2 * MIN_ROUNDS * _cost(best)
        own_s = self._executor.compared_calls * best.call_s + MIN_COMPILE_S * compiles
        final_s = MIN_ROUNDS * (sum(map(_cost, self._finalists())) + _cost(best))
        if self._session.clock() + own_s + rounds_s + final_s > self._deadline:
            self.lacking_s += own_s + rounds_s + final_s
            needed = units.seconds(own_s + rounds_s + final_s)
            return Outcome("not tried", f"it needs at least {needed}, and the budget had less left")
        so_far = f"; {units.ratio(self.speedup_so_far)} faster so far" if self.steps else ""
        self._report(f"trying {title}{so_far}")
        if not best.compiles:
            self._forget_compiled_code()
        return self._trial.run(best, candidate, self._deadline - final_s)

    def _forget_compiled_code(self) -> None:
        """What the search compiled would count towards the user's recompile limit."""
        private_state.forget_compiled_code(self._compiled_before)

    def _settle(self, change: Change, edit: Edit, candidate: Candidate, outcome: Outcome) -> None:
        row = ChangeRow(
            change.name, outcome.status, edit.title, outcome.speedup, outcome.error,
            outcome.one_time_s, outcome.reason,
        )  # fmt: skip
        earlier = self.rows.get(change.name)
        if outcome.status != "kept":
            candidate.outputs.clear()
            if earlier is None or _says_more(row, earlier):
                self.rows[change.name] = row
            return
        if self.steps:
            self.best.outputs.clear()
        steps = self.steps
        if earlier and earlier.status == "kept":  # It replaces the change's previous edit.
            steps = steps[:-1]
            row = dataclasses.replace(
                row,
                speedup=(row.speedup or 1.0) * (earlier.speedup or 1.0),
                error=max(filter(None, (row.error, earlier.error)), default=row.error),
            )
        step = Step(change, candidate, outcome.total_error)
        self.rows[change.name], self.steps = row, [*steps, step]

    def _finalists(self) -> list[Candidate]:
        kept = (step.candidate for step in self.steps)
        return list(dict.fromkeys([self.as_written, self._plain, *kept]))

    def _confirm(self) -> None:
        """Time the kept changes afresh, since the samples that chose them flatter them."""
        if not self.steps:
            return
        self._report(f"confirming the speed-up of {units.ratio(self.speedup_so_far)}")
        if self.as_written is self._plain and self._executor.with_page_faults(self.best):
            as_written = Candidate(reuses_memory=False)
            self._executor.sample(as_written, self._plain.call_s)
            self.as_written = as_written
        finalists, call_s = self._finalists(), self._plain.call_s
        times: dict[Candidate, list[float]] = {one: [] for one in finalists}
        before, plain = times[self.as_written], times[self._plain]
        rows = [plain, *(times[step.candidate] for step in self.steps)]
        while not self._is_confirmed(rows, sum(map(_cost, finalists))):
            for one in finalists[:: -1 if len(before) % 2 else 1]:
                times[one].append(self._executor.sample(one, call_s))
        typical = list(map(ratios.centre, rows))
        while self.steps:
            gains, last = _gains(plain, times[self.best]), len(self.steps)
            is_clear = min(gains) > 1 or ratios.bounds(gains, FINAL_CONFIDENCE)[0] > 1
            if is_clear and MIN_GAIN * typical[last] <= min(typical[:last]):
                break
            self._drop_last(typical[last - 1] / typical[last])
        for step, earlier, own in zip(self.steps, typical, typical[1:], strict=False):
            row = self.rows[step.change.name]
            self.rows[row.change] = dataclasses.replace(row, speedup=earlier / own, time_s=own)
        before_s = ratios.centre(before)
        if self.steps:
            reuse_s = None if before is plain else typical[0]
            self.final = Final(before_s, reuse_s, typical[len(self.steps)])
        else:
            self.final = Final(before_s, None, before_s)

    def _is_confirmed(self, rows: Sequence[Sequence[float]], round_s: float) -> bool:
        """`rows` has the samples of the plain code, and then those after each kept change."""
        gains = _gains(rows[0], rows[-1])
        if len(gains) < MIN_ROUNDS:
            return False
        is_late = self._session.clock() + round_s > self._deadline
        if len(gains) >= FINAL_ROUNDS[1] or is_late or self._executor.heap.is_full:
            return True
        low, high = ratios.bounds(gains, FINAL_CONFIDENCE)
        is_enough = len(gains) >= FINAL_ROUNDS[0] or len(gains) * round_s >= FINAL_S
        # Each change was clearly faster before, so one that now is not may have been disturbed.
        each_gains = all(a > b for a, b in itertools.pairwise(map(ratios.centre, rows)))
        return is_enough and each_gains and high / low < FINAL_PRECISION**2 and low > 1

    def _drop_last(self, speedup: float) -> None:
        dropped = self.steps[-1].candidate.edits
        self.steps = self.steps[:-1]
        titles = {edit.title for edit in dropped if edit not in self.best.edits}
        reason = "its gain did not hold in the final comparison"
        for row in [row for row in self.rows.values() if row.title in titles]:
            self.rows[row.change] = dataclasses.replace(
                row, status="no gain", speedup=row.speedup and speedup, reason=reason
            )


def _cost(candidate: Candidate) -> float:
    return median(candidate.sample_costs)


def _gains(before: Sequence[float], after: Sequence[float]) -> list[float]:
    return [one / other for one, other in zip(before, after, strict=True)]


def _says_more(row: ChangeRow, earlier: ChangeRow) -> bool:
    """Whether a change's row shows this outcome, which was not kept, over an earlier one."""
    order = ("not tried", "failed", "inexact", "no gain", "kept")
    return (order.index(row.status), row.speedup or 0) > (
        order.index(earlier.status),
        earlier.speedup or 0,
    )
