"""Where each kind of tensor keeps its data."""

import torch

from nbtime.capture.core import objects
from nbtime.capture.torch_private import private

#: A storage, with the dense tensor that describes it.
Described = tuple[torch.Tensor, torch.UntypedStorage]
_DENSE_TYPES = (torch.Tensor, torch.nn.Parameter)


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def storages_of(tensor: torch.Tensor) -> list[Described]:
    """The storages that hold a tensor's data. MKL-DNN tensors show none."""
    if type(tensor) in _DENSE_TYPES and is_dense(tensor):
        return _own_storage(tensor)
    found, todo = [], [tensor]
    seen: dict[int, torch.Tensor] = {}
    while todo:
        part = todo.pop()
        if id(part) not in seen and not torch.nn.parameter.is_lazy(part):
            seen[id(part)] = part
            inner = _inner_tensors(part)
            found += _own_storage(part) if inner is None else []
            todo += reversed(inner or [])
    return found


def _own_storage(tensor: torch.Tensor) -> list[Described]:
    try:
        return [(tensor, tensor.untyped_storage())]
    except RuntimeError:  # The wrappers of vmap and grad have none.
        return []


def _inner_tensors(tensor: torch.Tensor) -> list[torch.Tensor] | None:
    """None for a tensor whose own storage holds its data."""
    if private.dispatches_in_python(tensor) and not _has_real_storage(tensor):
        return [part for _, part in objects.tensors_in(objects.attributes(tensor), depth=0)]
    if tensor.is_nested:
        return [tensor.values()]
    if tensor.layout is torch.sparse_coo:
        return private.sparse_parts(tensor)
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return None if tensor.layout is torch.strided else []


def _has_real_storage(tensor: torch.Tensor) -> bool:
    """A wrapper's storage has a size, but no memory."""
    try:
        storage = torch.Tensor.untyped_storage(tensor)
        return storage.device.type != "meta" and storage.data_ptr() != 0
    except RuntimeError:
        return False
