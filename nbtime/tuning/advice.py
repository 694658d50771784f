"""Advice on changes that would alter what the code means, and so are never made."""

import collections
from collections.abc import Iterator

import torch

from nbtime import units
from nbtime.notes import Code, Note
from nbtime.tuning import edits, heap
from nbtime.tuning.edits import Edit
from nbtime.tuning.workload import Workload

#: Batches are mostly padding above this share.
MOSTLY = 0.5


def _acts_on_mode(module: torch.nn.Module) -> bool:
    names = [cls.__name__ for cls in type(module).__mro__]
    is_dropout = any("Dropout" in name for name in names) and getattr(module, "p", 0) > 0
    return is_dropout or any("BatchNorm" in name for name in names)


def _left_in_training_mode(workload: Workload) -> dict[str, list[torch.nn.Module]]:
    found = {
        name: [
            m for m in model.modules() if id(m) in workload.in_training_mode and _acts_on_mode(m)
        ]
        for name, model in workload.models.items()
    }
    return {
        name: modules for name, modules in found.items() if modules and not workload.has_backward
    }


def eval_mode(workload: Workload) -> Edit | None:
    """The edit whose speed-up is quoted in the advice on training mode."""
    if not (names := list(_left_in_training_mode(workload))):
        return None
    return Edit(
        "eval mode", "Eval mode.", edits.for_each(workload.names, "module", names, "{0}.eval()")
    )


def reuse(speedup: float, nbytes: int) -> Note:
    """For when no change was kept, and so there is no code to hold malloc's settings."""
    return Note(
        Code.ADVICE,
        f"The code is {units.ratio(speedup)} faster if malloc keeps freed memory for reuse. For "
        f"that, start Python with MALLOC_TOP_PAD_={nbytes} and "
        f"MALLOC_MMAP_THRESHOLD_={2**heap.THRESHOLD_POWER}.",
        heap.NAME,
    )


def notes(workload: Workload, eval_speedup: float | None) -> Iterator[Note]:
    if left := _left_in_training_mode(workload):
        kinds = collections.Counter(type(m).__name__ for modules in left.values() for m in modules)
        layers = units.listing([f"{count} {kind}" for kind, count in kinds.items()])
        gain = (
            f" and makes the code as written {units.ratio(eval_speedup)} faster"
            if eval_speedup
            else ""
        )
        yield Note(
            Code.ADVICE,
            f"The code runs no backward pass, but {units.listing(list(left))} is in training mode "
            f"({layers}). For inference call {next(iter(left))}.eval(), which changes the "
            f"outputs{gain}.",
            "training mode",
        )
    # A mask says more than a token's number does.
    for source in sorted(workload.padding, key=lambda source: source == "padding_idx")[:1]:
        padded, total = workload.padding[source]
        if padded > MOSTLY * total:
            yield Note(
                Code.ADVICE,
                f"{units.percent(padded / total)} of the positions in the batches are padding, "
                f"going by {source}. Pad each batch only to its longest sequence, and batch "
                "sequences of similar length together.",
                "padding",
            )
    if places := [place for place, count in workload.reads.items() if count >= workload.steps > 0]:
        yield Note(
            Code.ADVICE,
            f".item() makes the CPU wait for {workload.device} in every step "
            f"({units.listing(places)}). Add up detached tensors, and read the sum when you log.",
            "item",
        )
