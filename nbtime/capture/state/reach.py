"""What a piece of code can get at, found by reading it: its names, and all that they lead to.

The search follows the user's functions into their globals and closures. It errs on the side of
finding too much, and what it misses is caught while the code runs (see guard.py).
"""

import collections
import functools
import types
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from nbtime.capture.runtime import objects, private
from nbtime.capture.runtime.objects import is_a
from nbtime.capture.state.bytecode import names_in

MAX_DEPTH = 8
MAX_OBJECTS = 20_000
MAX_ITEMS = 256
#: Objects whose state a training step changes.
TRAINING_STATE = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler)
_MODULE_BOOKKEEPING = frozenset(vars(torch.nn.Module()))


@dataclass(frozen=True)
class Scope:
    """Where a search starts: named values, and code with the namespace it runs in."""

    values: Mapping[str, object] = field(default_factory=dict)
    code: tuple[types.CodeType, ...] = ()
    namespace: Mapping[str, Any] = field(default_factory=dict)


class Reach:
    def __init__(self, scopes: Iterable[Scope]) -> None:
        self.tensors: list[tuple[str, torch.Tensor]] = []
        self.modules: list[tuple[str, torch.nn.Module]] = []
        self.training_state: list[tuple[str, object]] = []
        self.generators: list[torch.Generator] = []
        self.reads: set[str] = set()
        self.words: set[str] = set()
        #: Global variables that the functions it calls assign to.
        self.written_globals: list[tuple[dict[str, Any], str]] = []
        self.has_compiled_code = self.may_write_weights = False
        self._seen: dict[int, object] = {}
        self._queue: collections.deque[tuple[str, Any, int]] = collections.deque()
        self._unnamed: dict[str, list[tuple[str, Any, int]]] = collections.defaultdict(list)
        self._hear(["__call__", "forward", "__getitem__", "__iter__", "__next__"])
        for scope in scopes:
            self._queue += [(name, value, 0) for name, value in scope.values.items()]
            for code in scope.code:
                self._read(code, scope.namespace, 0)
        while self._queue and len(self._seen) < MAX_OBJECTS:
            self._visit(*self._queue.popleft())
        self._seen.clear()
        self._queue.clear()
        self._unnamed.clear()
        if self.has_compiled_code or "compile" in self.words:
            private.require(private.Feature.COMPILED)

    def _hear(self, words: Iterable[str]) -> None:
        for word in set(words) - self.words:
            self.words.add(word)
            self._queue += self._unnamed.pop(word, [])

    def _read(self, code: types.CodeType, namespace: Mapping[str, Any], depth: int) -> None:
        names = names_in(code)
        self.reads.update(names.reads)
        self.may_write_weights |= names.may_write_weights
        self._queue += [(name, namespace[name], depth) for name in names.reads if name in namespace]
        self._hear(names.words)

    def _offer(self, members: Mapping[str, Any], prefix: str, depth: int) -> None:
        """Follow each member of a class or a Python module once some code names it."""
        for name, member in list(members.items()):
            entry = (f"{prefix}.{name}", member, depth)
            (self._queue if name in self.words else self._unnamed[name]).append(entry)

    def _is_new(self, value: object) -> bool:
        new = id(value) not in self._seen
        self._seen[id(value)] = value
        return new

    def _visit(self, name: str, value: Any, depth: int) -> None:
        if is_a(value, type) and name in self.reads:  # Named in the code, which may build one.
            self._queue.append((f"{name}.__init__", vars(value).get("__init__"), depth))
        if is_a(value, str | torch.device):
            self.words.add(str(value)[:20])
        elif type(value) in objects.PLAIN or depth > MAX_DEPTH or not self._is_new(value):
            return
        elif is_a(value, torch.Tensor):
            self.tensors.append((name, value))
        elif is_a(value, torch.Generator):
            self.generators.append(value)
        elif is_a(value, torch.nn.Module):
            self.modules.append((name, value))
            self._visit_module(name, value, depth + 1)
        elif is_a(value, TRAINING_STATE):
            self.training_state.append((name, value))
            self._queue.append((f"{name}.optimizer", vars(value).get("optimizer"), depth))
        elif is_a(value, types.FunctionType):
            self._visit_function(name, value, depth + 1)
        elif is_a(value, types.ModuleType):
            if not objects.is_library_file(vars(value).get("__file__") or "<frozen"):
                self._offer(vars(value), name, depth + 1)
        elif is_a(value, type):
            self._visit_class(value, depth)
        else:
            self._visit_object(name, value, depth)

    def _visit_object(self, name: str, value: Any, depth: int) -> None:
        inside = list(objects.parts(value, MAX_ITEMS))
        if is_a(value, types.MethodType | types.BuiltinMethodType):
            inside += [("", value.__self__), ("", getattr(value, "__func__", None))]
        elif is_a(value, functools.partial):
            inside += [("", value.func), (".args", value.args), (".keywords", value.keywords)]
        elif is_a(value, staticmethod | classmethod):
            inside.append(("", value.__func__))
        elif is_a(value, property):
            inside.append(("", value.fget))
        self._queue += [(name + suffix, item, depth + 1) for suffix, item in inside]
        self._queue.append(("", type(value), depth))

    def _visit_class(self, cls: type, depth: int) -> None:
        for base in cls.__mro__:
            functions = [m for m in vars(base).values() if isinstance(m, types.FunctionType)]
            self.has_compiled_code |= any(map(private.compiled_original, functions))
            if any(not objects.is_library_file(f.__code__.co_filename) for f in functions):
                self._offer(vars(base), base.__name__, depth)

    def _visit_function(self, name: str, function: types.FunctionType, depth: int) -> None:
        code = function.__code__
        if code.co_filename.startswith(objects.PACKAGE_FOLDER):
            return
        self.has_compiled_code |= private.compiled_original(function) is not None
        own = not objects.is_library_file(code.co_filename)
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                self._queue.append((variable if own else name, cell.cell_contents, depth))
            except ValueError:  # a variable that is not assigned yet
                continue
        if own:
            positional = reversed(code.co_varnames[: code.co_argcount])
            defaults = dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))
            defaults.update(function.__kwdefaults__ or {})
            self._queue += [(variable, value, depth) for variable, value in defaults.items()]
            self._read(code, function.__globals__, depth)
            self.written_globals += [(function.__globals__, n) for n in names_in(code).writes]

    def _visit_module(self, name: str, root: torch.nn.Module, depth: int) -> None:
        classes = set()
        for path, module in root.named_modules():
            classes.add(type(module))
            own = vars(module)
            self.has_compiled_code |= (
                private.compiled_original(own.get(private.CALL_SLOT)) is not None
            )
            for attribute in own.keys() - _MODULE_BOOKKEEPING:
                if type(value := own[attribute]) not in objects.PLAIN:
                    self._queue.append(
                        (".".join(filter(None, (name, path, attribute))), value, depth)
                    )
        self._queue += [("", cls, depth) for cls in classes]
