"""Callbacks for when a thread enters compiled code from eager code, and when it returns."""

import importlib.abc
import sys
import threading
import types
from collections.abc import Callable
from importlib.machinery import PathFinder
from typing import Any

from nbtime.capture.core.session import Undo
from nbtime.capture.torch_private import features, private

_Listener = tuple[Callable[[], object], Callable[[], object]]
_listeners: list[_Listener] = []


class _CompiledFrame(threading.local):
    #: The frame of the outermost compiled function's wrapper.
    frame: types.FrameType | None = None


def watch(undo: Undo, entered: Callable[[], object], left: Callable[[], object]) -> None:
    """Call `entered` and `left` around each outermost compiled call, until `undo` unwinds.

    Importing dynamo counts as compiled code: it inspects torch and keeps what it finds.
    """
    if not _listeners:
        patches = Undo()
        undo.push(patches.unwind)
        if features.compiler_is_loaded():
            _patch(patches)
        else:
            hook = _CompilerLoading(patches)
            patches.push(lambda: sys.meta_path.remove(hook) if hook in sys.meta_path else None)
            sys.meta_path.insert(0, hook)
    undo.add_to(_listeners, (entered, left))


@private.outside_compiler
def _notify(is_entering: bool) -> None:
    for entered, left in list(_listeners):
        (entered if is_entering else left)()


def _patch(undo: Undo) -> None:
    module, thread = private.compiler_entry_module(), _CompiledFrame()
    if module is None:
        return

    def watched(set_compiler: Callable[[Any], Any], may_leave: bool) -> Callable[[Any], Any]:
        @private.never_compiled
        def set_and_notify(compiler: object) -> Any:
            frame = sys._getframe(1)
            if thread.frame is None and private.COMPILER_VARIABLE in frame.f_code.co_freevars:
                thread.frame = frame
                _notify(is_entering=True)
            elif may_leave and frame is thread.frame and compiler is None:
                thread.frame = None
                _notify(is_entering=False)
            return set_compiler(compiler)

        return set_and_notify

    # The wrapper records the active modes between its first call of these and its second.
    # `PatchSet` is built on this module, so it cannot be used here.
    for name, may_leave in ((private.COMPILER_PAUSE, False), (private.COMPILER_ENTRY, True)):
        if hasattr(module, name):
            undo.set_attribute(module, name, watched(getattr(module, name), may_leave))


class _CompilerLoading(importlib.abc.MetaPathFinder):
    """An import hook that patches dynamo when the timed code is the first to import it."""

    def __init__(self, patches: Undo) -> None:
        self._patches = patches

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec: Any = name == features.COMPILER and PathFinder.find_spec(name, path)
        if not spec:
            return None
        load = spec.loader.exec_module

        def load_and_patch(module: types.ModuleType) -> None:
            del spec.loader.exec_module
            _notify(is_entering=True)
            try:
                load(module)
            finally:
                _notify(is_entering=False)
            if _listeners:
                _patch(self._patches)

        spec.loader.exec_module = load_and_patch
        return spec
