"""Reading two tensors of one shape side by side, in chunks far smaller than either."""

import math
from collections.abc import Iterator

import numpy
import torch
from torch import Tensor

from nbtime.capture.core.storages import sparse_parts

#: A chunk is this fraction of its tensor, within these bounds on its elements.
CHUNKS, MIN_CHUNK, MAX_CHUNK = 256, 2**12, 2**16
#: Entries in no common order are read in several passes. A prime spreads rows and diagonals evenly.
PASS_COUNTS = (1, 3, 7, 11, 19, 37, 67, 131)
#: What sorting the entries of a pass takes for each, in bytes.
BYTES_PER_ENTRY = 64
_BY_ROW = (torch.sparse_csr, torch.sparse_bsr)
_BY_COLUMN = (torch.sparse_csc, torch.sparse_bsc)
_IN_BLOCKS = (torch.sparse_bsr, torch.sparse_bsc)
#: Positions in the flattened tensor, and the values there. Values at one position add up.
_Entries = tuple[Tensor, Tensor]


def is_sparse(tensor: Tensor) -> bool:
    return tensor.layout in (torch.sparse_coo, *_BY_ROW, *_BY_COLUMN)


def stored(tensor: Tensor) -> Tensor:
    """The elements that take up memory: a sparse tensor's values, or the tensor itself."""
    return sparse_parts(tensor)[-1] if is_sparse(tensor) else tensor


def _chunk_size(tensor: Tensor) -> int:
    return min(max(tensor.numel() // CHUNKS, MIN_CHUNK), MAX_CHUNK)


def _views(tensor: Tensor, size: int) -> Iterator[Tensor]:
    if tensor.numel() <= size:
        yield tensor
    elif (row := tensor.numel() // len(tensor)) > size:
        for index in range(len(tensor)):
            yield from _views(tensor[index], size)
    else:
        for start in range(0, len(tensor), size // row):
            yield tensor[start : start + size // row]


def split(tensor: Tensor) -> Iterator[Tensor]:
    """A strided tensor's elements in order, as flat tensors on the host."""
    for view in _views(tensor, _chunk_size(tensor)):
        yield (view.dequantize() if view.is_quantized else view).cpu().reshape(-1)


def _strided_entries(tensor: Tensor) -> Iterator[_Entries]:
    start = 0
    for chunk in split(tensor):
        yield torch.arange(start, start + len(chunk), device="cpu"), chunk
        start += len(chunk)


def _coordinate_entries(tensor: Tensor) -> Iterator[_Entries]:
    indices, values = sparse_parts(tensor)
    width = math.prod(values.shape[1:])
    for places, chunk in _strided_entries(values):
        entry, positions = (places // width).to(indices.device), torch.zeros_like(places)
        for size, coordinates in zip(tensor.shape, indices, strict=False):
            positions = positions * size + coordinates[entry].cpu()
        yield positions * width + places % width, chunk


def _compressed_entries(tensor: Tensor) -> Iterator[_Entries]:
    starts, plain, values = sparse_parts(tensor)
    batch_dims = plain.dim() - 1
    rows, columns, *dense = tensor.shape[batch_dims:]
    tall, wide = values.shape[batch_dims + 1 :][:2] if tensor.layout in _IN_BLOCKS else (1, 1)
    depth = math.prod(dense)
    block_row, block = wide * depth, tall * wide * depth
    for number, batch in enumerate(numpy.ndindex(*plain.shape[:-1])):
        for places, chunk in _strided_entries(values[batch]):
            entry, inside = (places // block).to(plain.device, plain.dtype), places % block
            major = torch.searchsorted(starts[batch], entry, right=True).cpu() - 1
            minor = plain[batch][entry].cpu().long()
            row, column = (major, minor) if tensor.layout in _BY_ROW else (minor, major)
            row = number * rows + row * tall + inside // block_row
            yield row * columns * depth + column * block_row + inside % block_row, chunk


def _entries_of_pass(tensor: Tensor, index: int, passes: int) -> _Entries:
    if not is_sparse(tensor):
        entries = _strided_entries(tensor)
    elif tensor.layout == torch.sparse_coo:
        entries = _coordinate_entries(tensor)
    else:
        entries = _compressed_entries(tensor)
    kept_positions, kept_values = [], []
    for positions, values in entries:
        (keep,) = torch.where(positions % passes == index)
        kept_positions.append(positions[keep])
        kept_values.append(values[keep])
    return torch.cat(kept_positions), torch.cat(kept_values)


def _nbytes(tensor: Tensor) -> int:
    return sum(part.nbytes for part in sparse_parts(tensor) or [tensor])


def _pass_count(first: Tensor, second: Tensor) -> int:
    """The fewest passes of which none takes more memory than the larger tensor."""
    needed = (stored(first).numel() + stored(second).numel()) * BYTES_PER_ENTRY
    allowed = max(_nbytes(first), _nbytes(second), MIN_CHUNK * BYTES_PER_ENTRY)
    return next((count for count in PASS_COUNTS if needed <= count * allowed), PASS_COUNTS[-1])


def _pairs_by_position(first: Tensor, second: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    passes = _pass_count(first, second)
    for index in range(passes):
        ours, our_values = _entries_of_pass(first, index, passes)
        theirs, their_values = _entries_of_pass(second, index, passes)
        positions, slots = torch.cat([ours, theirs]).unique(return_inverse=True)
        yield (
            our_values.new_zeros(len(positions)).index_add_(0, slots[: len(ours)], our_values),
            their_values.new_zeros(len(positions)).index_add_(0, slots[len(ours) :], their_values),
        )


def _are_stored_alike(first: Tensor, second: Tensor) -> bool:
    if first.layout != second.layout or stored(first).shape != stored(second).shape:
        return False
    if not is_sparse(first):
        return True
    if first.layout == torch.sparse_coo and not (first.is_coalesced() or second.is_coalesced()):
        return False
    return all(
        ours.shape == theirs.shape and all(torch.equal(*pair) for pair in pairs(ours, theirs))
        for ours, theirs in zip(sparse_parts(first)[:-1], sparse_parts(second)[:-1], strict=True)
    )


def pairs(first: Tensor, second: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Flat host tensors of corresponding elements, leaving out those that neither stores."""
    if _are_stored_alike(first, second):
        return zip(split(stored(first)), split(stored(second)), strict=True)
    return _pairs_by_position(first, second)
