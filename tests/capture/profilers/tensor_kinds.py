"""Runs each kind of tensor under the profilers, and prints a line of JSON for each.

It is a process of its own, since what goes wrong here is an abort.
"""

import faulthandler
import json
import sys
import tempfile
import warnings

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import nbtime

#: Of float32, so 64 bytes.
DENSE = torch.ones(4, 4)


class Pair(torch.Tensor):
    """A wrapper subclass that does everything twice."""

    @staticmethod
    def __new__(cls, first, second):
        pair = torch.Tensor._make_wrapper_subclass(cls, first.shape, dtype=first.dtype)
        pair.halves = first, second
        return pair

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        halves = [tree_map_only(Pair, lambda pair, i=i: pair.halves[i], args) for i in (0, 1)]
        return Pair(*(func(*half, **kwargs or {}) for half in halves))


class Tagged(torch.Tensor):
    pass


def nested(layout):
    return torch.nested.nested_tensor([torch.ones(1, 4), torch.ones(3, 4)], layout=layout)


def distributed():
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    store = torch.distributed.FileStore(f"{FOLDER.name}/store", 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    return distribute_tensor(DENSE, init_device_mesh("cpu", (1,)), [Shard(0)])


def freed():
    tensor = DENSE.clone()
    tensor.untyped_storage().resize_(0)
    return tensor


def with_views(x):
    return x.clone().detach(), x.dim(), x.layout, x.device, x.numel()


def product(x):
    return x.clone(), x @ DENSE


def linear(x):
    return nn.functional.linear(x, DENSE), x.size(0), x.is_contiguous(), x.unbind()


def gradient(x):
    return torch.autograd.grad(nn.functional.linear(x, DENSE).values().sum(), x)


KINDS = {
    "dense": (DENSE.clone, with_views),
    "coo": (DENSE.to_sparse, product),
    "csr": (DENSE.to_sparse_csr, product),
    "csc": (DENSE.to_sparse_csc, product),
    "bsr": (lambda: DENSE.to_sparse_bsr((2, 2)), with_views),
    "bsc": (lambda: DENSE.to_sparse_bsc((2, 2)), with_views),
    "nested": (lambda: nested(torch.strided), linear),
    "jagged": (lambda: nested(torch.jagged), linear),
    "jagged training": (lambda: nested(torch.jagged).requires_grad_(), gradient),
    "jagged inference": (lambda: nested(torch.jagged), torch.inference_mode()(linear)),
    "nested transposed": (lambda: nested(torch.strided), lambda x: (x * 2).transpose(1, 2)),
    "quantized": (lambda: torch.quantize_per_tensor(DENSE, 0.1, 0, torch.qint8), with_views),
    "meta": (lambda: DENSE.to("meta"), lambda x: (x.clone(), x @ x)),
    "complex": (lambda: DENSE.to(torch.complex64), lambda x: (x.conj() @ x, x.real)),
    "mkldnn": (DENSE.to_mkldnn, with_views),
    "subclass": (lambda: DENSE.as_subclass(Tagged), with_views),
    "wrapper": (lambda: Pair(DENSE.clone(), DENSE.clone()), with_views),
    "vmap": (DENSE.clone, lambda x: torch.vmap(nn.Tanh())(x)),
    "freed": (freed, lambda x: (x.detach(), torch.empty_like(x))),
    "dtensor": (distributed, lambda x: (x * 2).t()),
}


class Holder(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.use = use

    def forward(self, x):
        return self.use(x)


def run_profiled(x, model):
    with nbtime.allocations() as log:
        kept = model(x)
    tree = nbtime.profile(lambda: model(x), repeat=1, ops=True, memory=True)
    timing = nbtime.measure(lambda: model(x), once=True, ops=True, memory=True)
    assert str(tree) and str(timing) and tree.operators.rows and kept is not None
    return [log.alive_bytes, tree.allocations.alive_bytes, timing.allocations.alive_bytes]


if __name__ == "__main__":
    faulthandler.enable()
    warnings.simplefilter("ignore")
    FOLDER = tempfile.TemporaryDirectory()
    for kind in sys.argv[1:] or KINDS:
        make, use = KINDS[kind]
        try:
            use(x := make())
        except (RuntimeError, AttributeError, ImportError):
            outcome = None  # This torch cannot run it plainly.
        else:
            try:
                outcome = run_profiled(x, Holder(use))
            except Exception as error:
                outcome = repr(error)
        print(json.dumps([kind, outcome]), flush=True)
