"""What can be seen of an optimizer's settings, for the advice under a tree's headline."""

from typing import Any

import torch

from nbtime.results.tree import Evidence


def _faster_form(group: dict[str, Any]) -> Evidence | None:
    trained = [parameter for parameter in group["params"] if parameter.requires_grad]
    if not trained or any(group.get(key) for key in ("fused", "foreach", "differentiable")):
        return None
    grads = (parameter.grad for parameter in trained)
    if any(grad is not None and grad.is_sparse for grad in grads):
        return None
    kinds = {parameter.device.type for parameter in trained}
    # Torch's fused Adagrad came to the CPU first.
    fusable = {"cpu"} if "lr_decay" in group else {"cpu", "cuda"}
    if "fused" in group and kinds <= fusable and all(p.is_floating_point() for p in trained):
        return "not fused"
    # A GPU gets the foreach form unless it is refused, and the CPU gains little by it.
    return "not foreach" if group.get("foreach") is False and kinds == {"cuda"} else None


def of_optimizer(optimizer: torch.optim.Optimizer) -> Evidence | None:
    """The faster form that all its groups could take, and none does."""
    found = {_faster_form(group) for group in optimizer.param_groups if group["params"]}
    return found.pop() if len(found) == 1 else None
