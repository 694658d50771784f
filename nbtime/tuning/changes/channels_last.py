"""The channels-last memory format."""

from collections.abc import Iterator

import torch
from torch import nn

from nbtime.tuning import edits, layouts
from nbtime.tuning.changes.base import Change, require, require_models
from nbtime.tuning.edits import Edit
from nbtime.tuning.workload import Workload

_FORMATS = {4: "channels_last", 5: "channels_last_3d"}


class ChannelsLast(Change):
    name, saving = "channels-last", 0.55

    def edits(self, workload: Workload) -> Iterator[Edit]:
        models, names = require_models(workload), workload.names
        layers = workload.called(nn.Conv2d | nn.Conv3d | nn.ConvTranspose2d | nn.ConvTranspose3d)
        require(layers, "no 2-D or 3-D convolution runs")
        ranks = {layer.weight.dim() for layer in layers}
        require(len(ranks) == 1, "the model mixes 2-D and 3-D convolutions")
        form = _FORMATS[ranks.pop()]
        is_done = all(_has_format(layer.weight, getattr(torch, form)) for layer in layers)
        require(not is_done, "the weights are already channels-last")
        owners = [name for name, model in models.items() if {*model.modules()} & {*layers}]
        code = edits.for_each(names, "module", owners, f"{{0}}.to(memory_format=torch.{form})")
        yield Edit(
            "channels-last",
            "Store convolution weights with the channels innermost. Activations follow them, so "
            "use .reshape() rather than .view(). safetensors needs .contiguous() copies.",
            code,
            has_fused_optimizer=layouts.has_fused_optimizer(workload),
            has_channels_last_weights=True,
        )


def _has_format(weight: torch.Tensor, form: torch.memory_format) -> bool:
    # `is_contiguous` is true of both formats for a 1×1 kernel, whose strides still decide.
    wanted = torch.empty(weight.shape, device="meta", memory_format=form)
    return weight.stride() == wanted.stride()
