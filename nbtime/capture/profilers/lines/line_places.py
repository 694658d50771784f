"""Time counters for the user's lines: forward and backward, for each line and set of callers.

A line's total is the sum over the places that have it in their set. A set holds a line only once,
so recursion is counted once and makes no more places.
"""

from __future__ import annotations

import types
from dataclasses import dataclass

from nbtime.capture.profilers.lines import line_sources
from nbtime.capture.tracing.nodes import BACKWARD, LATER, TimeCounter, TreeNode

FORWARD = LATER
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>")
_LOOPS = ("for ", "while ", "async for ")


@dataclass(frozen=True, eq=False)
class CodePosition:
    """One line of source."""

    #: The first code object that ran it.
    code: types.CodeType
    number: int
    text: str


class LinePlace(TreeNode):
    """A line, with the set of lines that led to it. The outermost place has no line."""

    def __init__(
        self, line: CodePosition | None, lines: frozenset[CodePosition], caller: LinePlace | None
    ) -> None:
        super().__init__("outside", None, None, None)
        self.line, self.lines, self.caller = line, lines, caller
        #: By stage and the code's id, what it has called. None for code that is part of the line.
        self.callees: dict[tuple[int, int], Callee | None] = {}


class Callee:
    """A function as called from one place, in one stage."""

    def __init__(self, caller: LinePlace, stage: int) -> None:
        self.caller, self.stage = caller, stage
        #: By an instruction's offset: its line's counter, and whether the line starts anew there.
        self.steps: dict[int, tuple[TimeCounter, bool]] = {}


class LinePlaces:
    """All the places that the runs of one statement have reached."""

    def __init__(self) -> None:
        self.outside = LinePlace(None, frozenset(), None)
        self.lines: dict[tuple[str, int], CodePosition] = {}
        #: By id, because hashing a code object is slow. Holding them prevents reuse of the ids.
        self.functions: dict[int, types.CodeType] = {}
        self._places: dict[tuple[CodePosition, frozenset[CodePosition]], LinePlace] = {}
        self._openings: dict[tuple[int, int], bytes] = {}

    def all(self) -> list[LinePlace]:
        return [self.outside, *self._places.values()]

    def callee(self, code: types.CodeType, caller: LinePlace, stage: int) -> Callee | None:
        """The record of `code` as called from `caller`; None if its time stays with that line."""
        key = stage, id(code)
        if key not in caller.callees:
            self.functions[id(code)] = code
            first_line = self.lines.get((code.co_filename, code.co_firstlineno))
            is_inline = first_line and first_line is caller.line and line_sources.is_anonymous(code)
            is_part = is_inline or code.co_name in _COMPREHENSIONS
            caller.callees[key] = None if is_part else Callee(caller, stage)
        return caller.callees[key]

    def step(self, callee: Callee, frame: types.FrameType) -> tuple[TimeCounter, bool]:
        """Compute and cache the entry of `callee.steps` for the frame's current instruction."""
        code, number, offset = frame.f_code, frame.f_lineno, frame.f_lasti
        counter = self.counter(callee, frame)
        # Python comes back to a line to end a `with` or a statement of several lines. It also
        # compiles some lines twice, and those copies open with the same instruction.
        instruction = code.co_code[offset : offset + 2]
        opening = self._openings.setdefault((id(code), number), instruction)
        is_loop = self.lines[code.co_filename, number].text.lstrip().startswith(_LOOPS)
        step = callee.steps[offset] = counter, is_loop or instruction == opening
        return step

    def counter(self, callee: Callee, frame: types.FrameType) -> TimeCounter:
        """The counter of the frame's current line."""
        code, number = frame.f_code, frame.f_lineno
        if (where := (code.co_filename, number)) not in self.lines:
            self.lines[where] = CodePosition(code, number, line_sources.text(*where))
        line = self.lines[where]
        lines = callee.caller.lines | {line}
        if (line, lines) not in self._places:
            self._places[line, lines] = LinePlace(line, lines, callee.caller)
        return self._places[line, lines].counters[callee.stage]


def place_of(counter: TimeCounter) -> LinePlace:
    assert isinstance(counter.node, LinePlace)
    return counter.node


def backward_of(counter: TimeCounter) -> TimeCounter:
    return place_of(counter).counters[BACKWARD]


def first_caller(code: types.CodeType, maker: LinePlace) -> LinePlace:
    """The place to attribute `code` to when it runs within the backward pass of `maker`.

    Checkpointing reruns a whole function for whichever of its nodes comes first. That time goes to
    the line that called the function in the forward pass.
    """
    place = maker
    while place.caller:
        if (FORWARD, id(code)) in place.callees:
            return place
        place = place.caller
    return maker
