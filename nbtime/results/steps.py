"""The steps of a loop, as a tree holds them."""

from collections.abc import Iterable

#: The parts of a step, which add up to its `total_s`. A part that could not be seen is None.
PARTS = ("forward_s", "backward_s", "optimizer_s", "data_s", "other_s")
Step = dict[str, int | float | None]


def check(steps: Iterable[Step]) -> None:
    for step in steps:
        if None in (step.get("index"), step.get("total_s")) or not step.keys() >= set(PARTS):
            raise ValueError("a step lacks its index or one of its times")
