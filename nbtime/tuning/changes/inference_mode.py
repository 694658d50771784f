"""Not recording gradients that nothing uses."""

from collections.abc import Iterator

from nbtime.tuning import edits
from nbtime.tuning.changes.base import Change, require, require_models
from nbtime.tuning.edits import Edit
from nbtime.tuning.workload import Workload

_BODY = """\
inputs = tree_leaves([*args, *kwargs.values()])
if {training}any(getattr(x, "requires_grad", False) for x in inputs):
    return {{call}}
with torch.{mode}():
    return {{call}}"""


class InferenceMode(Change):
    name, saving = "inference-mode", 0.2

    def may_gain_compiled(self, speedup: float, is_compiled: bool) -> bool:
        return is_compiled  # The compiler fuses more where nothing is saved for backward.

    def edits(self, workload: Workload) -> Iterator[Edit]:
        require_models(workload)
        require(not workload.has_backward, "the code runs a backward pass")
        entries = [entry for entry in workload.entries if not entry.is_in_inference_mode]
        require(entries, "the code already uses inference mode")
        is_eval = not any(id(entry.module) in workload.in_training_mode for entry in entries)
        is_eval &= not any(entry.module.training for entry in entries)
        is_eval &= all(map(edits.is_method, entries))
        name = workload.names.unused("without_gradients")
        training, first = ("self.training or ", "self, ") if is_eval else ("", "")
        for mode, after in (("inference_mode", None), ("no_grad", ("failed",))):
            code = edits.decorator(name, _BODY.format(mode=mode, training=training), first=first)
            code += "\n" + edits.wrap_entries(workload.names, entries, name + "({1})")
            comment = "Record no gradients, unless an input needs them. " + (
                "The weights then get none in eval mode. After .train(), training works as before."
                if is_eval
                else "Leave this out where the model is to be trained."
            )
            if mode == "inference_mode":
                comment += " To change the outputs in place, or train another model on them, "
                comment += ".clone() them first."
            yield Edit(f"torch.{mode}", comment, code, after)
