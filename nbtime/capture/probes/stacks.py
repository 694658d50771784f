"""The user's call stack, taken cheaply and spelled out once for each distinct stack."""

import linecache
import os
import sys
import types
from collections.abc import Callable

import torch

from nbtime.capture.runtime import objects
from nbtime.capture.tracing.accounts import Account
from nbtime.capture.tracing.lane import TimedCall
from nbtime.results.allocations import Frame

#: The id of each frame's code and its instruction offset, from the inside out.
RawStack = tuple[tuple[int, int], ...]
_HIDDEN = (objects.PACKAGE_FOLDER, os.path.dirname(torch.__file__) + os.sep)
_MODULE_CALL = TimedCall.call.__code__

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
        self._outer: dict[Account, tuple[tuple[int, int], RawStack]] = {}

    def take(self, account: Account) -> RawStack:
        """What is outside a module's call cannot change during it, and is read once."""
        inner, boundary = self._walk(sys._getframe(1), until=_MODULE_CALL)
        if boundary is None:
            return inner
        call, known = (account.calls, id(boundary)), self._outer.get(account)
        if known is None or known[0] != call:
            known = self._outer[account] = call, self._walk(boundary, until=None)[0]
        return inner + known[1]

    def _walk(
        self, frame: types.FrameType | None, until: types.CodeType | None
    ) -> tuple[RawStack, types.FrameType | None]:
        stack: list[tuple[int, int]] = []
        is_shown, stop = self._shown.get, self._stop
        while frame is not stop and frame is not None:
            if (code := frame.f_code) is until:
                return tuple(stack), frame
            if (shown := is_shown(id(code))) is not False and (shown or self._meet(code)):
                stack.append((id(code), frame.f_lasti))
            frame = frame.f_back
        return tuple(stack), None

    def _meet(self, code: types.CodeType) -> bool:
        self._code[id(code)] = code
        shown = self._shown[id(code)] = not code.co_filename.startswith(_HIDDEN)
        return shown

    def spell(self, stack: RawStack) -> tuple[Frame, ...]:
        for place in stack:
            if place not in self._frames:
                self._frames[place] = frame_at(self._code[place[0]], place[1])
        return tuple(map(self._frames.__getitem__, reversed(stack)))

    def close(self) -> None:
        self._stop = None
