"""Resolves Dynamo's source expressions to modules, in the frame that calls a graph.

One graph serves every block of a kind, so `L['self'].attn` is another module at each call.
"""

import ast
import functools
import re
import types
from collections.abc import Iterator
from typing import Any

import torch

from nbtime.capture.core import objects
from nbtime.capture.torch_private import private

_STEP = re.compile(r"""\.(?P<attribute>[^.\[]+)|\[(?P<key>'[^']*'|"[^"]*"|-?\d+)\]""")
_GETATTR = re.compile(r"getattr\(([^()]*), '([^']*)'\)")
_Step = tuple[bool, Any]


@functools.lru_cache(maxsize=8192)
def _steps(source: str) -> list[_Step] | None:
    """Parse the steps after the L or G: whether each is an attribute, and its name or key.

    The source is not valid Python, since a submodule may be called `0` or `a-b`.
    """
    while _GETATTR.search(source):
        source = _GETATTR.sub(r"\1.\2", source)
    found = list(_STEP.finditer(source))
    if source[:1] not in ("L", "G") or "".join(step[0] for step in found) != source[1:]:
        return None
    return [
        (True, step["attribute"]) if step["attribute"] else (False, ast.literal_eval(step["key"]))
        for step in found
    ]


def module_at(
    source: str, local_names: dict[str, Any], global_names: dict[str, Any]
) -> torch.nn.Module | None:
    """The module that a source such as `L['self'].attn` refers to, if it is one."""
    if (steps := _steps(source)) is None:
        return None
    value: Any = global_names if "G[" in source.partition("]")[0] else local_names
    try:
        for is_attribute, key in steps:
            children = vars(value)[private.CHILDREN] if objects.is_a(value, torch.nn.Module) else {}
            if is_attribute:
                value = children[key] if key in children else getattr(value, key)
            else:
                value = value[key]
    except (AttributeError, LookupError, TypeError):
        return None
    return value if objects.is_a(value, torch.nn.Module) else None


def _is_entry(frame: types.FrameType) -> bool:
    """Whether this is the frame of the wrapper that `torch.compile` returns."""
    is_torchs = str(frame.f_globals.get("__name__")).startswith("torch.")
    return is_torchs and private.COMPILER_VARIABLE in frame.f_code.co_freevars


def _outwards(frame: types.FrameType | None) -> Iterator[types.FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def holder(frame: types.FrameType) -> torch.nn.Module | torch.optim.Optimizer | None:
    """The innermost module or optimizer with a running method, within the compiled region."""
    for outer in _outwards(frame):
        if _is_entry(outer):
            break
        if "self" in (*outer.f_code.co_varnames, *outer.f_code.co_cellvars):
            found = objects.local_variables(outer).get("self")
            if isinstance(found, torch.nn.Module | torch.optim.Optimizer):
                return found
    return None


def entry_compiler(frame: types.FrameType) -> object:
    """The compiler of the `torch.compile` that this frame runs under."""
    entry = next(filter(_is_entry, _outwards(frame)), None)
    return entry and objects.local_variables(entry).get(private.COMPILER_VARIABLE)
