"""Timing the variants of one point."""

from statistics import median

from nbtime.analysis import stats
from nbtime.capture import environment, watch
from nbtime.capture.cold import Flusher
from nbtime.capture.inspection import Inspector
from nbtime.capture.sampler import Sampler, Samples, device_notes
from nbtime.capture.stage import Stage, Trial, call_notes
from nbtime.capture.tracer import Tracer
from nbtime.errors import UsageError
from nbtime.results.timing import Timing


def time_point(stage: Stage) -> dict[Trial, Timing]:
    """A timing for each trial that did not fail."""
    session, options = stage.session, stage.options
    work = _checked_work(stage.work)
    inspectors = {
        trial: Inspector(
            stage, trial, Tracer(session, stage.program.namespace, trial.reach), trial.workload.call
        )
        for trial in stage.trials
    }

    def first_call(trial: Trial) -> None:
        if options.once and inspectors[trial].is_wanted:
            return inspectors[trial].shared_first_call()
        with session.undo.scope():
            watch.module_calls(session.undo, stage.meet, {})
            stage.first_call(
                trial, trial.workload.call, Flusher(trial.used) if options.cold else None
            )

    stage.first_calls(first_call)
    sampled = Sampler(stage).run()
    timings = {}
    for trial in stage.trials:
        if trial.error or trial.first_call is None:
            continue
        samples, inspector = (
            sampled.get(trial) or Samples(wall=[trial.first_call]),
            inspectors[trial],
        )
        inspector.extra_runs(median(samples.wall))
        notes = call_notes(trial, options) + samples.notes + stats.quality_notes(samples.wall)
        timings[trial] = Timing(
            samples=samples.wall,
            number=samples.number,
            first_call=trial.first_call,
            device_samples=samples.device,
            device=trial.used.name,
            variant=trial.workload.name,
            inputs=trial.inputs,
            outputs=trial.outputs,
            work=work,
            operators=inspector.operators,
            allocations=inspector.allocations,
            notes=notes + (device_notes(samples, trial.used) if samples.launch else []),
            environment=environment.describe(trial.used) | ({"cold": True} if options.cold else {}),
            source=stage.program.source,
        )
    return {trial: timing for trial, timing in timings.items() if not trial.error}


def _checked_work(amounts: dict[str, object]) -> dict[str, float]:
    work = {}
    for name, amount in amounts.items():
        to_float = getattr(amount, "__float__", None)
        work[name] = to_float() if to_float else -1.0
        if not 0 <= work[name] < float("inf"):
            raise UsageError(f"{name} must come to a number of 0 or more, not {amount!r}.")
    return work
