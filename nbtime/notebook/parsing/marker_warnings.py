"""Warns of markers that probably do not say what was meant. The cell still runs as written."""

import ast
import difflib
import re
from collections.abc import Iterator

from nbtime import units
from nbtime.notebook.parsing.sections import Sections, Statements, comments
from nbtime.notes import Code, Note

_LIKE_A_MARKER = re.compile(r"#\s*(\w+)(\s*:.*|\s*-\s*each\s*:?)")
_OWN_SCOPES = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp, ast.Lambda)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def _is_meant_as_optime(word: str) -> bool:
    """Whether it is the other magic's name, or a typo. A real word such as "optim" is neither."""
    is_typo = word[0] == "o" and difflib.get_close_matches(word, ["optime"], cutoff=0.83)
    return word == "modeltree" or bool(is_typo and not word.startswith("optim"))


def _plain_comments(sections: Sections) -> Iterator[Note]:
    for token in comments(sections.text):
        found = _LIKE_A_MARKER.fullmatch(token.string.strip())
        if found and not token.start[1] and _is_meant_as_optime(found[1].lower()):
            yield Note(
                Code.NOT_A_MARKER,
                f"Line {token.start[0]} is only a comment, and divides nothing. For a marker, in "
                f"either magic, write {'# optime' + found[2].lstrip()!r}.",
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
                    "each is a variant, and is timed on its own. Code for all of them goes above "
                    "the first marker, or under '# optime-each'.",
                )


def of(sections: Sections) -> list[Note]:
    """The first warning of each kind."""
    firsts = (next(kind(sections), None) for kind in (_plain_comments, _unshared_names))
    return [note for note in firsts if note]
