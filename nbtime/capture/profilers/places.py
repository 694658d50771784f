"""The model, module and phase that a profiler attributes an event to."""

from dataclasses import dataclass

from nbtime.capture.tracing.nodes import StepPart, TimeCounter
from nbtime.results.operators import Phase

_PHASES: dict[StepPart, Phase] = {StepPart.BACKWARD: "backward", StepPart.OPTIMIZER: "optimizer"}


@dataclass(frozen=True)
class Place:
    model: str | None
    module: str | None
    phase: Phase
    in_region: bool = False


def place_of(counter: TimeCounter) -> Place:
    node, phase = counter.node, _PHASES.get(counter.part, "forward")
    if node is None:
        return Place(None, None, phase)
    return Place(node.root.name, node.path, phase, node.kind == "region")
