"""One rank of a two-process FSDP2 job. Arguments: its rank and a shared file."""

import itertools
import sys

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import nbtime
from nbtime.capture.state import snapshot
from nbtime.notes import LEADING, OF_ALL_VARIANTS
from tests.zoo import assert_identical


class Job:
    def __init__(self, mesh):
        torch.manual_seed(0)
        # Odd sizes, so that the shards are uneven.
        self.model = nn.Sequential(nn.Linear(5, 7), nn.Dropout(), nn.Linear(7, 3))
        fully_shard(self.model[0], mesh=mesh)
        fully_shard(self.model, mesh=mesh)
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.1)
        self.x = torch.randn(4, 5) + mesh.get_rank()

    def step(self):
        loss = self.model(self.x).square().sum()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()

    @torch.no_grad()
    def infer(self):
        self.model(self.x)

    def nothing(self):
        pass


TOOLS = [
    lambda job: nbtime.measure(job.step, budget=0.05),
    lambda job: nbtime.measure(job.infer, number=1, repeat=2),
    lambda job: nbtime.profile(job.step, repeat=2, ops=True, memory=True),
    lambda job: nbtime.sweep({"infer": job.infer, "step": job.step}, number=1, repeat=3),
]


def outcome(mesh, before, tool):
    job = Job(mesh)
    before(job)
    notes = tool(job).notes if tool else []
    assert [note for note in notes if note.code in (*OF_ALL_VARIANTS, *LEADING)] == []
    return [job.step() for _ in range(3)], [p.full_tensor() for p in job.model.parameters()]


def main(rank, path):
    distributed.init_process_group("gloo", init_method=f"file://{path}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    # The root is left unsharded by inference, and has no unsharded weights before its first call.
    for limit, before in itertools.product(
        (snapshot.SMALL_BYTES, 0), (Job.nothing, Job.step, Job.infer)
    ):
        snapshot.SMALL_BYTES = snapshot.MEDIUM_BYTES = limit
        expected = outcome(mesh, before, None)
        for tool in TOOLS:
            assert_identical(outcome(mesh, before, tool), expected)
    print(expected[1][0].tolist())
    distributed.barrier()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
