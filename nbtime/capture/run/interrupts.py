"""What is said of a point that an interrupt cut short."""

from collections.abc import Sequence

from nbtime import units
from nbtime.capture.run.point import PointRun
from nbtime.capture.run.variant import VariantRun
from nbtime.notes import Code, Note


def note(point: PointRun, variant: VariantRun) -> Note:
    """For a result that was kept."""
    if variant.is_cut_short:
        text = (
            f"Interrupted after {units.seconds(variant.first_call)}: all figures are of the run "
            "up to then, and not of the whole."
        )
    elif point.has_sampled:
        text = "Interrupted after the timing, which is complete."
    else:
        text = "Interrupted: the figures are from the samples finished by then."
    return Note(Code.INTERRUPTED, text)


def first_calls(variants: Sequence[VariantRun]) -> str | None:
    """All that is known where no sample was finished."""
    times = [
        units.seconds(variant.first_call) + (f" ({variant.code.name})" if len(variants) > 1 else "")
        for variant in variants
        if variant.has_made_first_call and not variant.is_cut_short
    ]
    return f"The first call, which is no sample, took {units.listing(times)}." if times else None
