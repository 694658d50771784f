"""Opening a saved result, with the diagnoses of today's release."""

from nbtime.analysis import diagnosis
from nbtime.results import stored
from nbtime.results.base import PathLike, Result
from nbtime.results.comparison import Comparison
from nbtime.results.remarks import Remarks
from nbtime.results.sweep import Sweep
from nbtime.results.tree_sweep import TreeSweep


def load(path: PathLike) -> Result:
    """Open a result saved as JSON. The file is only read as data; no code in it runs.

    Args:
        path: the .json file
    """
    result = stored.read(path)
    diagnose_throughout(result)
    return result


def diagnose_throughout(result: Result) -> None:
    """Add the diagnoses that a result, and the results inside it, lack."""
    if isinstance(result, Comparison):
        diagnose_throughout(result.before)
        diagnose_throughout(result.after)
    elif isinstance(result, Sweep | TreeSweep):
        remarks = Remarks(name_variants=len(result.variants) > 1)
        for cell in result.cells:
            for note in diagnosis.add_to(cell.result) if cell.result else ():
                remarks.add(cell.variant, cell.point, note)
        result.notes += remarks.notes()
    else:
        diagnosis.add_to(result)
