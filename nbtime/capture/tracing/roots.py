"""The models and optimizers that a traced statement turns out to use, and their names."""

import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from nbtime.capture.runtime.objects import is_a
from nbtime.capture.state.reach import Reach
from nbtime.capture.tracing import accounts
from nbtime.capture.tracing.accounts import Node, Routes


class Roots:
    def __init__(self, namespace: Mapping[str, Any], reach: Reach) -> None:
        self._namespace, self._reach = namespace, reach
        self._owners: dict[Node, weakref.ref[Any]] = {}
        self._from_earlier_runs: set[Node] = set()
        self.outside = Node("outside", None, None, None)
        self.routes = weakref.WeakKeyDictionary[torch.nn.Module, Routes]()

    @property
    def has_model(self) -> bool:
        return any(root.kind == "module" for root in self._owners)

    def nodes(self) -> Iterator[Node]:
        """Models first, then optimizers, then what is outside them."""
        for root in [*sorted(self._owners, key=lambda root: root.kind != "module"), self.outside]:
            yield from root.walk()

    def start_run(self) -> None:
        self._from_earlier_runs = set(self._owners)
        for node in self.nodes():
            for account in node.accounts:
                account.clear()

    def add_model(self, module: torch.nn.Module, is_nested: bool) -> list[torch.nn.Module]:
        """Outline the largest known model that holds `module`. Returns the modules it placed."""
        # With no code to read, as in `allocations()`, any variable may be the model.
        known = self._reach.modules or self._variables(torch.nn.Module)
        holders = [(_visible(model), model) for _, model in known]
        sizes = [(len(inside), model) for inside, model in holders if id(module) in inside]
        model = max(sizes, key=lambda pair: pair[0])[1] if sizes else module
        name = self._name(model)
        if name is None and not sizes and is_nested:
            return []  # Made on the fly inside a model: it is part of its caller's own time.
        placed = accounts.outline(model, self._unique(name or accounts.type_name(model)))
        root = self._adopt(placed[0][0], model)
        for node, (_, member) in zip(root.walk(), placed, strict=True):
            self.routes.setdefault(member, Routes()).add(node)
        return [member for _, member in placed]

    def find_optimizer(self, optimizer: torch.optim.Optimizer) -> Node | None:
        return next((root for root, owner in self._owners.items() if owner() is optimizer), None)

    def add_optimizer(self, optimizer: torch.optim.Optimizer) -> Node:
        name = self._unique(self._name(optimizer) or "optimizer")
        return self._adopt(Node("optimizer", name, type(optimizer).__name__, None), optimizer)

    def _adopt(self, root: Node, owner: object) -> Node:
        """An object that each run makes anew takes over the rows of the last run's."""
        for earlier in (node for node in self._owners if node in self._from_earlier_runs):
            variables = {id(value) for _, value in self._variables(object)}
            former = self._owners[earlier]()
            is_gone = former is None or id(former) not in variables
            is_unused = not any(
                account.calls for node in earlier.walk() for account in node.accounts
            )
            if is_gone and is_unused and _likeness(earlier) == _likeness(root):
                root = earlier
                break
        self._owners[root] = weakref.ref(owner)
        return root

    def _variables(self, kind: type) -> list[tuple[str, Any]]:
        """Named objects of one kind: first those the code leads to, then the other variables."""
        reached = [*self._reach.modules, *self._reach.training_state]
        others = [pair for pair in list(self._namespace.items()) if not pair[0].startswith("_")]
        return [(name, value) for name, value in reached + others if is_a(value, kind)]

    def _name(self, value: object) -> str | None:
        names = [name for name, other in self._variables(type(value)) if other is value]
        plain = [name for name in names if name.isidentifier() and name != "self"]
        return next((name for name in plain + names if not name.startswith("<")), None)

    def _unique(self, name: str) -> str:
        taken = {root.name for root in self._owners}
        candidates = (name, *(f"{name} #{number}" for number in range(2, len(taken) + 3)))
        return next(candidate for candidate in candidates if candidate not in taken)


def _likeness(root: Node) -> list[tuple[str, str | None, str | None]]:
    return [(node.kind, node.path, node.type) for node in root.walk()]


def _visible(model: torch.nn.Module) -> set[int]:
    """The ids of a model's modules, leaving out the insides of compiled and scripted ones."""
    todo, seen = [model], {id(model)}
    while todo:
        module = todo.pop()
        children = list(module.children())
        children = [] if children and accounts.opacity(module) else children
        todo += [child for child in children if id(child) not in seen]
        seen.update(map(id, children))
    return seen
