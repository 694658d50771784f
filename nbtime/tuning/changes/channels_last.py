"""The channels-last memory format."""

from collections.abc import Iterator

import torch
from torch import nn

from nbtime.capture.core.objects import is_a
from nbtime.tuning import edits
from nbtime.tuning.changes.base import Change, require, require_models
from nbtime.tuning.edits import Edit
from nbtime.tuning.workload import Workload

_FORMATS = {4: "channels_last", 5: "channels_last_3d"}
_FOLLOW = """\
# A fused optimizer silently misreads state whose layout differs from its weight's. So
# convert the state now and after loading, and save it in the default layout.
def {name}(optimizer):
    def convert(optimizer):
        for weight, state in optimizer.state.items():
            for key, value in state.items():
                if weight.dim() == {rank} and getattr(value, "shape", None) == weight.shape:
                    state[key] = torch.empty_like(weight, dtype=value.dtype).copy_(value)
    def portable(value):
        return value.contiguous() if value.dim() == {rank} else value
    convert(optimizer)
    optimizer.register_load_state_dict_post_hook(convert)
    optimizer.register_state_dict_post_hook(
        lambda _, saved: tree_map_only(torch.Tensor, portable, saved)
    )
"""


class ChannelsLast(Change):
    name, saving = "channels-last", 0.55

    def edits(self, workload: Workload) -> Iterator[Edit]:
        models, names = require_models(workload), workload.names
        layers = workload.called(nn.Conv2d | nn.Conv3d | nn.ConvTranspose2d | nn.ConvTranspose3d)
        require(layers, "no 2-D or 3-D convolution runs")
        ranks = {layer.weight.dim() for layer in layers}
        require(len(ranks) == 1, "the model mixes 2-D and 3-D convolutions")
        form = _FORMATS[rank := ranks.pop()]
        is_done = all(_has_format(layer.weight, getattr(torch, form)) for layer in layers)
        require(not is_done, "the weights are already channels-last")
        owners = [name for name, model in models.items() if {*model.modules()} & {*layers}]
        code = edits.for_each(names, "module", owners, f"{{0}}.to(memory_format=torch.{form})")
        weights = {id(weight) for name in owners for weight in models[name].parameters()}
        yield Edit(
            "channels-last",
            "Store convolution weights with the channels innermost. Activations follow them. Call "
            ".contiguous() on either before .view(), or before saving with safetensors.",
            code + _for_optimizers(workload, weights, rank),
        )


def _for_optimizers(workload: Workload, weights: set[int], rank: int) -> str:
    """The code that keeps each optimizer's state in the layout of its weights."""
    names, calls = workload.names, []
    name = names.unused("follow_layout")
    if named := names.matching(lambda value: _updates(value, weights)):
        calls.append(edits.for_each(names, "optimizer", list(named), name + "({0})"))
    built = [one for one in workload.optimizers if _updates(one, weights) and not names.of(one)]
    if models := list(workload.lightning_modules if workload.optimizers else ()):
        action = f"{name}(optimizer)"
        calls.append(edits.on_configured_optimizers(names, models, "with_layout", action))
    elif built:
        is_fused = any(group.get("fused") for one in built for group in one.param_groups)
        require(
            not (is_fused or workload.training_arguments),
            "the code builds its optimizer itself, and a fused one would misread the state in a "
            "checkpoint with the other layout",
        )
    return "\n".join(["\n", _FOLLOW.format(name=name, rank=rank), *calls]) if calls else ""


def _has_format(weight: torch.Tensor, form: torch.memory_format) -> bool:
    # `is_contiguous` is true of both formats for a 1×1 kernel, whose strides still decide.
    wanted = torch.empty(weight.shape, device="meta", memory_format=form)
    return weight.stride() == wanted.stride()


def _updates(value: object, weights: set[int]) -> bool:
    """A wrapper, such as Accelerate's, has no groups of its own."""
    groups = vars(value).get("param_groups", []) if is_a(value, torch.optim.Optimizer) else []
    return any(id(weight) in weights for group in groups for weight in group["params"])
