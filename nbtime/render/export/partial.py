"""Saves the partial result of a stopped measurement, marked as such and overwriting nothing."""

import copy
from pathlib import Path
from typing import Any

from nbtime.errors import one_line
from nbtime.render.export import targets
from nbtime.results import grid
from nbtime.results.base import Result
from nbtime.results.sweep import Sweep
from nbtime.results.tree_sweep import TreeSweep


def save(result: Result, path: Path, kind: str | None) -> str:
    """Saves the result, and returns a sentence on the outcome.

    It never raises, which would hide the error that stopped the measurement.
    """
    target, why = path, ""
    try:
        if path.exists():
            target, why = _marked(path), f", and left the earlier {path.name} as it was"
        # A CSV has no place for notes, so its rows or else its name must say it.
        if path.suffix.lower() == ".csv":
            if isinstance(result, Sweep | TreeSweep):
                result = _with_every_point(result)
            else:
                target = _marked(path)
        result.save(target, kind=kind)
    except Exception as error:
        return f"Could not write {target.name} ({one_line(error)})."
    return f"Saved the partial result as {target.name}{why}."


def _marked(path: Path) -> Path:
    is_trace = path.name.lower().endswith(targets.TRACE_ENDING)
    end = len(targets.TRACE_ENDING if is_trace else path.suffix)
    return path.with_name(f"{path.name[:-end]}.partial{path.name[-end:]}")


def _with_every_point(sweep: Sweep | TreeSweep) -> Result:
    cells: list[Any] = list(sweep.cells)
    measured = {grid.key(cell.point) for cell in cells}
    cells += [
        type(cells[0])(point=point, variant=variant, error=grid.NOT_REACHED, skipped=True)
        for point in grid.points(sweep.axes)
        if grid.key(point) not in measured
        for variant in sweep.variants
    ]
    whole = copy.copy(sweep)
    whole.cells = cells
    return whole
