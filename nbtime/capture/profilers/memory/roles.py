"""Finding what was in memory before the code ran, and what each storage is used for."""

import operator
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from nbtime.capture.core import autograd_graph, objects
from nbtime.capture.core.storages import storages_of
from nbtime.capture.hooks.patches import Call
from nbtime.capture.profilers.memory import saved_tensors
from nbtime.capture.profilers.memory.peaks import LiveStorage, Totals
from nbtime.capture.profilers.places import place_of
from nbtime.capture.state.reach import Reach
from nbtime.capture.torch_private import private
from nbtime.capture.tracing import backward, members
from nbtime.capture.tracing.statement import StatementTracer
from nbtime.results.allocations import ROLES, Pass, Role
from nbtime.results.operators import Phase

MAX_PASSES = 10_000
#: The most autograd nodes that are remembered as visited.
MAX_NODES = 200_000
_PRIORITIES = {role: position for position, role in enumerate(ROLES)}


def _assign_role(live: LiveStorage, role: Role) -> None:
    if _PRIORITIES[role] < _PRIORITIES[live.role]:
        live.role = role
        if live.entry:
            live.entry.role = role


def _state_of(optimizer: torch.optim.Optimizer) -> Iterator[torch.Tensor]:
    for state in list(vars(optimizer).get("state", {}).values()):
        for value in state.values() if isinstance(state, dict) else [state]:
            is_tensor = isinstance(value, torch.Tensor)
            yield from [value] if is_tensor else (t for _, t in objects.tensors_in(value))


def _optimizers(reach: Reach) -> list[torch.optim.Optimizer]:
    return [value for _, value in reach.training_state if isinstance(value, torch.optim.Optimizer)]


def optimizer_bytes(reach: Reach) -> int:
    state = (tensor for optimizer in _optimizers(reach) for tensor in _state_of(optimizer))
    return sum(storage.nbytes() for tensor in state for _, storage in storages_of(tensor))


@private.without_modes
def _packed_bytes(module: torch.nn.Module) -> int:
    unpack = next(filter(None, (getattr(module, name, None) for name in private.UNPACKERS)), list)
    sizes = (t.numel() * t.element_size() for _, t in objects.tensors_in(unpack()))
    # Half-precision weights are unpacked as single-precision ones.
    return sum(sizes) // (2 if getattr(module, "dtype", None) is torch.float16 else 1)


class MemoryRoles:
    """A tracer's `Watcher` that gives each storage its role. It keeps no tensor alive."""

    def __init__(self, totals: Totals, tracer: StatementTracer, clock: Callable[[], float]) -> None:
        self._totals, self._tracer, self._clock = totals, tracer, clock
        self._owners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._leaves: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        #: The gradients from before the code ran.
        self._old_gradients: list[LiveStorage] = []
        self._packed: dict[int, torch.UntypedStorage] = {}
        self._seen_nodes: set[int] = set()
        self._first_node = private.next_node_number()
        self._open: list[tuple[Phase, float]] = []
        self.passes: list[Pass] = []
        self.on_backward: Callable[[], None] = lambda: None

    def _count(self, found: Iterable[Any], role: Role, now: bool = False) -> list[LiveStorage]:
        """Give the tensors' storages a role. Those that the log has not seen made are residents."""
        counted, totals = [], self._totals
        for tensor in found:
            for _, storage in storages_of(tensor):
                key = private.storage_id(storage)
                if not (live := totals.live.get(key)):
                    is_new = now and not self._was_there_before(storage)
                    live = totals.add_resident(storage, key, role, is_new)
                if live:
                    counted.append(live)
                    _assign_role(live, role)
        return counted

    def _was_there_before(self, storage: torch.UntypedStorage) -> bool:
        """Whether an input predates the run. Borrowed memory or a later batch may not."""
        return storage.resizable() and len(self.passes) <= 1

    def _count_leaves(self, found: list[torch.Tensor], role: Role, now: bool = False) -> None:
        self._count(found, role, now)
        new = [t for t in found if t.requires_grad and t.is_leaf and id(t) not in self._leaves]
        self._leaves.update((id(leaf), leaf) for leaf in new)
        self._old_gradients += [live for live in self._count_gradients(new) if not live.site]

    def _count_gradients(self, leaves: Iterable[torch.Tensor]) -> list[LiveStorage]:
        gradients = (autograd_graph.gradient_of(leaf) for leaf in leaves)
        return self._count((one for one in gradients if one is not None), "gradients")

    def _update_gradients(self) -> None:
        """Count new gradients, and count dropped old ones as freed, though nbtime may hold them."""
        current = {live.key for live in self._count_gradients(list(self._leaves.values()))}
        for live in self._old_gradients:
            if live.key not in current and live.role == "gradients":
                self._totals.destroyed(live)
        self._old_gradients = [live for live in self._old_gradients if live.key in current]

    def swap_tensors(self, swap: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Handles `torch.utils.swap_tensors`, which refuses a tensor that has a weak reference."""
        leaves = [t for t in (*args, *kwargs.values()) if self._leaves.pop(id(t), None) is not None]
        try:
            swap(*args, **kwargs)
        finally:
            self._leaves.update((id(leaf), leaf) for leaf in leaves)

    def _count_model(self, model: torch.nn.Module) -> None:
        self._owners[id(model)] = model
        parameters, buffers, others = [], [], []
        for module in members.walk(model):
            parameters += [tensor for _, tensor in members.registered(module, private.PARAMETERS)]
            buffers += [tensor for _, tensor in members.registered(module, private.BUFFERS)]
            others += [v for v in vars(module).values() if type(v) is torch.Tensor]
            self._count_packed(module)
        initialised = [tensor for tensor in parameters if not torch.nn.parameter.is_lazy(tensor)]
        self._count_leaves(initialised, "parameters")
        # What forward leaves on a module has another use, such as being saved for backward.
        self._count([*buffers, *(t for t in others if not self._is_logged(t))], "buffers")

    def _count_packed(self, module: torch.nn.Module) -> None:
        """Count quantized weights, which are inside C++ objects. A meta storage stands for each."""
        for packed in vars(module).values():
            if objects.is_a(packed, private.SCRIPT_OBJECT) and id(packed) not in self._packed:
                stand_in = torch.UntypedStorage(_packed_bytes(module), device="meta")
                self._packed[id(packed)] = stand_in
                key = private.storage_id(stand_in)
                if live := self._totals.add_resident(stand_in, key, "parameters", False, "cpu"):
                    _assign_role(live, "parameters")

    def _known(self, tensor: torch.Tensor) -> list[LiveStorage]:
        keys = (private.storage_id(storage) for _, storage in storages_of(tensor))
        return list(filter(None, map(self._totals.live.get, keys)))

    def _is_logged(self, tensor: torch.Tensor) -> bool:
        return any(live.site for live in self._known(tensor))

    def _count_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        self._owners[id(optimizer)] = optimizer
        groups = vars(optimizer).get("param_groups", ())
        unseen = (p for group in groups for p in group["params"] if id(p) not in self._leaves)
        self._count_leaves(list(unseen), "parameters")
        self._count(_state_of(optimizer), "optimizer")

    def count_reached(self, reach: Reach) -> None:
        for _, model in reach.modules:
            self._count_model(model)
        for optimizer in _optimizers(reach):
            self._count_optimizer(optimizer)
        given = [t for _, t in reach.tensors if not reach.found[id(t)].is_in_model]
        self._count_given(given, arrive_now=False)
        held = [t for _, t in reach.tensors if not self._known(t)]
        self._count(held, "buffers")
        self.count_saved_by([*given, *held])

    def _count_given(self, found: Iterable[torch.Tensor], arrive_now: bool) -> None:
        for tensor in found:
            if isinstance(tensor, torch.nn.Parameter):
                self._count_leaves([tensor], "parameters")
            else:
                self._count_leaves([tensor], "inputs", arrive_now)

    def count_operands(self, operands: list[torch.Tensor]) -> None:
        """Count unlogged operands as inputs, except scalars, which are mostly Python numbers."""
        if operands:
            with private.no_torch_functions():
                outside = (t for t in operands if t.dim() and not self._is_logged(t))
                self._count_given(outside, arrive_now=True)

    def count_saved(self, roots: Iterable[Any]) -> None:
        """Count what a graph saved for backward as activations.

        A storage that several nodes saved belongs to the first. An older graph is resident.
        """
        nodes, leaves, seen = [], [], self._seen_nodes
        for node in autograd_graph.nodes(roots, where=lambda n: backward.number_of(n) not in seen):
            if (number := backward.number_of(node)) == private.LEAF_NUMBER:
                leaves += saved_tensors.leaf_of(node)
            else:
                seen.add(number)
                nodes.append((number, node))
        unseen = (leaf for leaf in leaves if id(leaf) not in self._leaves)
        self._count_given(unseen, arrive_now=True)
        hooks: dict[int, object] = {}
        for number, node in sorted(nodes, key=operator.itemgetter(0)):
            kept = saved_tensors.kept_by(node, hooks)
            if number < self._first_node:
                self._count((t for t in kept if not self._known(t)), "activations")
            elif kept:
                self._count_kept(kept, number)
        if len(self._seen_nodes) > MAX_NODES:
            self._seen_nodes.clear()

    def _count_kept(self, kept: list[torch.Tensor], node_number: int) -> None:
        for tensor in kept:
            for live in self._known(tensor):
                if live.saver or _PRIORITIES[live.role] < _PRIORITIES["inputs"]:
                    continue
                _assign_role(live, "activations")
                if maker := self._tracer.maker_of(node_number):
                    self._totals.saved(live, place_of(maker))

    def count_saved_by(self, value: object) -> None:
        self.count_saved([autograd_graph.grad_fn_of(t) for _, t in objects.tensors_in(value)])

    def _starts(self, phase: Phase) -> None:
        self._open.append((phase, self._clock()))

    def _ends(self, phase: Phase) -> None:
        while self._open:  # An error may have ended later ones.
            opened, start_s = self._open.pop()
            if opened == phase:
                if len(self.passes) < MAX_PASSES:
                    self.passes.append(Pass(phase, start_s, self._clock()))
                return

    def model_starts(self, model: torch.nn.Module | None, arguments: object) -> None:
        if model is not None and id(model) not in self._owners:
            self._count_model(model)
        if self._old_gradients:
            self._update_gradients()
        given = (tensor for _, tensor in objects.tensors_in(arguments))
        self._count_given((t for t in given if self._is_input(t)), arrive_now=True)
        self._starts("forward")

    def _is_input(self, tensor: torch.Tensor) -> bool:
        """Whether it is an input, as opposed to what a model passes to the next one or a loss."""
        is_first_call = not self.passes or self.passes[-1].phase != "forward"
        return not self._is_logged(tensor) or (is_first_call and tensor.is_leaf)

    def model_ended(self, value: object) -> None:
        self._ends("forward")
        self.count_saved_by(value)

    def backward_starts(self, roots: list[Any]) -> None:
        self.on_backward()
        if self._old_gradients:
            self._update_gradients()
        self.count_saved(roots)
        self._starts("backward")

    def backward_ended(self) -> None:
        self._ends("backward")
        self._update_gradients()

    def step_starts(self, optimizer: torch.optim.Optimizer) -> None:
        if id(optimizer) not in self._owners:
            self._count_optimizer(optimizer)
        self._starts("optimizer")

    def step_ended(self, optimizer: torch.optim.Optimizer) -> None:
        self._ends("optimizer")
        self._count(_state_of(optimizer), "optimizer")
