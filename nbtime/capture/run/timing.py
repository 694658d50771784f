"""Timing the variants of one point."""

from statistics import median

from nbtime.capture.run.cold import Flusher
from nbtime.capture.run.inspection import Inspector
from nbtime.capture.run.point import PointRun, VariantRun, call_notes
from nbtime.capture.run.sampler import Sampler, Samples, device_notes
from nbtime.capture.runtime import environment, patches
from nbtime.capture.tracing.statement import StatementTracer
from nbtime.errors import UsageError
from nbtime.results.timing import Timing
from nbtime.stats import summary as stats


def time_point(point: PointRun) -> dict[VariantRun, Timing]:
    """A timing for each variant that did not fail."""
    session, options = point.session, point.options
    work = _checked_work(point.work)
    inspectors = {
        variant: Inspector(
            point,
            variant,
            StatementTracer(session, point.program.namespace, variant.reach),
            variant.code.call,
        )
        for variant in point.variants
    }

    def first_call(variant: VariantRun) -> None:
        if options.once and inspectors[variant].is_wanted:
            return inspectors[variant].shared_first_call()
        with session.undo.scope():
            patches.module_calls(session.undo, point.meet, {})
            point.first_call(
                variant, variant.code.call, Flusher(variant.used) if options.cold else None
            )

    point.first_calls(first_call)
    sampled = Sampler(point).run()
    timings = {}
    for variant in point.variants:
        if variant.error or variant.first_call is None:
            continue
        samples, inspector = (
            sampled.get(variant) or Samples(wall=[variant.first_call]),
            inspectors[variant],
        )
        inspector.extra_runs(median(samples.wall))
        notes = call_notes(variant, options) + samples.notes + stats.quality_notes(samples.wall)
        timings[variant] = Timing(
            samples=samples.wall,
            number=samples.number,
            first_call=variant.first_call,
            device_samples=samples.device,
            device=variant.used.name,
            variant=variant.code.name,
            inputs=variant.inputs,
            outputs=variant.outputs,
            work=work,
            operators=inspector.operators,
            allocations=inspector.allocations,
            notes=notes + (device_notes(samples, variant.used) if samples.launch else []),
            environment=environment.describe(variant.used)
            | ({"cold": True} if options.cold else {}),
            source=point.program.source,
        )
    return {variant: timing for variant, timing in timings.items() if not variant.error}


def _checked_work(amounts: dict[str, object]) -> dict[str, float]:
    work = {}
    for name, amount in amounts.items():
        to_float = getattr(amount, "__float__", None)
        work[name] = to_float() if to_float else -1.0
        if not 0 <= work[name] < float("inf"):
            raise UsageError(f"{name} must come to a number of 0 or more, not {amount!r}.")
    return work
