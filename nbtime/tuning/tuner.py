"""Tuning a program from start to end: its session, its search and its result."""

import contextlib
import difflib
import logging
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from nbtime import units
from nbtime.capture.benchmark.point import Listener, PointRun, Status
from nbtime.capture.benchmark.program import Program
from nbtime.capture.core import devices, environment, session
from nbtime.capture.decorate import registry
from nbtime.capture.distributed import peers
from nbtime.capture.distributed.coordinator import Coordinator
from nbtime.capture.torch_private import private
from nbtime.errors import UsageError, add_hint
from nbtime.notes import Code, Note, code_of, leading_first
from nbtime.options import Options
from nbtime.results.tuning import ChangeRow, Tuning
from nbtime.tuning import advice, changes, edits, heap
from nbtime.tuning.accuracy import Accuracy
from nbtime.tuning.applying import Applier
from nbtime.tuning.executor import Candidate, Executor
from nbtime.tuning.search import Search
from nbtime.tuning.trials import MIN_ROUNDS, Trial
from nbtime.tuning.workload import Workload

#: Trying a single change takes at least so many calls.
MIN_CALLS = 4 * MIN_ROUNDS + 4
_NOT_WORK = (Code.GENERATOR,)


class Tuner:
    """`result` holds what was found, even after an error or an interrupt."""

    def __init__(
        self,
        program: Program,
        options: Options,
        listener: Listener | None,
        global_variables: dict[str, Any],
    ) -> None:
        self._globals = global_variables
        self._program, self._options, self._listener = program, options, listener
        self._changes = changes.every()
        self._left_out = dict(self._reasons_to_leave_out())
        if len(program.variants) > 1 or options.sweeps_threads:
            raise UsageError("Tuning takes one piece of code: leave out the variants and axes.")
        if peers.is_distributed() and torch.distributed.get_world_size() > 1:
            raise UsageError("Tuning needs a single process. Tune the step outside the job.")
        if options.device is not None:
            devices.parse(options.device)
        private.require(private.Feature.TIMING, private.Feature.REPEATS, private.Feature.TUNING)
        self.result: Tuning | None = None
        self._applier: Applier | None = None
        #: The notes on what was not restored, which are known once the session has ended.
        self._unrestored: Callable[[], list[Note]] = list

    def _reasons_to_leave_out(self) -> Iterator[tuple[str, str]]:
        options, known = self._options, [change.name for change in self._changes]
        for option, allowed in (("only", known), ("skip", [*known, heap.NAME])):
            for name in (name for name in getattr(options, option) or () if name not in allowed):
                close = difflib.get_close_matches(name, allowed, 1, 0.5)
                hint = f" Did you mean {close[0]}?" if close else ""
                raise UsageError(
                    f"{options.typed(option)} has the unknown change {name!r}.{hint} The changes "
                    f"are {', '.join(known)}."
                )
        for name in known:
            if options.only is not None and name not in options.only:
                yield name, f"left out by {options.typed('only')}"
            elif name in (options.skip or ()):
                yield name, f"left out by {options.typed('skip')}"
            elif name == "threads" and options.threads:
                yield name, f"fixed by {options.typed('threads')}"

    def run(self) -> Tuning:
        try:
            session.run(self._run)
        except BaseException as error:
            for note in () if self.result else self._unrestored():
                add_hint(error, note)
            raise
        finally:
            if self.result:
                self.result.notes = leading_first([*self.result.notes, *self._unrestored()])
        assert self.result
        if self._applier and (gone := self._applier.missing()):
            text = (
                f"The set-up made {units.listing(gone)}, and has been undone. Paste the code "
                "below a copy of the set-up, since .apply() has nothing to change."
            )
            self.result.notes.append(Note(Code.ADVICE, text, "set-up"))
        return self.result

    def _run(self, current: session.Session) -> None:
        options, undo = self._options, current.undo
        self._unrestored = lambda: current.notes
        deadline, closing = current.clock() + options.budget, session.Undo()
        undo.push(closing.unwind)
        if options.threads:
            threads = torch.get_num_threads()
            undo.push(lambda: torch.set_num_threads(threads))
            torch.set_num_threads(options.threads[0])
        program = self._program
        point = PointRun(
            current, program, {}, options, Coordinator(), program.variants, self._listener
        )
        closing.push(point.close)
        for name, module in point.variants[0].reach.modules:
            if registry.find(module):
                raise UsageError(
                    f"{name} is decorated, which slows it. Call nbtime.undecorate({name}) first."
                )
        executor = Executor(point)
        closing.push(vars(executor).clear)
        call_s = executor.first_call()
        variant = point.variants[0]
        result = Tuning(environment=environment.describe(variant.used), source=program.source)
        result.notes = [*program.warnings, *(n for n in variant.notes if code_of(n) in _NOT_WORK)]
        # A first call may be slow for reasons of its own, so it gets the benefit of the doubt.
        if current.clock() + 2 * call_s > deadline:
            self._finish(result, {}, "the budget ran out")
            return self._note_budget(result, MIN_CALLS * call_s)
        with undo.scope():
            _ignore_warnings(undo)
            point.report(Status("observing the code"))
            plain = Candidate()
            try:
                workload = executor.observe(plain)
                self._search(point, executor, plain, workload, result, deadline)
            except StopIteration:
                if not executor.replay.names:
                    raise
                raise UsageError(
                    f"{units.listing(executor.replay.names)} ran out: tuning makes hundreds of "
                    "calls. Tune a step on one batch, or a loop over the loader."
                ) from None

    def _search(
        self,
        point: PointRun,
        executor: Executor,
        plain: Candidate,
        workload: Workload,
        result: Tuning,
        deadline: float,
    ) -> None:
        current, eval_speedup = point.session, None
        accuracy = Accuracy(executor, plain, workload, self._options.tolerance)
        trial = Trial(current, executor, accuracy, workload)
        search = Search(
            current, executor, trial, plain, deadline, lambda words: point.report(Status(words))
        )
        wanted = [change for change in self._changes if change.name not in self._left_out]
        try:
            search.run(wanted, workload)
            edit = advice.eval_mode(workload)
            has_time = current.clock() + MIN_CALLS * max(plain.sample_costs) < deadline
            if edit and has_time and not workload.has_compiled_code:
                with contextlib.suppress(Exception):
                    speedup, is_clear = trial.compare(plain, Candidate([edit]), deadline)
                    eval_speedup = speedup if is_clear else None
            if has_time and not search.steps and search.as_written is not plain:
                speedup, is_clear = trial.compare(search.as_written, plain, deadline)
                if is_clear:
                    result.notes.append(advice.reuse(speedup, executor.heap.kept_bytes))
        except UsageError:
            raise
        except BaseException as error:
            cause = "Interrupted" if isinstance(error, KeyboardInterrupt) else "The code failed"
            if not search.final:
                text = f"{cause}: these are the best changes so far, with no final comparison."
                result.notes.append(Note(Code.INTERRUPTED, text))
            self._fill(result, search, workload, eval_speedup)
            raise
        self._fill(result, search, workload, eval_speedup)
        if not search.steps:
            self._note_budget(result, search.lacking_s)

    def _fill(
        self,
        result: Tuning,
        search: Search,
        workload: Workload,
        eval_speedup: float | None,
    ) -> None:
        result.before_s, result.speedup = search.as_written.call_s, search.speedup_so_far
        if search.final:
            result.before_s, result.reuse_s, result.after_s = search.final
            result.speedup = result.before_s / result.after_s
        if search.steps:
            result.error = search.steps[-1].total_error
            result.code = edits.source(search.edits, workload.names)
            body = edits.source(search.edits, None)
            self._applier = Applier(body, workload.names, self._globals)
            result.set_applier(self._applier)
        result.notes += advice.notes(workload, eval_speedup)
        order = [edit.title for edit in search.best.edits]
        rows = sorted(search.rows.values(), key=lambda row: (order + [row.title]).index(row.title))
        self._finish(result, {row.change: row for row in rows}, "the search was stopped")

    def _finish(self, result: Tuning, rows: dict[str, ChangeRow], why_not_tried: str) -> None:
        for name in (change.name for change in self._changes if change.name not in rows):
            rows[name] = ChangeRow(
                name, "not tried", reason=self._left_out.get(name, why_not_tried)
            )
        result.rows = list(rows.values())
        self.result = result

    def _note_budget(self, result: Tuning, lacking_s: float) -> None:
        if late := [row.change for row in result.rows if "budget" in row.reason]:
            budget = self._options.budget
            enough = math.ceil(budget + (lacking_s or budget))
            text = (
                f"The budget of {budget:g} s left no time to try {units.listing(late)}. Try "
                f"{self._options.typed('budget', enough)} or more."
            )
            result.notes.append(Note(Code.STOPPED_EARLY, text))


def _ignore_warnings(undo: session.Undo) -> None:
    """The warm-up call has shown the code's own. The others are about changes that may not stay."""
    level = logging.root.manager.disable
    undo.push(lambda: logging.disable(level))
    logging.disable(max(level, logging.WARNING))
    undo.set_item(vars(warnings), "filters", list(warnings.filters))
    warnings.simplefilter("ignore")
