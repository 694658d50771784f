"""The allocation log: a dispatch mode sees storages appear, and weak references see them go."""

import functools
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from nbtime import units
from nbtime.capture.probes import holders
from nbtime.capture.probes.base import Probe
from nbtime.capture.probes.places import place_of
from nbtime.capture.probes.stacks import RawStack, Stacks
from nbtime.capture.probes.storages import storages_of
from nbtime.capture.runtime import private, values
from nbtime.capture.runtime.session import Session, Undo
from nbtime.capture.tracing.accounts import Account
from nbtime.capture.tracing.statement import StatementTracer
from nbtime.notes import Code, Note
from nbtime.results.allocations import AllocationLog, Site, Storage

MAX_ENTRIES = 1_000_000
#: What an operator's results can be: never new, new or an argument's, and so on.
_NEVER_NEW, _MAYBE_NEW, _MAYBE_RESIZED, _ADOPTED = range(4)


class _Live(weakref.ref[torch.UntypedStorage]):
    __slots__ = ("key", "nbytes", "site", "entry")
    key: int
    nbytes: int
    site: Site
    entry: Storage | None


@functools.cache
def _classify(operator: Any) -> tuple[int, str]:
    if not hasattr(operator, "overloadpacket"):  # a higher-order operator
        return _MAYBE_NEW, str(operator.name())
    schema = private.schema(operator)
    name = str(schema.name)
    if name == "aten::lift_fresh":  # torch.tensor() hands over a storage it has just filled
        return _ADOPTED, name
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


class AllocationWatch(private.DispatchMode):
    """Logs until the session's undo scope ends. The tracer says which module is running."""

    def __init__(
        self, session: Session, tracer: StatementTracer, outermost: types.FrameType | None
    ) -> None:
        super().__init__()
        self.log = AllocationLog(limit=MAX_ENTRIES)
        self._lane, self._clock = tracer.lane, session.now
        self._stacks = Stacks(outermost)
        self._thread = threading.get_ident()
        self._backward_stack: RawStack = ()
        self._sites: dict[tuple[RawStack, Account], int] = {}
        self._live: dict[int, _Live] = {}
        self._kinds: dict[int, tuple[int, str, Callable[..., Any]]] = {}
        self._events = 0
        tracer.on_backward = self._backward_starts
        self._ran_uncompiled = False
        self._run_uncompiled(session.undo)
        self._start = self._clock()
        session.undo.push(self._stop)
        self.switch_on()

    def _run_uncompiled(self, undo: Undo) -> None:
        """A compiled function first called under a dispatch mode would otherwise stay eager."""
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

    def _stop(self) -> None:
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
        if kind == _NEVER_NEW:
            return call(*args, **kwargs) if kwargs else call(*args)
        kwargs = kwargs or {}
        sizes = self._sizes(args, kwargs) if kind == _MAYBE_RESIZED else {}
        result = call(*args, **kwargs)
        for output in (result,) if type(result) is torch.Tensor else _tensors([result]):
            for tensor, storage in storages_of(output):
                key, references = private.storage_id_and_references(storage)
                if key in sizes:
                    is_new = sizes[key] != storage.nbytes()
                    if is_new and key in self._live:
                        self._destroyed(self._live[key])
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
                    self._created(tensor, storage, key, references, name)
        return result

    def _sizes(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[int, int]:
        pairs = (p for t in _tensors([*args, *kwargs.values()]) for p in storages_of(t))
        return {private.storage_id(storage): storage.nbytes() for _, storage in pairs}

    def _site(self) -> int:
        stack, account = self._stacks.take(), self._lane.account
        if threading.get_ident() != self._thread:  # Autograd's worker has no frames of the user's.
            stack += self._backward_stack
        number = self._sites.get((stack, account))
        if number is None:
            number = self._sites[stack, account] = len(self.log.sites)
            self.log.sites.append(Site(self._stacks.spell(stack), **vars(place_of(account))))
        return number

    def _created(
        self,
        tensor: torch.Tensor,
        storage: torch.UntypedStorage,
        key: int,
        references: int,
        op: str,
    ) -> None:
        nbytes, log = storage.nbytes(), self.log
        if not nbytes:
            return
        now, number = self._clock() - self._start, self._site()
        live = self._live[key] = _Live(storage, self._destroyed)
        live.key, live.nbytes, live.site, live.entry = key, nbytes, log.sites[number], None
        if self._events < log.limit:
            live.entry = Storage(
                tuple(tensor.shape),
                tensor.stride(),
                _dtype_name(tensor.dtype),
                "cpu" if tensor.is_cpu else str(tensor.device),
                type(tensor).__name__,
                nbytes,
                references,
                op,
                number,
                self._events,
                now,
            )
            log.storages.append(live.entry)
        site = live.site
        site.count += 1
        site.nbytes += nbytes
        site.kept_bytes += nbytes
        log.total_bytes += nbytes
        log.alive_bytes += nbytes
        if log.alive_bytes > log.peak_bytes:
            log.peak_bytes, log.peak_event, log.peak_s = log.alive_bytes, self._events, now
        self._events += 1

    def _destroyed(self, live: _Live) -> None:
        if self._live.pop(live.key, None) is None:
            return
        self.log.alive_bytes -= live.nbytes
        live.site.kept_bytes -= live.nbytes
        if live.entry:
            live.entry.destroyed, live.entry.destroyed_s = self._events, self._clock() - self._start
        self._events += 1

    def finish(self, variables: Iterable[tuple[str, Any]]) -> AllocationLog:
        """Close the log, and look for what holds each survivor."""
        log, survivors = self.log, self._live.copy()
        self._live.clear()
        for key, name in holders.find(survivors.keys(), variables).items():
            if entry := survivors[key].entry:
                entry.holder = name
        log.notes.append(
            Note(
                Code.UNSEEN_TEMPORARIES,
                "Temporaries inside an operator are not seen, and do not count toward the peak.",
            )
        )
        if self._ran_uncompiled:
            text = "Compiled code ran uncompiled for the log; compiled, it may allocate less."
            log.notes.append(Note(Code.RAN_UNCOMPILED, text))
        if self._events > log.limit:
            log.notes.append(
                Note(
                    Code.LOG_LIMIT,
                    f"The log stopped listing after {log.limit:,} of {self._events:,} entries. "
                    "The peak and the totals count them all.",
                )
            )
        if len(places := sorted({storage.device for storage in log.storages})) > 1:
            log.notes.append(
                Note(Code.SEVERAL_DEVICES, f"Bytes on {units.listing(places)} are added together.")
            )
        return log


_dtype_name = functools.cache(values.dtype_name)


class AllocationProbe(Probe):
    option, field, title = "memory", "allocations", "The allocation log"

    def run(self, call: Callable[[], Any]) -> Any:
        session = self.target.session
        with session.undo.scope():
            with session.pause():
                watch = AllocationWatch(session, self.target.tracer, sys._getframe())
            value = call()
        with session.pause():
            self._log = watch.finish([*self.target.variables(), ("the result", value)])
        return value

    def result(self) -> AllocationLog:
        return self._log
