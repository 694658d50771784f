"""Detects typos on a magic's line or in its cell, and says what to type instead."""

import ast
import builtins
import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nbtime.errors import UsageError
from nbtime.notebook.parsing import sections, words
from nbtime.options import MAGICS, TABLE, Magic, Syntax, of_magic

#: What word processors and web pages make of one or two hyphens.
DASHES = "-\u2010\u2011\u2012\u2013\u2014\u2015\u2212"
_FLAG = re.compile(rf"([{DASHES}]{{1,3}})([A-Za-z][{DASHES}\w]*)(=\S*)?")
_AXIS = re.compile(r"(\w+)=(?=[^=\s])")
_SET_UP = "set-up goes in a %%{magic} cell, above a line '# optime:'"
#: Options of %timeit, %time and the timeit module, and of nbtime's functions alone.
_FOREIGN_OPTIONS = {
    "p": "only %timeit has it. Times show three digits: for more, use -o and read the result",
    "t": "only %timeit has it. nbtime always reads the wall clock, so leave it out",
    "c": "only %timeit has it. nbtime reads the wall clock, as CPU time would miss GPU work. "
    "For CPU time use %time",
    "no-raise-error": "only %time has it. Put the code in try and except, and use --once to run "
    "it as %time does",
    "s": _SET_UP,
    "setup": _SET_UP,
    "each": "in a %%{magic} cell, write that code under a line '# optime-each', and the timed "
    "code under a line '# optime:'",
}


def _spellings(magic: Magic) -> dict[str, str]:
    """Each flag by its name without dashes, and by its keyword."""
    options = of_magic(magic)
    by_keyword = {name.replace("_", "-"): option.flag for name, option in options.items()}
    return by_keyword | {option.flag.lstrip("-"): option.flag for option in options.values()}


def _closest_flag(name: str) -> str | None:
    """The flag, of either magic, that a name stands for."""
    known = _spellings("modeltree") | _spellings("optime")
    known |= {flag.lstrip("-"): flag for flag in words.HELP}
    if name in known:
        return known[name]
    if len(name) < 3:
        return None
    starts = {flag for spelling, flag in known.items() if spelling.startswith(name)}
    if len(starts) == 1:
        return starts.pop()
    close = difflib.get_close_matches(name, known, 1, 0.7)
    return known[close[0]] if close else None


def _advice(word: str, magic: Magic) -> str | None:
    """What to write for a word that is not an option as it stands; None if it is like none."""
    name, _, value = word.lstrip(DASHES).partition("=")
    name = re.sub(f"[{DASHES}_]", "-", name.lower())
    letters = re.fullmatch(r"[oqtc]*(?:p\d*)?", name)
    foreign = re.search("[ptc]", name) if letters else None
    if advice := _FOREIGN_OPTIONS.get(foreign[0] if foreign else name):
        return advice.format(magic=magic) + "."
    if name.isidentifier() and ".." in value:
        return f"an axis has no dashes: write {word.lstrip(DASHES)}."
    if not value and (joined := re.fullmatch(r"([a-z-]+?)-?(\d[\w.,]*)", name)):
        name, value = joined.groups()
    if not (flag := _closest_flag(name)):
        if words.options_in(f"-{name}", words.OPTIONS[magic]):
            return f"did you mean {f'-{name} {value}'.strip()}?"
        return f"did you mean -v {word[2:]}?" if re.fullmatch(r"-v\w+", word) else None
    if flag in words.HELP:
        return f"did you mean {flag}?"
    if flag not in words.OPTIONS[magic]:
        other = next(other for other in MAGICS if other != magic)
        instead = " Here -r sets the number of runs." if flag == "-n" else ""
        return f"{'it' if flag == word else flag} belongs to %{other}.{instead}"
    if words.SYNTAX[flag] is Syntax.NOTHING:
        return f"did you mean {flag}?"
    if re.fullmatch(r"\d+[nr]\d+", value):
        value = re.sub("([nr])", r" -\1", value)
    return f"did you mean {f'{flag} {value}'.strip()}?"


def unknown_option(word: str, magic: Magic) -> UsageError:
    advice = _advice(word, magic) or f"%{magic} --help lists the options."
    has_odd_dash = any(dash in word for dash in DASHES[1:])
    why = ", whose dash is not a hyphen" if has_odd_dash else ""
    return UsageError(f"Unknown option {word!r}{why}; {advice}")


def neither_option_nor_axis(token: str, magic: Magic, has_body: bool) -> UsageError:
    """The error for a word on a cell magic's line that cannot be parsed."""
    if token.startswith(tuple(DASHES)) and token != "--":
        return unknown_option(token, magic)
    problem = f"{token!r} is neither an option nor an axis"
    if not has_body:
        return UsageError(f"{problem}. To time code on the same line, write %{magic} with one %.")
    if token in TABLE and (flag := _spellings(magic).get(token.replace("_", "-"))):
        problem += f" (did you mean {flag}?)"
    return UsageError(
        f"{problem}. An axis has no spaces outside brackets, as in n=128..4096 or n=[1, 2]. "
        "Code goes on the lines below, with any set-up above a line '# optime:'."
    )


class _Names:
    """Distinguishes a flag from a negated variable, by whether the code could run as written."""

    def __init__(self, tree: ast.Module, variables: Mapping[str, Any]) -> None:
        nodes = list(ast.walk(tree))
        names = [node for node in nodes if isinstance(node, ast.Name)]
        self._variables = variables
        self._read = {(n.lineno, n.id) for n in names if isinstance(n.ctx, ast.Load)}
        callees = (node.func for node in nodes if isinstance(node, ast.Call))
        self._called = {callee.id for callee in callees if isinstance(callee, ast.Name)}
        self._bound = {n.id for n in names if not isinstance(n.ctx, ast.Load)}
        self._bound |= {node.arg for node in nodes if isinstance(node, ast.arg)}
        self._bound |= {n.asname or n.name for n in nodes if isinstance(n, ast.alias)}
        self._bound |= {n for node in nodes if isinstance(node, ast.Global) for n in node.names}
        self._bound |= {node.name or "" for node in nodes if isinstance(node, ast.MatchAs)}

    def cannot_be_code(self, word: str, line: int, is_negated: bool) -> bool:
        name = re.split(r"\W", word.lstrip("-"))[0]
        if (line, name) not in self._read or self._bound & {name, "*"}:
            return False
        if name in self._called:
            return name not in self._variables and not hasattr(builtins, name)
        if name not in self._variables:
            return True
        return is_negated and not words.can_be_negated(self._variables[name])


def _flag_like(text: str) -> Iterator[tuple[int, str]]:
    """The words that look like flags, with their positions among all words."""
    for position, word in enumerate(words.of_code(text)):
        if _FLAG.fullmatch(word):
            yield position, word


def _is_option(word: str, magic: Magic) -> bool:
    return bool(words.options_in(word, words.OPTIONS[magic])) or word in words.HELP


def check_flags(
    code: str,
    parsed: ast.Module | sections.BadSyntax,
    magic: Magic,
    is_cell: bool,
    variables: Mapping[str, Any],
) -> None:
    """Refuse code that cannot run because a flag has got into it."""
    names = _Names(parsed, variables) if isinstance(parsed, ast.Module) else None
    where = f"on the first line, after %%{magic}" if is_cell else "before the code"
    for number, text in enumerate(code.split("\n"), 1):
        if isinstance(parsed, sections.BadSyntax) and number != parsed.line:
            continue
        for position, word in _flag_like(text):
            is_negated = word.startswith("--") or (position == 0 and not is_cell)
            if names and not names.cannot_be_code(word, number, is_negated):
                continue
            is_variable = words.can_be_negated(variables.get(word.lstrip("-")))
            is_like_an_option = _advice(word, magic) is not None
            if position == 0 and not is_cell:
                if is_like_an_option or not is_variable:
                    raise unknown_option(word, magic)
            elif _is_option(word, magic):
                raise UsageError(f"{word} is an option, and options go {where}.")
            elif is_like_an_option and not _may_be_a_subtraction(word, position):
                raise UsageError(f"{unknown_option(word, magic)} Options go {where}.")


def _may_be_a_subtraction(word: str, position: int) -> bool:
    """`a -t` is more likely about a variable than about a flag, but `a -memory` is not."""
    is_whole_name = any(f"-{word}" in flags for flags in words.OPTIONS.values())
    return position > 0 and word[0] == "-" and word[1:].isalpha() and not is_whole_name


def check_axes(code: str, bad: sections.BadSyntax, magic: Magic, is_cell: bool) -> None:
    """Refuse code that does not parse because an axis has got into it."""
    tokens = words.of_code("".join(code.split("\n")[bad.line - 1 : bad.line]))
    axes = [token for token in tokens if _AXIS.match(token)]
    has_range = any(".." in token for token in axes)
    leads_more = len(tokens) > 1 and _AXIS.match(tokens[0]) and re.match(r"\w|--?\w", tokens[1])
    if axes and (has_range or (leads_more and not is_cell)):
        raise _axis_needs_a_cell(axes[0], magic, is_cell)


def _axis_needs_a_cell(axis: str, magic: Magic, is_cell: bool) -> UsageError:
    if is_cell:
        return UsageError(f"An axis such as {axis} goes on the first line, after %%{magic}.")
    return UsageError(
        f"An axis such as {axis} needs a whole cell: start the cell with %%{magic}, with two % "
        "signs, and put the code on the lines below."
    )


def check_line_above_a_body(
    code: str, below: Sequence[str], magic: Magic, variables: Mapping[str, Any]
) -> None:
    """Refuse a line magic that heads a cell which can only have been meant as its body."""
    body = "\n".join(below)
    tokens = words.of_code(code)
    if body.strip() and not tokens:
        raise UsageError(
            f"There is no code to time on this line. To time the lines below, start the cell with "
            f"%%{magic}, with two % signs."
        )
    if len(tokens) == 1 and (axis := _AXIS.match(tokens[0])):
        first_use = re.search(rf"(?<![\w.]){axis[1]}\b(\s*=(?!=))?", body)
        is_read_unset = first_use and not first_use[1] and axis[1] not in variables
        is_list = tokens[0][axis.end() :].startswith(("[", "{", "range("))
        if is_list and (is_read_unset or any(map(sections.is_marker, below))):
            raise _axis_needs_a_cell(tokens[0], magic, is_cell=False)
