"""FLOP formulas that the user, or a library, gave to `torch.utils.flop_counter`."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.utils import flop_counter

from nbtime.capture.profilers.kineto.events import Operand
from nbtime.capture.profilers.operators import schemas
from nbtime.capture.torch_private import private

Formula = Callable[..., Any]


class _Unrecorded:
    """Placeholder for an unrecorded value, such as a string. A formula that reads it fails."""

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError("this value was not recorded")

    __eq__ = __ne__ = __bool__ = __hash__ = _refuse


def registered() -> dict[str, Formula]:
    """The registered formulas by operator name, without torch's own."""
    return _by_name(tuple(flop_counter.flop_registry.values()))


@functools.lru_cache(maxsize=1)
def _by_name(_formulas: tuple[Formula, ...]) -> dict[str, Formula]:
    return {
        str(operator).replace(".", "::"): formula
        for operator, formula in flop_counter.flop_registry.items()
        if getattr(formula, "__module__", None) != flop_counter.__name__
    }


@functools.lru_cache(maxsize=4096)
@private.without_modes
def count(formula: Formula, name: str, arguments: tuple[Any, ...]) -> int | None:
    """Call a formula as `FlopCounterMode` would, with meta tensors. None if it fails."""
    try:
        args, kwargs = _as_called(name, arguments)
        result = _result(schemas.best_overload(name, arguments), args, kwargs)
        flops = int(formula(*args, **kwargs, out_val=result))
    except Exception:  # The formula is the user's code, and may need a tensor's values.
        return None
    return flops if flops >= 0 else None


def _as_meta(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(map(_as_meta, value))
    if not isinstance(value, Operand):
        return value
    if value.layout != "strided":
        return _Unrecorded()
    dtype = getattr(torch, str(value.dtype))
    return torch.empty_strided(value.shape, value.strides, dtype=dtype, device="meta")


def _argument(parameter: Any, value: Any) -> Any:
    kind = str(parameter.real_type)
    if value is None:
        is_really_none = kind.startswith("Optional") and kind != "Optional[str]"
        return None if is_really_none else _Unrecorded()
    return getattr(torch, schemas.DTYPES[value]) if "ScalarType" in kind else _as_meta(value)


def _is_default(parameter: Any, value: Any) -> bool:
    given = list(value) if isinstance(value, tuple) else value
    is_recorded = not isinstance(_argument(parameter, value), _Unrecorded)
    return bool(is_recorded and parameter.has_default_value() and parameter.default_value == given)


def _as_called(name: str, arguments: tuple[Any, ...]) -> tuple[list[Any], dict[str, Any]]:
    """Rebuild `args` and `kwargs` as the dispatcher would, which drops trailing defaults."""
    pairs = schemas.parameters(name, arguments)
    ordered = [pair for pair in pairs if not pair[0].kwarg_only]
    while ordered and _is_default(*ordered[-1]):
        ordered.pop()
    named = [pair for pair in pairs if pair[0].kwarg_only and not _is_default(*pair)]
    return [_argument(*pair) for pair in ordered], {p.name: _argument(p, v) for p, v in named}


def _result(overload: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """What the operator returns, from its fake implementation. The real one must never run."""
    given = [item for arg in args for item in (arg if isinstance(arg, list) else [arg])]
    meta = torch.DispatchKey.Meta
    has_fake = overload.namespace == "aten" or overload.has_kernel_for_dispatch_key(meta)
    if not has_fake or not any(isinstance(item, torch.Tensor) for item in given):
        return _Unrecorded()
    try:
        return overload(*args, **kwargs)
    except Exception:
        return _Unrecorded()
