"""Observations of optimizers and models as they run, for the advice under a tree's headline."""

from typing import Any

import torch

from nbtime.capture.core import objects
from nbtime.capture.tracing.nodes import TreeNode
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


class Gradients:
    """Marks the models that build a graph in eval mode, until some backward pass runs."""

    def __init__(self) -> None:
        self._seen: set[TreeNode] = set()
        self._are_used = False

    def wants_to_see(self, node: TreeNode) -> bool:
        return not self._are_used and node not in self._seen and torch.is_grad_enabled()

    def see(self, node: TreeNode, module: torch.nn.Module | None, output: object) -> None:
        self._seen.add(node)
        is_inference = module is not None and not getattr(module, "training", False)
        if is_inference and any(t.grad_fn is not None for _, t in objects.tensors_in(output)):
            node.root.evidence = "unused gradients"

    def are_used(self) -> None:
        self._are_used = True
        while self._seen:
            self._seen.pop().root.evidence = None
