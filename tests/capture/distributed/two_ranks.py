"""One rank of a two-process DistributedDataParallel job. Arguments: its rank and a shared file."""

import gc
import sys

import torch
import torch.distributed.nn  # If loaded later, its default arguments would keep the group alive.
from torch import distributed, nn
from torch.distributed import barrier

import nbtime
from tests.zoo import Layer, assert_identical, cost, named_rows, rows


def main(rank, path):
    distributed.init_process_group("gloo", init_method=f"file://{path}", rank=rank, world_size=2)
    inner = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), Layer(0.1, 0.1))
    model, x = nn.parallel.DistributedDataParallel(inner), torch.randn(8, 4) + rank
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step():
        model(x).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        cost(3 * rank)  # Left to themselves, the ranks would choose different counts.

    before = [parameter.clone() for parameter in model.parameters()]
    timing = nbtime.measure(step, budget=0.2 + rank)
    tree = nbtime.profile(step, budget=0.2 + rank, ops=True, timeline=True)
    sweep = nbtime.sweep({"a": step, "b": step}, budget=0.2)
    assert_identical(list(model.parameters()), before)
    assert rows(tree)["module.2"]["backward_s"] > 0
    assert named_rows(tree)["communication"]["calls"] == 1

    depths = {row.name: row.depth for row in tree.timeline.rows}
    assert depths["communication"] == depths["backward"] + 1

    def talk():
        model(x)
        distributed.all_reduce(x.clone(), async_op=True).wait()
        barrier()

    talks = named_rows(nbtime.profile(talk, repeat=1))["communication"]
    assert (talks["calls"], talks["type"]) == (3, "all_reduce, wait and 1 more")
    if rank == 0:  # Code that does not communicate can be timed by one rank alone.
        assert nbtime.measure(lambda: x + 1, budget=0.05).samples
    nbtime.decorate(model)
    for _ in range(3):
        step()
    assert rows(nbtime.tree(model))["module.0"]["calls"] == 3
    counts = [len(timing.samples), timing.number, len(sweep.cells[0].timing.samples)]
    print(counts, inner[0].weight.tolist())


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
    # Free the group, which joins gloo's threads. One that still runs at exit can abort Python.
    gc.collect()
    distributed.destroy_process_group()
