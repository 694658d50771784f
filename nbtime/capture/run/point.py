"""One point of a measurement: set-up, the guard, the devices, and each variant's first call."""

import contextlib
import inspect
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from nbtime import units
from nbtime.capture.run.program import BoundVariant, Program
from nbtime.capture.runtime import devices, objects, patches, private, values
from nbtime.capture.runtime.ranks import Ranks
from nbtime.capture.runtime.session import Session
from nbtime.capture.state.guard import Guard
from nbtime.capture.state.reach import Reach
from nbtime.capture.tracing import decoration, members
from nbtime.errors import UsageError, add_hint
from nbtime.notes import Code, Note
from nbtime.options import Options
from nbtime.results.timing import TensorInfo


@dataclass(eq=False)
class VariantRun:
    """One variant at one point."""

    code: BoundVariant
    reach: Reach
    used: devices.Devices
    first_call: float | None = None
    #: Whether a call took longer than `max_call`, so that it is not run again.
    is_slow: bool = False
    compiled: bool = False
    compile_s: float = 0.0
    #: Whether the compiler gave up on a function here, and left it eager.
    hit_recompile_limit: bool = False
    error: Exception | None = None
    inputs: list[TensorInfo] = field(default_factory=list)
    outputs: list[TensorInfo] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class PointRun:
    """All variants at one point, from the set-up on.

    Build one inside an undo scope: when the scope ends, all is as it was before the set-up.
    """

    def __init__(
        self, session: Session, program: Program, point: Mapping[str, Any], options: Options
    ) -> None:
        self.session, self.program, self.options = session, program, options
        self.reads: set[str] = set()
        self.used = devices.Devices(options.device)
        self._guards: list[Guard] = []
        self._called: dict[int, torch.nn.Module] = {}
        self._baseline: tuple[str, values.Frozen] | None = None
        self.variants = [self._variant(code) for code in self._set_up(point)]
        self._others_follow = bool(point) or len(self.variants) > 1
        self.work = program.work(point)
        self.ranks = Ranks(self.used)
        self.budget = options.budget
        self._guard: Guard | None = None
        if not options.once:
            scopes = [variant.code.scope for variant in self.variants]
            self._guard = self._new_guard(
                Reach(scopes) if len(scopes) > 1 else self.variants[0].reach
            )
            self._guard.watch_training()

    def _new_guard(self, reach: Reach) -> Guard:
        self._guards.append(Guard(self.session, reach, self.used, decoration.checkpoint()))
        return self._guards[-1]

    def _set_up(self, point: Mapping[str, Any]) -> list[BoundVariant]:
        undo, program = self.session.undo, self.program
        scope = program.bind(point, undo)
        reach = Reach([scope] if scope else [])
        self.reads |= reach.reads
        if not self.options.once:
            program.keep_names(undo)
        if scope is None or self.options.once:
            return program.prepare(point)
        guard = self._new_guard(reach)
        with undo.scope():
            guard.watch_training()
            patches.module_calls(undo, guard.meet, {})
            return program.prepare(point)

    def _variant(self, code: BoundVariant) -> VariantRun:
        reach = Reach([code.scope])
        self.reads |= reach.reads
        variant = VariantRun(code, reach, devices.Devices(self.options.device))
        found = {tensor.device for _, tensor in reach.tensors} | devices.mentioned(reach.words)
        for _, module in reach.modules:
            found.update(_devices_of(members.walk(module)))
        variant.used.add(found)
        self.used.add(found)
        named = [(name, tensor) for name, tensor in reach.tensors if name.isidentifier()]
        held = [
            pair
            for pair in reach.tensors
            if not any(pair[0].startswith(f"{n}.") for n, _ in reach.modules)
        ]
        variant.inputs = values.describe(named or held[:3])
        return variant

    @property
    def guard_notes(self) -> list[str]:
        """What could not be put back. Complete once the scope has ended."""
        return [note for guard in self._guards for note in guard.notes]

    def active(self) -> list[VariantRun]:
        """The variants that may run again."""
        return [variant for variant in self.variants if self.is_active(variant)]

    def is_active(self, variant: VariantRun) -> bool:
        return not (self.options.once or variant.error or variant.is_slow)

    def meet(self, module: torch.nn.Module) -> None:
        """Take note of a module that is about to be called."""
        if id(module) not in self._called:
            self._called[id(module)] = module
            if self._guard:
                self._guard.meet(module)

    def restore(self) -> None:
        """Go back to the state just after the set-up."""
        if self._guard:
            self._guard.restore()

    @contextlib.contextmanager
    def attempt(self, variant: VariantRun) -> Iterator[None]:
        """Keep an error in the user's code with its variant, so that the others go on."""
        try:
            yield
        except UsageError:
            raise
        except Exception as error:
            if variant.first_call is not None:
                add_hint(
                    error,
                    "The first run worked and a later one failed. If the code uses something up "
                    f"or makes it grow, {self.program.repeat_hint}.",
                )
            if self._others_follow:  # They may need the memory that its frames hold.
                traceback.clear_frames(error.__traceback__)
            variant.error = error
            variant.code.reset()

    def first_calls(self, run: Callable[[VariantRun], None]) -> None:
        """Call `run` for each variant from the same state, then silence the repeats to come."""
        for number, variant in enumerate(self.variants):
            if number:
                self.restore()
            with self.attempt(variant):
                run(variant)
        self.ranks.look(list(self._called.values()))
        self.budget = self.ranks.largest(self.budget)[0]
        self._called.clear()
        self._baseline = None
        for variant in self.variants:
            slow = not variant.compiled and (variant.first_call or 0.0) > self.options.max_call
            variant.is_slow = bool(self.ranks.largest(slow)[0])
        if self._guard:
            self._guard.is_thorough = False
            self.program.mute(self.session.undo)

    def first_call(
        self,
        variant: VariantRun,
        call: Callable[[], Any],
        before: Callable[[], object] | None = None,
    ) -> None:
        """Time `call`, a variant's first, and learn from it what reading could not tell."""
        session, code = self.session, variant.code
        for step in filter(None, (code.each, before)):
            step()
        lazy = torch.nn.parameter.is_lazy
        operands = [(n, t, private.version(t)) for n, t in variant.reach.tensors if not lazy(t)]
        allocations, counts = devices.allocation_counts(), private.compiler_counts()
        for device in {*allocations, *self.used.used}:
            devices.wait(device)
        with session.undo.scope():
            self._time_compilation(variant)
            start = session.now()
            value = call()
            variant.used.wait()
            end = session.now()
        if inspect.iscoroutine(value):
            value.close()
            raise UsageError(
                "This code makes a coroutine and does not run it; nbtime cannot await."
            )
        outputs = list(objects.tensors_in(value))
        found = {d for d, n in devices.allocation_counts().items() if n != allocations.get(d)}
        found.update(tensor.device for _, tensor in outputs)
        found.update(_devices_of(self._called.values()))
        self.used.add(found)
        if variant.used.add(found):
            variant.used.wait()
            end = session.now()
        variant.first_call, variant.outputs = end - start, values.describe(outputs)
        graphs, limits = private.compiler_counts()
        variant.compiled |= graphs > counts[0]
        if variant.compiled:  # Reading the code does not find what a library compiles.
            private.require(private.Feature.COMPILED)
        variant.hit_recompile_limit = limits > counts[1]
        self._judge_value(variant, value)
        if not self.options.once:
            _note_writes(variant, operands)
            code.reset()

    def _time_compilation(self, variant: VariantRun) -> None:
        starts: list[float] = []

        def ended() -> None:
            variant.compiled = True
            variant.compile_s += self.session.now() - starts.pop()

        patches.compilations(self.session.undo, lambda: starts.append(self.session.now()), ended)

    def _judge_value(self, variant: VariantRun, value: object) -> None:
        if inspect.isgenerator(value):
            variant.notes.append(
                Note(
                    Code.GENERATOR,
                    "The code gives a generator: only making it was timed, not running it.",
                )
            )
        # With `once` nothing is put back, so the variants do not start from the same state.
        if len(self.variants) < 2 or self.options.once or not variant.code.is_comparable:
            return
        if (frozen := values.freeze(value)) is None:
            return
        if self._baseline is None:
            self._baseline = variant.code.name, frozen
        elif difference := values.difference(self._baseline[1], frozen):
            variant.notes.append(
                Note(
                    Code.MISMATCH,
                    f"Mismatch: its value differs from {self._baseline[0]}'s ({difference}).",
                )
            )


def _devices_of(modules: Iterable[torch.nn.Module]) -> set[torch.device]:
    """Where these modules' own parameters and buffers are."""
    registries = (vars(m)[name] for m in modules for name in (private.PARAMETERS, private.BUFFERS))
    return {t.device for registry in registries for _, t in registry.items() if t is not None}


def _note_writes(variant: VariantRun, operands: list[tuple[str, torch.Tensor, int | None]]) -> None:
    written = [
        name
        for name, tensor, version in operands
        if private.version(tensor) != version and not (tensor.requires_grad and tensor.is_leaf)
    ]
    if written:
        variant.notes.append(
            Note(
                Code.WRITTEN_IN_PLACE,
                f"Written in place: {units.listing(written)}. Each call sees the last one's "
                "values, and they are not put back.",
            )
        )


def call_notes(variant: VariantRun, options: Options) -> list[str]:
    """The variant's notes, with those on compilation and slowness."""
    notes = list(variant.notes)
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
                f"A call took longer than {limit} and was not repeated; max-call sets the limit.",
            )
        )
    return notes
