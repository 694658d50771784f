"""Floating-point operations of one operator call, by torch's own formulas."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils import flop_counter

_CPU_ATTENTION = "aten::_scaled_dot_product_flash_attention_for_cpu"
#: Operators that torch has no formula for, and one with the same leading arguments and arithmetic.
_LIKE = {
    _CPU_ATTENTION: "aten::_scaled_dot_product_flash_attention",
    f"{_CPU_ATTENTION}_backward": "aten::_scaled_dot_product_flash_attention_backward",
    "aten::_addmm_activation": "aten::addmm",
    "aten::addmm_": "aten::addmm",
    "aten::baddbmm_": "aten::baddbmm",
}
_VECTOR_PRODUCTS = {"aten::mv": 0, "aten::addmv": 1, "aten::dot": 0}


def find_operator(name: str) -> Any:
    """The operator of a name such as `aten::mm`, or None."""
    namespace, _, short = name.partition("::")
    if not (namespace.isidentifier() and short.isidentifier()):
        return None
    return getattr(getattr(torch.ops, namespace), short, None)


def has_formula(name: str) -> bool:
    return (
        name in _VECTOR_PRODUCTS
        or find_operator(_LIKE.get(name, name)) in flop_counter.flop_registry
    )


def count(name: str, args: Sequence[Any]) -> int | None:
    """`args` holds meta tensors in place of the real ones."""
    if name in _VECTOR_PRODUCTS:
        return 2 * math.prod(args[_VECTOR_PRODUCTS[name]].shape)
    operator = find_operator(_LIKE.get(name, name))
    try:
        result = operator(*args) if "convolution" in name else None
        if name in ("aten::mm", "aten::bmm"):  # Leave out an `out=` argument.
            args = args[:2]
        elif operator in (torch.ops.aten.addmm, torch.ops.aten.baddbmm):
            args = args[:3]
        return int(flop_counter.flop_registry[operator](*args, out_val=result))
    except (AssertionError, RuntimeError, TypeError, ValueError):
        return None
