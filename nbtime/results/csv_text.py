"""How text stays text in a CSV file: an apostrophe goes before what a reader would change."""

import re

_MONTH = (
    "(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?"
    "|oct(ober)?|nov(ember)?|dec(ember)?)"
)
#: What a spreadsheet would run, or show as something else, and what pandas takes for no value.
_CHANGED = re.compile(
    "|".join([
        r" *[-=+@\t\r].*",
        r"\s.*|.*\s",
        r"0\d+(\.\d*)?|\d*\.(\d*0)?|\.\d+|[\d.]{16,}|\d[\d.]*e[-+]?\d+|\([\d.]+\)",
        r"\d+([-/:]\d+)+([ t][\d:.]+)?|\d+(:\d+)* ?[ap]m|\d+ \d+/\d+",
        rf"{_MONTH}[-/ ]?\d+|\d+[-/ ]?{_MONTH}([-/ ]\d+)?",
        r"true|false|none|null|nan|na|n/a|<na>|#n/a( n/a)?|#na|1\.#(ind|qnan)",
    ]),
    re.IGNORECASE | re.DOTALL,
)  # fmt: skip
#: What would come back as a number, or as nothing.
_NUMERIC = re.compile(r"\d+([.,'’_\s]\d+)*(e[-+]?\d+)?|inf|infinity|", re.IGNORECASE)


def _needs_escape(text: str) -> bool:
    bare = text.lstrip("'")
    return bool(_CHANGED.fullmatch(bare) or _NUMERIC.fullmatch(bare))


def escaped(text: str, is_label: bool) -> str:
    """Only a label is kept from becoming a number that looks the same."""
    if is_label or text.startswith("'"):
        return f"'{text}" if _needs_escape(text) else text
    return f"'{text}" if text and _CHANGED.fullmatch(text) else text


def is_escaped(text: str) -> bool:
    return text.startswith("'") and _needs_escape(text)


def time_column(name: str, unit: str) -> str:
    """What a column of seconds is called in another unit, as `median_us` is."""
    bare = name.rstrip("_")
    return f"{bare.removesuffix('_s')}_{unit.replace('µ', 'u')}{name[len(bare) :]}"
