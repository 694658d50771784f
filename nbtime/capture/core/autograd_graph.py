"""Reading autograd graphs, without changing them."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch


def nodes(
    roots: Iterable[Any], seen: set[Any] | None = None, where: Callable[[Any], bool] | None = None
) -> Iterator[Any]:
    """Each node that the roots lead to, once. The walk stops at nodes that fail `where`.

    Nodes in `seen` are skipped, and the others are added to it, which keeps them alive.
    """
    todo, seen = list(roots), set() if seen is None else seen
    while todo:
        node = todo.pop()
        if node is not None and node not in seen and (where is None or where(node)):
            seen.add(node)
            yield node
            for child, _ in node.next_functions:
                todo.append(child)


def grad_fn_of(tensor: torch.Tensor) -> Any:
    try:
        return tensor.grad_fn
    except RuntimeError:  # A view whose base was changed in place.
        return None


def gradient_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """`tensor.grad`, without the warning that torch gives for a non-leaf."""
    return tensor.grad if tensor.is_leaf or tensor.retains_grad else None
