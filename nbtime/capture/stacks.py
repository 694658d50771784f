"""The user's call stack, taken cheaply and spelled out once for each distinct stack."""

import linecache
import os
import sys
import types
from collections.abc import Callable

import torch

from nbtime.capture import objects
from nbtime.results.allocations import Frame

_HIDDEN = (objects.PACKAGE_FOLDER, os.path.dirname(torch.__file__) + os.sep)

#: Gives a notebook cell's label for its file name. The extension sets it.
cell_label: Callable[[str], str | None] | None = None


class Stacks:
    """Stacks from `outermost` inward, without nbtime's and torch's own frames."""

    def __init__(self, outermost: types.FrameType | None) -> None:
        self._stop = outermost.f_back if outermost else None
        # By id, because hashing a code object is slow. Keeping them keeps their ids theirs.
        self._shown: dict[int, bool] = {}
        self._code: dict[int, types.CodeType] = {}
        self._frames: dict[tuple[int, int], Frame] = {}

    def take(self) -> tuple[int, ...]:
        """The ids of the code objects and the instruction offsets in turn, from the inside out."""
        frame: types.FrameType | None = sys._getframe(1)
        stack: list[int] = []
        shown, stop = self._shown, self._stop
        while frame is not stop and frame is not None:
            key = id(frame.f_code)
            is_shown = shown.get(key)
            if is_shown is None:
                self._code[key] = frame.f_code
                is_shown = shown[key] = not frame.f_code.co_filename.startswith(_HIDDEN)
            if is_shown:
                stack += key, frame.f_lasti
            frame = frame.f_back
        return tuple(stack)

    def spell(self, stack: tuple[int, ...]) -> tuple[Frame, ...]:
        pairs = zip(stack[-2::-2], stack[::-2], strict=True)
        return tuple(self._frame(key, offset) for key, offset in pairs)

    def _frame(self, key: int, offset: int) -> Frame:
        if (key, offset) not in self._frames:
            code = self._code[key]
            path = code.co_filename
            line = next((n for start, end, n in code.co_lines() if start <= offset < end and n), 0)
            name = (cell_label and cell_label(path)) or os.path.basename(path)
            text = linecache.getline(path, line).strip()
            self._frames[key, offset] = Frame(
                name, line, code.co_name, text, objects.is_library_file(path)
            )
        return self._frames[key, offset]

    def close(self) -> None:
        self._stop = None
