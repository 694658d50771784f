"""Counting the parameter elements in and under each node. A count that cannot be read is None."""

import collections

import torch

from nbtime.capture.core import objects
from nbtime.capture.torch_private import private
from nbtime.capture.tracing import members
from nbtime.capture.tracing.nodes import Placed, TreeNode

_NEVER_PACKED = objects.PLAIN | {dict, set, collections.OrderedDict}


def count(placed: Placed) -> None:
    """Set the nodes' counts. A helper's parameters are its own, as in `model.parameters()`."""
    found: dict[int, torch.Tensor] = {}
    holders: dict[int, set[TreeNode]] = {}
    unknown: set[TreeNode] = set()
    for node, top in placed:
        node.parameters = node.trainable = 0
        for module in members.walk(top) if node.opaque else [top]:
            if _has_packed_weights(module):
                _add_with_owners(unknown, node)
            for _, parameter in members.registered(module, private.PARAMETERS):
                if torch.nn.parameter.is_lazy(parameter):
                    _add_with_owners(unknown, node)
                else:
                    found[id(parameter)] = parameter
                    _add_with_owners(holders.setdefault(id(parameter), set()), node)
    for key, nodes in holders.items():
        size, is_trainable = found[key].numel(), found[key].requires_grad
        for node in nodes:
            node.parameters = (node.parameters or 0) + size
            node.trainable = (node.trainable or 0) + (size if is_trainable else 0)
    for node in unknown:
        node.parameters = node.trainable = None


def _add_with_owners(nodes: set[TreeNode], start: TreeNode) -> None:
    for node in start.lineage():
        nodes.add(node)
        if node.is_helper:
            return


def _has_packed_weights(module: torch.nn.Module) -> bool:
    """Whether quantization or freezing has moved weights to where counting needs a copy."""
    if private.is_scripted(module):
        is_frozen = not hasattr(module, "training")
        return is_frozen or hasattr(module, private.PACKED_WEIGHTS)
    buffers = [buffer for _, buffer in members.registered(module, private.BUFFERS)]
    held = [*vars(module).values(), *buffers]
    return any(_is_packed(value) for value in held if type(value) not in _NEVER_PACKED)


def _is_packed(value: object) -> bool:
    if type(value) is torch.Tensor:
        return value.is_quantized or value.is_mkldnn
    return objects.is_a(value, private.SCRIPT_OBJECT)
