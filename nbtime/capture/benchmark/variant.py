"""The state of one variant while it is measured at one point."""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from nbtime import units
from nbtime.capture.benchmark.program import BoundVariant
from nbtime.capture.benchmark.sampling.work_log import WorkLog
from nbtime.capture.core import devices
from nbtime.capture.state.reach import Reach
from nbtime.notes import Code, Note
from nbtime.options import Options
from nbtime.results.timing import TensorInfo


class ResetMode(enum.Enum):
    """When a variant's state is restored between its calls."""

    NEVER = enum.auto()
    EACH_CALL = enum.auto()
    #: Before each call, unless a trial shows that once for each block of short calls will do.
    TRY_BLOCKS = enum.auto()
    EACH_BLOCK = enum.auto()
    #: Before each call, and all that can be restored. The last resort for calls that differ.
    EVERYTHING = enum.auto()


@dataclass(frozen=True)
class Reset:
    mode: ResetMode = ResetMode.NEVER
    restore: Callable[[], None] = lambda: None


@dataclass(eq=False)
class VariantRun:
    """One variant at one point."""

    code: BoundVariant
    reach: Reach
    used: devices.Devices
    #: One call, with the backward pass that a tree may add to it.
    whole_call: Callable[[], object]
    first_call: float | None = None
    has_made_first_call: bool = False
    #: Whether an interrupt ended its only run, whose profile so far is kept.
    is_cut_short: bool = False
    #: Whether a call took longer than `max_call`, so that it is not run again.
    is_slow: bool = False
    #: The `sys.exit` that ended its first call, after which it is not run again either.
    exit: SystemExit | None = None
    compiled: bool = False
    compile_s: float = 0.0
    #: Whether the compiler gave up on a function here, and left it eager.
    hit_recompile_limit: bool = False
    #: Whether the profilers that record a device were left until all points are timed.
    awaits_profile: bool = False
    error: Exception | None = None
    inputs: list[TensorInfo] = field(default_factory=list)
    outputs: list[TensorInfo] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    #: None with `once`, which makes no later call.
    work: WorkLog | None = None
    #: The tensors that the first call gave a gradient, and that later calls would add to.
    accumulating: list[torch.Tensor] = field(default_factory=list)
    #: Whether there is an each-section or a reset, here or in a process that is in step with this.
    has_each: bool = False
    #: Restores the state that a call changes, where the calls would otherwise differ.
    reset: Reset = Reset()
    #: Whether threads or processes work for it between its calls.
    has_background_work: bool = False
    #: Whether it is sampled without a break, for the mean over whole cycles of its calls.
    is_sustained: bool = False
    #: Whether its value was found to equal the first variant's.
    has_same_value: bool = False

    @property
    def first_call_without_compiling(self) -> float | None:
        """None if it compiled, since its time then says nothing of its work."""
        return None if self.compiled else self.first_call

    @property
    def resets_each_call(self) -> bool:
        return self.reset.mode not in (ResetMode.NEVER, ResetMode.EACH_BLOCK)

    @property
    def has_compiled_code(self) -> bool:
        return self.compiled or self.reach.has_compiled_code

    @property
    def needs_preparing(self) -> bool:
        return bool(self.has_each or self.accumulating or self.resets_each_call)

    def close(self) -> None:
        """Release the user's objects. Much that refers to a variant is freed only by `gc`."""
        self.reach.clear()
        self.code = self.code.emptied()
        self.whole_call, self.reset, self.work, self.error = self.code.call, Reset(), None, None
        self.accumulating = []

    def prepare(self) -> None:
        """Do the untimed work before a call, so that it starts as the first did."""
        self.reset.restore()
        for tensor in self.accumulating:
            tensor.grad = None
        if self.code.each:
            self.code.each()


def call_notes(variant: VariantRun, options: Options) -> list[str]:
    """The variant's notes, with those on compilation and slowness."""
    notes = list(dict.fromkeys(variant.notes))  # An interrupt has a result built twice.
    if variant.code.counters and not options.once:
        text = (
            f"Every call starts from the same {units.listing(variant.code.counters)}, so an `if` "
            "that tests it goes the same way every time. To time a whole cycle, put the code in a "
            "loop."
        )
        notes.append(Note(Code.COUNTER_RESET, text))
    if variant.compiled:
        spent = f", {units.seconds(variant.compile_s)} of it compiling" if variant.compile_s else ""
        call = "The call" if options.once else "The warm-up call"
        text = f"{call} compiled code: it took {units.seconds(variant.first_call)}{spent}."
        notes.append(Note(Code.COMPILED, text))
    if variant.exit and (variant.exit.code or not options.once):
        text = f"The code ended in sys.exit({variant.exit.code!r}), and ran a single time."
        notes.append(Note(Code.EXITED, text))
    elif variant.is_slow and not options.once:
        limit = units.seconds(options.max_call)
        text = (
            f"A call took longer than {limit}, so it was not repeated. For more samples, raise "
            f"{options.typed('max_call')}."
        )
        notes.append(Note(Code.SLOW_CALL, text))
    return notes
