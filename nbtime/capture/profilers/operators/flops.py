"""Floating-point operations of torch's products, from a call's arguments in their order.

A multiply-add is two. A formula raises if an operand that it needs is not known. Torch's own
formulas are not used: they miscount grouped convolutions, and guess at ragged batches.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy
import torch

if TYPE_CHECKING:
    from nbtime.capture.profilers.kineto.events import Operand

Formula = Callable[..., int]
#: A complex multiply-add costs this many real ones.
COMPLEX_FACTOR = 4


def find_operator(name: str) -> Any:
    """The operator of a name such as `aten::mm`, or None."""
    namespace, _, short = name.partition("::")
    if not (namespace.isidentifier() and short.isidentifier()):
        return None
    return getattr(getattr(torch.ops, namespace), short, None)


def _size(operand: Operand) -> int:
    return math.prod(operand.shape)


def _matrices(left: Operand, right: Operand, *_: Any) -> int:
    return 2 * _size(left) * right.shape[-1]


def _by_vector(left: Operand, _vector: Operand, *_: Any) -> int:
    return 2 * _size(left)


def _batch_of_dots(left: Operand, right: Operand, *_: Any) -> int:
    return 2 * math.prod(numpy.broadcast_shapes(left.shape, right.shape))


def _outer(left: Operand, right: Operand, *_: Any) -> int:
    return 2 * _size(left) * _size(right)


def _linear(rows: Operand, weight: Operand, *_: Any) -> int:
    return 2 * _size(rows) * weight.shape[0]


def _four_bit_linear(rows: Operand, _packed: Operand, _group: int, scales: Operand) -> int:
    return 2 * _size(rows) * scales.shape[1]


def _after_first(formula: Formula) -> Formula:
    """Adapt a formula to an operator with an extra first argument, such as the bias of `addmm`."""
    return lambda _first, *arguments: formula(*arguments)


def each_dimension(values: Sequence[int], count: int) -> Sequence[int]:
    """Expand a single value to all `count` dimensions, as for a stride or a padding."""
    return [values[0]] * count if len(values) == 1 else values


def convolved(
    image: Operand,
    weight: Operand,
    _bias: Any,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    is_transposed: bool,
    extra: Sequence[int],
    groups: int,
    *_: Any,
) -> tuple[int, ...]:
    """The shape that `aten::convolution` returns."""
    batch, _channels, *lengths = image.shape
    settings = (each_dimension(v, len(lengths)) for v in (stride, padding, dilation, extra))
    sides = zip(lengths, weight.shape[2:], *settings, strict=True)
    if is_transposed:
        grown = ((n - 1) * s - 2 * p + d * (k - 1) + 1 + e for n, k, s, p, d, e in sides)
        return batch, weight.shape[1] * groups, *grown
    shrunk = ((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d, _ in sides)
    return batch, weight.shape[0], *shrunk


def _filtering(positions: Sequence[int], weight: Operand) -> int:
    """A convolution uses each weight once at each position. Its shape already reflects groups."""
    return 2 * positions[0] * math.prod(positions[2:]) * _size(weight)


def _convolution(image: Operand, weight: Operand, *rest: Any) -> int:
    is_transposed = rest[4]
    return _filtering(image.shape if is_transposed else convolved(image, weight, *rest), weight)


def _convolution_backward(gradient: Operand, image: Operand, weight: Operand, *rest: Any) -> int:
    is_transposed, (for_image, for_weight, _for_bias) = rest[4], rest[7]
    forward = _filtering(image.shape if is_transposed else gradient.shape, weight)
    return forward * (int(for_image) + int(for_weight))


def _scores(query: Operand, key: Operand) -> int:
    """The number of attention scores: each query head against every key, shared or not."""
    return math.prod(query.shape[:-1]) * key.shape[-2]


def _attention(query: Operand, key: Operand, value: Operand, *_: Any) -> int:
    return 2 * _scores(query, key) * (query.shape[-1] + value.shape[-1])


def _attention_backward(query: Operand, key: Operand, value: Operand, *_: Any) -> int:
    """The scores are computed again, and each of the two products has two gradients."""
    return 2 * _scores(query, key) * (3 * query.shape[-1] + 2 * value.shape[-1])


def _recurrent(steps: Operand, weights: Sequence[Operand], *_: Any) -> int:
    """Each matrix of each layer and direction multiplies every element of the sequences once."""
    matrices = sum(_size(weight) for weight in weights if len(weight.shape) == 2)
    return 2 * math.prod(steps.shape[:-1]) * matrices


def _recurrent_backward(steps: Operand, weights: Sequence[Operand], *rest: Any) -> int:
    for_weights = rest[-1][3]
    return _recurrent(steps, weights) * (2 if for_weights else 1)


def _recurrent_layer(steps: Operand, from_input: Operand, from_state: Operand, *_: Any) -> int:
    return _recurrent(steps, (from_input, from_state))


FUSED_ATTENTION = [
    f"_scaled_dot_product_{kind}"
    for kind in "flash_attention flash_attention_for_cpu efficient_attention cudnn_attention "
    "fused_attention_overrideable".split()
]
_BY_NAMES: dict[str, Formula] = {
    "mm bmm _scaled_mm": _matrices,
    "addmm addmm_ _addmm_activation baddbmm baddbmm_ addbmm addbmm_": _after_first(_matrices),
    "mv dot vdot": _by_vector,
    "linalg_vecdot": _batch_of_dots,
    "addmv addmv_": _after_first(_by_vector),
    "addr addr_": _after_first(_outer),
    "mkldnn_linear _weight_int8pack_mm": _linear,
    "_weight_int4pack_mm _weight_int4pack_mm_for_cpu": _four_bit_linear,
    "convolution _convolution": _convolution,
    "convolution_backward": _convolution_backward,
    " ".join(FUSED_ATTENTION): _attention,
    " ".join(f"{name}_backward" for name in FUSED_ATTENTION): _after_first(_attention_backward),
    "_cudnn_rnn miopen_rnn": _recurrent,
    "_cudnn_rnn_backward miopen_rnn_backward": _recurrent_backward,
    "mkldnn_rnn_layer": _recurrent_layer,
    # oneDNN computes the gradients of the input and of the weights, whichever are needed.
    "mkldnn_rnn_layer_backward": lambda *arguments: 2 * _recurrent_layer(*arguments),
}
FORMULAS = {f"aten::{name}": f for names, f in _BY_NAMES.items() for name in names.split()}
