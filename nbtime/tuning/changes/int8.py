"""8-bit linear layers for inference, through torchao."""

import importlib.util
from collections.abc import Iterator

import torch

from nbtime.tuning import edits
from nbtime.tuning.changes.base import Change, require, require_models
from nbtime.tuning.edits import Edit
from nbtime.tuning.workload import Workload

_FORMS = {
    "int8 weights and activations": "Int8DynamicActivationInt8WeightConfig",
    "int8 weights": "Int8WeightOnlyConfig",
}
_QUANTIZE = """\
if not any("torchao" in type(w).__module__ for w in {{0}}.parameters()):
    quantize_({{0}}, {config}())"""


class Int8(Change):
    name, saving = "int8", 0.1

    def may_gain_compiled(self, speedup: float, is_compiled: bool) -> bool:
        return speedup < 0.9  # It is slow until compiled, unless it touches too little to matter.

    def edits(self, workload: Workload) -> Iterator[Edit]:
        models = require_models(workload)
        require(not workload.has_backward, "it is for inference")
        layers = {
            one
            for one in workload.called(torch.nn.Linear)
            if type(one.weight) is torch.nn.Parameter
        }
        require(layers, "no unquantized Linear layer runs")
        require(importlib.util.find_spec("torchao"), "torchao is not installed")
        owners = [name for name, model in models.items() if layers & {*model.modules()}]
        for title, config in _FORMS.items():
            template = _QUANTIZE.format(config=config)
            yield Edit(
                title,
                "Round the weights of Linear layers to 8 bits. This cannot be undone, and no "
                "gradient passes through them afterwards: save the weights first.",
                edits.for_each(workload.names, "module", owners, template),
            )
