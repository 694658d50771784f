"""The interface behind which timing code and tracing it differ, for a `Runner`."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, TypeVar

from nbtime.capture.benchmark.point import PointRun
from nbtime.capture.benchmark.variant import VariantRun
from nbtime.capture.torch_private.features import Feature
from nbtime.results import grid
from nbtime.results.base import Point, Result
from nbtime.results.sweep import Sweep
from nbtime.results.timing import Timing
from nbtime.results.tree import ModuleTree
from nbtime.results.tree_sweep import TreeSweep

_Cell = TypeVar("_Cell", bound=grid.GridCell)


class Collector:
    """Measures points, and keeps their results in a sweep of the matching type."""

    #: The columns of the sweep's records, which an axis may not be named after.
    columns: ClassVar[frozenset[str]]
    feature: ClassVar[Feature]
    sweep: Sweep | TreeSweep

    def __init__(self, **fields: Any) -> None:
        """Start an empty sweep with these fields."""
        raise NotImplementedError

    def measure(self, point: PointRun) -> Mapping[VariantRun, Result]:
        """A result for each variant that did not fail."""
        raise NotImplementedError

    def add(self, point: Point, variant: str, result: Any, **failure: Any) -> None:
        """Add a cell with one of those results, or else with `error` and `skipped`."""
        raise NotImplementedError

    def add_profile(self, point: Point, variant: str, profiled: Any) -> None:
        """Give a cell what the profiler found in a second measurement of it."""
        raise NotImplementedError


def cell_at(cells: Iterable[_Cell], point: Point, variant: str) -> _Cell | None:
    key = grid.key(point)
    return next((c for c in cells if c.variant == variant and grid.key(c.point) == key), None)


def take_profile(result: Timing | ModuleTree, profiled: Timing | ModuleTree) -> None:
    result.operators, result.activity = profiled.operators, profiled.activity
    result.timeline = profiled.timeline
