"""The notes on what a decorated model's tree estimates or leaves out."""

import gc
from collections.abc import Iterable, Iterator

import torch

from nbtime import units
from nbtime.capture.core import objects
from nbtime.capture.decorate.call_sampler import SamplingTotals
from nbtime.capture.decorate.model_tracer import ModelTracer
from nbtime.capture.torch_private import private
from nbtime.capture.tracing import nodes
from nbtime.notes import Code, Note

NOTHING_RECORDED = Note(
    Code.NOTHING_RECORDED,
    "Nothing has been recorded yet: call the model, then look again. If it is compiled, decorate "
    "what torch.compile returned.",
)


def of_sampling(tally: SamplingTotals, name: str, runs: int, timed_runs: int) -> Iterator[Note]:
    if tally.estimated:
        of_runs = f"{timed_runs:,} of {runs:,} calls" if timed_runs < runs else "only some calls"
        yield Note(
            Code.ESTIMATED,
            f"Times and counts are estimates: {of_runs} were timed, so rare work may be missed or "
            "overstated. To time all calls and see each step, decorate with every=1.",
        )
    if tally.left_out:
        yield Note(
            Code.NOT_SAMPLED,
            f"Left out: {units.plural(tally.left_out, 'call')}, since only the first call of that "
            "kind has been timed so far. Run more calls, or decorate with a smaller every=.",
        )
    if late := [f"{name}.{path}" for path in dict.fromkeys(tally.seen_late)]:
        yield Note(
            Code.NOT_SAMPLED,
            f"Also called directly: {units.listing(late)}. The earliest of these calls may be "
            "missing; decorate with every=1 to count them all.",
        )


def of_compiling(placed: nodes.Placed) -> Note:
    """The note for a model that was decorated before some code was compiled."""
    wrapper = private.compiled_module_class()
    users = gc.get_referrers(wrapper) if wrapper else []
    modules = (user for user in users if objects.is_a(user, torch.nn.Module))
    wrapped = {id(private.wrapped_module(module)) for module in modules}
    stopped = [
        ".".join(filter(None, (node.root.name, node.path)))
        for node, module in placed
        if not node.opaque and (id(module) in wrapped or nodes.opacity(module))
    ]
    text = "Code was compiled after decorate(). Calls made from compiled code are not counted."
    if stopped:
        text = (
            "Compiled after decorate(), so their compiled calls are not counted: "
            f"{units.listing(stopped)}. Decorate the compiled model to time it as a whole."
        )
    return Note(Code.UNSEEN_COMPILED, text)


def of_new_modules(model: torch.nn.Module, wrapped: Iterable[torch.nn.Module]) -> Iterator[Note]:
    known = set(map(id, wrapped))
    if added := [n.path or "" for n, m in nodes.outline(model, "") if id(m) not in known]:
        yield Note(
            Code.ADDED_LATER,
            "Added after decorate(), so their time counts in the parent's self column: "
            f"{units.listing(added)}. Call nbtime.decorate again to include them.",
        )


def of_devices(tracer: ModelTracer) -> Iterator[Note]:
    if len(tracer.device_timers) < len(tracer.used.used) or tracer.used.unwaitable:
        yield Note(
            Code.LAUNCH_TIMES,
            f"{tracer.used.name} has no timing events, so these are only the CPU's launch times. "
            "Use %modeltree on a statement, which waits for the device where it can.",
        )
