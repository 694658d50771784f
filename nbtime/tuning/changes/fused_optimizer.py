"""An optimizer's fused or multi-tensor implementation."""

from collections.abc import Iterator

import torch

from nbtime.tuning import edits, layouts
from nbtime.tuning.changes.base import Change, NotApplicable, require
from nbtime.tuning.edits import Edit
from nbtime.tuning.workload import Workload

_COMMENT = "Update all the weights in a few large kernels, as {0}(..., {1}=True) does."
_SET = "for {group} in {{0}}.param_groups:\n    {group}.update({settings})"
_MOVE_STEPS = """
for {weight}, {state} in {{0}}.state.items():  # A fused kernel counts steps on the device.
    if "step" in {state}:
        {state}["step"] = {state}["step"].to({weight}.device)"""
_CONFIGURE = """\
configured = {{call}}
for optimizer in tree_leaves(configured):
    for group in getattr(optimizer, "param_groups", []):
        group.update({settings})
return configured"""


def _faster_form(optimizer: torch.optim.Optimizer, device: torch.device) -> str | None:
    groups = optimizer.param_groups
    if any(group.get("fused") or group.get("differentiable") for group in groups):
        return None
    # Fused SGD fails once a weight gets its first gradient later than the rest of its group.
    with_momentum = (w for group in groups if group.get("momentum") for w in group["params"])
    has_idle_weights = any(weight not in optimizer.state for weight in with_momentum)
    if all("fused" in group for group in groups) and not has_idle_weights:
        return "fused"
    # An accelerator gets the multi-tensor form unless that is refused.
    unset = (False,) if device.type == "cuda" else (False, None)
    return "foreach" if all(group.get("foreach", True) in unset for group in groups) else None


class FusedOptimizer(Change):
    name, part, saving = "fused-optimizer", "optimizer", 0.7

    def edits(self, workload: Workload) -> Iterator[Edit]:
        require(workload.optimizers, "no optimizer takes a step")
        forms = {one: _faster_form(one, workload.device) for one in workload.optimizers}
        slow = [one for one, form in forms.items() if form]
        require(slow, "the optimizer is already fused, or has no faster form")
        kind, form = type(slow[0]).__name__, forms[slow[0]]

        def settings(optimizer: torch.optim.Optimizer) -> str:
            has_foreach = any(group.get("foreach") for group in optimizer.param_groups)
            return f"{forms[optimizer]}=True" + (", foreach=False" if has_foreach else "")

        names = workload.names
        if named := workload.named(slow):
            variables = {name: names.unused(name) for name in ("group", "weight", "state")}
            lines = []
            for name, optimizer in named.items():
                moves = forms[optimizer] == "fused" and workload.device.type != "cpu"
                template = _SET + (_MOVE_STEPS if moves else "")
                lines.append(
                    template.format(settings=settings(optimizer), **variables).format(name)
                )
            code = "\n".join(lines)
        else:
            code = _for_a_trainer(workload, settings(slow[0]))
        yield Edit(
            f"{form} {kind}",
            _COMMENT.format(kind, form),
            code,
            has_fused_optimizer="fused" in forms.values(),
            has_channels_last_weights=layouts.has_channels_last_weights(workload),
        )


def _for_a_trainer(workload: Workload, settings: str) -> str:
    """The code for an optimizer that Lightning or Hugging Face builds in each call."""
    names = workload.names
    for name, arguments in workload.training_arguments.items():
        if arguments.optim == "adamw_torch":
            return f'{name}.optim = "adamw_torch_fused"'

    def configures(value: object) -> bool:
        is_module = issubclass(type(value), torch.nn.Module) and hasattr(
            type(value), "configure_optimizers"
        )
        return is_module and any(id(part) in workload.modules for part in value.modules())  # type: ignore[attr-defined]

    if not (models := list(names.matching(configures))):
        raise NotApplicable(f"the code builds its optimizer itself: try {settings} there")
    name = names.unused("with_fused")
    definition = edits.decorator(name, _CONFIGURE.format(settings=settings), "configure")
    template = edits.wrapping(name + "({1})", "configure_optimizers")
    return f"{definition}\n{edits.for_each(names, 'module', models, template)}"
