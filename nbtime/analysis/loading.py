"""Loads a saved result, and adds the current release's diagnoses."""

from pathlib import Path

from nbtime.analysis import diagnosis
from nbtime.errors import UsageError
from nbtime.results import stored, sweep_csv
from nbtime.results.base import PathLike, Result
from nbtime.results.comparison import Comparison
from nbtime.results.note_merger import NoteMerger
from nbtime.results.sweep import Sweep
from nbtime.results.tree import ModuleTree
from nbtime.results.tree_sweep import TreeSweep


def load(path: PathLike) -> Result:
    """Open a result saved as .json, or a sweep saved as .csv. No code in the file runs.

    Args:
        path: the file; a spreadsheet may have saved the .csv again
    """
    if Path(path).suffix.lower() in sweep_csv.SUFFIXES:
        return sweep_csv.read(path)
    result = stored.read(path)
    if isinstance(result, Comparison):
        _check_keys(result, path)
    diagnose_throughout(result)
    return result


def _check_keys(comparison: Comparison, path: PathLike) -> None:
    is_of_trees = isinstance(comparison.after, ModuleTree)
    wanted = {"kind", "model", "path", "parent", "type"} if is_of_trees else {"variant"}
    if not all(wanted <= row.key.keys() for row in comparison.rows):
        names = ", ".join(sorted(wanted))
        raise UsageError(f"Cannot load {path}: result.rows.key should hold {names}.")


def diagnose_throughout(result: Result) -> None:
    """Add the diagnoses that a result, and the results inside it, lack."""
    if isinstance(result, Comparison):
        diagnose_throughout(result.before)
        diagnose_throughout(result.after)
    elif isinstance(result, Sweep | TreeSweep):
        merger = NoteMerger(name_variants=len(result.variants) > 1)
        for cell in result.cells:
            for note in diagnosis.add_to(cell.result) if cell.result else ():
                merger.add(cell.variant, cell.point, note)
        result.notes += merger.notes()
    else:
        diagnosis.add_to(result)
