"""What each family of operators must read and write, from the shapes of its arguments.

Meta kernels would give the results' shapes too, but their first call loads the compiler, and each
later one takes longer than the profiler needs for a hundred calls.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from nbtime.capture.profilers.kineto.events import Operand
from nbtime.capture.profilers.operators import flops, schemas

_INDEX_BYTES = 8
#: The value of a loss's `reduction` that keeps every element.
_UNREDUCED = 0
_PREDICATES = frozenset(
    "eq ne lt le gt ge isnan isinf isfinite isposinf isneginf signbit logical_and logical_or "
    "logical_xor logical_not".split()
)
#: Other elementwise operators may turn integers into floats.
_KEEP_INTEGERS = frozenset(
    "add sub rsub mul neg abs sign relu clone where masked_fill clamp clamp_min clamp_max max min "
    "maximum minimum remainder fmod floor_divide bitwise_and bitwise_or bitwise_xor bitwise_not "
    "__and__ __or__ __xor__".split()
)


class _NotKnown(Exception):
    """The recorded arguments do not determine the traffic."""


def _dtype(operand: Operand) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, str(operand.dtype))
    return dtype


def _is_integral(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex)


def _full_bytes(operand: Operand) -> int:
    """The bytes of a dense tensor of this shape and dtype."""
    return math.prod(operand.shape) * _dtype(operand).itemsize


def stored_bytes(operand: Operand) -> int:
    """The bytes of the distinct elements. An expanded or overlapping view repeats some."""
    if 0 in operand.shape:
        return 0
    steps = list(zip(operand.shape, operand.strides, strict=False))
    unexpanded = math.prod(size for size, stride in steps if stride)
    extent = 1 + sum((size - 1) * stride for size, stride in steps)
    return min(unexpanded, extent) * _dtype(operand).itemsize


def _read(operands: Iterable[Operand | None]) -> int:
    """The bytes of the distinct operands, less scalars beside a tensor: most are Python numbers."""
    distinct = [operand for operand in operands if operand and not operand.is_repeat]
    return sum(map(stored_bytes, [operand for operand in distinct if operand.shape] or distinct))


@dataclass(frozen=True)
class _Call:
    #: Without the namespace, or the underscore of the in-place form.
    name: str
    #: By parameter, in order, without any `out`.
    values: dict[str, Any]
    operands: list[Operand]
    is_inplace: bool

    def __getitem__(self, parameter: str) -> Any:
        return self.values[parameter]

    @property
    def first(self) -> Operand:
        return self.operands[0]

    @property
    def result_dtype(self) -> torch.dtype:
        """The requested dtype, or else the first operand's."""
        asked = self.values.get("dtype", self.values.get("out_dtype"))
        return _dtype(self.first) if asked is None else getattr(torch, schemas.DTYPES[asked])

    def reads_all_and_writes(self, elements: int, dtype: torch.dtype | None = None) -> int:
        return _read(self.operands) + elements * (dtype or self.result_dtype).itemsize


Rule = Callable[[_Call], int]


def _promoted(operands: Sequence[Operand]) -> torch.dtype:
    tensors = [operand for operand in operands if operand.shape] or operands[:1]
    return functools.reduce(torch.promote_types, map(_dtype, tensors))


def _elementwise_dtype(call: _Call) -> torch.dtype:
    if call.name in _PREDICATES:
        return torch.bool
    dtype = _promoted(call.operands)
    scalars = [_dtype(operand) for operand in call.operands if not operand.shape]
    numbers = [value for value in call.values.values() if isinstance(value, float | complex)]
    if _is_integral(dtype):
        has_floats = bool(numbers) or not all(map(_is_integral, scalars))
        is_widened = dtype == torch.bool and any(scalar != torch.bool for scalar in scalars)
        if has_floats or is_widened or call.name not in _KEEP_INTEGERS:
            raise _NotKnown
    elif not dtype.is_complex and any(scalar.is_complex for scalar in scalars):
        raise _NotKnown
    return dtype.to_real() if call.name in ("abs", "angle") else dtype


def _elementwise(call: _Call) -> int:
    if call.is_inplace:
        return _read(call.operands) + stored_bytes(call.first)
    if call.name == "where" and len(call.values) == 1:  # This form finds indices.
        raise _NotKnown
    shape = numpy.broadcast_shapes(*(operand.shape for operand in call.operands))
    return call.reads_all_and_writes(math.prod(shape), _elementwise_dtype(call))


def _like_input(call: _Call) -> int:
    return call.reads_all_and_writes(math.prod(call.first.shape))


def _running_total(call: _Call) -> int:
    return call.reads_all_and_writes(math.prod(call.first.shape), _total_dtype(call))


def _overwrite(call: _Call) -> int:
    if not call.is_inplace:
        raise _NotKnown
    target, *sources = call.operands
    read = sum(stored_bytes(source) for source in sources if source.shape or not target.shape)
    return read + stored_bytes(target)


def _for_each(call: _Call) -> int:
    targets, *others = (schemas.operands([value]) for value in call.values.values())
    action, written = call.name.removeprefix("_foreach_"), sum(map(_full_bytes, targets))
    if action in ("zero", "copy"):
        return written + sum(map(_read, others))
    if action in ("norm", "max", "powsum"):
        return _read(targets) + sum(_dtype(target).itemsize for target in targets)
    if action == "mm" or not targets:
        raise _NotKnown
    return _read(call.operands) + written


def _fused_adam(call: _Call) -> int:
    updated = [call[name] for name in ("self", "exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs")]
    return _read(call.operands) + sum(map(_full_bytes, schemas.operands(updated)))


def _total_dtype(call: _Call) -> torch.dtype:
    is_widened = call.values.get("dtype") is None and _is_integral(call.result_dtype)
    return torch.int64 if is_widened else call.result_dtype


def _reduced_size(call: _Call) -> int:
    """The number of elements in a reduction's result."""
    shape, axes = call.first.shape, call.values.get("dim")
    if axes in (None, ()) or not shape:
        return 1
    reduced = {axis % len(shape) for axis in schemas.items(axes)}
    return math.prod(size for axis, size in enumerate(shape) if axis not in reduced)


def _reduction(dtype_of: Callable[[_Call], torch.dtype]) -> Rule:
    return lambda call: call.reads_all_and_writes(_reduced_size(call), dtype_of(call))


def _extreme(call: _Call) -> int:
    if len(call.operands) > 1:
        return _elementwise(call)
    indices = _reduced_size(call) * _INDEX_BYTES if "dim" in call.values else 0
    return call.reads_all_and_writes(_reduced_size(call)) + indices


def _product_elements(left: Operand, right: Operand) -> int:
    batch = numpy.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    columns = right.shape[-1] if len(right.shape) > 1 else 1
    return math.prod(batch) * math.prod(left.shape[-2:-1]) * columns


def _product(call: _Call) -> int:
    *addends, left, right = call.operands
    read = _read([left, right] if call.values.get("beta") == 0 else [*addends, left, right])
    dtype = torch.int32 if call.name == "_int_mm" else call.result_dtype
    return read + _product_elements(left, right) * dtype.itemsize


def _linear(call: _Call) -> int:
    outputs = math.prod(call["weight"].shape[:-1])
    return call.reads_all_and_writes(math.prod(call.first.shape[:-1]) * outputs)


def _windows_read(image: Operand, outputs: Sequence[int], window: Sequence[int]) -> int:
    """The bytes that sliding windows read. A stride longer than the window skips some."""
    lengths = image.shape[-len(window) :]
    covered = (min(n, o * k) for n, o, k in zip(lengths, outputs, window, strict=True))
    elements = math.prod(image.shape[: -len(window)]) * math.prod(covered)
    return min(stored_bytes(image), elements * _dtype(image).itemsize)


def _convolution(call: _Call) -> int:
    image, weight = call.operands[:2]
    shape = flops.convolved(*call.values.values())
    written = math.prod(shape) * call.result_dtype.itemsize
    if call["transposed"]:
        return _read(call.operands) + written
    return _windows_read(image, shape[2:], weight.shape[2:]) + _read(call.operands[1:]) + written


def _convolution_backward(call: _Call) -> int:
    gradient, image, weight = call.operands[:3]
    for_image, for_weight, for_bias = call["output_mask"]
    nbytes = stored_bytes(gradient)
    if for_image:
        nbytes += stored_bytes(weight) + _full_bytes(image)
    if for_weight:
        window = weight.shape[2:]
        covered = image.shape[2:] if call["transposed"] else gradient.shape[2:]
        nbytes += _windows_read(image, covered, window) + _full_bytes(weight)
    return nbytes + (gradient.shape[1] * _dtype(weight).itemsize if for_bias else 0)


def _pooling(call: _Call) -> int:
    image, rank = call.first, int(call.name[-2])
    settings = (call["kernel_size"], call["stride"] or call["kernel_size"], call["padding"])
    window, stride, padding, dilation = (
        flops.each_dimension(values, rank)
        for values in (*settings, call.values.get("dilation", (1,)))
    )
    outputs = []
    for n, k, s, p, d in zip(image.shape[-rank:], window, stride, padding, dilation, strict=True):
        count = (n + 2 * p - d * (k - 1) - 1 + (s - 1 if call["ceil_mode"] else 0)) // s + 1
        starts_in_padding = (count - 1) * s >= n + p
        outputs.append(count - 1 if starts_in_padding else count)
    written = math.prod(image.shape[:-rank]) * math.prod(outputs) * call.result_dtype.itemsize
    return _windows_read(image, outputs, window) + written


def _adaptive_pooling(call: _Call) -> int:
    size = flops.each_dimension(call["output_size"], int(call.name[-2]))
    return call.reads_all_and_writes(math.prod(call.first.shape[: -len(size)]) * math.prod(size))


def _scatter_back(call: _Call) -> int:
    """A backward operator that is given the forward input only for its shape."""
    others = (value for name, value in call.values.items() if name != "self")
    return _read(schemas.operands(list(others))) + _full_bytes(call["self"])


def _view_backward(call: _Call) -> int:
    return call.reads_all_and_writes(math.prod(call["input_sizes"]))


def _normalization_backward(call: _Call) -> int:
    for_input, *for_parameters = call["output_mask"]
    read = _read(schemas.operands([v for name, v in call.values.items() if name != "bias"]))
    parameters = sum(for_parameters) * _full_bytes(call["weight"]) if any(for_parameters) else 0
    return read + parameters + (_full_bytes(call["input"]) if for_input else 0)


def _attention(call: _Call) -> int:
    query, key, value = call.operands[:3]
    batch = numpy.broadcast_shapes(query.shape[:-3], key.shape[:-3])
    heads = max(math.prod(operand.shape[-3:-2]) for operand in (query, key))
    return call.reads_all_and_writes(math.prod(batch) * heads * query.shape[-2] * value.shape[-1])


def _attention_backward(call: _Call) -> int:
    return _read(call.operands) + sum(_full_bytes(call[n]) for n in ("query", "key", "value"))


def _recurrent(call: _Call) -> int:
    states = schemas.operands([call.values.get("hx")])
    # The packed form has the same number of arguments, and one more tensor before the states.
    if not states or not isinstance(call["params"], tuple):
        raise _NotKnown
    width = states[0].shape[-1] * (2 if call["bidirectional"] else 1)
    outputs = math.prod(call.first.shape[:-1]) * width
    return call.reads_all_and_writes(outputs) + sum(map(_full_bytes, states))


def _gather(table: Operand, indices: Operand, each: int) -> int:
    """Each index picks `each` elements. Indices count as distinct, up to the table's size."""
    picked = math.prod(indices.shape) * each * _dtype(table).itemsize
    return stored_bytes(indices) + min(picked, stored_bytes(table)) + picked


def _slices(call: _Call) -> int:
    table, indices = call.operands
    axis = call.values.get("dim", 0) % max(len(table.shape), 1)
    return _gather(table, indices, math.prod(table.shape[:axis] + table.shape[axis + 1 :]))


def _embedding_backward(call: _Call) -> int:
    if call.values.get("sparse"):
        raise _NotKnown
    return call.reads_all_and_writes(call["num_weights"] * call.first.shape[-1])


def _concatenation(call: _Call) -> int:
    elements = sum(math.prod(operand.shape) for operand in call.operands)
    return call.reads_all_and_writes(elements, _promoted(call.operands))


def _repeating(call: _Call) -> int:
    return call.reads_all_and_writes(math.prod(call.first.shape) * math.prod(call["repeats"]))


def _padding(call: _Call) -> int:
    """The margins come in pairs, from the last dimension on."""
    shape, margins = list(call.first.shape), call["pad"]
    if min(margins, default=0) < 0:  # Cropping leaves part of the input unread.
        raise _NotKnown
    for number, margin in enumerate(margins):
        shape[-1 - number // 2] += margin
    return call.reads_all_and_writes(math.prod(shape))


def _loss(call: _Call) -> int:
    elements = math.prod(call.first.shape)
    if call.name == "cross_entropy_loss":
        elements //= call.first.shape[1 if len(call.first.shape) > 1 else 0]
    return call.reads_all_and_writes(elements if call["reduction"] == _UNREDUCED else 1)


def _for_each_rank(name: str) -> str:
    return " ".join(name.format(rank) for rank in (1, 2, 3))


_BY_NAMES: dict[str, Rule] = {
    # Elementwise, though not every release of torch has tagged them so.
    "where masked_fill floor_divide rsub __and__ __or__ __xor__ gelu gelu_backward silu "
    "silu_backward mish mish_backward elu elu_backward celu selu relu6 leaky_relu "
    "leaky_relu_backward hardtanh hardtanh_backward hardswish hardswish_backward hardsigmoid "
    "hardsigmoid_backward softplus softplus_backward threshold threshold_backward log_sigmoid "
    "mse_loss_backward native_dropout_backward": _elementwise,
    "softmax _softmax log_softmax _log_softmax _safe_softmax _softmax_backward_data "
    "_log_softmax_backward_data layer_norm rms_norm group_norm batch_norm instance_norm prelu flip "
    "roll dropout feature_dropout alpha_dropout feature_alpha_dropout "
    "_transformer_encoder_layer_fwd": _like_input,
    "cumsum cumprod": _running_total,
    "copy fill zero normal uniform bernoulli random exponential": _overwrite,
    "_fused_adam _fused_adamw": _fused_adam,
    "sum nansum prod": _reduction(_total_dtype),
    "mean amax amin logsumexp": _reduction(lambda call: call.result_dtype),
    "var std norm linalg_vector_norm": _reduction(lambda call: call.result_dtype.to_real()),
    "any all": _reduction(lambda call: torch.bool),
    "argmax argmin": _reduction(lambda call: torch.int64),
    "max min": _extreme,
    "matmul mm bmm mv dot vdot addmm _addmm_activation baddbmm addmv _int_mm": _product,
    "linear": _linear,
    "convolution _convolution": _convolution,
    "convolution_backward": _convolution_backward,
    _for_each_rank("max_pool{0}d avg_pool{0}d"): _pooling,
    _for_each_rank("adaptive_avg_pool{0}d"): _adaptive_pooling,
    _for_each_rank("max_pool{0}d_with_indices_backward avg_pool{0}d_backward"): _scatter_back,
    "_adaptive_avg_pool2d_backward nll_loss_backward nll_loss2d_backward": _scatter_back,
    "slice_backward select_backward": _view_backward,
    "native_layer_norm_backward native_batch_norm_backward": _normalization_backward,
    "native_group_norm_backward": _normalization_backward,
    "scaled_dot_product_attention": _attention,
    " ".join(f"{name}_backward" for name in flops.FUSED_ATTENTION): _attention_backward,
    "lstm gru rnn_tanh rnn_relu": _recurrent,
    "embedding index_select": _slices,
    "gather take": lambda call: _gather(call.first, call.operands[1], 1),
    "embedding_backward embedding_dense_backward": _embedding_backward,
    "cat stack": _concatenation,
    "repeat": _repeating,
    "pad constant_pad_nd": _padding,
    "cross_entropy_loss mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy "
    "binary_cross_entropy_with_logits": _loss,
    "_local_scalar_dense": lambda call: _read(call.operands),
}
_RULES = {name: rule for names, rule in _BY_NAMES.items() for name in names.split()}


def _base_name(name: str) -> str:
    short = name.removeprefix("aten::")
    return short if short.endswith("__") else short.removesuffix("_")


@functools.cache
def rule_for(name: str) -> Rule | None:
    """The rule for one of torch's operators, such as `aten::add_`, if there is one."""
    base = _base_name(name)
    if base in _RULES:
        return _RULES[base]
    if base.startswith("_foreach_"):
        return _for_each
    # These have the tag, but return one bool, two tensors, and double precision.
    if base in ("equal", "frexp", "float_power"):
        return None
    overloads = schemas.overloads(f"aten::{base}")
    return _elementwise if any(torch.Tag.pointwise in one.tags for one in overloads) else None


def apply(name: str, pairs: Sequence[tuple[Any, Any]]) -> int | None:
    """The bytes of a call with these parameters and values, all of its tensors dense."""
    inputs = [(p, value) for p, value in pairs if not (p.kwarg_only and schemas.is_written(p))]
    values = {parameter.name: value for parameter, value in inputs}
    is_inplace = bool(inputs) and schemas.is_written(inputs[0][0])
    call = _Call(_base_name(name), values, schemas.operands(list(values.values())), is_inplace)
    rule = rule_for(name)
    try:
        return rule(call) if rule else None
    except (_NotKnown, ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        return None  # The profiler left out an argument that the rule needs.
    except RuntimeError:  # These dtypes do not promote.
        return None
