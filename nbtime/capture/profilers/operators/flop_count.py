"""Counts the FLOPs of one call with its nested calls, and says whether the count is partial."""

import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

from nbtime.capture.profilers.kineto import events
from nbtime.capture.profilers.kineto.events import Kind, Span
from nbtime.capture.profilers.operators import flops, schemas, user_formulas


class Count(NamedTuple):
    #: None where nothing was counted.
    flops: int | None = None
    #: Whether there is arithmetic that could not be counted.
    is_partial: bool = False
    #: The dtype of the largest product.
    dtype: str | None = None
    #: Whether a product was larger than its recorded shapes, which under `vmap` are one example's.
    is_batched: bool = False


_NOTHING, _UNKNOWN = Count(), Count(is_partial=True)
_TORCHS_OWN = frozenset(
    "aten prim prims profiler quantized _quantized sparse mkl mkldnn mkldnn_prepacked onednn "
    "inductor c10d _c10d_functional _c10d_functional_autograd c10d_functional _dtensor fsdp".split()
)
# Each of these matches a whole word of a name.
_PRODUCT_WORD = re.compile(
    r"(b|s|hsp|int4|add|addb|baddb|sspadd)?mm|q?matmul|(add)?mv|v?dot|addr|q?conv(olution|\dd)?"
    r"|(q|bi|tri)?linear|rnn|lstm|gru|attention"
)
_OPAQUE_WORD = re.compile(
    r"cholesky|(sp)?solve|lu|ldl|qr|geqrf|or[gm]qr|svd|eigh?|eigvals|(slog)?det|inv|lstsq"
    r"|householder|c2c|r2c|c2r|[cp]dist"
)
#: These are named after a product, but only prepare for one or finish it.
_NO_PRODUCT = re.compile(r"upsample|_(pre|un)pack(_|$)|reorder|flatten_weight|_thnn_\w+_cell")
#: Other operators that call products, whose dtype autocast may change on the way.
_HOLD_PRODUCTS = frozenset(
    {"aten::einsum", "aten::tensordot", "aten::inner", "aten::_transformer_encoder_layer_fwd"}
)
_REAL = re.compile(r"b?float(8_\w+|16|32|64)")


@functools.lru_cache(maxsize=4096)
def _arithmetic(name: str) -> Literal["plain", "product", "opaque"]:
    """What an operator's name says of its arithmetic.

    Plain work is elementwise or the like, and by convention not counted. A product multiplies
    matrices, itself or through others. Opaque ones may do any amount besides what they call.
    """
    namespace, _, short = name.partition("::")
    if namespace not in _TORCHS_OWN:
        return "opaque"
    if name in flops.FORMULAS:
        return "product"
    if _NO_PRODUCT.search(short):
        return "plain"
    words = short.split("_")
    if any(map(_OPAQUE_WORD.fullmatch, words)):
        return "opaque"
    return "product" if any(map(_PRODUCT_WORD.fullmatch, words)) else "plain"


def has_products(name: str) -> bool:
    return _arithmetic(name) == "product" or name in _HOLD_PRODUCTS


def count(span: Span) -> Count:
    """Count the FLOPs of an operator's span, or of a kernel that no operator launched."""
    if span.kind is Kind.OPERATOR:
        return _count(span, user_formulas.registered())
    if span.name.startswith(("Memcpy", "Memset")):
        return _NOTHING
    return _as_partial(_total(schemas.called(span), user_formulas.registered()))


def _as_partial(found: Count) -> Count:
    return Count(found.flops, True, found.dtype, found.is_batched)


def _count(span: Span, formulas: Mapping[str, user_formulas.Formula]) -> Count:
    if formula := formulas.get(span.name):
        if inner := schemas.passed_on(span):
            return _total(inner, formulas)
        found = user_formulas.count(formula, span.name, span.arguments)
        return Count(found, is_partial=found is None)
    arithmetic = _arithmetic(span.name)
    if arithmetic == "product":
        return _product(span, formulas)
    inside = _total(schemas.called(span), formulas) if span.children else _NOTHING
    return _as_partial(inside) if arithmetic == "opaque" else inside


def _total(spans: Iterable[Span], formulas: Mapping[str, user_formulas.Formula]) -> Count:
    counts = [found for span in spans if (found := _count(span, formulas)) is not _NOTHING]
    if len(counts) <= 1:
        return counts[0] if counts else _NOTHING
    known = [found.flops for found in counts if found.flops is not None]
    largest = max(counts, key=lambda found: found.flops or 0)
    is_partial = any(found.is_partial for found in counts)
    is_batched = any(found.is_batched for found in counts)
    return Count(sum(known) if known else None, is_partial, largest.dtype, is_batched)


def _product(span: Span, formulas: Mapping[str, user_formulas.Formula]) -> Count:
    if _is_padded(span):
        return _UNKNOWN
    if span.name in flops.FORMULAS:
        if inner := schemas.passed_on(span):
            return _total(inner, formulas)
        # A semi-structured sparse tensor looks dense until its own kernel is called.
        if any("sparse" in inner.name for inner in schemas.called(span)):
            return _UNKNOWN
        if not _has_nested_input(span):
            return _own_or_batched(span, formulas)
    inside = _total(schemas.called(span), formulas)
    return _UNKNOWN if inside.flops is None else inside


def _own_or_batched(span: Span, formulas: Mapping[str, user_formulas.Formula]) -> Count:
    """The count by formula, unless the nested products are larger, as they are under `vmap`."""
    own, inside = _by_formula(span.name, span.arguments), _total(schemas.called(span), formulas)
    is_batched = own.flops is not None and (inside.flops or 0) > own.flops
    return Count(inside.flops, inside.is_partial, inside.dtype, True) if is_batched else own


def _has_nested_input(span: Span) -> bool:
    """Whether the first input is a nested tensor, which the profiler records as None."""
    return bool(span.arguments) and span.arguments[0] is None


def _is_padded(span: Span) -> bool:
    """Whether ragged input was padded, so that the products inside are larger than the work."""
    if not _has_nested_input(span):
        return False
    names = (inner.name for inner in events.walk([span]))
    return any("padded" in name or "multi_head_attention" in name for name in names)


@functools.lru_cache(maxsize=4096)
def _by_formula(name: str, arguments: tuple[Any, ...]) -> Count:
    operands = schemas.operands(arguments)
    if not operands or any(operand.layout.startswith("sparse") for operand in operands):
        return _UNKNOWN
    dtype = operands[0].dtype or ""
    is_complex = dtype.startswith("complex")
    if not (is_complex or _REAL.fullmatch(dtype)):
        return _UNKNOWN
    try:
        real = flops.FORMULAS[name](*arguments)
    except (AttributeError, IndexError, TypeError, ValueError):
        return _UNKNOWN
    return Count(real * (flops.COMPLEX_FACTOR if is_complex else 1), False, dtype)
