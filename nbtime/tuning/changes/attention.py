"""Fused attention kernels, by way of `scaled_dot_product_attention`."""

from collections.abc import Iterator
from typing import Any

import torch

from nbtime.capture.torch_private import private
from nbtime.tuning import edits
from nbtime.tuning.changes.base import Change, require, require_models
from nbtime.tuning.edits import Edit
from nbtime.tuning.workload import Workload

_BODY = 'if len(args) < 6:\n    kwargs.setdefault("need_weights", False)\nreturn {call}'


def _is_eager(module: Any) -> bool:
    """Whether it is a Hugging Face model that could leave its hand-written attention."""
    can_switch = hasattr(type(module), "set_attn_implementation")
    # transformers has no public names for these two.
    if not (can_switch and getattr(module, "_supports_sdpa", False)):
        return False
    return getattr(module.config, "_attn_implementation", None) == "eager"


def _outermost_eager(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    if _is_eager(module):
        yield module
    else:
        for child in module.children():
            yield from _outermost_eager(child)


def _keeps_weights(model: torch.nn.Module, layers: set[int]) -> bool:
    """Whether a hook or an attribute may take the attention weights, which no check would see."""
    for parent in model.modules():
        if own := [child for child in parent.children() if id(child) in layers]:
            has_tensor = any(isinstance(value, torch.Tensor) for value in vars(parent).values())
            if has_tensor or any(getattr(layer, private.HOOKS[0], None) for layer in own):
                return True
    return False


class Attention(Change):
    name, saving = "attention", 0.25

    def edits(self, workload: Workload) -> Iterator[Edit]:
        models, names = require_models(workload), workload.names
        eager = workload.named(
            [one for model in models.values() for one in _outermost_eager(model)]
        )
        if eager:
            template = '{0}.set_attn_implementation("sdpa")'
            yield Edit(
                "fused attention",
                "Use PyTorch's fused attention, which does not return the attention weights.",
                edits.for_each(names, "module", list(eager), template),
            )
            return
        layers = workload.named([workload.modules[key] for key in workload.default_attention])
        require(
            layers or not workload.has_compiled_code, "the layers in compiled code cannot be seen"
        )
        require(layers, "no attention layer has a faster setting")
        is_used = any(_keeps_weights(one, workload.default_attention) for one in models.values())
        require(not is_used, "the model may keep its attention weights")
        name = names.unused("without_weights")
        template = edits.wrapping(name + "({1})")
        yield Edit(
            "need_weights=False",
            "MultiheadAttention uses a fused kernel unless it has to return its weights, so they "
            "become None. Passing need_weights=False in your own call does the same.",
            f"{edits.decorator(name, _BODY)}\n"
            + edits.for_each(names, "layer", sorted(layers), template),
        )
