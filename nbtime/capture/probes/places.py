"""Where in a tree something happened."""

from dataclasses import dataclass

from nbtime.capture.tracing.accounts import Account, Part
from nbtime.results.operators import Phase

_PHASES: dict[Part, Phase] = {Part.BACKWARD: "backward", Part.OPTIMIZER: "optimizer"}


@dataclass(frozen=True)
class Place:
    model: str | None
    module: str | None
    phase: Phase
    in_region: bool = False


def place_of(account: Account) -> Place:
    node, phase = account.node, _PHASES.get(account.part, "forward")
    if node is None:
        return Place(None, None, phase)
    return Place(node.root.name, node.path, phase, node.kind == "region")
