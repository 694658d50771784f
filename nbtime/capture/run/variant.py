"""What became of one variant at one point."""

from dataclasses import dataclass, field

import torch

from nbtime import units
from nbtime.capture.run.pace import Pace
from nbtime.capture.run.program import BoundVariant
from nbtime.capture.run.work import WorkLog
from nbtime.capture.runtime import devices
from nbtime.capture.state.reach import Reach
from nbtime.notes import Code, Note
from nbtime.options import Options
from nbtime.results.timing import TensorInfo


@dataclass(eq=False)
class VariantRun:
    """One variant at one point."""

    code: BoundVariant
    reach: Reach
    used: devices.Devices
    pace: Pace
    first_call: float | None = None
    has_made_first_call: bool = False
    #: Whether an interrupt ended its only run, whose profile so far is kept.
    is_cut_short: bool = False
    #: Whether a call took longer than `max_call`, so that it is not run again.
    is_slow: bool = False
    compiled: bool = False
    compile_s: float = 0.0
    #: Whether the compiler gave up on a function here, and left it eager.
    hit_recompile_limit: bool = False
    #: Whether the probes that profile a device were left until all points are timed.
    awaits_profile: bool = False
    error: Exception | None = None
    inputs: list[TensorInfo] = field(default_factory=list)
    outputs: list[TensorInfo] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    #: None with `once`, which makes no later call.
    work: WorkLog | None = None
    #: The tensors that the first call gave a gradient, and that later calls would add to.
    accumulating: list[torch.Tensor] = field(default_factory=list)
    #: Whether there is an each-section, here or on a linked rank.
    has_each: bool = False

    @property
    def has_compiled_code(self) -> bool:
        return self.compiled or self.reach.has_compiled_code

    @property
    def needs_preparing(self) -> bool:
        return bool(self.has_each or self.accumulating)

    def prepare(self) -> None:
        """Untimed, before a call, so that it starts as the first did."""
        for tensor in self.accumulating:
            tensor.grad = None
        if self.code.each:
            self.code.each()


def call_notes(variant: VariantRun, options: Options) -> list[str]:
    """The variant's notes, with those on compilation and slowness."""
    notes = list(dict.fromkeys(variant.notes))  # An interrupt has a result built twice.
    if variant.code.counters and not options.once:
        text = (
            f"Every call starts from the same {units.listing(variant.code.counters)}, so a branch "
            "that comes only every few calls always or never runs. To time a whole cycle, put the "
            "code in a loop."
        )
        notes.append(Note(Code.COUNTER_RESET, text))
    if variant.compiled:
        spent = f", {units.seconds(variant.compile_s)} of it compiling" if variant.compile_s else ""
        notes.append(
            Note(
                Code.COMPILED,
                "The first call compiled code: it took "
                f"{units.seconds(variant.first_call)}{spent}.",
            )
        )
    if variant.is_slow and not options.once:
        limit = units.seconds(options.max_call)
        notes.append(
            Note(
                Code.SLOW_CALL,
                f"A call took longer than {limit} and was not repeated; see --max-call.",
            )
        )
    return notes
