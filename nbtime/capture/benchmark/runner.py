"""Running a program over its grid, point by point, into one result."""

import contextlib
import dataclasses
import functools
import gc
import itertools
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import cast

import torch

from nbtime import units
from nbtime.capture.benchmark import axes as axes_module
from nbtime.capture.benchmark.axes import Axis
from nbtime.capture.benchmark.collector import Collector
from nbtime.capture.benchmark.like_errors import LikeErrors, cause
from nbtime.capture.benchmark.point import Listener, PointRun
from nbtime.capture.benchmark.program import Program
from nbtime.capture.benchmark.variant import VariantRun
from nbtime.capture.core import devices, environment, session
from nbtime.capture.distributed import coordinator, peers
from nbtime.capture.torch_private import private
from nbtime.capture.torch_private.features import Feature
from nbtime.errors import UsageError, add_hint, one_line
from nbtime.notes import Code, Note, code_of, leading_first
from nbtime.options import PROFILER_OPTIONS, Options
from nbtime.results import grid
from nbtime.results.base import Point, Result
from nbtime.results.note_merger import NoteMerger
from nbtime.results.sweep import Sweep
from nbtime.results.tree import ModuleTree

_FELL_BACK = Note(
    Code.FELL_BACK,
    "A compiled function reached its recompile limit and fell back to eager, so this is not the "
    "compiled time. Raise torch._dynamo.config.recompile_limit, or compile in the set-up after "
    "torch.compiler.reset().",
)
_AFTER_PROFILING = Note(
    Code.TIMED_AFTER_PROFILING,
    "This was timed after torch's profiler had run, which can slow down later kernel launches.",
)


class Runner:
    """Owns the code of a sweep, and adds points to `result` as they are asked for."""

    def __init__(
        self, program: Program, axes: Sequence[Axis], options: Options, collector: type[Collector]
    ) -> None:
        self.program, self._options, self._user_axes = program, options, list(axes)
        self.axes = list(axes)
        if options.sweeps_threads:
            self.axes.append(axes_module.make("threads", options.threads))
        axes_module.check(self.axes, collector.columns)
        if options.fit or options.fit_s:
            from nbtime.capture.benchmark import fitting

            fitting.check_sizes(self._user_axes, options)
        if options.device is not None:
            devices.parse(options.device)
        _require_features(options, makes_trees=collector.sweep_type is not Sweep)
        if options.has_profilers:
            from nbtime.capture.benchmark import profiling

            profiling.refuse_inside_profiler(options)
        self._collector = collector(
            axes={axis.name: list(axis.values) for axis in self.axes},
            variants=list(program.variants),
            source=program.source,
            static=options.static,
            **({} if options.fit is None else {"fit_bytes": options.fit}),
            **({} if options.fit_s is None else {"fit_s": options.fit_s}),
        )
        self.result = self._collector.sweep
        self._done: set[object] = set()
        #: Measured points that an interrupt cut short. Measuring one again replaces it.
        self._cut_short: set[object] = set()
        #: The points that were asked for when an error or an interrupt stopped the sweep.
        self._stopped_among: list[Point] = []
        self._errors: dict[str, Exception] = {}
        self._like_errors = LikeErrors(self.axes)
        #: For each variant and combination of the other axes, the smallest size found too slow.
        self._too_slow: dict[tuple[str, object], float] = {}
        self._changes: list[Note] = []
        self._fallen_back: set[str] = set()
        self._notes = NoteMerger(name_variants=len(program.variants) > 1)
        self._unmerged: list[tuple[str, Point, str]] = []
        #: The global variables that the code reads.
        self.reads: set[str] = set()
        self._used = devices.Devices()
        self._postpones_profiles = False
        #: Timed points, each with its variants that are yet to be profiled on a device.
        self.unprofiled: list[tuple[Point, list[str]]] = []
        self._has_profiled = False
        self._listener: Listener | None = None
        self._keeps_partial = False
        #: Raised once the point that it cut short has joined the result.
        self._interrupt: KeyboardInterrupt | None = None
        #: The first `sys.exit` of the code, to be raised once the result is safe.
        self.exit: SystemExit | None = None
        #: Replaced for each call of `measure`.
        self._coordinator = coordinator.Coordinator()

    def missing(self, where: Point | None = None) -> list[Point]:
        points = grid.points(self.result.axes)
        return [p for p in points if not self._is_complete(p) and grid.within(p, where or {})]

    def _is_complete(self, point: Point) -> bool:
        return self.has_measured(point) and grid.key(point) not in self._cut_short

    def has_measured(self, point: Point) -> bool:
        return grid.key(point) in self._done

    def next_size(self) -> float | None:
        extendable = self._user_axes and not self._options.once
        return self._user_axes[0].next_size() if extendable else None

    def is_too_slow(self, point: Point) -> bool:
        """Whether every variant was slower than `max_call` at some size of this slice."""
        return all(self._slow_key(name, point) in self._too_slow for name in self.result.variants)

    def extend(self) -> None:
        """Add the next larger size to x, unmeasured."""
        if (size := self.next_size()) is not None:
            self.axes[0].values[size] = size
            self.result.axes[self.axes[0].name].append(size)

    def measure(
        self,
        points: Iterable[Point],
        after_each: Callable[[], None] = lambda: None,
        listener: Listener | None = None,
        keeps_partial: bool = False,
    ) -> None:
        """Measure these points. An interrupted one is dropped, unless `keeps_partial` is set."""
        points = list(points)
        self._listener, self._keeps_partial, self._interrupt = listener, keeps_partial, None
        self._postpones_profiles = len(points) > 1
        if self.program.is_coordinated:
            self._coordinator = coordinator.create(
                self._options, len(self.result.variants), PROFILER_OPTIONS
            )
        try:
            with self._coordinator.run():
                self._measure_all(points, after_each)
        except KeyboardInterrupt as interrupt:
            session.finish_contexts(interrupt)
            raise

    def _measure_all(self, points: list[Point], after_each: Callable[[], None]) -> None:
        for number, point in enumerate(self._hopeful_first(points), 1):
            session.run(functools.partial(self._measure, point=point, number=number))
            if self._interrupt:
                raise self._interrupt
            after_each()
        if (self._options.fit or self._options.fit_s) and points and not self._options.once:
            from nbtime.capture.benchmark.fitting import ExtraSizes
            from nbtime.capture.benchmark.latency_fitting import LatencySizes

            extra_sizes = (LatencySizes if self._options.fit_s else ExtraSizes)(
                cast(Sweep, self.result), self.axes[0], self._options, self._used, self._coordinator
            )
            for where in grid.slices(self.result):
                if any(grid.within(p, where) for p in points) and not self.missing(where):
                    extra_sizes.log(where, self._measure_aside)
        while self.unprofiled:
            session.run(self._profile_next)
            after_each()

    def _hopeful_first(self, points: list[Point]) -> Iterator[Point]:
        """Put off the points that look sure to fail. If no other works, raise their error."""
        put_off = []
        for point in points:
            # Ranks see different errors, and so could not decide alike.
            if self._errors and self._like_errors.would_fail(point) and not peers.is_distributed():
                put_off.append(point)
            else:
                yield point
        if put_off and not self._like_errors.has_worked:
            first, tried = next(iter(self._errors)), len(points) - len(put_off)
            hint = f"Stopped after {tried:,} of {len(points):,} points, as each of them failed."
            add_hint(self._errors[first], hint)
            try:
                raise self._errors.pop(first)
            finally:
                self.forget_errors()
        yield from put_off

    def _measure_aside(
        self, current: session.Session, point: Point, variant: str, options: Options
    ) -> Result | None:
        """Measure a point that does not join the result."""
        with self._point_run(current, point, [variant], options) as run:
            return next(iter(self._collector.measure(run).values()), None)

    def raise_if_hopeless(self) -> None:
        """Raise the first error of a variant that failed at every point of the grid."""
        try:
            # Under `live`, the sliders may yet reach points that work.
            for variant in () if self.missing() else list(self._errors):
                if all(cell.error for cell in self.result.cells if cell.variant == variant):
                    raise self._errors.pop(variant)
        finally:
            self.forget_errors()

    def note_change(self, names: Sequence[str]) -> None:
        """Note that these variables have changed, so that later points time other code."""
        text = (
            f"{units.listing(names)} changed after the earlier points were measured, so times "
            "before and after cannot be compared. Run the cell again to measure every point."
        )
        self._changes.append(Note(Code.CHANGED_SINCE, text, topic=str(len(self._changes))))

    def forget_errors(self) -> None:
        while self._errors:  # An error and its frames are a cycle, which would hold the code.
            self._errors.popitem()[1].__traceback__ = None

    def only_result(self) -> Result:
        """The result of a run with no axes and one variant."""
        self.raise_if_hopeless()
        result = self.result.cells[0].result
        assert result is not None
        result.notes[:0] = self.program.warnings
        return result

    def _slow_key(self, variant: str, point: Point) -> tuple[str, object]:
        return variant, grid.key({k: v for k, v in point.items() if k != self.result.x})

    def _size(self, point: Point) -> float | None:
        x = self._user_axes[0] if self._user_axes else None
        return x.size(point[x.name]) if x else None

    def _skipped(self, point: Point) -> list[str]:
        """The variants for which a smaller size was too slow."""
        size, names = self._size(point), self.result.variants
        own = [
            size is not None and size > self._too_slow.get(self._slow_key(name, point), size)
            for name in names
        ]
        return list(itertools.compress(names, self._coordinator.agree(*own)))

    def _measure(self, current: session.Session, point: Point, number: int) -> None:
        if self._is_complete(point):
            return
        self._coordinator.start(f"point {number}")
        skipped = self._skipped(point)
        outcomes: dict[str, Result | Exception] = {}
        if len(skipped) < len(self.result.variants):
            outcomes = self._run_point(current, point, skipped)
            self._like_errors.add(point, outcomes)
        if self.has_measured(point):
            self._forget(point)
        if self._interrupt:
            self._cut_short.add(grid.key(point))
        for name in self.result.variants:
            if name in outcomes or name in skipped:
                self._add(dict(point), name, outcomes.get(name))
            else:
                self._collector.add(dict(point), name, None, error=grid.NOT_REACHED, skipped=True)
        self._done.add(grid.key(point))
        self._write_notes()
        if self.axes and any(isinstance(outcome, Exception) for outcome in outcomes.values()):
            gc.collect()
            for backend in devices.started_backends():
                backend.empty_cache()

    @contextlib.contextmanager
    def _point_run(
        self, current: session.Session, point: Point, variants: list[str], options: Options
    ) -> Iterator[PointRun]:
        closing = session.Undo()
        current.undo.push(closing.unwind)  # Only once the caller has read the run.
        with self._coordinator.point(), current.undo.scope():
            if options.threads:
                before = torch.get_num_threads()
                current.undo.push(lambda: torch.set_num_threads(before))
                count = point["threads"] if options.sweeps_threads else options.threads[0]
                torch.set_num_threads(int(count))
            values = {axis.name: axis.values[point[axis.name]] for axis in self._user_axes}
            run = PointRun(
                current, self.program, values, options, self._coordinator, variants, self._listener
            )
            closing.push(run.close)
            yield run

    def _profile_next(self, current: session.Session) -> None:
        """Set a timed point up again, for the profilers that were postponed."""
        point, variants = self.unprofiled[0]
        options = dataclasses.replace(
            self._options, number=1, repeat=1, cold=False, memory=False, fit=None, lines=False
        )
        self._has_profiled = True
        self._coordinator.start(f"{len(self.unprofiled)} points to profile")
        try:
            with self._point_run(current, point, variants, options) as run:
                for variant, result in self._collector.measure(run).items():
                    self._collector.add_profile(point, variant.code.name, result)
            errors = {v.code.name: v.error for v in run.variants if v.error}
        except Exception as error:  # in the set-up
            if self._coordinator.aborts_run:
                raise
            errors = dict.fromkeys(variants, error)
        for name, failure in errors.items():
            text = f"It was timed, but profiling it failed with {one_line(failure)}"
            self._add_note(name, point, Note(Code.PROFILERS_SKIPPED, text, cause(failure)))
        known = set(map(code_of, self.result.notes))
        for note in current.notes:
            if note.code not in known:
                self._add_note(variants[0], point, note)
        del self.unprofiled[0]
        self._write_notes()

    def _collect(
        self, current: session.Session, point: Point, variants: list[str]
    ) -> tuple[PointRun, Mapping[VariantRun, Result]]:
        """Measure one point. An interrupt is raised if it left no result, and otherwise held."""
        run = None
        results: Mapping[VariantRun, Result] = {}
        try:
            with self._point_run(current, point, variants, self._options) as run:
                run.postpones_profiles = self._postpones_profiles
                run.holds_interrupt = self._keeps_partial
                results = self._collector.measure(run)
        except KeyboardInterrupt as interrupt:
            if not (run and self._keeps_partial):
                raise
            run.interrupt = run.interrupt or interrupt  # Results outlive one in the restoring.
        except Exception as error:
            # An interrupt inside nbtime's own bookkeeping may leave too little for a result.
            if not (run and run.interrupt):
                raise
            add_hint(run.interrupt, f"After the interrupt, nbtime failed with {one_line(error)}")
        if run.interrupt and not results:
            if not self.axes and (known := _first_call_times(run.variants)):
                add_hint(run.interrupt, known)
            raise run.interrupt
        self._interrupt = run.interrupt
        return run, results

    def _run_point(
        self, current: session.Session, point: Point, skipped: list[str]
    ) -> dict[str, Result | Exception]:
        wanted = [name for name in self.result.variants if name not in skipped]
        try:
            run, results = self._collect(current, point, wanted)
        except (Exception, KeyboardInterrupt) as error:
            _add_notes(error, current)
            if isinstance(error, UsageError | KeyboardInterrupt) or self._coordinator.aborts_run:
                raise
            if self.axes:  # The set-up failed, and other points may need what its frames hold.
                traceback.clear_frames(error.__traceback__)
            return dict.fromkeys(wanted, error)
        self.reads |= run.reads
        self._used.add(run.used.used)
        outcomes: dict[str, Result | Exception] = {}
        for variant in run.variants:
            name = variant.code.name
            if variant.error:
                if not results:
                    _add_notes(variant.error, current)
                outcomes[name] = variant.error
            if variant not in results:  # It failed, or the interrupt came first.
                continue
            outcomes[name] = result = results[variant]
            cut = [_interrupt_note(run, variant, result)] if run.interrupt else []
            result.notes = leading_first([*cut, *result.notes, *current.notes, *self._changes])
            if self._has_profiled:
                result.notes.append(_AFTER_PROFILING)
            if variant.hit_recompile_limit:
                self._fallen_back.add(name)
            if name in self._fallen_back:
                result.notes.append(_FELL_BACK)
            self.exit = self.exit or variant.exit
            is_too_slow = variant.is_slow and not (self._options.once or variant.exit)
            if is_too_slow and (size := self._size(point)) is not None:
                self._too_slow[self._slow_key(name, point)] = size
        if waiting := [variant.code.name for variant in results if variant.awaits_profile]:
            self.unprofiled = [entry for entry in self.unprofiled if entry[0] != point]
            self.unprofiled.append((point, waiting))
        return outcomes

    def _add(self, point: Point, variant: str, outcome: Result | Exception | None) -> None:
        notes: Sequence[str]
        if outcome is None:
            flag, limit = self._options.typed("max_call"), units.seconds(self._options.max_call)
            why = f"a smaller size was slower than {flag} ({limit})"
            notes = [Note(Code.SKIPPED, f"Skipped, since {why}.")]
            self._collector.add(point, variant, None, error=grid.SKIPPED + why, skipped=True)
        elif isinstance(outcome, Exception):
            if self._errors.setdefault(variant, outcome) is not outcome:
                outcome.__traceback__ = None
            error, hints = one_line(outcome), getattr(outcome, "__notes__", [])
            text = " · ".join([f"Failed with {error}", *hints])
            notes = [Note(Code.FAILED, text, topic=cause(outcome))]
            self._collector.add(point, variant, None, error=error)
        else:
            notes = outcome.notes
            threads = None if self._options.sweeps_threads else outcome.environment["threads"]
            known = self.result.environment
            of_any_point = {k: known[k] for k in ("ranks", "reset", "sustained") if k in known}
            conditions = outcome.environment | environment.describe(self._used)
            self.result.environment = of_any_point | conditions | {"threads": threads}
            for of_one_point in ("same_value", "reference_s", "cpu_wait"):
                self.result.environment.pop(of_one_point, None)
            self._collector.add(point, variant, outcome)
        for note in notes:
            self._add_note(variant, point, note)

    def _add_note(self, variant: str, point: Point, note: str) -> None:
        self._unmerged.append((variant, point, note))
        self._notes.add(variant, point, note)

    def _forget(self, point: Point) -> None:
        """Remove what an interrupt left of a point, now that it has been measured again."""
        self._cut_short.discard(grid.key(point))
        self._collector.remove(point)
        self._unmerged = [entry for entry in self._unmerged if entry[1] != point]
        self._notes = NoteMerger(name_variants=len(self.result.variants) > 1)
        for entry in self._unmerged:
            self._notes.add(*entry)

    def note_stop(self, points: list[Point]) -> None:
        """Say that the sweep stopped short of these points, for as long as that is true."""
        self._stopped_among = points
        self._write_notes()

    def _stop_notes(self) -> Iterator[Note]:
        points = self._stopped_among
        left = sum(not self.has_measured(point) for point in points)
        counts = {"measured": left, "profiled": len(self.unprofiled) if points else 0}
        if lacks := [
            f"{count:,} of {len(points):,} points {'is' if count == 1 else 'are'} not {done}"
            for done, count in counts.items()
            if count
        ]:
            yield Note(Code.STOPPED_EARLY, f"Stopped early: {', and '.join(lacks)}.")
        else:
            self._stopped_among = []

    def _write_notes(self) -> None:
        axis_warnings = (axis.warning for axis in self._user_axes if axis.warning)
        self.result.notes = [*self.program.warnings, *axis_warnings, *self._notes.notes()]
        self.result.notes[:0] = self._stop_notes()
        if any(not cell.error for cell in self.result.cells):
            for name in self.program.unread([axis.name for axis in self._user_axes], self.reads):
                text = f"The code never uses {name}, so every value of it times the same thing."
                self.result.notes.append(Note(Code.UNREAD_AXIS, text))


def _require_features(options: Options, makes_trees: bool) -> None:
    """Check torch's support, particular features first, so that a refusal names the option."""
    wanted = {
        Feature.OPERATORS: options.ops,
        Feature.ALLOCATIONS: options.memory,
        Feature.TREES: makes_trees or options.timeline,
        Feature.BACKWARD: options.backward or options.lines,
        Feature.TIMING: True,
        Feature.REPEATS: not options.once,
        Feature.DISTRIBUTED: peers.is_distributed(),
    }
    private.require(*(feature for feature, is_wanted in wanted.items() if is_wanted))


def _add_notes(error: BaseException, ended: session.Session) -> None:
    """Attach the notes on what was not restored to the error, as there is no result."""
    for note in ended.notes:
        add_hint(error, note)


def _interrupt_note(point: PointRun, variant: VariantRun, result: Result) -> Note:
    """The note for a result that was kept despite an interrupt."""
    if variant.is_cut_short:
        text = (
            f"Interrupted after {units.seconds(variant.first_call)}: the numbers cover only the "
            "part that had run by then."
        )
    elif point.has_sampled:
        text = "Interrupted after the timing, which is complete."
    elif isinstance(result, ModuleTree) and not result.traced_samples:
        text = "Interrupted: the numbers come from the warm-up call, with its one-time costs."
    else:
        text = "Interrupted: the numbers come from the samples taken by then."
    return Note(Code.INTERRUPTED, text)


def _first_call_times(variants: Sequence[VariantRun]) -> str | None:
    """A hint with the first calls' times, for when no sample was finished."""
    times = [
        units.seconds(variant.first_call) + (f" ({variant.code.name})" if len(variants) > 1 else "")
        for variant in variants
        if variant.has_made_first_call and not variant.is_cut_short
    ]
    return f"The warm-up call took {units.listing(times)}." if times else None
