"""Which functions a run goes through, and which of them Dynamo has rewritten."""

import contextlib
import sys
import types
from collections.abc import Iterator
from typing import Any

from nbtime.capture.runtime import private
from nbtime.capture.runtime.private_compiler import GRAPH_PREFIX


def graph_names(code: types.CodeType) -> list[str]:
    """The globals through which this code calls compiled graphs."""
    return [name for name in code.co_names if name.startswith(GRAPH_PREFIX)]


class Survey:
    def __init__(self) -> None:
        #: By id, since code objects from different files can be equal.
        self._met: dict[int, tuple[types.CodeType, dict[str, Any]]] = {}

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        met, before = self._met, sys.gettrace()

        @private.never_compiled
        def hear(frame: types.FrameType, event: str, argument: object) -> None:
            met[id(frame.f_code)] = frame.f_code, frame.f_globals

        try:
            sys.settrace(hear)
            yield
        finally:
            sys.settrace(before)

    def functions(self) -> list[tuple[types.CodeType, dict[str, Any]]]:
        """The code of each with its globals, in the order of their first calls."""
        return list(self._met.values())

    def namespaces(self) -> list[dict[str, Any]]:
        """The globals that hold the compiled graphs that ran."""
        found = {id(names): names for code, names in self._met.values() if graph_names(code)}
        return list(found.values())
