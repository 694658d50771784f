"""The base class of the changes."""

from collections.abc import Iterator
from typing import ClassVar

import torch

from nbtime.tuning.edits import Edit
from nbtime.tuning.workload import Workload


class NotApplicable(Exception):
    """A change does not apply. The message says why."""


class Change:
    """A standard speed-up.

    Its code may alter anything that the state guard restores: models, optimizers, loaders and
    torch's settings. The search runs it, checks what it computes, times it and undoes it.
    """

    name: ClassVar[str]
    #: The key in `Workload.shares` of the only part of a call that it speeds up, if there is one.
    part: ClassVar[str | None] = None
    #: Roughly the share of that part, or of the rest of the call, that it saves where it helps.
    #: This decides only the order of the search.
    saving: ClassVar[float]

    def edits(self, workload: Workload) -> Iterator[Edit]:
        """One or more ways to make the change, in the order to try them, or `NotApplicable`."""
        raise NotImplementedError

    def may_gain_compiled(self, speedup: float, is_compiled: bool) -> bool:
        """Whether to try it with `torch.compile`, after it gave only `speedup` without."""
        return False

    def promise(self, workload: Workload) -> float:
        shares = workload.shares
        return self.saving * (
            shares[self.part] if self.part else max(1 - sum(shares.values()), 0.1)
        )


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise NotApplicable(otherwise)


def require_models(workload: Workload) -> dict[str, torch.nn.Module]:
    unnamed = any(True for module in workload.modules.values() for _ in module.parameters(False))
    why = "no variable holds the model before the code runs" if unnamed else "no model is called"
    require(workload.entries, why)
    return workload.models
