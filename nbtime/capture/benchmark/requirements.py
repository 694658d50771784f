"""The features that a measurement needs, checked as soon as each need is known."""

from nbtime.capture.distributed import coordinator
from nbtime.capture.torch_private import private
from nbtime.capture.torch_private.features import Feature
from nbtime.options import Options


def check_run(options: Options, asked_for: Feature) -> None:
    """The particular features come first, so that a refusal names what was asked for."""
    wanted = {
        Feature.OPERATORS: options.ops,
        Feature.ALLOCATIONS: options.memory,
        Feature.TREES: asked_for is Feature.TREES or options.timeline,
        Feature.BACKWARD: options.backward or options.lines,
        Feature.TIMING: True,
        Feature.REPEATS: not options.once,
        Feature.DISTRIBUTED: coordinator.is_distributed(),
    }
    private.require(*(feature for feature, is_wanted in wanted.items() if is_wanted))
