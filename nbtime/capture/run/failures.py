"""Telling whether two points of a sweep failed for the same reason."""

import re

_NUMBER = r"(?:0x[0-9a-f]{6,}|-?\d+(?:\.\d+)?(?:e[-+]?\d+)?(?: ?(?:[kKMGT]i?B|bytes?)\b)?)"
#: A number, an amount of memory or a shape; not the digits in a name such as `float16`.
_FIGURES = re.compile(rf"(?<!\w){_NUMBER}(?:(?:x|×|, ?){_NUMBER})*,?")


def cause(error: BaseException) -> str:
    """The error's type and first line, without the figures that change from size to size."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {_FIGURES.sub('#', first_line)}"
