"""Completes the magics' flags at the Tab key."""

import re
from typing import Any

from IPython.core import completer

from nbtime.errors import UsageError
from nbtime.notebook.parsing import words
from nbtime.options import MAGICS, Magic, Syntax

_UP_TO_A_FLAG = re.compile(
    rf"(?:[^#%'\"]*=(?=\s*%))?\s*(%{{0,2}})({'|'.join(MAGICS)})(\s.*\s|\s)(-|--[a-z-]*)"
)


def _takes_a_flag_after(text: str, magic: Magic, is_cell: bool) -> bool:
    """Whether a flag can follow this much of the line. None of it is evaluated."""
    rest = text.strip()
    while rest:
        word, rest = words.take(rest)
        options = words.options_in(word, words.OPTIONS[magic])
        if word.startswith("#") or not (options or is_cell):
            return False
        for flag, value in options:
            if value is None and words.SYNTAX[flag] is not Syntax.NOTHING:
                if not rest:
                    return False
                rest = words.take(rest)[1]
    return True


def _flags(line: str) -> list[str]:
    """The flags that complete a line, given up to the cursor. Empty where code or a value goes."""
    if not (found := _UP_TO_A_FLAG.fullmatch(line)):
        return []
    percents, name, before, start = found.groups()
    magic = next(magic for magic in MAGICS if magic == name)
    try:
        if not _takes_a_flag_after(before, magic, is_cell=percents == "%%"):
            return []
    except UsageError:  # The cursor is inside brackets or quotes.
        return []
    return sorted(flag for flag in {*words.OPTIONS[magic], "--help"} if flag.startswith(start))


class _Matcher:
    """One of IPython's matchers. When it has matches, IPython offers no others."""

    matcher_api_version = 2
    matcher_priority = 100

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self.__qualname__ = "nbtime.flags"  # IPython names a matcher by this.

    def __call__(self, context: object) -> Any:
        flags = _flags(self._shell.Completer.text_until_cursor)
        if isinstance(context, str):  # before IPython 8.6
            return flags
        completions = [completer.SimpleCompletion(flag, type="param") for flag in flags]
        return {"completions": completions, "suppress": bool(flags)}


def attach(shell: Any) -> None:
    detach(shell)
    shell.Completer.magic_arg_matchers.append(_Matcher(shell))


def detach(shell: Any) -> None:
    matchers = shell.Completer.magic_arg_matchers
    matchers[:] = [matcher for matcher in matchers if not isinstance(matcher, _Matcher)]
