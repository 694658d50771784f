"""Where each kind of tensor keeps its data."""

import torch

from nbtime.capture.core import objects
from nbtime.capture.torch_private import private

#: A storage, with the dense tensor that describes it.
Described = tuple[torch.Tensor, torch.UntypedStorage]
_USUAL_TYPES = (torch.Tensor, torch.nn.Parameter)


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def is_usual(tensor: torch.Tensor) -> bool:
    """Whether it has one storage and evenly spaced elements, like nearly every tensor."""
    return type(tensor) in _USUAL_TYPES and tensor.layout is torch.strided and not tensor.is_nested


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it is a wrapper subclass such as DTensor, whose storage has a size but no memory."""
    if not private.dispatches_in_python(tensor):
        return False
    try:
        storage = torch.Tensor.untyped_storage(tensor)
        return storage.device.type == "meta" or not storage.data_ptr()
    except RuntimeError:
        return True


def sparse_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """A sparse tensor's index tensors followed by its values. Empty for any other layout."""
    if tensor.layout is torch.sparse_coo:
        return private.sparse_parts(tensor)
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        indices = tensor.crow_indices(), tensor.col_indices()
    elif tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        indices = tensor.ccol_indices(), tensor.row_indices()
    else:
        return []
    return [*indices, (tensor.detach() if tensor.requires_grad else tensor).values()]


def _unpack(tensor: torch.Tensor) -> list[objects.Visit]:
    if torch.nn.parameter.is_lazy(tensor):
        return []
    if is_wrapper(tensor):
        return [(part,) for _, part in objects.tensors_in(objects.attributes(tensor), depth=0)]
    return [(part,) for part in ([tensor.values()] if tensor.is_nested else sparse_parts(tensor))]


def dense_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The dense tensors that hold a tensor's data. MKL-DNN and lazy tensors have none."""
    return [
        part
        for (part,) in objects.walk([(tensor,)], _unpack, depth_first=True)
        if not (torch.nn.parameter.is_lazy(part) or is_wrapper(part)) and is_dense(part)
    ]


def storages_of(tensor: torch.Tensor) -> list[Described]:
    found = []
    for part in [tensor] if is_usual(tensor) else dense_parts(tensor):
        try:
            found.append((part, part.untyped_storage()))
        except RuntimeError:  # The wrappers of vmap and grad have none.
            continue
    return found
