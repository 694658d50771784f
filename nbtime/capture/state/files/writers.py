"""Patches on the functions that write, move and delete files, which notify a listener first.

An audit hook would need no patches. But it can never be removed, and makes every `id()` in the
process six times slower, and with that `model.parameters()` and `deepcopy` by half.
"""

import contextlib
import functools
import importlib
import importlib.util
import io
import logging
import os
import shutil
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

from nbtime.capture.core import objects
from nbtime.capture.core.objects import is_a
from nbtime.capture.core.session import Undo
from nbtime.capture.hooks.patches import PatchSet
from nbtime.capture.torch_private import private, private_state

#: `write` and `append` follow a symbolic link. The others are about the name itself: `replace`
#: loses what it stands for, `remove` a whole folder too, and `create` nothing.
Action = Literal["write", "append", "replace", "remove", "create"]
#: An action, the path as it was given, and the descriptor of the folder that it is relative to.
Access = tuple[Action, Any, int | None]
Listener = Callable[[list[Access]], None]
_Reader = Callable[..., list[Access]]
_listeners: list[Listener] = []


class _WriterThread(threading.local):
    is_unwatched = False


_local = _WriterThread()


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """Do not report this thread's writes, which are to nbtime's own files."""
    before = _local.is_unwatched
    try:
        _local.is_unwatched = True
        yield
    finally:
        _local.is_unwatched = before


def _open(file: Any = None, mode: Any = "r", *_: Any, **__: Any) -> list[Access]:
    if not isinstance(mode, str) or set(mode).isdisjoint("wxa+"):
        return []
    return [("append" if "a" in mode else "write", file, None)]


def _os_open(path: Any, flags: int, *_: Any, dir_fd: int | None = None, **__: Any) -> list[Access]:
    if not flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC):
        return []
    appends = flags & os.O_APPEND and not flags & os.O_TRUNC
    return [("append" if appends else "write", path, dir_fd)]


def _on_path(action: Action) -> _Reader:
    return lambda path, *_, dir_fd=None, **__: [(action, path, dir_fd)]


def _rename(src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None) -> list[Access]:
    return [("remove", src, src_dir_fd), ("replace", dst, dst_dir_fd)]


def _link(src: Any, dst: Any, *_: Any, **options: Any) -> list[Access]:
    return [("create", dst, options.get("dst_dir_fd", options.get("dir_fd")))]


def _second_argument(_: Any = None, filename: Any = None, *__: Any, **___: Any) -> list[Access]:
    return [("write", filename, None)]


def _log_file(handler: logging.FileHandler, *_: Any, **__: Any) -> list[Access]:
    return [("append", handler.baseFilename, None)]


@private.outside_compiler
def _announce(read: _Reader, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    try:
        accesses = read(*args, **kwargs)
    except TypeError:  # The function itself will say what is wrong with its arguments.
        return
    for listener in _listeners if accesses and not _local.is_unwatched else ():
        listener(accesses)


class _PatchedFunction:
    """Wraps a function. Like a built-in one, it does not become a method in a class."""

    def __init__(self, original: Callable[..., Any], read: _Reader) -> None:
        functools.update_wrapper(self, original)
        self.original, self._read = original, read

    @private.never_compiled
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        _announce(self._read, args, kwargs)
        return self.original(*args, **kwargs)

    # As in `os.unlink in os.supports_dir_fd`.
    def __eq__(self, other: object) -> bool:
        return other is self or other is self.original

    def __hash__(self) -> int:
        return hash(self.original)

    def __reduce__(self) -> str:
        return self.original.__name__


_FILE_IO = io.FileIO


class _LikeFileIO(type(_FILE_IO)):  # type: ignore[misc]
    def __instancecheck__(cls, value: object) -> bool:
        return is_a(value, _FILE_IO if cls is _FileIO else cls)


class _FileIO(_FILE_IO, metaclass=_LikeFileIO):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        _announce(_open, args, kwargs)
        super().__init__(*args, **kwargs)


@functools.cache
def _replacements() -> dict[int, tuple[object, object]]:
    """Each function with its patch, by the function's id."""
    readers: dict[Any, _Reader] = {
        io.open: _open,
        os.open: _os_open,
        os.truncate: _on_path("write"),
        shutil.rmtree: _on_path("remove"),
        **dict.fromkeys([os.mkdir, os.rmdir], _on_path("create")),
        **dict.fromkeys([os.remove, os.unlink], _on_path("replace")),
        **dict.fromkeys([os.rename, os.replace], _rename),
        **dict.fromkeys([os.link, os.symlink], _link),
    }
    if importlib.util.find_spec("safetensors"):  # The timed code may be about to import it.
        with contextlib.suppress(ImportError, AttributeError):
            readers[importlib.import_module("safetensors").serialize_file] = _second_argument
    patches = {id(one): (one, _PatchedFunction(one, read)) for one, read in readers.items()}
    return {**patches, id(_FILE_IO): (_FILE_IO, _FileIO)}


#: For each module that was searched, by name: its id, and the variables that hold such a function.
_searched: dict[str, tuple[int, list[str]]] = {}
#: The interpreter's own modules are left as they are, and so is this one.
_SKIPPED = ("_io", "posix", "nt", __name__)


def _names_holding(namespace: dict[Any, Any], ids: Iterable[int]) -> list[Any]:
    wanted = set(ids)
    if wanted.isdisjoint(map(id, list(dict.values(namespace)))):
        return []
    return [name for name, value in list(dict.items(namespace)) if id(value) in wanted]


def _places_in_modules() -> Iterator[tuple[dict[str, Any], list[str]]]:
    """The module variables that hold such a function, as after `from os import remove`."""
    ids = [id(function) for pair in _replacements().values() for function in pair]
    for name, module in list(sys.modules.items()):
        known = _searched.get(name)
        if known is None or known[0] != id(module):
            namespace = objects.own_dict(module) if name not in _SKIPPED else None
            known = _searched[name] = id(module), _names_holding(namespace or {}, ids)
        if known[1]:
            yield objects.own_dict(module) or {}, known[1]


def _swap(namespace: dict[Any, Any], names: Iterable[Any], swaps: dict[int, object]) -> None:
    for name in names:
        if new := swaps.get(id(dict.get(namespace, name))):
            dict.__setitem__(namespace, name, new)


def _swap_in(holder: Any, swaps: dict[int, object]) -> None:
    def swapped(value: object) -> Any:
        return swaps.get(id(value), value)

    if is_a(holder, types.CellType):
        with contextlib.suppress(ValueError):  # It is empty.
            holder.cell_contents = swapped(holder.cell_contents)
    elif is_a(holder, functools.partial):
        if not swaps.keys().isdisjoint(map(id, (holder.func, *holder.args))):
            arguments = tuple(map(swapped, holder.args))
            holder.__setstate__((swapped(holder.func), arguments, holder.keywords, vars(holder)))
        _swap_in(holder.keywords, swaps)
    elif is_a(holder, types.FunctionType) and holder.__defaults__:
        if not swaps.keys().isdisjoint(map(id, holder.__defaults__)):
            holder.__defaults__ = tuple(map(swapped, holder.__defaults__))
    elif namespace := holder if is_a(holder, dict) else objects.own_dict(holder):
        _swap(namespace, _names_holding(namespace, swaps), swaps)


def _to_patches() -> dict[int, object]:
    return {key: patch for key, (_, patch) in _replacements().items()}


def _to_originals() -> dict[int, object]:
    return {id(patch): function for function, patch in _replacements().values()}


def is_writer(value: object) -> bool:
    return id(value) in _replacements()


def patch_in(undo: Undo, holders: Iterable[object]) -> None:
    """Patch these namespaces, closure variables and objects too."""
    for holder in holders:
        undo.push_hook(functools.partial(_swap_in, holder, _to_originals()))
        _swap_in(holder, _to_patches())


def watch(undo: Undo, listener: Listener) -> None:
    """Patch the loaded modules and the file-writing methods, until `undo` unwinds."""

    def swap_in_modules(swaps: dict[int, object]) -> None:
        for namespace, names in _places_in_modules():
            _swap(namespace, names, swaps)

    # A forked child keeps these, without a listener. Removing them would delay each loader worker.
    undo.push(functools.partial(swap_in_modules, _to_originals()))
    swap_in_modules(_to_patches())
    patches = PatchSet()
    if accessor := getattr(sys.modules["pathlib"], "_NormalAccessor", None):  # Python 3.10
        for name in _names_holding(dict(vars(accessor)), _replacements()):
            patches.add_attribute(accessor, name, _to_patches()[id(vars(accessor)[name])])
    for method in private_state.FILE_WRITERS:
        if owner := method.owner():
            _add_method(patches, owner, method.attribute, _second_argument)
    _add_method(patches, logging.FileHandler, "emit", _log_file)
    patches.apply(undo)
    undo.add_to(_listeners, listener)


def _add_method(patches: PatchSet, owner: type, name: str, read: _Reader) -> None:
    method = getattr(owner, name)

    @private.outside_compiler
    def patched(*args: Any, **kwargs: Any) -> Any:
        _announce(read, args, kwargs)
        return method(*args, **kwargs)

    patches.add_attribute(owner, name, patched)
