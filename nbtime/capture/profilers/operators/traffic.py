"""The fewest bytes that one call must move: each operand read once, each result written once."""

import functools
from typing import Any, Literal, NamedTuple

import torch

from nbtime.capture.profilers.kineto import events
from nbtime.capture.profilers.kineto.events import Kind, Span
from nbtime.capture.profilers.operators import schemas, traffic_rules
from nbtime.capture.torch_private import private


class Traffic(NamedTuple):
    nbytes: int
    #: The device that holds them; None for a transfer between devices.
    device: str | None = None


_NONE = Traffic(0)


def _in_aten(names: str) -> frozenset[str]:
    return frozenset(f"aten::{name}" for name in names.split())


_ALLOCATORS = _in_aten("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
#: Their schemas do not say that they touch no data.
_FREE = _ALLOCATORS | _in_aten(
    "_unsafe_view unsafe_split unsafe_split_with_sizes is_same_size set_"
)
#: These have kernels of their own, which only call another operator.
_WRAPPERS = _in_aten(
    "_to_copy zeros ones full rand randn randint zeros_like ones_like full_like "
    "rand_like randn_like randint_like new_zeros new_ones new_full scalar_tensor"
)
#: In evaluation these return their input, and call nothing.
_DROPOUTS = frozenset(
    f"aten::{kind}dropout{ending}"
    for kind in ("", "feature_", "alpha_", "feature_alpha_")
    for ending in ("", "_")
)


def _is_view(overload: Any) -> bool:
    results = private.schema(overload).returns
    aliases = bool(results) and all(r.alias_info and not r.alias_info.is_write for r in results)
    return aliases or torch.Tag.inplace_view in overload.tags


@functools.lru_cache(maxsize=4096)
def _method(name: str) -> Literal["free", "rule", "wrapper", "unknown"]:
    """How to find its bytes. A free one only describes or allocates; a wrapper calls others."""
    # `diff` passes on two views of one tensor, which would count twice.
    if not name.startswith("aten::") or name == "aten::diff":
        return "unknown"
    if name in _FREE:
        return "free"
    if traffic_rules.rule_for(name):
        return "rule"
    overloads = schemas.overloads(name)
    # Even a view, such as `reshape`, may copy.
    if name in _WRAPPERS or any(map(private.is_composite, overloads)):
        return "wrapper"
    return "free" if any(map(_is_view, overloads)) else "unknown"


def of(span: Span) -> Traffic | None:
    """The memory traffic of one call; None if it is unknown."""
    method = _method(span.name) if span.kind is Kind.OPERATOR else "unknown"
    if method == "free":
        return _NONE
    if method == "unknown":
        return None
    if span.children and (inner := schemas.passed_on(span)):
        return _of_inner_call(span, inner[0]) if len(inner) == 1 else None
    if method == "wrapper":
        return _of_wrapper(span)
    if span.name in _DROPOUTS and not span.children:
        return _NONE
    return _by_rule(span.name, span.arguments)


def _of_inner_call(span: Span, call: Span) -> Traffic | None:
    """The traffic of a redispatched call, with cast operands read in their original dtype."""
    if (moved := of(call)) is None:
        return None
    casts = [inner for inner in schemas.called(span) if inner.name == "aten::to" != span.name]
    copies = (schemas.operands(s.arguments) for s in events.walk(casts) if s.name == "aten::copy_")
    size = traffic_rules.stored_bytes
    wider = sum(size(pair[1]) - size(pair[0]) for pair in copies if len(pair) == 2)
    return Traffic(moved.nbytes + wider, moved.device)


def _of_wrapper(span: Span) -> Traffic | None:
    """The traffic of the one nested call that moves data.

    With several it is unknown. Their intermediates need not reach memory, so their sum is no lower
    bound.
    """
    found, allocates = _NONE, False
    for inner in schemas.called(span):
        moved = of(inner)
        if moved is None or (moved.nbytes and found.nbytes):
            return None
        found = moved if moved.nbytes else found
        allocates = allocates or inner.name in _ALLOCATORS
    filled_it_itself = allocates and not found.nbytes
    return None if filled_it_itself else found


@functools.lru_cache(maxsize=4096)
def _by_rule(name: str, arguments: tuple[Any, ...]) -> Traffic | None:
    pairs, operands = schemas.parameters(name, arguments), schemas.operands(arguments)
    is_nested = any(value is None and str(parameter.type) == "Tensor" for parameter, value in pairs)
    if is_nested or not pairs or any(operand.layout != "strided" for operand in operands):
        return None
    nbytes = traffic_rules.apply(name, pairs)
    # A number that is given to an operator on a device stays on the host.
    devices = {o.device for o in operands if o.shape or o.device != "cpu" or name == "aten::copy_"}
    device = None if len(devices) > 1 else next(iter(devices), "cpu")
    return None if nbytes is None else Traffic(nbytes, device)
