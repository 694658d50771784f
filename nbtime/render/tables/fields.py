"""The columns that a table can have: their names for people, and what they hold."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass

from nbtime.errors import UsageError
from nbtime.render.tables.quantities import Quantity


@dataclass(frozen=True)
class Field:
    #: Its name in the records, and its name for people.
    key: str
    name: str
    quantity: Quantity


#: A key that is not here holds a time if it ends in `_s`, bytes if in `_bytes`, or else words.
_KNOWN: dict[str, tuple[str, Quantity]] = {
    "iqr_s": ("spread", "time"),
    "device_s": ("on device", "time"),
    "kernel_s": ("kernels", "time"),
    "wait_s": ("waiting", "time"),
    "start_s": ("start", "instant"),
    "timestamp": ("timestamp", "instant"),
    "self_change_s": ("self change", "change"),
    "total_peak_bytes": ("peak memory", "bytes"),
    "peak_bytes": ("increase", "bytes"),
    "alive_bytes": ("still alive", "bytes"),
    "nbytes": ("size", "bytes"),
    "bytes": ("bytes", "bytes"),
    "items_per_s": ("items/s", "items/s"),
    "flops_per_s": ("FLOP/s", "FLOP/s"),
    "bytes_per_s": ("bytes/s", "B/s"),
    "flops": ("FLOPs", "FLOPs"),
    "parameters": ("params", "parameters"),
    "trainable_parameters": ("trainable", "parameters"),
    "frozen_parameters": ("frozen", "parameters"),
    "runs": ("samples", "number"),
    "share": ("share", "share"),
    "efficiency": ("of ceiling", "share"),
    "exponent": ("exponent", "exponent"),
    "op": ("operator", "words"),
    **{key: (key.replace("_", " "), "ratio") for key in ("ratio", "ratio_low", "ratio_high")},
    **{key: (key, "number") for key in ("calls", "tensors", "numel", "references")},
    **{key: (key, "label") for key in ("line", "id")},
}
#: What a notebook calls some columns.
_ON_SCREEN = {
    "spread (IQR)": "spread",
    "IQR": "spread",
    "1st call": "first call",
    "later": "later call",
    "self time": "self",
    "rate": "FLOP/s",
    "problem": "error",
}


def field_of(key: str) -> Field:
    """A key may end in underscores, which keep it apart from an axis."""
    bare = key.rstrip("_")
    if bare in _KNOWN:
        return Field(key, *_KNOWN[bare])
    stem, _, ending = bare.rpartition("_")
    if ending in ("s", "bytes") and stem:
        return Field(key, stem.replace("_", " "), "time" if ending == "s" else "bytes")
    return Field(key, bare.replace("_", " "), "words")


def find(fields: Sequence[Field], name: str) -> Field | None:
    by_name = {field.name: field for field in reversed(fields)}
    by_key = {field.key: field for field in fields}
    return by_key.get(name) or by_name.get(name) or by_name.get(_ON_SCREEN.get(name, ""))


def refusal(fields: Sequence[Field], name: str) -> UsageError:
    spellings = {one.lower(): one for field in fields for one in (field.key, field.name)}
    close = difflib.get_close_matches(name.lower(), spellings, 1)
    hint = f" Did you mean {spellings[close[0]]!r}?" if close else ""
    choices = dict.fromkeys(f.key if f.key == f.name else f"{f.name} ({f.key})" for f in fields)
    return UsageError(f"There is no column {name!r}.{hint} The columns are {', '.join(choices)}.")
