"""Finding the variable or attribute that keeps a storage alive."""

import collections
import functools
import gc
import types
from collections.abc import Callable, Iterable, Iterator, Set
from typing import Any

import numpy
import torch
from torch.nn.parameter import is_lazy

from nbtime.capture.core import autograd_graph, objects
from nbtime.capture.core.storages import storages_of
from nbtime.capture.profilers.memory import saved_tensors
from nbtime.capture.state.records import python_objects
from nbtime.capture.torch_private import private, private_state

MAX_OBJECTS = 500_000
MAX_DEPTH = 16
#: No expression leads into these, so what they hold goes by their own name.
_OPAQUE: tuple[type, ...] = (
    *(types.GeneratorType, types.MethodType, types.FrameType, types.TracebackType, memoryview),
    *(functools.partial, type(functools.cache(len)), BaseException, types.BuiltinMethodType),
)
#: An object, the expression that leads to it, and whether that can be continued.
_Step = tuple[Any, str, bool]


def _inside(value: Any, name: str, is_exact: bool) -> Iterator[_Step]:
    if objects.is_a(value, types.FunctionType):
        closure = f"the closure of {name}" if is_exact else name
        yield from ((part, closure, False) for part in objects.enclosed(value))
    elif objects.is_a(value, numpy.ndarray):
        items = numpy.asarray(value).flat if value.dtype == object else ()
        yield from ((part, name, False) for part in (value.base, *items))
    elif objects.is_a(value, dict):
        yield from ((key, name, False) for key in list(dict.keys(value)) if type(key) is not str)
    elif objects.is_a(value, torch.Tensor):
        yield from ((hooks, name, False) for hooks in private_state.tensor_hooks(value))
    elif objects.is_a(value, _OPAQUE) or python_objects.is_built_in_iterator(value):
        yield from ((part, name, False) for part in gc.get_referents(value))
    parts = objects.children(value, None)
    if objects.is_a(value, type) and not objects.is_library_class(value):
        parts = ((f".{member}", part) for member, part in list(vars(value).items()))
    yield from ((part, name + rest if is_exact else name, is_exact) for rest, part in parts)
    if objects.is_a(value, torch.Tensor):
        yield autograd_graph.gradient_of(value), f"{name}.grad" if is_exact else name, is_exact


def _named_tensors(variables: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, torch.Tensor]]:
    """Tensors by name, nearest first. Those in closures and the like come after the others."""
    deferred: collections.deque[objects.Visit] = collections.deque()

    def expand(value: Any, name: str, is_exact: bool, depth: int) -> list[objects.Visit]:
        if depth == MAX_DEPTH or (objects.is_a(value, torch.Tensor) and is_lazy(value)):
            return []
        # A parameter is better known by its model than by its optimizer.
        is_optimizer = objects.is_a(value, torch.optim.Optimizer)
        direct: list[objects.Visit] = []
        for step in _inside(value, name, is_exact):
            (direct if step[2] and not is_optimizer else deferred).append((*step, depth + 1))
        return direct

    roots = [(value, name, True, 0) for name, value in variables]
    for value, name, _, _ in objects.walk(roots, expand, limit=MAX_OBJECTS, deferred=deferred):
        if objects.is_a(value, torch.Tensor) and not is_lazy(value):
            yield name, value


def _with_graphs(
    variables: Iterable[tuple[str, Any]], on_graph: Callable[[list[Any]], None]
) -> Iterator[tuple[str, torch.Tensor]]:
    roots = []
    for name, tensor in _named_tensors(variables):
        yield name, tensor
        if tensor.requires_grad:
            roots.append((name, autograd_graph.grad_fn_of(tensor)))
    nodes: set[Any] = set()
    hooks: dict[int, object] = {}
    for name, root in roots:
        on_graph([root])
        for node in autograd_graph.nodes([root], nodes):
            leaf = saved_tensors.leaf_of(node)
            gradients = [one.grad for one in leaf if one.grad is not None]
            for tensor in (*saved_tensors.kept_by(node, hooks), *leaf, *gradients):
                yield f"the graph of {name}", tensor


def find(
    wanted: Set[int], variables: Iterable[tuple[str, Any]], on_graph: Callable[[list[Any]], None]
) -> dict[int, str]:
    """The shortest path to each wanted storage. `on_graph` is called with each graph's roots."""
    found: dict[int, str] = {}
    for name, tensor in _with_graphs(variables, on_graph) if wanted else ():
        for _, storage in storages_of(tensor):
            if (key := private.storage_id(storage)) in wanted:
                found.setdefault(key, name)
        if len(found) == len(wanted):
            break
    return found
