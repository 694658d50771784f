"""Module trees of the variants of one point."""

import random
from collections import defaultdict
from collections.abc import Mapping
from statistics import fmean
from typing import Any

import numpy
import torch

from nbtime import units
from nbtime.capture.run import sampler
from nbtime.capture.run.inspection import Inspector
from nbtime.capture.run.point import PointRun, VariantRun, call_notes
from nbtime.capture.runtime import environment, objects
from nbtime.capture.tracing import rows
from nbtime.capture.tracing.accounts import Node
from nbtime.capture.tracing.statement import StatementTracer
from nbtime.errors import UsageError
from nbtime.results.tree import ModuleTree, RowKey
from nbtime.stats import summary as stats

#: A comparison needs a spread, so this many runs may take up to three times the budget.
MIN_RUNS = 5
#: From here on, sampling stops as soon as the total is known closely.
ENOUGH_RUNS, ENOUGH_S = 20, 0.3
MAX_RUNS = 200
#: Tracing that adds more than this share to the time, beyond noise, earns a note.
HEAVY_TRACING = 0.15


def back_propagate(value: Any) -> None:
    """From the value's loss if it has one, else from every output that needs a gradient."""
    loss = value.get("loss") if isinstance(value, Mapping) else getattr(value, "loss", None)
    source = loss if isinstance(loss, torch.Tensor) else value
    outputs = [tensor for _, tensor in objects.tensors_in(source) if tensor.requires_grad]
    if not outputs:
        raise UsageError(
            "backward has nothing to start from: the code must end in a value that needs a "
            "gradient, outside no_grad."
        )
    torch.autograd.backward(outputs, [torch.ones_like(tensor) for tensor in outputs])


class _Subject:
    """One variant's traced and untraced runs."""

    def __init__(self, point: PointRun, variant: VariantRun) -> None:
        self._point, self.variant = point, variant
        self._tracer = StatementTracer(point.session, point.program.namespace, variant.reach)
        self._inspector = Inspector(point, variant, self._tracer, self._call)
        self._first: tuple[list[Node], rows.Reading] | None = None
        self._runs: list[tuple[list[Node], rows.Reading]] = []
        self._found_device_late = False
        self.totals: list[float] = []
        self._untraced: list[float] = []

    def _call(self) -> Any:
        value = self.variant.code.call()
        if self._point.options.backward:
            back_propagate(value)
        return value

    def first_call(self) -> None:
        """Traced too, since it may be the only one. The compiler does not see the tracer."""
        point, tracer, variant = self._point, self._tracer, self.variant
        tracer.on_module = point.meet
        tracer.use_device(variant.used)
        known_device = variant.used.name
        if point.options.once and self._inspector.is_wanted:
            self._inspector.shared_first_call()
        else:
            point.first_call(variant, lambda: tracer.run(self._call))
        tracer.on_module = None
        self._first = self._read()
        self._found_device_late = variant.used.name != known_device
        tracer.use_device(variant.used)
        if not tracer.roots.has_model:
            raise UsageError(self._why_no_module())

    def _why_no_module(self) -> str:
        if self._tracer.missed_other_threads:
            return "This code calls modules only on other threads: use nbtime.decorate(model)."
        if self.variant.reach.has_compiled_code:
            return (
                "This code calls modules only inside a compiled function, which cannot be seen "
                "into. Call the uncompiled one for a tree, or use %optime."
            )
        return (
            "This code calls no torch.nn.Module. Call one, as in `%modeltree model(x)`, or time "
            "other code with %optime."
        )

    def _read(self) -> tuple[list[Node], rows.Reading]:
        if stopwatch := self._tracer.lane.stopwatch:
            stopwatch.read(wait=True)
        nodes = list(self._tracer.roots.nodes())
        return nodes, rows.read(nodes)

    def run(self, traced: bool, keep: bool = True) -> float:
        code, used, now = self.variant.code, self.variant.used, self._point.session.now
        with self._point.attempt(self.variant):
            if code.each:
                code.each()
            used.wait()
            start = now()
            # The value is dropped after the clock is read, on both paths.
            value = self._tracer.run(self._call) if traced else self._call()
            used.wait()
            took = now() - start
            del value
            code.reset()
            if traced:
                reading = self._read()
                if keep:
                    self._runs.append(reading)
                    self.totals.append(float(rows.self_times(reading[1]).sum()))
            elif keep:
                self._untraced.append(took)
            return took
        return 0.0

    def tree(self) -> ModuleTree | None:
        point, variant = self._point, self.variant
        if variant.error or self._first is None:
            return None
        runs = [self._runs[i] for i in stats.typical(self.totals)] if self._runs else [self._first]
        self._inspector.extra_runs(fmean(self.totals or [0.0]))
        nodes = list(self._tracer.roots.nodes())
        position = {node: i for i, node in enumerate(nodes)}
        table = numpy.zeros((len(runs), len(nodes), 4, 3))
        for line, (seen, reading) in zip(table, runs, strict=True):
            line[[position[node] for node in seen]] = reading
        samples = table[..., rows.SECONDS].sum(axis=2).T.tolist()
        on_device = self._tracer.lane.stopwatch is not None
        untraced = (
            [self._untraced[i] for i in stats.typical(self._untraced)] if self._untraced else []
        )
        tree = ModuleTree(
            rows=rows.build(nodes, table.mean(axis=0), samples, on_device),
            runs=len(runs),
            untraced_s=fmean(untraced) if untraced else None,
            first_call=variant.first_call,
            device=variant.used.name,
            samples=point.options.samples,
            depth=point.options.depth,
            operators=self._inspector.operators,
            allocations=self._inspector.allocations,
            environment=environment.describe(variant.used),
            source=point.program.source,
        )
        _add_inspections(tree)
        tree.notes = call_notes(variant, point.options) + rows.notes(tree.rows) + self._notes(tree)
        return None if variant.error else tree

    def _is_tracing_heavy(self) -> bool:
        traced, untraced = stats.summarize(self.totals), stats.summarize(self._untraced)
        return traced.band[0] > (1 + HEAVY_TRACING) * untraced.band[1]

    def _notes(self, tree: ModuleTree) -> list[str]:
        notes = stats.quality_notes(self.totals) if self.totals else []
        if not self._runs:
            notes.append("These times come from a single first run, with its one-off costs.")
            if self._found_device_late:
                notes.append(
                    f"{tree.device} was found only during that run, so the rows hold the host's "
                    "launch times. Name it with the device option."
                )
        if tree.untraced_s and len(self._untraced) >= MIN_RUNS and self._is_tracing_heavy():
            extra = units.percent(tree.total_s / tree.untraced_s - 1)
            notes.append(f"Traced runs took {extra} longer, which inflates the smallest rows most.")
        if self.variant.used.used and not self._tracer.lane.stopwatch:
            notes.append(
                f"{tree.device} has no single event clock, so nbtime waited at each module. "
                "That ends any overlap between host and device."
            )
        if self._tracer.missed_other_threads:
            notes.append(
                "Modules called on other threads were not traced; nbtime.decorate counts them."
            )
        if self.variant.reach.has_compiled_code and any(
            r.status == "not called" for r in tree.rows
        ):
            notes.append("A module that runs only inside a compiled function shows as not called.")
        return notes


def _add_inspections(tree: ModuleTree) -> None:
    """Add each row's FLOPs and bytes, with those of the rows under it."""
    sums: dict[str, dict[RowKey, float]] = defaultdict(lambda: defaultdict(int))
    for operator in tree.operators.rows if tree.operators else ():
        sums["flops"][operator.model, operator.module] += operator.flops or 0
    for site in tree.allocations.sites if tree.allocations else ():
        sums["allocated_bytes"][site.model, site.module] += site.nbytes
        sums["kept_bytes"][site.model, site.module] += site.kept_bytes
    for column, totals in sums.items():
        for row in reversed(tree.rows):
            if row.parent_key:
                totals[row.parent_key] += totals[row.key]
            if row.total_s is not None and (totals[row.key] or column != "flops"):
                setattr(row, column, totals[row.key])


def profile_point(point: PointRun) -> dict[VariantRun, ModuleTree]:
    """A tree for each variant that did not fail. Traced and untraced runs of all take turns."""
    options, now = point.options, point.session.now
    subjects = {variant: _Subject(point, variant) for variant in point.variants}
    point.first_calls(lambda variant: subjects[variant].first_call())
    start, order, runs, elapsed = now(), random.Random(0), 0, 0.0

    def one_round(keep: bool) -> float:
        # Past the budget only traced runs are wanted, for their spread.
        ways = (True, False) if options.repeat or not runs or elapsed < point.budget else (True,)
        turns = [(subjects[variant], traced) for variant in point.active() for traced in ways]
        for subject, traced in order.sample(turns, len(turns)):
            if subject.variant in point.active():
                took = point.ranks.largest(subject.run(traced, keep))[0]
                subject.variant.is_slow = (
                    took > options.max_call and len(subject.totals) == keep == 1
                )
        return point.ranks.largest(now() - start)[0]

    def is_done(runs: int, elapsed: float) -> bool:
        if options.repeat:
            return runs >= options.repeat
        if elapsed >= point.budget * (1 if runs >= MIN_RUNS else 3) or runs >= MAX_RUNS:
            return True
        totals = (subjects[variant].totals for variant in point.active())
        loose = not all(stats.is_tight(total, sampler.PRECISION) for total in totals)
        return runs >= ENOUGH_RUNS and elapsed >= ENOUGH_S and not point.ranks.largest(loose)[0]

    warm_up = 0.0 if options.repeat else min(sampler.WARM_UP_S, point.budget / 4)
    quickest = min(
        (t.first_call - t.compile_s for t in point.active() if t.first_call), default=0.0
    )
    elapsed = point.ranks.largest(quickest)[0]
    for _ in range(sampler.MAX_ROUNDS):
        if elapsed >= warm_up or not point.active():
            break
        elapsed = one_round(keep=False)
    while point.active():
        elapsed, runs = one_round(keep=True), runs + 1
        if is_done(runs, elapsed):
            break
    trees = {variant: subject.tree() for variant, subject in subjects.items()}
    return {variant: tree for variant, tree in trees.items() if tree}
