"""Mixed precision."""

from collections.abc import Iterator

import torch

from nbtime import units
from nbtime.tuning import edits
from nbtime.tuning.changes.base import Change, require, require_models
from nbtime.tuning.edits import Edit
from nbtime.tuning.workload import Workload

_BODY = """\
with torch.autocast("{device}", dtype=torch.{dtype}):
    output = {{call}}
"""
_CAST_TENSOR = "return output.float() if output.dtype == torch.{dtype} else output"
_CAST_ALL = """\
return tree_map_only(
    torch.Tensor, lambda t: t.float() if t.dtype == torch.{dtype} else t, output
)"""


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        with torch.cuda.device(device):
            return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type != "mps"


class Autocast(Change):
    name, saving = "autocast", 0.5

    def edits(self, workload: Workload) -> Iterator[Edit]:
        models, device = require_models(workload), workload.device
        require(torch.amp.is_autocast_available(device.type), f"{device.type} has no autocast")
        require(not workload.has_autocast, "the code already uses autocast")
        dtypes = {weight.dtype for model in models.values() for weight in model.parameters()}
        require(torch.float32 in dtypes, "the weights are not float32")
        require(not dtypes & {torch.float16, torch.bfloat16}, "some weights are already 16-bit")
        # Without a scaler, small gradients underflow in float16.
        allows_float16 = workload.has_scaler or not workload.has_backward
        if not _has_bfloat16(device):
            require(
                allows_float16, f"{device} lacks bfloat16, and float16 training needs a GradScaler"
            )
            yield self._edit(workload, "float16")
            return
        yield self._edit(workload, "bfloat16")
        if allows_float16 and device.type != "cpu":  # It has three more bits of precision.
            yield self._edit(workload, "float16", after=("inexact", "failed"))

    def _edit(self, workload: Workload, dtype: str, after: tuple[str, ...] | None = None) -> Edit:
        names, entries = workload.names, workload.entries
        cast = _CAST_TENSOR if all(entry.returns_a_tensor for entry in entries) else _CAST_ALL
        body = (_BODY + cast).format(device=workload.device.type, dtype=dtype)
        name = names.unused("with_autocast")
        comment = f"Compute in {dtype} where that is safe. Weights and outputs stay in float32"
        if others := sorted({cls for entry in entries for cls in entry.returned_objects}):
            comment += f", except the tensors inside {units.listing(others)}: use .float() on those"
        return Edit(
            f"{dtype} autocast",
            comment + ".",
            f"{edits.decorator(name, body)}\n{edits.wrap_entries(names, entries, name + '({1})')}",
            after,
        )
