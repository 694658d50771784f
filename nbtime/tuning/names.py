"""The expressions by which the user's code can refer to its models, optimizers and loaders."""

import collections
import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from nbtime.capture.core import objects
from nbtime.capture.core.objects import Visit, is_a
from nbtime.capture.state import ownership
from nbtime.capture.state.reach import Reach, names_in
from nbtime.capture.state.records.python_objects import ClosureCell

#: Limits on the search. Steps from a module to its submodules do not count towards the depth.
MAX_OBJECTS, MAX_ITEMS, MAX_DEPTH = 100_000, 1000, 5


def identifiers(code: str) -> set[str]:
    """The global names that the code reads and does not itself define."""
    names = names_in(compile(code, "<tuning>", "exec", dont_inherit=True))
    return names.reads.keys() - names.assigned_first


class Names:
    """Finds the shortest path from a variable to each object.

    What only a function's closure or another module holds gets a new variable, and a statement
    that defines it. Build this before the code runs, since the paths must be valid then.
    """

    def __init__(self, namespace: Mapping[str, Any], reach: Reach) -> None:
        self._taken = set(namespace)
        self._functions = {id(function) for function in reach.functions}
        self._definitions: dict[str, str] = {}
        self._deferred: collections.deque[Visit] = collections.deque()
        self._checked: dict[int, str | None] = {}
        usable = [n for n in namespace if n in reach.reads or not _is_history(n)]
        usable.sort(key=lambda name: name not in reach.reads)
        #: What the paths start from.
        self.variables = {name: namespace[name] for name in usable}
        self._paths: dict[int, tuple[Any, str]] = {}
        self._add([(value, name, 0) for name, value in self.variables.items()])
        for function in reach.functions:  # Those with no name, as in `tune(make_step())`.
            if id(function) not in self._paths:
                self._add(list(self._variables_of(function, None)))

    def _add(self, roots: list[Visit]) -> None:
        visits = objects.walk(roots, self._expand, limit=MAX_OBJECTS, deferred=self._deferred)
        for value, path, _ in visits:
            self._paths.setdefault(id(value), (value, path))

    def _expand(self, value: Any, path: str, depth: int) -> list[Visit]:
        if id(value) in self._functions:
            self._deferred.extend(self._variables_of(value, path))
            return []
        if depth >= MAX_DEPTH or ownership.is_infrastructure(value):
            return []
        parts = [
            (part, path + suffix, depth + (not is_a(part, torch.nn.Module)))
            for suffix, part in _parts(value)
            if not is_a(part, torch.Tensor) and (objects.length(part) or not is_a(part, dict | set))
        ]
        return [visit for visit in parts if type(visit[0]) not in objects.PLAIN]

    def _variables_of(self, function: types.FunctionType, path: str | None) -> Iterator[Visit]:
        code, shared = function.__code__, function.__globals__
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            for value in ClosureCell(cell).saved:
                source = path and f"inspect.getclosurevars({path}).nonlocals[{name!r}]"
                yield from self._define(name, value, source)
        is_imported = getattr(sys.modules.get(function.__module__), "__dict__", None) is shared
        for name in sorted(names_in(code).reads & shared.keys()):
            source = f"{path}.__globals__[{name!r}]" if path and is_imported else None
            yield from self._define(name, shared[name], source)

    def _define(self, name: str, value: object, source: str | None) -> Iterator[Visit]:
        is_known = id(value) in self._paths or any(value is v for v in self.variables.values())
        if not (is_known or type(value) in objects.PLAIN or is_a(value, torch.Tensor)):
            name = self.unused(name)
            self._taken.add(name)
            self.variables[name] = value
            if source:
                self._definitions[name] = f"{name} = {source}"
            yield value, name, 0

    def unused(self, name: str) -> str:
        """A name for generated code to assign, which is none of the user's."""
        while name in self._taken:
            name += "_"
        return name

    def of(self, value: object) -> str | None:
        if id(value) not in self._paths:
            return None
        if id(value) not in self._checked:
            self._checked[id(value)], path = None, self._paths[id(value)][1]
            with contextlib.suppress(Exception):  # A set has no index, for one.
                if eval(path, {}, self.variables) is value:
                    self._checked[id(value)] = path
        return self._checked[id(value)]

    def matching(self, is_wanted: Callable[[Any], object]) -> dict[str, Any]:
        """The named objects that pass a test, by name."""
        found = [value for value, _ in self._paths.values() if is_wanted(value)]
        return {name: value for value in found if (name := self.of(value))}

    def definitions(self, code: str) -> list[str]:
        """The statements that must come before `code`, to define the new variables in it."""
        needed, statements = identifiers(code), []
        for name, statement in reversed(self._definitions.items()):
            if name in needed:
                statements.append(statement)
                needed |= identifiers(statement)
        return statements[::-1]


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    if is_a(value, types.MethodType):
        yield ".__self__", value.__self__
    elif is_a(value, functools.partial):
        yield from ((f".{name}", getattr(value, name)) for name in ("func", "args", "keywords"))
    elif is_a(value, types.ModuleType):
        yield from ((f".{n}", part) for n, part in vars(value).items() if not n.startswith("_"))
    elif is_a(value, torch.optim.Optimizer):  # It may wrap another, as Accelerate's does.
        inner = (pair for pair in vars(value).items() if is_a(pair[1], torch.optim.Optimizer))
        yield from ((f".{name}", part) for name, part in inner)
    elif not is_a(value, torch.Tensor):
        yield from objects.children(value, MAX_ITEMS)


def _is_history(name: str) -> bool:
    """Whether it is one of IPython's names for earlier results, which soon mean something else."""
    return name in ("In", "Out") or name.startswith("_")
