"""The user's call stack, taken cheaply and spelled out once for each distinct stack."""

import linecache
import os
import sys
import types
from collections.abc import Callable

import torch

from nbtime.capture.runtime import objects
from nbtime.results.allocations import Frame

#: The id of each frame's code and its instruction offset, from the inside out.
RawStack = tuple[tuple[int, int], ...]
_HIDDEN = (objects.PACKAGE_FOLDER, os.path.dirname(torch.__file__) + os.sep)

#: Gives a notebook cell's label for its file name. The extension sets it.
cell_label: Callable[[str], str | None] | None = None


def frame_at(code: types.CodeType, offset: int) -> Frame:
    path = code.co_filename
    line = next((n for start, end, n in code.co_lines() if start <= offset < end and n), 0)
    name = (cell_label and cell_label(path)) or os.path.basename(path)
    text = linecache.getline(path, line).strip()
    return Frame(name, line, code.co_name, text, objects.is_library_file(path))


def innermost_shown(frame: types.FrameType | None) -> types.FrameType | None:
    """The first frame from here outward that is neither torch's nor nbtime's."""
    while frame and frame.f_code.co_filename.startswith(_HIDDEN):
        frame = frame.f_back
    return frame


class Stacks:
    """Stacks from `outermost` inward, without nbtime's and torch's own frames."""

    def __init__(self, outermost: types.FrameType | None) -> None:
        self._stop = outermost.f_back if outermost else None
        # By id, because hashing a code object is slow. Keeping them keeps their ids theirs.
        self._shown: dict[int, bool] = {}
        self._code: dict[int, types.CodeType] = {}
        self._frames: dict[tuple[int, int], Frame] = {}

    def take(self) -> RawStack:
        frame: types.FrameType | None = sys._getframe(1)
        stack: list[tuple[int, int]] = []
        shown, stop = self._shown, self._stop
        while frame is not stop and frame is not None:
            key = id(frame.f_code)
            if key not in shown:
                self._code[key] = frame.f_code
                shown[key] = not frame.f_code.co_filename.startswith(_HIDDEN)
            if shown[key]:
                stack.append((key, frame.f_lasti))
            frame = frame.f_back
        return tuple(stack)

    def spell(self, stack: RawStack) -> tuple[Frame, ...]:
        for place in stack:
            if place not in self._frames:
                self._frames[place] = frame_at(self._code[place[0]], place[1])
        return tuple(map(self._frames.__getitem__, reversed(stack)))

    def close(self) -> None:
        self._stop = None
