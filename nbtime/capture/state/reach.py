"""A reach: the names in some code, and every object that they lead to.

The search follows the user's functions into their globals and closures. It errs on the side of
finding too much, and a model that it misses is registered while the code runs (see guard.py). It
has its own queue, unlike `objects.walk`: a class member is followed only once some code names it.
"""

from __future__ import annotations

import collections
import dis
import functools
import gc
import sys
import types
from collections.abc import Container, Iterable, Mapping, Set
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch

from nbtime.capture.core import autograd_graph, objects, session
from nbtime.capture.core.objects import is_a
from nbtime.capture.state import ownership
from nbtime.capture.state.records import python_objects, randomness
from nbtime.capture.torch_private import private, private_state

#: The most of the user's own objects that are looked at. Models and optimizers have no limit.
MAX_OBJECTS = 200_000
#: This many items of a container count as one object.
ITEMS_PER_OBJECT = 100
#: The items of a larger container wait until all else has been looked at.
MANY_ITEMS = 1000
_MAX_NAME = 200
_DEVICE_NAMES = (str, torch.device)
_REGISTRIES = (private.PARAMETERS, private.BUFFERS, private.CHILDREN)
_FUNCTIONS = (types.FunctionType, types.MethodType, functools.partial)
#: All that is followed out of a library function's closure. The rest is internal to it.
_WRAPPED = (*_FUNCTIONS, torch.Tensor, *ownership.OWNERS)
_NOT_ENTERED = (numpy.ndarray, *randomness.GENERATORS)


@dataclass(frozen=True)
class Scope:
    """Where a search starts: named values, and code with the namespace it runs in."""

    values: Mapping[str, object] = field(default_factory=dict)
    code: tuple[types.CodeType, ...] = ()
    namespace: Mapping[str, Any] = field(default_factory=dict)
    #: The names whose values the set-up gave.
    from_setup: Set[str] = frozenset()


@dataclass(eq=False, slots=True)
class Found:
    """An object, and the shortest path to it."""

    value: Any
    name: str
    #: The variable that the path starts from.
    root: str
    is_from_setup: bool = False
    #: What the path passes through: a model or optimizer, a library's object, and an iterator or
    #: the like that cannot be restored.
    is_in_model: bool = False
    is_in_library: bool = False
    is_in_running: bool = False
    #: The outermost object that has it among its attributes, at any depth.
    holder: object = None
    #: Whether a module has it as a parameter, buffer or child.
    is_registered: bool = False
    #: What it holds, as opposed to what its code refers to.
    parts: list[object] = field(default_factory=list)

    def inner(self, suffix: str, value: object) -> Found:
        name = self.name if len(self.name) > _MAX_NAME else self.name + suffix
        return Found(
            value,
            name,
            self.root,
            self.is_from_setup,
            self.is_in_model,
            self.is_in_library,
            self.is_in_running,
        )


class Reach:
    """The objects that some scopes lead to, leaving out the `known` ones and what they hold."""

    def __init__(
        self, scopes: Iterable[Scope], known: Container[int] = (), is_limited: bool = True
    ) -> None:
        self.scopes = list(scopes)
        self.found: dict[int, Found] = {}
        self.tensors: list[tuple[str, torch.Tensor]] = []
        self.modules: list[tuple[str, torch.nn.Module]] = []
        self.training_state: list[tuple[str, object]] = []
        self.reads: set[str] = set()
        self.words: set[str] = set()
        #: The words that some code reads as an attribute or calls as a method.
        self.attributes: set[str] = set()
        #: Global variables that the functions it calls assign to.
        self.written_globals: list[tuple[dict[str, Any], Set[str]]] = []
        #: The globals of the user's functions, by id.
        self.namespaces: dict[int, dict[str, Any]] = {}
        #: The variables that lead to more than was looked at.
        self.unexamined: dict[str, Found] = {}
        #: The queues and the like through which the code can hand work to a running thread.
        self.channels: list[object] = []
        self.has_compiled_code = self.has_cuda_graph = False
        #: Whether it leads to a running thread or process, such as a loader's worker.
        self.has_background_work = False
        #: The user's own functions, and whether any code calls a module's `forward` itself.
        self.functions: list[types.FunctionType] = []
        self.calls_forward = False
        self._known, self._budget = known, MAX_OBJECTS if is_limited else sys.maxsize
        self._queue: collections.deque[Found] = collections.deque()
        self._later: collections.deque[Found] = collections.deque()
        self._unnamed: dict[str, list[Found]] = collections.defaultdict(list)
        self._add_words(["__call__", "forward", "__getitem__", "__iter__", "__next__"])
        for scope in self.scopes:
            self._start(scope.values.items(), scope.from_setup)
            for code in scope.code:
                self._read(code, scope.namespace, scope.from_setup)
        with private.no_torch_functions():
            while self._queue or self._later:
                self._visit((self._queue or self._later).popleft())
        self._unnamed.clear()
        self._known = ()
        if self.has_compiled_code or "compile" in self.words:
            private.require(private.Feature.COMPILED)

    def clear(self) -> None:
        """Drop all references to the user's objects."""
        for held in (self.scopes, self.tensors, self.modules, self.training_state, self.channels):
            held.clear()
        self.functions = []
        self.found, self.namespaces, self.unexamined, self.written_globals = {}, {}, {}, []

    def _start(
        self, variables: Iterable[tuple[str, object]], from_setup: Set[str] = frozenset()
    ) -> None:
        self._queue += [Found(value, name, name, name in from_setup) for name, value in variables]

    def _add_words(self, words: Iterable[str]) -> None:
        for word in set(words) - self.words:
            self.words.add(word)
            self._queue += self._unnamed.pop(word, [])

    def _add_device_names(self, values: Iterable[object]) -> None:
        self.words.update(str(value)[:20] for value in values if is_a(value, _DEVICE_NAMES))

    def _read(
        self, code: types.CodeType, namespace: Mapping[str, Any], from_setup: Set[str] = frozenset()
    ) -> None:
        names = names_in(code)
        self.reads.update(names.reads)
        self._start(((n, namespace[n]) for n in names.reads if n in namespace), from_setup)
        self._add_words(names.words)
        self.attributes |= names.attributes
        self.calls_forward |= "forward" in names.words and "super" not in names.words

    def _follow_when_named(self, members: Mapping[str, Any], prefix: str) -> None:
        """Follow each member of a class or a Python module once some code names it."""
        for name, member in list(members.items()):
            found = Found(member, f"{prefix}.{name}", f"{prefix}.{name}")
            (self._queue if name in self.words else self._unnamed[name]).append(found)

    def _visit(self, found: Found) -> None:
        value, name = found.value, found.name
        if type(value) is torch.nn.Parameter or is_a(value, torch.nn.Module):
            return self._visit_model_part(found)
        if is_a(value, _DEVICE_NAMES):
            return self._add_device_names([value])
        if is_a(value, type) and name in self.reads:  # Named in the code, which may build one.
            self._start([(f"{name}.__init__", vars(value).get("__init__"))])
        if type(value) in objects.PLAIN or id(value) in self.found or id(value) in self._known:
            return
        if (target := ownership.weakly_held_model(value)) is not None:
            return self._queue.append(found.inner("", target))
        if ownership.leads_to_a_thread(value) and not found.is_in_library:
            self.channels.append(value)
        self.has_background_work |= ownership.is_background_work(value)
        if value is session.clock or ownership.is_infrastructure(value):
            return
        if ownership.is_model_state(value):
            found.is_in_model, found.is_in_running = True, False
        if not (found.is_in_model or self._fits_budget(found)):
            return
        self.found[id(value)] = found
        if is_a(value, torch.Tensor):
            self._visit_tensor(found)
        elif is_a(value, types.FunctionType):
            self._visit_function(found)
        elif is_a(value, types.ModuleType):
            self._follow_when_named(vars(value), name)
        elif is_a(value, type):
            self._visit_class(value)
        elif not (is_a(value, _NOT_ENTERED) or python_objects.is_table(value)):
            self._visit_object(found)

    def _visit_model_part(self, found: Found) -> None:
        """Modules and parameters are always entered, and are most of what a large model holds."""
        if self._add_if_new(found):
            is_module = type(found.value) is not torch.nn.Parameter
            found.is_in_model = True
            found.is_in_running &= not is_module
            (self._visit_module if is_module else self._visit_tensor)(found)

    def _add_if_new(self, found: Found) -> bool:
        key = id(found.value)
        return key not in self._known and self.found.setdefault(key, found) is found

    def _fits_budget(self, found: Found) -> bool:
        cost = 1 + objects.length(found.value) // ITEMS_PER_OBJECT
        if cost > self._budget:
            self.unexamined.setdefault(found.root, found)
            return False
        self._budget -= cost
        return True

    def _hold(self, holder: Found, parts: Iterable[tuple[str, Any]]) -> list[Found]:
        inner = [holder.inner(s, part) for s, part in parts if type(part) not in objects.PLAIN]
        for found in inner:
            holder.parts.append(found.value)
            found.holder = holder.holder
        is_bulk = len(inner) >= MANY_ITEMS and not holder.is_in_model
        (self._later if is_bulk else self._queue).extend(inner)
        return inner

    def _hold_attributes(self, holder: Found, attributes: Mapping[str, Any]) -> None:
        if not holder.is_in_model:
            self._add_device_names(attributes.values())
        if objects.PLAIN.issuperset(map(type, attributes.values())):
            return
        cls: Any = type(holder.value)
        is_library = objects.is_library_class(cls)
        for found in self._hold(holder, ((f".{n}", part) for n, part in attributes.items())):
            found.holder = holder.value if holder.holder is None else holder.holder
            found.is_in_library |= is_library

    def _visit_tensor(self, found: Found) -> None:
        tensor = found.value
        if not found.is_registered:
            self.tensors.append((found.name, tensor))
        parts = objects.attributes(tensor)
        if (gradient := autograd_graph.gradient_of(tensor)) is not None:
            parts["grad"] = gradient
        if parts:
            for inner in self._hold(found, [(f".{n}", part) for n, part in parts.items()]):
                inner.is_registered = True
        for hooks in private_state.tensor_hooks(tensor):
            if hooks:
                self._queue += [found.inner("", hook) for hook in hooks.values()]

    def _visit_module(self, found: Found) -> None:
        module = found.value
        if not found.is_registered:
            self.modules.append((found.name, module))
        own = objects.attributes(module)
        self.has_compiled_code |= private.compiled_original(own.get(private.CALL_SLOT)) is not None
        is_in_python = not ownership.lives_outside_python(module)
        for name in _REGISTRIES:
            if registry := own.get(name):
                members = self._hold(found, [(f".{n}", part) for n, part in registry.items()])
                for member in members:
                    member.is_registered = True
                if is_in_python and type(registry) is dict:
                    self._add_registry(found, name, own.pop(name), members)
        if is_in_python:
            for name in ownership.empty_registries(module):  # They have one record between them.
                del own[name]
            self._hold_attributes(found, own)
        if items := objects.items_of(module):
            self._hold(found, items)
        self._follow_class(type(module))

    def _add_registry(self, module: Found, name: str, registry: object, held: list[Found]) -> None:
        """Add a module's dict of parameters or the like, whose items have just been queued."""
        found = module.inner(f".{name}", registry)
        found.holder = module.value if module.holder is None else module.holder
        found.parts = [member.value for member in held]
        module.parts.append(registry)
        self._add_if_new(found)

    def _visit_object(self, found: Found) -> None:
        value = found.value
        self.has_cuda_graph |= is_a(value, torch.cuda.CUDAGraph)
        if is_a(value, ownership.TRAINING_STATE):
            self.training_state.append((found.name, value))
        if is_a(value, dict):
            self._hold(found, (("", key) for key in list(dict.keys(value))))
            if not found.is_in_model and objects.length(value) <= MANY_ITEMS:
                self._add_device_names(list(dict.values(value)))
        items = objects.items_of(value)
        if len(items) > max(self._budget, MANY_ITEMS) and not found.is_in_model:
            self.unexamined.setdefault(found.root, found)
            rest = (pair for pair in items[MANY_ITEMS:] if is_a(pair[1], ownership.OWNERS))
            items = [*items[:MANY_ITEMS], *rest]
        attributes = {} if ownership.is_plain_value(value) else objects.attributes(value)
        found.is_in_running |= ownership.is_running(value, attributes.values())
        self._hold(found, items)
        if type(value) in (dict, list, tuple):
            return
        self._hold_attributes(found, attributes)
        self._queue += [found.inner(suffix, target) for suffix, target in _targets(value)]
        self._follow_class(type(value))

    def _follow_class(self, cls: type) -> None:
        if id(cls) not in self.found:
            self._visit(Found(cls, "", ""))

    def _visit_class(self, cls: type) -> None:
        self._start(("", base) for base in cls.__bases__)
        functions = [m for m in vars(cls).values() if isinstance(m, types.FunctionType)]
        self.has_compiled_code |= any(map(private.compiled_original, functions))
        is_the_users = any(not objects.is_library_file(f.__code__.co_filename) for f in functions)
        if is_the_users or not objects.is_library_class(cls):
            self._follow_when_named(vars(cls), cls.__name__)

    def _visit_function(self, found: Found) -> None:
        function, code = found.value, found.value.__code__
        self.has_compiled_code |= private.compiled_original(function) is not None
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        contents = {name: python_objects.ClosureCell(cell).saved for name, cell in cells.items()}
        closure = {name: content[0] for name, content in contents.items() if content}
        if objects.is_library_file(code.co_filename):
            self._queue += [found.inner("", v) for v in closure.values() if is_a(v, _WRAPPED)]
            return
        self.functions.append(function)
        positional = reversed(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))
        variables = {**closure, **defaults, **(function.__kwdefaults__ or {})}
        self._start(variables.items(), variables.keys() if found.is_from_setup else frozenset())
        self._queue += [Found(cell, n, n, found.is_from_setup) for n, cell in cells.items()]
        self._hold_attributes(found, vars(function))
        self._read(code, function.__globals__)
        self.namespaces[id(function.__globals__)] = function.__globals__
        if written := names_in(code).writes:
            self.written_globals.append((function.__globals__, written))


def _inside_iterator(value: object) -> list[object]:
    """A generator's variables, or those of the iterators that a `zip` or its like reads."""
    parts = gc.get_referents(value)
    for part in parts:  # It grows meanwhile. On Python 3.10 a generator's are in its frame.
        is_wanted = python_objects.is_built_in_iterator(part) or is_a(part, types.FrameType)
        if is_wanted and len(parts) < MANY_ITEMS:
            parts += gc.get_referents(part)
    return parts


def _targets(value: Any) -> list[tuple[str, object]]:
    """What calling or advancing an object uses, without holding it as its own."""
    if is_a(value, types.MethodType | types.BuiltinMethodType):
        return [("", value.__self__), ("", getattr(value, "__func__", None))]
    if is_a(value, functools.partial):
        keywords = ((f".keywords[{name!r}]", one) for name, one in value.keywords.items())
        arguments = ((f".args[{position}]", one) for position, one in enumerate(value.args))
        return [("", value.func), *arguments, *keywords]
    if is_a(value, staticmethod | classmethod):
        return [("", value.__func__)]
    if is_a(value, property):
        return [("", value.fget), ("", value.fset)]
    if python_objects.is_built_in_iterator(value):  # It may yield the weights of a model.
        wanted = (torch.Tensor, list, tuple, *ownership.OWNERS, *ownership.SOURCES)
        return [("", part) for part in _inside_iterator(value) if is_a(part, wanted)]
    return []


@dataclass
class Names:
    """The names in some code, nested functions and comprehensions included."""

    reads: dict[str, None] = field(default_factory=dict)
    writes: set[str] = field(default_factory=set)
    #: Those that it assigns before it reads them.
    assigned_first: set[str] = field(default_factory=set)
    #: Every global name, attribute name and short string.
    words: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)


@functools.lru_cache(maxsize=512)
def names_in(code: types.CodeType) -> Names:
    names = Names(words=set(code.co_names))
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            names.reads[step.argval] = None
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            names.attributes.add(step.argval)
        elif step.opname in ("STORE_GLOBAL", "STORE_NAME", "DELETE_GLOBAL", "DELETE_NAME"):
            names.writes.add(step.argval)
            if step.argval not in names.reads:
                names.assigned_first.add(step.argval)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            inner = names_in(constant)
            names.reads.update(inner.reads)
            names.words |= inner.words
            names.attributes |= inner.attributes
            stores = (s for s in dis.get_instructions(constant) if s.opname == "STORE_GLOBAL")
            names.writes.update(step.argval for step in stores)
        elif isinstance(constant, str) and len(constant) < 20:
            names.words.add(constant)
    return names
