"""The pieces that all plots share. Nothing here touches pyplot or matplotlib's settings."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib
from matplotlib import ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis

from nbtime import units
from nbtime.render.views.blocks import PALETTE
from nbtime.results import grid
from nbtime.results.base import Value

#: For any text that holds a name of the user's: no mathtext and no TeX.
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
MARKERS = "osD^vPX*"
DASHES: tuple[Any, ...] = ("-", "--", ":", "-.")
#: Values that span this factor get a log axis.
LOG_SPAN = 8
MAX_BARS = 12
Entry = tuple[Artist, str]


def colours() -> Sequence[Any]:
    """The user's colour cycle if their style sets one, else a colour-blind-safe one."""
    cycle = matplotlib.rcParams["axes.prop_cycle"]
    is_default = cycle == matplotlib.rcParamsDefault["axes.prop_cycle"]
    return PALETTE if is_default else cycle.by_key().get("color", PALETTE)


def ink(ax: Axes) -> Any:
    return ax.xaxis.label.get_color()


def short(name: str, width: int = 36) -> str:
    return units.clip(units.printable(name), width)


def unit_ticks(axis: Axis, spell: Callable[[float], str], is_binary: bool = False) -> None:
    """Ticks with their units on them. Call it once the limits are set."""
    low, high = sorted(axis.get_view_interval())
    if axis.get_scale() == "log":
        span = high / low
        if span < 3:
            axis.set_major_locator(ticker.MaxNLocator(5))
        elif is_binary:
            axis.set_major_locator(ticker.LogLocator(2 if span < 200 else 4, numticks=9))
        else:
            axis.set_major_locator(
                ticker.LogLocator(subs=(1, 2, 5) if span < 400 else (1,), numticks=12)
            )
        axis.set_minor_locator(ticker.NullLocator())
    elif is_binary:
        axis.set_major_locator(ticker.MultipleLocator(2 ** math.ceil(math.log2(max(high / 6, 1)))))
    else:
        axis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10]))
    trailing = re.compile(r"(\.\d*?)0+(?=\D|$)")
    axis.set_major_formatter(
        lambda value, _: re.sub(r"\.(?=\D|$)", "", trailing.sub(r"\1", spell(value))).replace(
            "-", "−"
        )
    )


def positions(values: Sequence[Value]) -> dict[Value, float]:
    """Where each x value goes: numbers at themselves, anything else in a row."""
    if grid.is_numeric(values):
        return {value: float(value) for value in values}
    return {value: float(i) for i, value in enumerate(values)}


def calls_for_log(numbers: Sequence[float]) -> bool:
    return bool(numbers) and min(numbers) > 0 and max(numbers) >= LOG_SPAN * min(numbers)


def size_axis(ax: Axes, values: Sequence[Value], title: str, log: bool | None) -> None:
    """Lay out x with ticks at measured values, as many as fit."""
    places = positions(values)
    ordered = sorted(places, key=places.__getitem__)
    spots = [places[value] for value in ordered]
    is_numeric = grid.is_numeric(values)
    if log is None:
        steps = {
            round((b - a) / (spots[-1] - spots[0]), 6)
            for a, b in zip(spots, spots[1:-1], strict=False)
        }
        log = calls_for_log(spots) and (len(steps) > 1 or len(spots) < 4)
    log = log and is_numeric and spots[0] > 0
    ax.set_xscale("log" if log else "linear")
    scaled = [math.log(spot) for spot in spots] if log else spots
    width = scaled[-1] - scaled[0]
    margin = (0.04 * width or 0.5) if is_numeric else 0.5
    low, high = scaled[0] - margin, scaled[-1] + margin
    ax.set_xlim((math.exp(low), math.exp(high)) if log else (low, high))
    labels = [short(units.label(value), 20) for value in ordered]
    characters = ax.get_window_extent().width / ax.figure.dpi * 11
    gap = (high - low) * (max(map(len, labels)) + 1.5) / characters
    is_slanted = not is_numeric and gap > 1
    gap = (high - low) * 3 / characters if is_slanted else gap
    chosen = [len(spots) - 1]
    for i in reversed(range(len(spots) - 1)):
        if scaled[chosen[-1]] - scaled[i] >= gap:
            chosen.append(i)
    slant: dict[str, Any] = (
        {"rotation": 30, "ha": "right", "rotation_mode": "anchor"} if is_slanted else {}
    )
    chosen.reverse()
    ax.set_xticks([spots[i] for i in chosen], [labels[i] for i in chosen], **PLAIN, **slant)
    ax.xaxis.set_minor_locator(ticker.NullLocator())
    ax.set_xlabel(short(title, 80), **PLAIN)


def legend(ax: Axes, entries: Sequence[Entry], is_one_row: bool = False) -> None:
    """A legend above the plot, where it covers nothing."""
    if not entries:
        return
    labels = [short(label, 60) for _, label in entries]
    characters = ax.get_window_extent().width / ax.figure.dpi * 14
    columns = max(1, min(len(labels), int(characters // (max(map(len, labels)) + 7))))
    if is_one_row and sum(len(label) + 5 for label in labels) <= characters * 1.25:
        columns = len(labels)
    # Placeholders first, since matplotlib drops a label that starts with an underscore.
    box = ax.legend(
        [handle for handle, _ in entries],
        ["-"] * len(entries),
        ncols=columns,
        loc="lower left",
        bbox_to_anchor=(0, 1.01),
        borderaxespad=0,
        borderpad=0.1,
        columnspacing=1.0 if is_one_row else 1.4,
        handlelength=1.2 if is_one_row else None,
        handletextpad=0.5 if is_one_row else None,
        frameon=False,
        fontsize="small",
    )
    for text, label in zip(box.get_texts(), labels, strict=True):
        text.set(text=label, color=ink(ax), **PLAIN)


def bars(ax: Axes, names: Sequence[str], ends: Sequence[float], labels: Sequence[str]) -> None:
    """Lay out horizontal bars, first on top, each with its name and a label at its end."""
    ax.set_yticks(range(len(names)), [short(name, 42) for name in names], **PLAIN)
    ax.set_ylim(max(len(names), 1) - 0.4, -0.6)
    ax.tick_params(axis="y", length=0)
    ax.yaxis.grid(False)
    low, high = min([0.0, *ends]), max([0.0, *ends])
    room = 0.03 * max(map(len, labels), default=0) + 0.04
    ax.set_xlim(low - 0.03 * (high - low) * (low < 0), high + (high - low) * room or 1.0)
    for row, (end, label) in enumerate(zip(ends, labels, strict=True)):
        style = {"va": "center", "fontsize": "small", "color": ink(ax), **PLAIN}
        ax.annotate(label, (max(end, 0), row), (4, 0), textcoords="offset points", **style)


def nothing(ax: Axes, why: str) -> None:
    ax.text(0.5, 0.5, why, transform=ax.transAxes, ha="center", color=ink(ax), **PLAIN)
    ax.set_yticks([])
