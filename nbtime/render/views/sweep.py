"""What a sweep says."""

import dataclasses
from collections.abc import Container

from nbtime import units
from nbtime.analysis import payoff
from nbtime.render.views import blocks
from nbtime.render.views.blocks import Selection, Sentences, Table, View
from nbtime.render.views.ranks import lead_with_stragglers
from nbtime.results import grid
from nbtime.results.base import Point
from nbtime.results.sweep import Sweep, SweepCell, findings_at, logged_sizes, ratios_to_first
from nbtime.stats import capacity
from nbtime.stats.scaling import Finding, exponent_text
from nbtime.stats.verdicts import Ratio

#: A prediction is rough if the smaller sizes miss the peak of the largest by this share.
ROUGH_FIT = 0.01
MAX_FINDINGS = 12
_RATE_COLUMNS = {"items": "items/s", "flops": "FLOP/s", "bytes": "bytes/s"}


def _interval(ratio: Ratio | None) -> str:
    if ratio is None or ratio.low is None or ratio.high is None:
        return ""
    return f"{units.ratio(ratio.low)[:-1]}–{units.ratio(ratio.high)}"


def figures(cell: SweepCell, ratio: Ratio | None) -> dict[str, str]:
    summary, timing = cell.summary, cell.timing
    uncompiled = " (uncompiled)" if cell.logged_uncompiled else ""
    return {
        "median": units.seconds(summary.median if summary else None),
        "spread (IQR)": units.seconds(summary.iqr if summary else None),
        "on device": units.seconds(timing.device_time if timing else None),
        "kernels": units.seconds(timing.kernel_time if timing else None),
        **{
            column: units.rate(timing.throughput.get(work) if timing else None, work)
            for work, column in _RATE_COLUMNS.items()
        },
        "peak memory": units.size(cell.total_peak_bytes) + uncompiled,
        "increase": units.size(cell.peak_bytes),
        "ratio": units.ratio(ratio.value) if ratio else "",
        "interval": _interval(ratio),
        "verdict": ratio.verdict if ratio else "",
        "problem": units.clip(cell.error or "", 70),
    }


def sweep_table(
    sweep: Sweep, cells: list[SweepCell], title: str | None = None, chosen: Container[str] = ()
) -> Table:
    """The `chosen` axes have one value, which the view's heading gives."""
    rows = []
    pays_after = {id(one.cell): payoff.briefly(one) for one in payoff.payoffs(sweep)}
    for cell, ratio in zip(cells, ratios_to_first(sweep, cells), strict=True):
        # The space keeps an axis apart from a column of the same name.
        row = {f"{n} ": units.label(value) for n, value in cell.point.items() if n not in chosen}
        row.update({"variant": cell.variant} if len(sweep.variants) > 1 or not sweep.axes else {})
        rows.append(row | figures(cell, ratio) | {"pays after": pays_after.get(id(cell), "")})
    labelled = [f"{name} " for name, values in sweep.axes.items() if not grid.is_numeric(values)]
    return blocks.table(rows, ",".join([*labelled, "variant", "verdict", "problem"]), title)


def _fit_text(sweep: Sweep, finding: Finding) -> str:
    limit, (low, high) = units.round_size(sweep.fit_bytes or 0), map(units.label, finding.between)
    whose = f" for {finding.variant}" if len(sweep.variants) > 1 else ""
    value = f"{finding.value:,}" if isinstance(finding.value, int) else units.digits(finding.value)
    text = f"The largest {sweep.x} that fits in {limit}{whose} is {value}"
    if not finding.value:
        text = f"No {sweep.x} fits in {limit}{whose}"
    cells = [c for c in sweep.cells if c.variant == finding.variant and c.total_peak_bytes]
    cells = [cell for cell in cells if grid.within(cell.point, finding.where)]
    if finding.is_prediction:
        text += f": a prediction from {sweep.x}={low} to {high}"
        text += ", which as two sizes can show only linear growth" if len(cells) == 2 else ""
        error = capacity.error_on_the_largest(logged_sizes(sweep, finding.variant, finding.where))
        if error and error > ROUGH_FIT:
            text += (
                f", and a rough one, as the smaller sizes miss the last by {units.percent(error)}"
            )
    return text + (", logged uncompiled" if any(c.logged_uncompiled for c in cells) else "")


def _why_no_fit(sweep: Sweep, variant: str, where: Point) -> str:
    whose = f" for {variant}" if len(sweep.variants) > 1 else ""
    if len(logged_sizes(sweep, variant, where)) < 2:
        return f"The largest {sweep.x} that fits{whose} is unknown: it takes the logs of two sizes."
    return f"Every larger {sweep.x} would fit{whose}: memory does not grow with it, or hardly."


def finding_text(sweep: Sweep, finding: Finding, with_place: bool) -> str:
    low, high = map(units.label, finding.between)
    name = finding.variant if len(sweep.variants) > 1 else "Time"
    if finding.kind == "slope":
        text = f"{name} grows as {sweep.x}^{exponent_text(finding.value)} from {low} to {high}"
    elif finding.kind == "cliff":
        text = f"{name} jumps {units.ratio(finding.value)} between {sweep.x}={low} and {high}"
    elif finding.kind == "fit":
        text = _fit_text(sweep, finding)
    else:
        near = units.digits(finding.value)
        text = f"{name} overtakes {finding.other} between {sweep.x}={low} and {high}, near {near}"
    return text + (f" ({grid.describe(finding.where)})." if with_place and finding.where else ".")


def findings(sweep: Sweep, selection: Selection) -> list[str]:
    places = grid.slices(sweep, selection.where)
    found = [finding for where in places for finding in findings_at(sweep, where)]
    found.sort(key=lambda finding: finding.kind != "fit")
    listed = found if selection.lists_all_findings else found[:MAX_FINDINGS]
    lines = [finding_text(sweep, finding, len(places) > 1) for finding in listed]
    more = len(found) - len(lines)
    if sweep.fit_bytes:
        answered = {(f.variant, grid.key(f.where)) for f in found if f.kind == "fit"}
        lacking = [
            (v, p) for v in sweep.variants for p in places if (v, grid.key(p)) not in answered
        ]
        lines += dict.fromkeys(_why_no_fit(sweep, *line) for line in lacking)
    return [*lines, f"{more:,} more are in .findings."] if more else lines


def payoff_sentences(sweep: Sweep, selection: Selection) -> list[str]:
    """For each compiled variant, at the point that is read out or else at its last."""
    at = {} if sweep.x is None or selection.at is None else {sweep.x: selection.at}
    shown = (p for p in payoff.payoffs(sweep) if grid.within(p.cell.point, selection.where | at))
    last = {one.cell.variant: one for one in shown}
    return [payoff.sentence(one, sweep.variants[0]) for one in last.values()]


def _have_same_values(sweep: Sweep, cells: list[SweepCell]) -> bool:
    others = [cell.timing for cell in cells if cell.timing and cell.variant != sweep.variants[0]]
    return bool(others) and all(timing.environment.get("same_value") for timing in others)


def sweep_view(sweep: Sweep, selection: Selection) -> View:
    cells = [cell for cell in sweep.cells if grid.within(cell.point, selection.where)]
    title = units.listing(sweep.variants) if len(sweep.variants) > 1 else "Time"
    title += f" by {', '.join(sweep.axes)}" if sweep.axes else ""
    description = f"Plot of {selection.kind or 'time'} by {sweep.x or 'variant'}"
    picture = blocks.Picture(sweep, selection, description)
    named = selection.where
    chosen = [grid.describe(named)] if named else []
    chosen += ["same values"] if _have_same_values(sweep, cells) else []
    shown = View(title, [*chosen, *blocks.conditions(sweep)], [picture], sweep.notes)
    lead_with_stragglers(sweep, shown)
    found = findings(sweep, selection) if selection.findings else []
    if lines := found + payoff_sentences(sweep, selection):
        shown.blocks.append(Sentences(lines))
    if sweep.x is None or not cells:
        shown.blocks.append(sweep_table(sweep, cells))
        return shown
    if selection.at is not None:
        here = [cell for cell in cells if cell.point[sweep.x] == selection.at]
        readout = sweep_table(sweep, here, chosen=named)
        shown.blocks.append(readout if here else Sentences(["This size is not measured."]))
    everything = sweep_table(sweep, cells, "All points", named)
    shown.blocks.append(
        dataclasses.replace(everything, is_folded=selection.at is not None or len(cells) > 6)
    )
    return shown
