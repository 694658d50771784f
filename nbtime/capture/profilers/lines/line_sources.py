"""Tells the user's own code from libraries, and finds its source text."""

import dis
import linecache
import types
from collections.abc import Sequence

from nbtime.capture.core import objects
from nbtime.capture.profilers import stacks
from nbtime.results.lines import Listing

TOP_LEVEL = "<module>"
#: Code that was typed at a prompt. Other names in angle brackets are of generated code.
_PROMPTS = ("<stdin", "<python-input", "<ipython-input", "<doctest")


def is_users(frame: types.FrameType) -> bool:
    """Whether the frame's file is one that the user wrote."""
    path = frame.f_code.co_filename
    if objects.is_library_file(path):
        return False
    if path.startswith("<"):
        return path.startswith(_PROMPTS) or _cell_label(path) is not None
    # The compiler writes its code to files, and loads them as modules of torch.
    if str(frame.f_globals.get("__name__")).startswith("torch."):
        return False
    linecache.checkcache(path)
    return bool(linecache.getlines(path, frame.f_globals))


def _cell_label(path: str) -> str | None:
    return stacks.cell_label(path) if stacks.cell_label else None


def file_name(path: str) -> str:
    return _cell_label(path) or path


def text(path: str, number: int) -> str:
    return linecache.getline(path, number).rstrip()


def is_anonymous(code: types.CodeType) -> bool:
    """Whether the code is an expression within other code, such as a lambda or a comprehension."""
    return code.co_name.startswith("<") and code.co_name != TOP_LEVEL


def span(code: types.CodeType) -> range:
    """The line numbers that the code covers."""
    last = max((number for _, _, number in code.co_lines() if number), default=0)
    first = _first_statement(code) if code.co_name == TOP_LEVEL else code.co_firstlineno
    return range(first, max(last, first) + 1)


def _first_statement(code: types.CodeType) -> int:
    """The real first line of a cell's section, whose code object claims the cell's first line."""
    entries = {step.offset for step in dis.get_instructions(code) if step.opname == "RESUME"}
    lines = (
        n for start, end, n in code.co_lines() if n and not (start in entries and end == start + 2)
    )
    return min(lines, default=code.co_firstlineno)


def home(code: types.CodeType, others: Sequence[types.CodeType]) -> types.CodeType:
    """The function that the code's lines are listed in: for an expression, the enclosing one."""
    if not is_anonymous(code):
        return code
    around = (
        other
        for other in others
        if other.co_filename == code.co_filename
        and not is_anonymous(other)
        and code.co_firstlineno in span(other)
    )
    return max(around, key=lambda other: other.co_firstlineno, default=code)


def listing(code: types.CodeType) -> Listing:
    name = getattr(code, "co_qualname", code.co_name)  # Python 3.10 does not keep the class.
    return Listing(
        name="" if code.co_name == TOP_LEVEL else name.rpartition("<locals>.")[2],
        first_line=span(code).start,
        code=tuple(text(code.co_filename, number) for number in span(code)),
    )
