"""Deciding whether a variant's state is restored before each call.

Code that changes its state with every call is reset from the start, unless it trains. Any code is
reset once its calls turn out to differ, or a later one fails where the first did not.
"""

from collections.abc import Callable, Sequence

from nbtime.capture.benchmark.variant import Reset, ResetMode, VariantRun
from nbtime.capture.state.guard import StateGuard

#: Work that only the first call does is a warm-up, unless it makes the call this much slower.
FIRST_CALL_FACTOR, FIRST_CALL_EXCESS_S = 2, 1e-4
#: More for a training step, which may also have to make its optimizer's state.
TRAINING_FACTOR, TRAINING_EXCESS_S = 4, 1e-3


def choose(guard: StateGuard, variant: VariantRun, time_a_call: Callable[[], float | None]) -> None:
    """Choose the reset of code that does not train, before sampling and with its state in place.

    `time_a_call` returns None if the call fails.
    """
    work = variant.work
    assert work
    if variant.reset.mode is not ResetMode.NEVER:
        return
    changes = work.state_changes()
    # Extra calls would leave more behind, so code with lasting effects gets none to find out.
    if guard.files.backups.has_deleted() or (work.wrote_values and work.has_lasting_effects):
        variant.reset = Reset(ResetMode.EACH_CALL, guard.resetter())
        return
    if not changes or (second := time_a_call()) is None:
        return
    last = work.current_changes()
    limit = FIRST_CALL_FACTOR * second + FIRST_CALL_EXCESS_S
    if not all(change.is_same_as(last.get(record)) for record, change in changes.items()):
        has_grown = any(last[r].size != c.size for r, c in changes.items() if r in last)
        needs_each = has_grown or work.has_lasting_effects
        mode = ResetMode.EACH_CALL if needs_each else ResetMode.TRY_BLOCKS
        variant.reset = Reset(mode, guard.resetter())
    elif (variant.first_call or 0) > limit and not variant.compiled:
        variant.reset = Reset(ResetMode.EACH_CALL, guard.resetter())
        if (again := time_a_call()) is not None and again <= limit:
            variant.reset = Reset()


def calls_differ(variant: VariantRun, times: Sequence[float]) -> bool:
    """After the sampling: whether to start again, with everything reset that can be."""
    if variant.reset.mode is ResetMode.EVERYTHING or not (variant.work and times):
        return False
    differences = variant.work.differences(variant.first_call_without_compiling, times, "")
    return any(difference.can_be_undone for difference in differences)


def did_more_at_first(
    guard: StateGuard, variant: VariantRun, later: float, time_a_call: Callable[[], float | None]
) -> bool:
    """For a training step whose first call was far slower: whether that was more than a warm-up."""
    work, limit = variant.work, TRAINING_FACTOR * later + TRAINING_EXCESS_S
    assert work
    is_reset = variant.reset.mode is not ResetMode.NEVER
    if is_reset or not (work.first_events and work.changes_users_objects):
        return False
    if (variant.first_call_without_compiling or 0) <= limit:
        return False
    guard.resetter()()
    return (time_a_call() or 0) > limit


def reset_everything(guard: StateGuard, variant: VariantRun, hides_new_files: bool) -> None:
    assert variant.work
    variant.reset = Reset(ResetMode.EVERYTHING, guard.resetter(hides_new_files=hides_new_files))
    variant.work.samples.clear()


def avoids_error(guard: StateGuard, variant: VariantRun, error: BaseException, calls: int) -> bool:
    """Whether resetting avoids an error that came within the first `calls` calls.

    It does if the calls, made again from the user's state, work at first and then fail alike.
    """
    work = variant.work
    assert work
    can_restore = any(change.is_restorable for change in work.first.values())
    has_state = can_restore or work.first_events or guard.files.backups
    if variant.reset.mode is ResetMode.EVERYTHING or not has_state:
        return False
    variant.reset = Reset()
    variant.code.reset()
    guard.adopt_all()
    guard.resetter(hides_new_files=True)()
    for made in range(calls):
        try:
            variant.prepare()
            variant.whole_call()
        except (Exception, SystemExit) as again:
            return made > 0 and type(again) is type(error)
        finally:
            variant.code.reset()
    return False
