"""Warns of markers that probably do not say what was meant. The cell still runs as written."""

import ast
import os
import re
from collections.abc import Iterator

from nbtime import units
from nbtime.notebook.parsing.sections import Sections, Statements, comments, is_marker
from nbtime.notes import Code, Note
from nbtime.options import MAGICS

_OUR_NAMES = (*MAGICS, "nbtime")
_LIKE_A_MARKER = re.compile(
    r"#[#%\s]*(?P<word>[a-z]+(?:[-_]time|[-_]tree)?)"
    r"(?:(?P<each>[-_\s]+each\s*:?)|(?P<mark>\s*[:;=\u2013\u2014\uff1a]|\s+-+>?\s)?(?P<name>.*))",
    re.IGNORECASE,
)
_OWN_SCOPES = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp, ast.Lambda)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def _is_one_slip_from(word: str, name: str) -> bool:
    """Whether a letter is added, missing, swapped or wrong. A wrong first one makes "uptime"."""
    same = len(os.path.commonprefix([word, name]))
    typed, meant = word[same:], name[same:]
    is_swap = typed[:2] == meant[1::-1] and typed[2:] == meant[2:]
    is_wrong = same > 0 and typed[1:] == meant[1:]
    return typed[1:] == meant or typed == meant[1:] or is_swap or is_wrong


def _meant_marker(comment: str, code_words: set[str]) -> str | None:
    """The marker that a comment was probably meant to be."""
    if is_marker(comment) or not (found := _LIKE_A_MARKER.fullmatch(comment)):
        return None
    word, name = re.sub("[-_]", "", found["word"].lower()), found["name"] or ""
    has_its_form = found["each"] or found["mark"]
    if word in _OUR_NAMES:
        is_meant = has_its_form or re.fullmatch(r"(\s+\w+)?", name)
    else:  # `# optim: Adam` is about the code, if the code has an `optim`.
        is_typo = any(_is_one_slip_from(word, ours) for ours in _OUR_NAMES)
        is_meant = has_its_form and is_typo and word not in code_words
    if not is_meant:
        return None
    return "# optime-each" if found["each"] else f"# optime: {name.strip()}".strip()


def _plain_comments(sections: Sections) -> Iterator[Note]:
    nodes = (node for statement in sections.statements for node in ast.walk(statement))
    code_words = {getattr(node, "id", None) or getattr(node, "attr", "") for node in nodes}
    for token in comments(sections.text):
        if not token.start[1] and (marker := _meant_marker(token.string.strip(), code_words)):
            yield Note(
                Code.NOT_A_MARKER,
                f"Line {token.start[0]} is an ordinary comment, so it does not separate the code "
                f"above it from the code below. To do that, write {marker!r}.",
            )


def _names(node: ast.AST) -> Iterator[ast.Name]:
    """The names in a node, without those in inner scopes."""
    if isinstance(node, ast.Name):
        yield node
    elif not isinstance(node, _OWN_SCOPES + _DEFINITIONS):
        for child in ast.iter_child_nodes(node):
            yield from _names(child)


def _defined_and_free(statements: Statements) -> tuple[set[str], set[str]]:
    """The names that the code assigns before any use, and those that it uses and never assigns."""
    made, used, assigned = set[str](), set[str](), set[str]()
    for statement in statements:
        for name in _names(statement):
            (used if isinstance(name.ctx, ast.Load) else assigned).add(name.id)
        if isinstance(statement, ast.Assign | ast.AnnAssign):
            made |= assigned - used
    return made, used - assigned


def _unshared_names(sections: Sections) -> Iterator[Note]:
    shared = {name.id for s in sections.setup + sections.each for name in _names(s)}
    variants = {name: _defined_and_free(code) for name, code in sections.variants.items()}
    for maker, (made, _) in variants.items():
        for taker, (_, taken) in variants.items():
            if names := sorted((made & taken) - shared):
                yield Note(
                    Code.NOT_SHARED,
                    f"{taker!r} does not see the {units.listing(names)} that {maker!r} assigns: "
                    "each is timed on its own. Put code that they share above the first "
                    "'# optime:' line.",
                )


def of(sections: Sections) -> list[Note]:
    """The first warning of each kind."""
    firsts = (next(kind(sections), None) for kind in (_plain_comments, _unshared_names))
    return [note for note in firsts if note]
