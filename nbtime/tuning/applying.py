"""`Tuning.apply`: running the code later, on the user's objects, without keeping them alive."""

import functools
import inspect
import types
import weakref
from collections.abc import Callable
from typing import Any

from nbtime.errors import UsageError
from nbtime.tuning.names import Names, identifiers

_DEFINITIONS = (types.ModuleType, types.FunctionType, type)


class Applier:
    """A global variable is looked up when it is needed, as pasted code would."""

    def __init__(self, code: str, names: Names, shared: dict[str, Any]) -> None:
        self._code, self._finders = code, dict[str, Callable[[], Any]]()
        for name in identifiers(code) & names.variables.keys():
            value = names.variables[name]
            if shared.get(name) is value:
                self._finders[name] = functools.partial(shared.get, name)
                continue
            try:
                self._finders[name] = (
                    weakref.WeakMethod if inspect.ismethod(value) else weakref.ref
                )(value)
            except TypeError:  # a list or a dict
                self._finders[name] = functools.partial(lambda kept: kept, value)

    def missing(self) -> list[str]:
        """The variables in the code that no longer exist."""
        return sorted(name for name, find in self._finders.items() if find() is None)

    def __call__(self) -> None:
        variables = {name: find() for name, find in self._finders.items()}
        if gone := self.missing():
            raise UsageError(
                f"{gone[0]} no longer exists, so nothing was applied. Paste .code below the line "
                "that makes it."
            )
        scope = {**variables, "__name__": "__main__"}
        exec(compile(self._code, "<tuning>", "exec"), scope)
        # The code's functions keep their globals alive, and a global hook is never freed.
        for name, value in list(scope.items()):
            if not (name.startswith("__") or isinstance(value, _DEFINITIONS)) or name in variables:
                del scope[name]
