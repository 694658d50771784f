"""Splits a magic's line into words, and recognizes the options among them."""

import contextlib
import re
from collections.abc import Iterator

from nbtime.errors import UsageError
from nbtime.options import MAGICS, TABLE, of_magic

OPTIONS = {magic: frozenset(o.flag for o in of_magic(magic).values()) for magic in MAGICS}
SYNTAX = {option.flag: option.syntax for option in TABLE.values()}
HELP = ("-h", "--help")
_CLUSTER = re.compile(r"-([oq]*)(?:([nr])([0-9]+)|([nrv]))?")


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


def take(text: str) -> tuple[str, str]:
    """The first token and the rest."""
    end = next((i for i in outside_brackets(text) if text[i].isspace()), len(text))
    return text[:end], text[end:].lstrip()


def options_in(word: str, known: frozenset[str]) -> list[tuple[str, str | None]]:
    """The options in one word, each with a value attached to it. Empty if it is not options."""
    name, equals, value = word.partition("=")
    if name in known and name.startswith("--"):
        return [(name, value if equals else None)]
    if not (cluster := _CLUSTER.fullmatch(word)):
        return []
    found: list[tuple[str, str | None]] = [(f"-{letter}", None) for letter in cluster[1]]
    found += [(f"-{cluster[2] or cluster[4]}", cluster[3])] if cluster[2] or cluster[4] else []
    return found if all(option in known for option, _ in found) else []


def of_code(text: str) -> list[str]:
    """The words of a line of code, up to its comment or a bracket that is not closed."""
    found, start = [], 0
    with contextlib.suppress(UsageError):
        for position in outside_brackets(f"{text} "):
            character = text[position : position + 1]
            if character == "#" or not character.strip():
                found.append(text[start:position])
                start = position + 1
            if character == "#":
                break
    return list(filter(None, found))


def can_be_negated(value: object) -> bool:
    return hasattr(type(value), "__neg__")
