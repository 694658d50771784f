"""The line of a magic: options, and then axes or code."""

import difflib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from IPython.utils.text import DollarFormatter

from nbtime.errors import UsageError, one_line
from nbtime.options import MAGICS, TABLE, Magic, Option, Syntax, is_name, of_magic

OPTIONS = {magic: frozenset(o.flag for o in of_magic(magic).values()) for magic in MAGICS}
_SYNTAX = {option.flag: option.syntax for option in TABLE.values()}
_CLUSTER = re.compile(r"-([oq]*)(?:([nr])([0-9]+)|([nrv]))?")


@dataclass
class Line:
    flags: set[str] = field(default_factory=set)
    #: Each option's values, in the order given.
    values: dict[str, list[str]] = field(default_factory=dict)
    #: In the cell form, names and the text after their equals sign.
    axes: list[tuple[str, str]] = field(default_factory=list)
    #: In the line form, all that follows the options, untouched.
    code: str = ""

    def keywords(self) -> dict[str, Any]:
        """The options that were given, by name. An expression stays text."""
        given = self.flags | self.values.keys()
        return {name: self._read(o) for name, o in TABLE.items() if o.flag in given}

    def _read(self, option: Option) -> Any:
        texts = self.values.get(option.flag, [])
        match option.syntax:
            case Syntax.NOTHING:
                return True
            case Syntax.NUMBER:
                return _number(option.flag, texts[-1])
            case Syntax.NUMBERS:
                return [_number(option.flag, part) for part in texts[-1].strip("[]()").split(",")]
            case Syntax.REPEATED:
                return texts
            case Syntax.TEXT | Syntax.EXPRESSION:
                return texts[-1]


def _number(option: str, text: str) -> int | float:
    try:
        value = float(text)
    except ValueError:
        raise UsageError(f"{option} needs a number, not {text!r}.") from None
    return int(value) if value.is_integer() else value


def outside_brackets(text: str) -> Iterator[int]:
    """The positions of the characters that are in no bracket or quotes."""
    depth, quote, escaped = 0, "", False
    for position, character in enumerate(text):
        if quote:
            quote = "" if character == quote and not escaped else quote
            escaped = character == "\\" and not escaped
        elif character in "'\"":
            quote = character
        elif character in "([{":
            depth += 1
        elif character in ")]}":
            depth = max(depth - 1, 0)
        elif not depth:
            yield position
    if quote or depth:
        raise UsageError(f"A {'quote' if quote else 'bracket'} is not closed in {text.strip()!r}.")


def _take(text: str) -> tuple[str, str]:
    """The first token and the rest."""
    end = next((i for i in outside_brackets(text) if text[i].isspace()), len(text))
    return text[:end], text[end:].lstrip()


def _spelled_out(word: str, known: frozenset[str]) -> list[tuple[str, str | None]]:
    """The options in one word, each with a value attached to it. Empty if it is not options."""
    name, equals, value = word.partition("=")
    if name in known and name.startswith("--"):
        return [(name, value if equals else None)]
    if not (cluster := _CLUSTER.fullmatch(word)):
        return []
    found: list[tuple[str, str | None]] = [(f"-{letter}", None) for letter in cluster[1]]
    found += [(f"-{cluster[2] or cluster[4]}", cluster[3])] if cluster[2] or cluster[4] else []
    return found if all(option in known for option, _ in found) else []


def _value(option: str, text: str, variables: Mapping[str, Any]) -> str:
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        text = text[1:-1]
    if _SYNTAX[option] is Syntax.EXPRESSION or not re.search(r"[${]", text):
        return text
    try:
        return str(DollarFormatter().vformat(text, [], dict(variables)))
    except Exception as error:
        raise UsageError(f"Cannot expand {text!r} for {option}: {one_line(error)}") from None


def unknown_option(word: str, magic: Magic) -> UsageError:
    name = word.partition("=")[0]
    other = next(
        (other for other, known in OPTIONS.items() if name in known - OPTIONS[magic]), None
    )
    close = difflib.get_close_matches(name, sorted(OPTIONS[magic]), 1, 0.7)
    hint = f"it belongs to %{other}" if other else f"did you mean {close[0]}?" if close else ""
    hint = hint or f"%%{magic}? lists them all"
    return UsageError(f"Unknown option {name!r}; {hint}" + ("" if hint.endswith("?") else "."))


def parse(text: str, magic: Magic, is_cell: bool, variables: Mapping[str, Any]) -> Line:
    line, rest = Line(), text.strip()
    while rest:
        word = rest.split(None, 1)[0]
        if not is_cell and (word == "--" or not _spelled_out(word, OPTIONS[magic])):
            line.code = rest[2:].lstrip() if word == "--" else rest
            break
        if word.startswith("#"):
            break
        token, rest = _take(rest)
        options = _spelled_out(token, OPTIONS[magic])
        if not options:
            line.axes.append(_axis(token, magic))
        for option, value in options:
            if _SYNTAX[option] is Syntax.NOTHING:
                if value is not None:
                    raise UsageError(f"{option} takes no value.")
                line.flags.add(option)
                continue
            if value is None:
                value, rest = _take(rest)
            if not value or _spelled_out(value, OPTIONS[magic]):
                raise UsageError(f"{option} needs a value.")
            line.values.setdefault(option, []).append(_value(option, value, variables))
    return line


def _axis(token: str, magic: Magic) -> tuple[str, str]:
    if token.startswith("-"):
        raise unknown_option(token, magic)
    name, _, values = token.partition("=")
    if not (is_name(name) and values):
        raise UsageError(
            f"{token!r} is neither an option nor an axis such as n=128..4096 (without spaces). "
            "Code goes on the lines below."
        )
    return name, values
