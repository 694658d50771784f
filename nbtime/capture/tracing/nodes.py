"""The nodes of a module tree, and the counters to which time is added.

At any moment time runs on exactly one counter, so the counters hold self times and always add up.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator

import torch

from nbtime.capture.torch_private import private
from nbtime.capture.tracing import members
from nbtime.results.tree import RowKind, Status

#: A node has a counter for each stage: during a model's first call, during its later calls, in a
#: backward pass, and outside any model. Stages are not the phases of a training step.
FIRST, LATER, BACKWARD, OUTSIDE = range(4)
Placed = list[tuple["TreeNode", torch.nn.Module]]


class StepPart(enum.IntEnum):
    """What a step's time is divided into.

    IDLE is the time on no row, apart from a decorated model's loop WAITING in collectives.
    """

    FORWARD, BACKWARD, OPTIMIZER, DATA, OTHER, IDLE, WAITING = range(7)


_PARTS = {FIRST: StepPart.FORWARD, LATER: StepPart.FORWARD, BACKWARD: StepPart.BACKWARD}


def _part_outside(node: TreeNode | None) -> StepPart:
    if node is None:
        return StepPart.IDLE
    if node.kind == "phase" and node.name in ("data", "loss"):
        return StepPart.DATA if node.name == "data" else StepPart.FORWARD
    return StepPart.OPTIMIZER if node.kind == "optimizer" else StepPart.OTHER


class TimeCounter:
    """The calls and self time of one node in one stage.

    Threads may share one: Python does not switch threads in the middle of a plain `+=`.
    """

    __slots__ = ("node", "stage", "part", "calls", "host_s", "lag_s", "is_ready")

    def __init__(self, node: TreeNode | None, stage: int) -> None:
        self.node, self.stage = node, stage
        self.part = _PARTS[stage] if node and stage in _PARTS else _part_outside(node)
        self.calls = 0
        self.host_s = 0.0
        #: How much longer the device took than the host; negative while the host is behind.
        self.lag_s = 0.0
        #: Set once a call has been described, after which calls can take the fast path.
        self.is_ready = False

    @property
    def seconds(self) -> float:
        return max(self.host_s + self.lag_s, 0.0)

    def clear(self) -> None:
        self.calls, self.host_s, self.lag_s = 0, 0.0, 0.0


class TreeNode:
    """A future row: a module at one path, a method, optimizer, phase or region, or the rest."""

    def __init__(
        self, kind: RowKind, name: str | None, type: str | None, parent: TreeNode | None
    ) -> None:
        self.kind, self.type, self.parent = kind, type, parent
        self.root: TreeNode = parent.root if parent else self
        self.depth: int = parent.depth + 1 if parent else 0
        #: A root's name is its variable's; any other node's is its path.
        self.name = name
        self.children: list[TreeNode] = []
        if parent:
            parent.children.append(self)
        self.counters = tuple(TimeCounter(self, stage) for stage in range(4))
        #: A method's or region's time with the modules it calls; a phase's time in regions.
        self.inclusive = TimeCounter(self, OUTSIDE)
        #: The part of its own time that was spent in collectives.
        self.waiting = TimeCounter(self, OUTSIDE)
        self.parameters: int | None = None
        self.trainable: int | None = None
        self.output: str | None = None
        #: Set for a module that cannot be seen into.
        self.opaque: Status | None = None
        self.may_fuse = False
        #: For `sampling`: by how much the latest sequence was longer than its prompt.
        self.new_tokens: int | None = None
        self.batch_tokens: int | None = None
        #: Set for a module that its parent holds outside the registries.
        self.is_helper = False
        #: Set for an item of a container that runs its items in order.
        self.is_in_sequence = False
        #: The first place of the same module, which may be this one.
        self.first_place: TreeNode = self

    @property
    def path(self) -> str | None:
        if self.parent:
            return self.name
        return "" if self.kind == "module" else None

    @property
    def module(self) -> TreeNode | None:
        """The module that this node is, or is a region of."""
        return next((node for node in self.lineage() if node.kind == "module"), None)

    @property
    def all_counters(self) -> tuple[TimeCounter, ...]:
        return *self.counters, self.inclusive, self.waiting

    def walk(self) -> Iterator[TreeNode]:
        """This node and all under it, parents first."""
        todo = [self]
        while todo:
            node = todo.pop()
            yield node
            todo += reversed(node.children)

    def lineage(self) -> Iterator[TreeNode]:
        node: TreeNode | None = self
        while node:
            yield node
            node = node.parent


def opacity(module: torch.nn.Module) -> Status | None:
    """Why the module's children cannot be traced, or None if they can."""
    if private.is_scripted(module):
        return "scripted"
    slot = vars(module).get(private.CALL_SLOT)
    calls = (getattr(slot, "replaced", slot), module.forward)
    compiled = private.wrapped_module(module) is not None
    return "compiled" if compiled or any(map(private.compiled_original, calls)) else None


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """The module inside `torch.compile(module)`, or else the module itself."""
    while (inner := private.wrapped_module(module)) is not None:
        module = inner
    return module


def type_name(module: torch.nn.Module) -> str:
    if private.is_scripted(module):
        return str(getattr(module, "original_name", "ScriptModule"))
    inner = private.wrapped_module(module)
    cls = type(module if inner is None else inner)
    # A lazy module's first call changes its class.
    return (getattr(cls, "cls_to_become", None) or cls).__name__


def outline(
    model: torch.nn.Module, name: str, under: TreeNode | None = None, opens_compiled: bool = False
) -> Placed:
    """A node for every path to every module, parents first, each with its module.

    `name` is the model's variable or, `under` another node, its path.
    """
    placed: Placed = []
    todo = [(model, name, under, set[int]())]
    sequences: set[TreeNode] = set()
    while todo:
        module, path, parent, above = todo.pop()
        node = TreeNode("module", path, type_name(module), parent)
        node.opaque = opacity(module)
        node.may_fuse = isinstance(module, torch.nn.TransformerEncoderLayer)
        node.is_in_sequence = parent in sequences
        if isinstance(module, torch.nn.Sequential | torch.nn.ModuleList):
            sequences.add(node)
        placed.append((node, module))
        is_open = not node.opaque or (opens_compiled and node.opaque == "compiled")
        children = members.registered(unwrapped(module), private.CHILDREN) if is_open else []
        above = above | {id(module)} if children else above
        for key, child in reversed(children):
            if id(child) not in above:
                todo.append((child, f"{path}.{key}" if parent else key, node, above))
    return placed


class ModuleNodes:
    """A module's places: a node for each path to it. A call goes to the one nearest its caller."""

    def __init__(self) -> None:
        self.nodes: list[TreeNode] = []
        self._nearest: dict[TreeNode | None, list[TreeNode]] = {}

    def add(self, node: TreeNode) -> None:
        self.nodes.append(node)
        node.first_place = self.nodes[0]
        self._nearest.clear()

    def pick(self, caller: TimeCounter) -> TreeNode:
        if len(self.nodes) == 1:
            return self.nodes[0]
        if caller.node not in self._nearest:
            above = set(caller.node.lineage()) if caller.node else set()

            def closeness(node: TreeNode) -> tuple[int, int]:
                return next((n.depth for n in node.lineage() if n in above), -1), -node.depth

            ranked = [(closeness(node), node) for node in self.nodes]
            best = max(rank for rank, _ in ranked)
            nearest = [node for rank, node in ranked if rank == best]
            # Equally near places alternate where they are run in order, as in
            # Sequential(act, linear, act). Under several names a module has the first.
            is_in_order = all(node.is_in_sequence for node in nearest)
            self._nearest[caller.node] = nearest if is_in_order else nearest[:1]
        stages = (BACKWARD,) if caller.stage == BACKWARD else (FIRST, LATER)
        nearest = self._nearest[caller.node]
        return min(nearest, key=lambda node: sum(node.counters[stage].calls for stage in stages))
