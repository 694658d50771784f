"""Finds a kernel's owners, the modules whose work it does, from the FX nodes it was made of."""

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.fx import Node

from nbtime.capture.torch_private.private_compiler import FORWARD_MODULE_STACK, MODULE_STACK

#: The modules that were being called, outermost first, each as Dynamo's expression for it.
#: It is empty for the compiled function's own code.
Stack = tuple[str, ...]
Owners = frozenset[Stack]
#: Marks a node of the function's own code, which would look like one that the compiler made.
_OWN_CODE = {"": ("", object)}
#: These are views, although their schemas do not say so.
_UNDECLARED_VIEWS = ("aten._unsafe_view.default", "aten.reshape.default")
#: The compiler merges equal constants, so the module that made one says nothing of who uses it.
_CONSTANTS = ("aten.full.default", "aten.scalar_tensor.default")


def mark_own_code(graph: torch.fx.Graph) -> None:
    for node in graph.nodes:
        if node.op.startswith("call_") and not node.meta.get(MODULE_STACK):
            node.meta[MODULE_STACK] = dict(_OWN_CODE)


def stack_of(node: Node) -> Stack | None:
    """The module stack that a node was traced in; None for a node that the compiler made."""
    entries = node.meta.get(FORWARD_MODULE_STACK) or node.meta.get(MODULE_STACK)
    return tuple(source for source, _ in entries.values() if source) if entries else None


def module_calls(nodes: Iterable[Node]) -> list[Stack]:
    """The stack of each module call that these nodes were made in."""
    calls: dict[str, Stack] = {}
    for node in nodes:
        stack = stack_of(node) or ()
        for depth, key in enumerate(node.meta[MODULE_STACK] if stack else ()):
            calls.setdefault(f"{key} {stack[depth]}", stack[: depth + 1])
    return list(calls.values())


def _does_work(node: Node) -> bool:
    is_view = getattr(node.target, "is_view", False) or str(node.target) in _UNDECLARED_VIEWS
    is_free = is_view or node.target is operator.getitem or str(node.target) in _CONSTANTS
    return node.op == "call_function" and not is_free


def _computed_here(origins: set[Node], made_elsewhere: set[Node]) -> set[Node]:
    """The origins that this kernel computes, less the history of inputs that another stored."""
    todo = [node for node in origins if not origins.intersection(node.users)]
    found = set(todo)
    while todo:
        inputs = origins.intersection(todo.pop().all_input_nodes) - made_elsewhere - found
        found |= inputs
        todo += inputs
    return found


def _nearest_stacks(start: Node, neighbours: Callable[[Node], Iterable[Node]]) -> set[Stack]:
    stacks, seen, todo = set(), {start}, [start]
    while todo:
        for node in set(neighbours(todo.pop())) - seen:
            seen.add(node)
            if (stack := stack_of(node)) is None:
                todo.append(node)
            else:
                stacks.add(stack)
    return stacks


def _inherited_stacks(node: Node) -> set[Stack]:
    """Stacks for a node that the compiler made, taken from its neighbours.

    A sum of gradients belongs to what it adds up, and a rewritten pattern to the users of its
    result.
    """
    inputs = _nearest_stacks(node, lambda other: other.all_input_nodes)
    if node.meta.get("is_gradient_acc") and inputs:
        return inputs
    return _nearest_stacks(node, lambda other: other.users) or inputs


def of_nodes(origins: Iterable[Node], made_elsewhere: Iterable[Node] = ()) -> Owners:
    """The owners of a kernel with these origins, which reads the results of `made_elsewhere`."""
    nodes = _computed_here(set(origins), set(made_elsewhere))
    nodes = set(filter(_does_work, nodes)) or nodes
    stacks = {stack for stack in map(stack_of, nodes) if stack is not None}
    return frozenset(stacks or {stack for node in nodes for stack in _inherited_stacks(node)})


def _parts(kernel: Any) -> Iterator[Any]:
    """The leaves of a fused kernel. The parts of a foreach kernel may be fused themselves."""
    for part in kernel.get_nodes():
        yield from [part] if part is kernel else _parts(part)


def of_kernel(kernel: Any, stored: Callable[[str], Any]) -> Owners:
    """The owners of a node of Inductor's scheduler. `stored` gives a buffer by its name."""
    owners: set[Stack] = set()
    for part in _parts(kernel):
        # A library call's origins include the nodes that made its inputs.
        if isinstance(call := getattr(part.node, "fx_node", None), Node):
            owners |= of_nodes([call])
        elif part.node is not None:
            inputs = (stored(read.name) for read in part.read_writes.reads)
            made_elsewhere = {getattr(buffer, "origin_node", None) for buffer in inputs}
            owners |= of_nodes(part.node.get_origins(), filter(None, made_elsewhere))
    return frozenset(owners)
