"""Where a magic stands in its cell, so that tracebacks list the lines that the editor shows."""

import linecache
import re
import sys
import types
from dataclasses import dataclass, field
from typing import Any

from nbtime.notebook import host


@dataclass(frozen=True)
class SourcePosition:
    #: The cell's number.
    cell: int
    #: The cell's lines before the magic's, and for a line magic those after it.
    above: list[str] = field(default_factory=list)
    below: list[str] = field(default_factory=list)
    indent: str = ""

    @property
    def heads_the_cell(self) -> bool:
        return all(line.lstrip()[:1] in ("", "#") for line in self.above)

    def listing(self, code: str, header: list[str]) -> str:
        """The cell with `code`, which has blank lines in place of all above it and its header."""
        top = [*self.above, *header]
        own = code.removesuffix("\n").split("\n")[len(top) :]
        lines = [*top, *(self.indent + line for line in own), *self.below]
        # The highlighter drops blank lines at the top, and would shift all others under the arrow.
        lines[0] = lines[0] if lines[0].strip() else "#"
        return "\n".join(lines) + "\n"


def _lines(text: str) -> list[str]:
    return re.split(r"\r\n?|\n", text)


def _cell_as_typed(shell: Any, number: int) -> list[str]:
    return _lines(shell.history_manager.input_hist_raw[number]) if shell.history_manager else []


def _lines_with_magic(lines: list[str], start: str, line: str) -> list[int]:
    """The positions of the lines with this magic, as far as their text tells."""
    found = ((i, re.match(rf"{start}(?![\w?])(.*?)\\?$", text)) for i, text in enumerate(lines))
    return [i for i, match in found if match and line.strip().startswith(match[1].strip())]


def of_cell_magic(shell: Any, magic: str, line: str) -> SourcePosition:
    number = host.cell_number(shell)
    lines = _cell_as_typed(shell, number)
    return SourcePosition(
        number, lines[: next(iter(_lines_with_magic(lines, rf"\s*%%{magic}", line)), 0)]
    )


def of_line_magic(shell: Any, magic: str, line: str) -> SourcePosition:
    """Locate a line magic. Inside a function, it may be in another cell than the running one."""
    caller = _caller()
    origin = _cell_of(shell, caller) if caller else None
    number = host.cell_number(shell) if origin is None else origin
    lines = _cell_as_typed(shell, number)
    positions = _lines_with_magic(lines, rf"(?:[^#%]*=)?\s*%{magic}", line)
    if len(positions) > 1 and caller and origin is not None:
        exact = [i for i in positions if _line_in_python(shell, lines[:i]) == caller.f_lineno]
        positions = exact or positions
    if not positions:
        return SourcePosition(number)
    first = last = positions[0]
    while lines[last].endswith("\\") and last + 1 < len(lines):
        last += 1
    indent = lines[first].removesuffix(lines[first].lstrip())
    return SourcePosition(number, lines[:first], [""] * (last - first) + lines[last + 1 :], indent)


def _caller() -> types.FrameType | None:
    frame: types.FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "run_line_magic":
        frame = frame.f_back
    return frame.f_back if frame else None


def _cell_of(shell: Any, frame: types.FrameType) -> int | None:
    """The number of a frame's cell, found by text: IPython 7 under a kernel has no other record."""
    text = "".join(linecache.getlines(frame.f_code.co_filename)).strip()
    cells = shell.history_manager.input_hist_parsed if shell.history_manager and text else []
    return next((i for i in reversed(range(len(cells))) if cells[i].strip() == text), None)


def _line_in_python(shell: Any, above: list[str]) -> int:
    """The number of the line after these, once IPython has dropped blanks and joined lines."""
    python: str = shell.input_transformer_manager.transform_cell("\n".join([*above, "pass"]))
    return python.count("\n")
