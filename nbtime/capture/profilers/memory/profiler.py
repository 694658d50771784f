"""The allocation log: a dispatch mode sees storages appear, and weak references see them go."""

import functools
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from nbtime import units
from nbtime.capture.core import objects
from nbtime.capture.core.session import Session, Undo
from nbtime.capture.core.storages import is_dense, storages_of
from nbtime.capture.hooks.patches import PatchSet
from nbtime.capture.profilers.base import Profiler
from nbtime.capture.profilers.memory import holders
from nbtime.capture.profilers.memory.peaks import Totals
from nbtime.capture.profilers.memory.roles import MemoryRoles
from nbtime.capture.profilers.places import Place, place_of
from nbtime.capture.profilers.stacks import RawStack, Stacks
from nbtime.capture.state.reach import Reach
from nbtime.capture.torch_private import private
from nbtime.capture.tracing.nodes import OUTSIDE, TimeCounter
from nbtime.capture.tracing.statement import StatementTracer
from nbtime.notes import Code, Note
from nbtime.results.allocations import AllocationLog, Saver, Site, Storage

MAX_ENTRIES = 1_000_000
#: What an operator's results can be: never new, new or an argument's, and so on.
_NEVER_NEW, _MAYBE_NEW, _MAYBE_RESIZED, _ADOPTED = range(4)
_dtype_name = functools.cache(objects.dtype_name)


@functools.cache
def _classify(operator: Any) -> tuple[int, str]:
    if not hasattr(operator, "overloadpacket"):  # a higher-order operator
        return _MAYBE_NEW, str(operator.name())
    schema = private.schema(operator)
    name = str(schema.name)
    if name == "aten::lift_fresh":  # torch.tensor() hands over a storage it has just filled
        return _ADOPTED, name
    if name == "aten::_nested_get_jagged_dummy":  # It gives the same placeholder every time.
        return _NEVER_NEW, name
    if "resize" in name or any(argument.is_out for argument in schema.arguments):
        return _MAYBE_RESIZED, name
    aliases = all(result.alias_info for result in schema.returns)
    # Under inference_mode operators like reshape arrive whole, and may copy despite their schema.
    may_copy = private.is_composite(operator)
    return _NEVER_NEW if aliases and not may_copy else _MAYBE_NEW, name


def _tensors(items: Iterable[Any]) -> list[torch.Tensor]:
    found = []
    for item in items:
        if isinstance(item, torch.Tensor):
            found.append(item)
        elif isinstance(item, list | tuple) and item and not isinstance(item[0], int):
            found += _tensors(item)
    return found


class AllocationWatcher(private.DispatchMode):
    """Logs allocations until the session's undo scope ends, by the tracer's current module."""

    def __init__(
        self,
        session: Session,
        tracer: StatementTracer,
        outermost: types.FrameType | None,
        reach: Reach,
        dropped: Callable[[], list[int]] = list,
    ) -> None:
        super().__init__()
        self.log = AllocationLog(limit=MAX_ENTRIES)
        self._tracer, self._lock, self._is_logging = tracer, threading.RLock(), True
        self._thread_clock = tracer.thread_clock
        self._outside = tracer.roots.outside.counters[OUTSIDE]
        self._start = session.now()
        self._clock = lambda: session.clock() - session.paused_s - self._start
        self._totals = Totals(self.log, self._clock)
        self._roles = MemoryRoles(self._totals, tracer, self._clock)
        self._roles.on_backward = self._backward_starts
        self._roles.count_reached(reach)
        session.undo.set_attribute(tracer, "listener", self._roles)
        swaps = PatchSet().add_functions([(torch.utils.swap_tensors, self._roles.swap_tensors)])
        swaps.apply(session.undo)
        self._stacks = Stacks(outermost)
        self._thread = threading.get_ident()
        self._backward_stack: RawStack = ()
        #: Each counter's place, and the number of its site for each stack.
        self._sites: dict[TimeCounter, tuple[Place, dict[RawStack, int]]] = {}
        self._live, self._dropped = self._totals.live, dropped
        self._kinds: dict[int, tuple[int, str, Callable[..., Any]]] = {}
        self._ran_uncompiled = False
        self._run_uncompiled(session.undo)
        self._is_interrupted = False
        self._keep_interrupts(session.undo)
        session.undo.push_hook(self._stop)
        session.undo.add_to(session.worker_contexts, self.on_this_thread)
        self.switch_on()

    def restart_clock(self) -> None:
        self._start += self._clock()

    def _run_uncompiled(self, undo: Undo) -> None:
        """Force eager mode. A compiled function first called under a dispatch mode stays eager."""
        place, stance = private.stance_place()
        undo.keep_item(place, stance)
        torch.compiler.set_stance("force_eager")
        choose = place[private.STANCE_FILTER]

        @private.never_compiled
        def notice(compiler: object) -> Any:
            chosen = choose(compiler)
            if compiler is not None and chosen is None:
                self._ran_uncompiled = True
            return chosen

        undo.set_item(place, private.STANCE_FILTER, notice)

    def _keep_interrupts(self, undo: Undo) -> None:
        """Python drops an interrupt that lands in the callback for a destroyed storage."""
        report = sys.unraisablehook

        def keep(unraisable: Any) -> None:
            if unraisable.exc_type is KeyboardInterrupt:
                self._is_interrupted = True
            else:
                report(unraisable)

        undo.set_attribute(sys, "unraisablehook", keep)

    def _raise_interrupt(self) -> None:
        if self._is_interrupted and threading.get_ident() == self._thread:
            self._is_interrupted = False
            raise KeyboardInterrupt

    def _stop(self) -> None:
        self._is_logging = False  # A thread of the code's may go on under this mode.
        self.switch_off()
        self._stacks.close()

    def _backward_starts(self) -> None:
        if threading.get_ident() == self._thread:
            self._backward_stack = self._stacks.take()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        known = self._kinds.get(id(func))
        if known is None:
            known = self._kinds[id(func)] = *_classify(func), private.direct_call(func)
        kind, name, call = known
        if kind == _NEVER_NEW or not self._is_logging:
            return call(*args, **kwargs) if kwargs else call(*args)
        kwargs = kwargs or {}
        if self._is_interrupted:
            self._raise_interrupt()
        for key in self._dropped():
            if live := self._live.get(key):
                self._totals.destroyed(live)
        may_take_input = kind == _MAYBE_NEW and self._thread_clock.counter is self._outside
        if may_take_input and self._tracer.thread_clock_here() is self._thread_clock:
            self._roles.count_operands(_tensors(args))
        sizes = self._sizes(args, kwargs) if kind == _MAYBE_RESIZED else {}
        result = call(*args, **kwargs)
        if kind == _MAYBE_NEW and not types and type(result) is torch.Tensor and is_dense(result):
            # Most operators give one new dense tensor, and can do without the general path.
            storage = result.untyped_storage()
            key, references = private.storage_id_and_references(storage)
            if references == 1 and key not in self._live and id(result) not in map(id, args):
                with self._lock:
                    self._created(result, storage, key, references, name)
                return result
        for output in (result,) if type(result) is torch.Tensor else _tensors([result]):
            for tensor, storage in storages_of(output):
                key, references = private.storage_id_and_references(storage)
                if key in sizes:
                    is_new = sizes[key] != storage.nbytes()
                    if is_new and key in self._live:
                        self._totals.destroyed(self._live[key])
                elif key in self._live:
                    is_new = False
                elif kind == _ADOPTED:
                    is_new = storage.resizable()  # Memory borrowed from NumPy is not.
                else:
                    # An argument that shared this storage would be a second reference to it.
                    # Wrappers share whole inner tensors, so for them the count shows nothing.
                    is_plain = tensor is output and not types
                    is_alone = is_plain and references == 1 and id(output) not in map(id, args)
                    is_new = is_alone or key not in self._sizes(args, kwargs)
                if is_new:
                    with self._lock:
                        self._created(tensor, storage, key, references, name)
        return result

    def _sizes(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[int, int]:
        pairs = (p for t in _tensors([*args, *kwargs.values()]) for p in storages_of(t))
        return {private.storage_id(storage): storage.nbytes() for _, storage in pairs}

    def _site(self) -> int:
        stack, counter = self._stacks.take(), self._thread_clock.counter
        if threading.get_ident() != self._thread:
            thread_clock = self._tracer.thread_clock_here() or self._thread_clock
            counter = thread_clock.counter if thread_clock.counter.node else self._outside
            # Autograd's own thread has no frames of the user's.
            stack += self._backward_stack if thread_clock is self._thread_clock else ()
        if (known := self._sites.get(counter)) is None:
            known = self._sites[counter] = place_of(counter), {}
        place, numbers = known
        if (number := numbers.get(stack)) is None:
            number = numbers[stack] = len(self.log.sites)
            spelled = self._stacks.resolve(stack)
            site = Site(spelled, place.model, place.module, place.phase, in_region=place.in_region)
            self.log.sites.append(site)
        return number

    def _created(
        self, tensor: torch.Tensor, storage: torch.UntypedStorage, key: int, refs: int, op: str
    ) -> None:
        nbytes, log = storage.nbytes(), self.log
        if not nbytes:
            return
        now, number, totals = self._clock(), self._site(), self._totals
        device = "cpu" if tensor.is_cpu else str(storage.device)
        live, event = totals.add(storage, key, nbytes, device, now), totals.events
        live.site = site = log.sites[number]
        if event < log.limit:
            layout = tuple(tensor.shape), tensor.stride(), _dtype_name(tensor.dtype), device
            cls = type(tensor).__name__
            live.entry = Storage(
                *layout, cls, nbytes, refs, op, number, event, now, role="temporaries"
            )
            log.storages.append(live.entry)
        site.count += 1
        site.nbytes += nbytes
        site.kept_bytes += nbytes
        log.total_bytes += nbytes
        log.alive_bytes += nbytes
        if log.alive_bytes > log.peak_bytes:
            log.peak_bytes, log.peak_event, log.peak_s = log.alive_bytes, event, now
        totals.events += 1

    def finish(self, variables: Iterable[tuple[str, Any]], value: object = None) -> AllocationLog:
        """Close the log, and look for what holds each survivor."""
        self._raise_interrupt()
        log, totals = self.log, self._totals
        self._roles.count_saved_by(value)
        survivors = {key: live for key, live in self._live.copy().items() if live.site}
        for key, name in holders.find(survivors.keys(), variables, self._roles.count_saved).items():
            if isinstance(entry := survivors[key].entry, Storage):
                entry.holder = name
        log.devices, log.passes = totals.by_device(), self._roles.passes
        if private.CAN_READ_SAVED:
            log.savers = [
                Saver(model=place.model, module=place.module, in_region=place.in_region, nbytes=n)
                for place, n in totals.most_saved()
            ]
        self._live.clear()
        log.notes += _notes(log, totals.events, self._ran_uncompiled)
        return log


def _notes(log: AllocationLog, events: int, ran_uncompiled: bool) -> Iterator[Note]:
    text = "Temporaries inside an operator are not seen, and do not count toward the peak."
    yield Note(Code.UNSEEN_TEMPORARIES, text)
    if ran_uncompiled:
        text = (
            "Compiled code ran uncompiled for the memory profile; compiled, it may allocate less."
        )
        yield Note(Code.RAN_UNCOMPILED, text)
    if log.savers is None and log.passes:
        text = (
            "This version of torch cannot show which tensors are saved for backward, so they "
            "count as temporaries."
        )
        yield Note(Code.UNSEEN_ACTIVATIONS, text)
    if any(total.device == "meta" for total in log.devices):
        text = (
            "Meta tensors take no memory: the sizes shown are what they would take on a real "
            "device."
        )
        yield Note(Code.META_BYTES, text)
    if len(places := sorted({storage.device for storage in log.storages})) > 1:
        text = (
            "Each device has its own total. The other numbers are sums over "
            f"{units.listing(places)}."
        )
        yield Note(Code.SEVERAL_DEVICES, text)
    if events > log.limit:
        yield Note(
            Code.LOG_LIMIT,
            f"The memory profile lists only the first {log.limit:,} of {events:,} entries. The "
            "peak and the totals count them all.",
        )


class AllocationProfiler(Profiler):
    option, field, title = "memory", "allocations", "The memory profile"

    def run(self, call: Callable[[], Any]) -> Any:
        target, session = self.target, self.target.session
        with session.undo.scope():
            with session.pause():
                # Searched anew, since earlier calls may have replaced what the code holds.
                watch = AllocationWatcher(
                    session, target.tracer, sys._getframe(), Reach([target.scope]), target.dropped
                )
            watch.restart_clock()
            value = call()
        with session.pause():
            self._log = watch.finish([*self.target.variables(), ("the result", value)], value)
        return value

    def result(self) -> AllocationLog:
        return self._log
