"""Time PyTorch code in Jupyter. `%load_ext nbtime` adds `%%optime` and `%modeltree`."""

from typing import Any as _Any

from nbtime.analysis.compare import compare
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
from nbtime.results.allocations import AllocationLog
from nbtime.results.comparison import Comparison
from nbtime.results.latest import last
from nbtime.results.operators import OpTable
from nbtime.results.stored import load
from nbtime.results.sweep import Sweep
from nbtime.results.timing import Timing
from nbtime.results.tree import ModuleTree
from nbtime.results.tree_sweep import TreeSweep
from nbtime.version import __version__

__all__ = [
    "AllocationLog",
    "Comparison",
    "ModuleTree",
    "OpTable",
    "Sweep",
    "Timing",
    "TreeSweep",
    "UsageError",
    "__version__",
    "allocations",
    "compare",
    "decorate",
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


def load_ipython_extension(shell: _Any) -> None:
    from nbtime.notebook import magics

    magics.load(shell)


def unload_ipython_extension(shell: _Any) -> None:
    from nbtime.notebook import magics

    magics.unload(shell)
