"""A deep description of objects, for comparing before with after. It shares nothing with nbtime."""

import random
import types

import numpy
import torch

PLAIN = (int, float, str, bytes, type(None), torch.dtype, torch.device)
BY_IDENTITY = (type, types.FunctionType, types.MethodType, types.ModuleType)


def describe(value, seen=None):
    seen = {} if seen is None else seen
    if isinstance(value, PLAIN):
        return repr(value)
    if isinstance(value, BY_IDENTITY):
        return value
    if id(value) in seen:
        return "again", list(seen).index(id(value))
    seen[id(value)] = value
    return type(value), _contents(value, seen), describe(getattr(value, "__dict__", None), seen)


def files_in(folder):
    """Each file's content, time of modification and mode."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return {p: (p.read_bytes(), p.stat().st_mtime_ns, p.stat().st_mode) for p in files}


def _contents(value, seen):
    if isinstance(value, torch.Tensor):
        hooks = (value._backward_hooks, value._post_accumulate_grad_hooks)
        flags = value.dtype, value.requires_grad, [list(h or ()) for h in hooks]
        return value.tolist(), flags, describe(value.grad, seen)
    if isinstance(value, dict):
        return [(describe(key, seen), describe(item, seen)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [describe(item, seen) for item in value]
    if isinstance(value, set):
        return sorted(map(repr, value))
    if isinstance(value, numpy.ndarray):
        return value.tolist()
    if isinstance(value, torch.Generator):
        return value.get_state().tolist()
    if isinstance(value, numpy.random.Generator):
        return value.bit_generator.state
    if isinstance(value, random.Random):
        return value.getstate()
    return value.__length_hint__() if hasattr(value, "__length_hint__") else None
