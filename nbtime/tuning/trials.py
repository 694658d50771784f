"""Trying one candidate against the best so far: is it right, and is it clearly faster?"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from nbtime import units
from nbtime.capture.core.session import Session
from nbtime.capture.torch_private import private
from nbtime.errors import UsageError, one_line
from nbtime.results.tuning import SLOWER, ChangeStatus
from nbtime.stats import ratios
from nbtime.tuning import outputs
from nbtime.tuning.accuracy import Accuracy, Error
from nbtime.tuning.executor import Candidate, Executor
from nbtime.tuning.workload import Workload

#: A smaller speed-up is not worth the code.
MIN_GAIN = 1.03
MIN_ROUNDS, MAX_ROUNDS = 3, 14
#: The one-sided confidence that keeps a change, and the one that gives up on it.
KEEP, GIVE_UP = 0.99, 0.9
#: From this round on, it also gives up while the speed-up so far is below the first of these, or
#: is surely below the second: telling so small a gain from none would take many more rounds.
LATE_ROUND, LATE_GAIN, SMALL_GAIN = 5, 1.01, 1.06
#: Speed-ups so low that one round, or two, settle the matter.
HOPELESS = {1: 0.6, 2: 0.85}
#: A change with a smaller error is timed even so, since the user may want to allow it.
NEAR_MISS = 0.25
#: A first call is abandoned at this many times the best call, plus these seconds.
ABANDON_FACTOR, ABANDON_S = 4, 1.5


class _Abandoned(BaseException):
    """Ends a run early. The user's code and the compiler may catch any `Exception`."""

    def __init__(self, status: ChangeStatus, reason: str) -> None:
        self.status, self.reason = status, reason


@dataclass(frozen=True)
class Outcome:
    status: ChangeStatus
    reason: str = ""
    speedup: float | None = None
    #: For a kept candidate, against the best before it. Otherwise against the code as written.
    error: float | None = None
    total_error: float | None = None
    one_time_s: float | None = None


class Trial:
    def __init__(
        self, session: Session, executor: Executor, accuracy: Accuracy, workload: Workload
    ) -> None:
        self._session, self._executor = session, executor
        self._accuracy, self._workload = accuracy, workload
        self._best_failed = False

    def run(self, best: Candidate, candidate: Candidate, deadline: float) -> Outcome:
        """Raises only what the best candidate raises, such as the end of the user's iterator."""
        try:
            return self._judge(best, candidate, deadline)
        except _Abandoned as why:
            return Outcome(why.status, why.reason)
        except (Exception, SystemExit) as error:
            if isinstance(error.__context__, KeyboardInterrupt):  # Lightning exits on Ctrl-C.
                raise error.__context__ from None
            if self._best_failed or isinstance(error, UsageError | StopIteration):
                raise
            return Outcome("failed", one_line(error))

    def _judge(self, best: Candidate, candidate: Candidate, deadline: float) -> Outcome:
        accuracy = self._accuracy
        self._first_run(best, candidate, deadline)
        error = accuracy.of(candidate)
        # Dropout's masks depend on the dtype and the layout. Switching it off may compile again,
        # so that waits until the candidate is known to be faster.
        is_in_doubt = self._workload.draws and error.what != outputs.DATA
        is_in_doubt &= not accuracy.allows(error)
        if not (is_in_doubt or accuracy.allows(error) or (error.size or 0.0) < NEAR_MISS):
            return self._inexact(error)
        speedup, is_faster = self.compare(best, candidate, deadline)
        if is_in_doubt and is_faster:
            error = accuracy.of(candidate, with_dropout=False)
        if not accuracy.allows(error) and (is_faster or not is_in_doubt):
            return self._inexact(error, speedup, is_faster)
        # What the best candidate spends on its own edits is spent again in every run.
        usual_s = max(median(best.startups) - best.call_s, 0.0)
        one_time_s = max(candidate.first_startup - candidate.call_s - usual_s, 0.0)
        if not is_faster:
            known = None if is_in_doubt else error.size
            return Outcome("no gain", _why_no_gain(speedup), speedup, known, None, one_time_s)
        own = accuracy.between(best, candidate, not is_in_doubt) if best.edits else error
        return Outcome("kept", "", speedup, own.finite, error.size, one_time_s)

    def _inexact(
        self, error: Error, speedup: float | None = None, is_faster: bool = False
    ) -> Outcome:
        reason = self._accuracy.reason(error)
        if is_faster:
            reason = f"{units.ratio(speedup)} faster, but {reason}"
        return Outcome("inexact", reason, speedup, error.finite)

    def _first_run(self, best: Candidate, candidate: Candidate, deadline: float) -> None:
        edit, limit_s = candidate.edits[-1], ABANDON_FACTOR * max(best.startups) + ABANDON_S
        may_be_slow = edit.starts_slowly or candidate.compiles or self._workload.has_compiled_code

        def check_time(running_s: float) -> None:
            if self._session.clock() > deadline:
                raise _Abandoned("not tried", "the budget ran out during its first run")
            if running_s > limit_s and not may_be_slow:
                raise _Abandoned("no gain", f"stopped after {ABANDON_FACTOR} times a call's time")

        graphs, refusals = private.compiler_counts()
        self._executor.outputs(candidate, check_time=check_time)
        if private.compiler_counts()[1] > refusals:
            raise _Abandoned("failed", "torch.compile reached its recompile limit")
        if edit.compiles and not best.compiles and private.compiler_counts()[0] == graphs:
            raise _Abandoned("no gain", "torch.compile compiled nothing")

    def compare(self, best: Candidate, candidate: Candidate, deadline: float) -> tuple[float, bool]:
        """Sample the two in turns. Returns the speed-up, and whether it is clear."""
        gains: list[float] = []
        # A far slower candidate gets fewer calls, unless that was its one-time cost.
        is_warm = self._executor.compared_calls > 1
        call_s = max(best.call_s, is_warm * candidate.watched_s / ABANDON_FACTOR)
        # One round may have been disturbed, so it decides only if the first run was slow too.
        least = 1 if HOPELESS[1] * candidate.watched_s > best.call_s else 2
        while (is_faster := _verdict(gains) if len(gains) >= least else None) is None:
            if len(gains) >= MIN_ROUNDS and self._session.clock() > deadline:
                break
            times = {}
            for one in (best, candidate)[:: 1 if len(gains) % 2 else -1]:
                self._best_failed = one is best
                times[one] = self._executor.sample(one, call_s)
            self._best_failed = False
            gains.append(times[best] / times[candidate])
        return ratios.centre(gains), bool(is_faster)


def _verdict(gains: Sequence[float]) -> bool | None:
    """Whether these rounds show a speed-up. None asks for another round."""
    if len(gains) < MIN_ROUNDS:
        return False if max(gains) < HOPELESS.get(len(gains), 0) else None
    if ratios.bounds(gains, KEEP)[0] > 1 and ratios.centre(gains) >= MIN_GAIN:
        return True
    is_late, highest = len(gains) >= LATE_ROUND, ratios.bounds(gains, GIVE_UP)[1]
    if is_late and (ratios.centre(gains) < LATE_GAIN or highest < SMALL_GAIN):
        return False
    return False if len(gains) >= MAX_ROUNDS or highest < MIN_GAIN else None


def _why_no_gain(speedup: float) -> str:
    return f"{units.ratio(1 / speedup)} slower" if speedup < SLOWER else "not clearly faster"
