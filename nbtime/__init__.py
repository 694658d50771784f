"""Time PyTorch code in Jupyter. `%load_ext nbtime` adds `%%optime` and `%modeltree`."""

import importlib as _importlib
import typing as _typing

from nbtime.version import __version__

if _typing.TYPE_CHECKING:
    from nbtime.analysis.compare import compare
    from nbtime.analysis.loading import load
    from nbtime.api import (
        allocations,
        decorate,
        measure,
        operators,
        profile,
        report,
        reset,
        sweep,
        timeit,
        tree,
        undecorate,
    )
    from nbtime.errors import UsageError
    from nbtime.gathering import gather
    from nbtime.results.allocations import AllocationLog
    from nbtime.results.comparison import Comparison
    from nbtime.results.latest import last
    from nbtime.results.lines import LineTable
    from nbtime.results.operators import OpTable
    from nbtime.results.sweep import Sweep
    from nbtime.results.timeline import Timeline
    from nbtime.results.timing import Timing
    from nbtime.results.tree import ModuleTree
    from nbtime.results.tree_sweep import TreeSweep

__all__ = [
    "AllocationLog",
    "Comparison",
    "LineTable",
    "ModuleTree",
    "OpTable",
    "Sweep",
    "Timeline",
    "Timing",
    "TreeSweep",
    "UsageError",
    "__version__",
    "allocations",
    "compare",
    "decorate",
    "gather",
    "last",
    "load",
    "measure",
    "operators",
    "profile",
    "report",
    "reset",
    "sweep",
    "timeit",
    "tree",
    "undecorate",
]


#: The module of each public name, apart from those in `api`.
_MODULES = {
    "AllocationLog": "results.allocations",
    "Comparison": "results.comparison",
    "LineTable": "results.lines",
    "ModuleTree": "results.tree",
    "OpTable": "results.operators",
    "Sweep": "results.sweep",
    "Timeline": "results.timeline",
    "Timing": "results.timing",
    "TreeSweep": "results.tree_sweep",
    "UsageError": "errors",
    "compare": "analysis.compare",
    "gather": "gathering",
    "last": "results.latest",
    "load": "analysis.loading",
}

if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Load a public name on first use, which keeps `%load_ext nbtime` quick."""
        if name not in __all__:
            raise AttributeError(f"module 'nbtime' has no attribute {name!r}")
        return getattr(_importlib.import_module(f"nbtime.{_MODULES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return __all__


def load_ipython_extension(shell: _typing.Any) -> None:
    _importlib.import_module("nbtime.notebook.magics").load(shell)


def unload_ipython_extension(shell: _typing.Any) -> None:
    _importlib.import_module("nbtime.notebook.magics").unload(shell)
