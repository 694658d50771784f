"""Module trees of the variants of one point."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import Any

import numpy
import torch

from nbtime.analysis import diagnosis, operator_notes
from nbtime.capture.benchmark.collector import Collector, copy_profile
from nbtime.capture.benchmark.first_calls import FirstCalls, devices_of
from nbtime.capture.benchmark.point import PointRun, Status
from nbtime.capture.benchmark.profiling import ProfilerRuns
from nbtime.capture.benchmark.sampling.run_rounds import is_long, sample_runs
from nbtime.capture.benchmark.sampling.runs import Run, TracedSampler, UntracedSampler
from nbtime.capture.benchmark.variant import VariantRun, call_notes
from nbtime.capture.compiled.compiled_tracer import CompiledTracer
from nbtime.capture.core import objects
from nbtime.capture.hooks import patches
from nbtime.capture.torch_private import private
from nbtime.capture.tracing import phase_calls, rows
from nbtime.capture.tracing.counters import CALLS, HOST, INCLUSIVE, LINES, SECONDS, STAGES, WAITING
from nbtime.capture.tracing.roots import MAX_REGIONS
from nbtime.capture.tracing.statement import StatementTracer
from nbtime.capture.tracing.steps.window import StepWindow
from nbtime.errors import UsageError
from nbtime.notes import Code, Note
from nbtime.options import Options
from nbtime.results.base import Point
from nbtime.results.columns import RESERVED_BY_TREES
from nbtime.results.tree import ModuleTree, Row, RowKey
from nbtime.results.tree_sweep import TreeCell, TreeSweep

SINGLE_RUN = Note(
    Code.SINGLE_RUN, "These times come from one run with no warm-up, so they include one-off costs."
)


@contextlib.contextmanager
def unless_no_module() -> Iterator[None]:
    """Leave the block without an error if the code calls no module, and so has no tree."""
    try:
        yield
    except UsageError as refusal:
        if not hasattr(refusal, "has_no_module"):
            raise


class TreeCollector(Collector):
    #: The column `model` gives way to an axis of that name.
    columns = RESERVED_BY_TREES
    sweep_type = TreeSweep
    sweep: TreeSweep

    def measure(self, point: PointRun) -> dict[VariantRun, ModuleTree]:
        patches.prepare_methods(point.session.undo, phase_calls.methods())
        first_calls = FirstCalls(point)
        builders = {v: _TreeBuilder(point, v, first_calls) for v in point.variants}
        with point.until_interrupted():
            first_calls.make_all(lambda variant: builders[variant].first_call())
            for variant in point.active():
                builders[variant].instrument_compiled_code()
        if is_long(point):
            point.preview = builders[point.variants[0]].tree_so_far
        sample_runs(point, [(builder.traced, builder.untraced) for builder in builders.values()])
        sampled = [v for v, builder in builders.items() if builder.traced.samples or point.preview]
        return point.results(lambda variant: builders[variant].tree(), sampled)

    def add(self, point: Point, variant: str, result: ModuleTree | None, **failure: Any) -> None:
        self.sweep.cells.append(TreeCell(point=point, variant=variant, tree=result, **failure))

    def add_profile(self, point: Point, variant: str, profiled: ModuleTree) -> None:
        cell = copy_profile(self.sweep.cells, point, variant, profiled)
        if cell and cell.tree:
            _add_profile_columns(cell.tree)


def back_propagate(value: Any, option: str) -> None:
    """Run backward from the value's loss if it has one, else from all that need gradients."""
    loss = value.get("loss") if isinstance(value, Mapping) else getattr(value, "loss", None)
    source = loss if isinstance(loss, torch.Tensor) else value
    outputs = [tensor for _, tensor in objects.tensors_in(source) if tensor.requires_grad]
    if not outputs:
        raise UsageError(
            f"{option} has nothing to start from: end the code with a tensor that requires grad, "
            f"outside torch.no_grad(). If the code calls backward() itself, leave {option} out."
        )
    torch.autograd.backward(outputs, [torch.ones_like(tensor) for tensor in outputs])


def _whole_call(variant: VariantRun, options: Options) -> Any:
    value = variant.code.call()
    if options.backward and not variant.exit:
        back_propagate(value, options.typed("backward", True))
    return value


class _TreeBuilder:
    """Traces one variant, from its first call to its finished tree."""

    def __init__(self, point: PointRun, variant: VariantRun, first_calls: FirstCalls) -> None:
        if "backward" in variant.reach.words:
            private.require(private.Feature.BACKWARD)
        self._point, self._variant, self._first_calls = point, variant, first_calls
        session = point.session
        self._tracer = tracer = StatementTracer(session, point.program.namespace, variant.reach)
        tracer.sees_phases = True
        self._compiled = CompiledTracer(session, tracer) if point.options.compiled else None
        variant.whole_call = functools.partial(_whole_call, variant, point.options)
        if point.options.skip_steps or point.options.steps:
            self._watch_steps()
        self._call = point.interruptible_call(variant, variant.whole_call)
        self._profiled = ProfilerRuns(point, variant, self._tracer, self._call)
        self._found_device_late = False
        self._timed_device = variant.used.name
        self.traced = TracedSampler(point, variant, self._call, self._tracer)
        self.untraced = UntracedSampler(point, variant, self._call)

    def _watch_steps(self) -> None:
        point, tracer, call = self._point, self._tracer, self._variant.whole_call
        optimizers = (value for _, value in self._variant.reach.training_state)
        skip, count = point.options.skip_steps or 0, point.options.steps
        tracer.window = window = StepWindow(point.session, skip, count, optimizers)
        window.on_start.append(tracer.forget_earlier_steps)
        window.on_end.append(lambda: setattr(self.traced, "first", self.traced.read()))

        def until_stopped() -> Any:
            try:
                return call()
            except (KeyboardInterrupt, SystemExit):  # Lightning answers an interrupt with an exit.
                if not window.has_stopped_code:
                    raise
                return None
            finally:
                if window.has_stopped_code:
                    self._variant.exit = None

        self._variant.whole_call = until_stopped

    def first_call(self) -> None:
        """Trace the first call, which may be the only one. The compiler does not see the tracer."""
        tracer, variant = self._tracer, self._variant
        tracer.on_module = self._on_module
        tracer.use_device(variant.used)
        undo = self._point.session.undo
        with undo.scope():
            self._point.coordinator.watch_compiled_code(undo, variant.reach.modules, variant.notes)
            if self._profiled.shares_first_call:
                self._profiled.shared_first_call(self._first_calls)
            else:
                self._first_calls.time(variant, lambda: tracer.run(self._call))
        tracer.on_module = None
        self.traced.first = self.traced.first or self.traced.read()
        self._found_device_late = variant.used.name != self._timed_device
        tracer.use_device(variant.used)
        if not self._compiled:
            self._require_a_module()

    def instrument_compiled_code(self) -> None:
        if self._compiled:
            label = self._point.label(self._variant)
            self._point.report(Status(f"compiling the graphs{label} again"))
            self._compiled.prepare(self.untraced.dry_run, self.traced.dry_run)

    def _require_a_module(self) -> None:
        tracer = self._tracer
        has_module_in_phase = tracer.saw_module and not tracer.missed_other_threads
        is_update = tracer.saw_backward or any(n.kind == "optimizer" for n in tracer.roots.nodes())
        is_update &= not (self._variant.has_compiled_code or tracer.missed_other_threads)
        if not (tracer.roots.has_model or has_module_in_phase or is_update):
            refusal = UsageError(self._why_no_module())
            vars(refusal)["has_no_module"] = True
            raise refusal

    def _on_module(self, module: torch.nn.Module) -> None:
        """Also looks for the device, since a trainer moves its model only once it has started."""
        self._first_calls.on_module(module)
        used = self._variant.used
        if not used.used and (found := devices_of([module])) and used.add(found):
            self._point.used.add(used.used)
            self._tracer.use_device(used)
            self._timed_device = used.name

    def _why_no_module(self) -> str:
        options = self._point.options
        timer = "%optime" if options.are_flags else "nbtime.measure"
        if self._tracer.missed_other_threads:
            return (
                "This code calls modules only on threads that were already running: use "
                "nbtime.decorate(model)."
            )
        if self._variant.has_compiled_code:
            if self._compiled:
                return f"{self._compiled.why_no_module()} Profile the uncompiled model instead."
            return (
                "This code calls modules only inside a compiled function. Add "
                f"{options.typed('compiled', True)} to see them, call the uncompiled function, or "
                f"use {timer}."
            )
        example = "%modeltree model(x)" if options.are_flags else "nbtime.profile(lambda: model(x))"
        return (
            f"This code calls no torch.nn.Module. Call one, as in `{example}`, or time other code "
            f"with {timer}."
        )

    def tree(self) -> ModuleTree:
        point, variant = self._point, self._variant
        if self._compiled:
            self._require_a_module()
        point.finish_sampling(variant, self.traced.samples)
        self._profiled.extra_runs(fmean(self.untraced.samples or self.traced.samples or [0.0]))
        tree = self.tree_so_far(**self._profiled.results)
        if self.traced.steady_within:
            tree.environment["steady_within"] = self.traced.steady_within
        if window := self._tracer.window:
            tree.environment |= window.conditions()
        _add_profile_columns(tree)
        if self._compiled:
            self._compiled.add_to(tree)
        tree.notes += [*call_notes(variant, point.options), *self._notes(tree)]
        diagnosis.add_to(tree)
        return tree

    def tree_so_far(self, **profiles: Any) -> ModuleTree:
        point, variant = self._point, self._variant
        traced, untraced = self.traced.samples, self.untraced.samples
        readings = (run.counters.reading() for run in self.traced.runs)
        calls = [reading[:, :STAGES, CALLS].tobytes().rstrip(b"\0") for reading in readings]
        shares = self.traced.weights(calls)
        assert self.traced.first
        runs = [self.traced.runs[i] for i in shares] or [self.traced.first]
        self._tracer.roots.count_again()
        typical = sorted(runs, key=lambda run: run.counters.total_s)[len(runs) // 2]
        with point.session.without_collection():
            table = self._rows(runs, list(shares.values()) or None)
        return ModuleTree(
            rows=table,
            steps=typical.steps,
            runs=len(runs),
            untraced_s=self.untraced.mean(self.traced, calls),
            first_call=variant.first_call,
            traced_samples=traced,
            untraced_samples=untraced,
            device=variant.used.name,
            samples=point.options.samples,
            depth=point.options.depth,
            environment=point.environment(variant),
            source=point.program.source,
            **profiles,
        )

    def _rows(self, runs: list[Run], shares: list[float] | None) -> list[Row]:
        nodes = self._tracer.roots.counters().nodes
        position = {node: i for i, node in enumerate(nodes)}
        table = numpy.zeros((len(runs), len(nodes), LINES, 3))
        for line, (counters, _) in zip(table, runs, strict=True):
            places = (
                slice(None) if counters.nodes is nodes else [position[n] for n in counters.nodes]
            )
            line[places] = counters.reading()
        samples = table[:, :, :STAGES, SECONDS].sum(axis=2).T.tolist()
        reading = numpy.average(table, 0, shares)
        enclosed = {
            node: float(reading[i, INCLUSIVE, SECONDS])
            for i, node in enumerate(nodes)
            if node.kind == "region" or reading[i, INCLUSIVE, HOST]
        }
        waits = {
            nodes[i]: rows.CollectiveWait(
                float(reading[i, WAITING, SECONDS]), table[:, i, WAITING, SECONDS].tolist()
            )
            for i in numpy.flatnonzero(reading[:, WAITING, CALLS])
        }
        on_device = self._tracer.thread_clock.device_timer is not None
        return rows.build(nodes, reading, samples, on_device, enclosed, waits)

    def _notes(self, tree: ModuleTree) -> Iterator[Note]:
        """Notes on what was seen while tracing, and leaves no sign in the tree."""
        if self._variant.work and (period := self._variant.work.period()):
            yield Note(
                Code.PERIODIC,
                f"Part of the work runs only once in about {period} runs, so its time is averaged "
                f"over them. To see one whole cycle, put the code in a loop of {period}.",
            )
        window = self._tracer.window
        yield from window.notes() if window else ()
        if not (tree.traced_samples or self._point.preview):
            if not (window and window.started_s):
                yield SINGLE_RUN
            elif tree.allocations:
                yield Note(
                    Code.SINGLE_RUN, "The memory profile includes the steps that were skipped."
                )
            if self._found_device_late:
                yield Note(
                    Code.LAUNCH_TIMES,
                    f"nbtime noticed {tree.device} only during that run, so the rows show only "
                    "the launch times on the CPU. Add "
                    f"{self._point.options.typed('device', repr(tree.device))}.",
                )
        if self._variant.used.used and not self._tracer.thread_clock.device_timer:
            yield Note(
                Code.WAITED_AT_MODULES,
                f"To time {tree.device}, nbtime had to synchronize at each module. The CPU could "
                "not run ahead as it usually does, so the times may be too high.",
            )
        if self._tracer.has_workers:
            yield Note(
                Code.SUMMED_OVER_THREADS,
                "Modules ran on several threads, and the rows add up the time of all of them. So "
                "the total can be more or less than the time per run.",
            )
        if self._tracer.missed_other_threads:
            yield Note(
                Code.OTHER_THREADS,
                "Modules called on threads that were already running are missing here. To see "
                "them, use nbtime.decorate(model).",
            )
        if self._tracer.roots.has_too_many_regions:
            yield Note(
                Code.MANY_REGIONS,
                f"Only the first {MAX_REGIONS} names of record_function blocks have rows. The "
                "others count as part of the row around them.",
            )
        if self._tracer.trimmer.has_missed:
            yield Note(
                Code.OLD_GRAPH,
                "A backward pass reached a graph from a much earlier forward pass. That time "
                'is shown under "outside modules".',
            )
        has_unused_rows = any(row.status == "not called" for row in tree.rows)
        if self._variant.reach.has_compiled_code and has_unused_rows and not self._compiled:
            yield Note(
                Code.UNSEEN_COMPILED,
                "A module that runs only inside a compiled function shows as not called. "
                f"To see it, add {self._point.options.typed('compiled', True)}.",
            )


def _add_profile_columns(tree: ModuleTree) -> None:
    """Add each row's FLOPs, bytes and device times, with those of the rows under it."""
    sums: dict[str, dict[RowKey, float]] = defaultdict(lambda: defaultdict(int))
    for operator in tree.operators.rows if tree.operators else ():
        sums["flops"][operator.row_key] += operator.flops or 0
    for site in tree.allocations.sites if tree.allocations else ():
        sums["allocated_bytes"][site.row_key] += site.nbytes
        sums["kept_bytes"][site.row_key] += site.kept_bytes
    if tree.allocations and tree.allocations.savers is not None:
        saved = sums["saved_bytes"]
        for saver in tree.allocations.savers:
            saved[saver.row_key] += saver.nbytes
    for use in tree.activity.uses if tree.activity else ():
        for column, seconds in (("kernel_s", use.kernel_s), ("idle_s", use.idle_s)):
            sums[column][use.row_key] += seconds
            if use.phase == "backward":
                sums[f"backward_{column}"][use.row_key] += seconds
    for column, totals in sums.items():
        for row in reversed(tree.rows):
            if row.parent_key:
                totals[row.parent_key] += totals[row.key]
            if row.total_s is not None and (totals[row.key] or column != "flops"):
                setattr(row, column, totals[row.key])
    operator_notes.mark_partial_rows(tree)
