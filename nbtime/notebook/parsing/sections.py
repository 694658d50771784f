"""Splits a cell at its markers into set-up, an each-section and variants."""

import ast
import inspect
import io
import itertools
import re
import tokenize
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from nbtime.errors import UsageError, without_warnings

_VARIANT = re.compile(r"#\s*optime\s*:(.*)", re.IGNORECASE)
_EACH = re.compile(r"#\s*optime\s*-\s*each\s*:?\s*", re.IGNORECASE)
_NEAR_MISS = re.compile(
    r"#[#%\s]*op[-_]?time(\s*:.*|[-_\s]*each\b.*|[-_]\w+.*|\s+\S+\s*|\s*)", re.IGNORECASE
)
Statements = list[ast.stmt]


class BadSyntax(UsageError):
    """Code that does not parse."""

    def __init__(self, message: str, line: int) -> None:
        super().__init__(message)
        self.line = line


@dataclass
class Sections:
    #: The Python text that the statements' line numbers refer to.
    text: str
    setup: Statements = field(default_factory=list)
    each: Statements = field(default_factory=list)
    variants: dict[str, Statements] = field(default_factory=dict)

    @property
    def statements(self) -> Statements:
        return [s for part in (self.setup, self.each, *self.variants.values()) for s in part]

    @property
    def has_value(self) -> bool:
        """Whether there is one variant, and it ends in an expression with no `;` to hide it."""
        first, *others = self.variants.values()
        if others or not isinstance(last := first[-1], ast.Expr):
            return False
        line = _at(self.text.split("\n"), (last.end_lineno or 0) - 1)
        return not line.encode()[last.end_col_offset :].lstrip().startswith(b";")

    def transformed(self, transform: Callable[[ast.Module], ast.Module]) -> "Sections":
        """With each section put through the shell's AST transformers, as a cell of its own."""

        def through(statements: Statements) -> Statements:
            if not statements:
                return []
            nothing = ast.copy_location(ast.Pass(), statements[0])
            return transform(ast.Module(statements, [])).body or [nothing]

        setup, each = through(self.setup), through(self.each)
        variants = {name: through(statements) for name, statements in self.variants.items()}
        return Sections(self.text, setup, each, variants)


def is_marker(line: str) -> bool:
    return bool(_VARIANT.fullmatch(line.strip()) or _EACH.fullmatch(line.strip()))


@without_warnings  # Compiling the sections warns later, with the cell's name.
def _parse(text: str) -> ast.Module:
    tree = ast.parse(text)
    code = compile(tree, "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    if code.co_flags & inspect.CO_COROUTINE:
        raise UsageError(
            "Code with await cannot be timed. Time the ordinary code that it waits for."
        )
    return tree


def _translated(text: str, translate: Callable[[str], str]) -> str:
    """Translate IPython's syntax to Python, keeping the line numbers.

    IPython itself drops blank lines at the top, and joins the continued lines of a magic.
    """
    typed = text.split("\n")
    lines = [""] * len(list(itertools.takewhile(lambda line: not line.strip(), typed)))
    for line in translate("\n".join(typed[len(lines) :])).split("\n"):
        was_magic = "get_ipython()" in line and "get_ipython()" not in _at(typed, len(lines))
        lines.append(line)
        while was_magic and _at(typed, len(lines) - 1).endswith("\\"):
            lines.append("")
    return "\n".join(lines)


def _at(lines: list[str], position: int) -> str:
    return lines[position] if 0 <= position < len(lines) else ""


def _python(text: str, translate: Callable[[str], str]) -> tuple[str, ast.Module]:
    """The text as plain Python, translated from IPython's syntax only if it has to be."""
    try:
        try:
            return text, _parse(text)
        except SyntaxError:
            text = _translated(text, translate)
            return text, _parse(text)
    except SyntaxError as error:
        number = error.lineno or 0
        line = _at(text.split("\n"), number - 1).strip()
        raise BadSyntax(
            f"{type(error).__name__} on line {number} ({error.msg}): {line!r}", number
        ) from None
    except UsageError:
        raise
    except (ValueError, RecursionError, MemoryError, tokenize.TokenError) as error:
        raise UsageError(f"This code cannot be compiled: {error}") from None


def comments(text: str) -> Iterator[tokenize.TokenInfo]:
    tokens = tokenize.generate_tokens(io.StringIO(text).readline)
    return (token for token in tokens if token.type == tokenize.COMMENT)


def _markers(text: str, body: Statements) -> Iterator[tuple[int, str | None]]:
    """Each marker's line and its variant's name; None stands for the each-section."""
    spans = [
        (min(n.lineno for n in [s, *getattr(s, "decorator_list", [])]), s.end_lineno or s.lineno)
        for s in body
    ]
    for token in comments(text):
        (number, column), comment = token.start, token.string.strip()
        variant = _VARIANT.fullmatch(comment)
        if variant or _EACH.fullmatch(comment):
            if column or any(first <= number <= last for first, last in spans):
                raise UsageError(
                    f"The marker on line {number} must stand on its own line, unindented, "
                    "between top-level statements of a cell that starts with %%optime or "
                    "%%modeltree."
                )
            yield number, variant[1].strip() if variant else None
        elif _NEAR_MISS.fullmatch(comment):
            raise UsageError(
                f"Line {number} looks like a marker: write '# optime: NAME' or '# optime-each', "
                f"not {comment!r}."
            )


def split(cell: str, translate: Callable[[str], str] = str) -> Sections:
    text, tree = _python(re.sub(r"\r\n?", "\n", cell), translate)
    try:
        markers = list(_markers(text, tree.body))
    except (tokenize.TokenError, SyntaxError) as error:
        raise UsageError(f"This code cannot be read: {error}") from None
    if not markers:
        if not tree.body:
            raise UsageError("There is no code to time.")
        return Sections(text, variants={"main": tree.body})
    sections = Sections(text, setup=[s for s in tree.body if s.lineno < markers[0][0]])
    ends = [number for number, _ in markers[1:]] + [text.count("\n") + 2]
    for position, ((start, name), end) in enumerate(zip(markers, ends, strict=True)):
        statements = [s for s in tree.body if start < s.lineno < end]
        if name is None:
            if position:
                raise UsageError(
                    f"Line {start}: a cell can have one '# optime-each', and it goes above the "
                    "first '# optime:'."
                )
            sections.each = statements
            continue
        name = name or f"variant {len(sections.variants) + 1}"
        if name in sections.variants:
            raise UsageError(f"Line {start}: there is already a variant named {name!r}.")
        if not statements:
            raise UsageError(f"Line {start}: the variant {name!r} has no code.")
        sections.variants[name] = statements
    if not sections.variants:
        raise UsageError(
            "'# optime-each' has nothing to time: add '# optime:' above the timed code."
        )
    return sections
