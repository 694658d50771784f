"""Stragglers on real gloo ranks, and the size of a job that can be gathered."""

import json
import os
import subprocess
import sys
import tempfile
import time
from unittest import mock

import torch
from torch import distributed, nn

import nbtime
from nbtime import units
from nbtime.capture.tracing import collectives
from tests import simulated_ranks
from tests.benchmarks.tools import Figure, at_least, at_most, must_miss, seconds, shell

RANKS, LAYERS, BASE_MS, PLANTED_MS = 4, 4, 3, 12
CLEAN_TRIALS = 20
#: How long the planted sleeps took. A list on the model would be put back with it.
_slept = []


class Sleeper(nn.Linear):
    """Reads the clock itself, since a sleep lasts longer than it is asked to."""

    def __init__(self):
        super().__init__(16, 16)
        self.extra_ms = 0

    def forward(self, x):
        time.sleep(BASE_MS / 1e3)
        if self.extra_ms:
            _slept.append(seconds(lambda: time.sleep(self.extra_ms / 1e3)))
        return super().forward(x)


def _training(kind):
    torch.manual_seed(0)
    model = nn.Sequential(*[nn.Sequential(Sleeper(), nn.ReLU()) for _ in range(LAYERS)])
    layers = [block[0] for block in model]
    if kind == "DDP":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh("cpu", (RANKS,))
        for part in (*model, model):
            fully_shard(part, mesh=mesh)
    optimizer, x = torch.optim.SGD(model.parameters(), 0.01), torch.randn(8, 16)

    def step():
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return model, layers, step


def _trial(kind, is_decorated, slow_rank=None):
    """The findings, each as its rank, its module and its error."""
    model, layers, step = _training(kind)
    slow = layers[(slow_rank or 0) % LAYERS]
    step()
    _slept.clear()
    if distributed.get_rank() == slow_rank:
        slow.extra_ms = PLANTED_MS
    if is_decorated:
        nbtime.decorate(model)
        for _ in range(calls := 20):
            step()
        result = nbtime.gather(nbtime.tree(model))
        nbtime.undecorate(model)
    else:
        calls, result = 1, nbtime.gather(nbtime.profile(step, repeat=6))
    truth = torch.tensor(sum(_slept) / max(len(_slept), 1))
    distributed.all_reduce(truth)
    return [
        (f.where["dist_rank"], f.module, f.value / calls / (truth.item() or 1.0) - 1)
        for f in result.findings
    ]


def _loader_trial(kind, every, slow_rank=None):
    """As `_trial`, for a decorated model whose loader is slow. There is no gap before the first."""
    model, _, step = _training(kind)
    step()
    nbtime.decorate(model, every=every)
    slept = torch.zeros(())
    for number in range(8 * every if every > 1 else 20):
        time.sleep(BASE_MS / 1e3)
        if number and distributed.get_rank() == slow_rank:
            slept += seconds(lambda: time.sleep(PLANTED_MS / 1e3))
        step()
    result = nbtime.gather(nbtime.tree(model))
    nbtime.undecorate(model)
    distributed.all_reduce(slept)
    truth = slept.item() or 1.0
    return [(f.where["dist_rank"], f.module, f.value / truth - 1) for f in result.findings]


def _rank(rank, store):
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    found = {}
    for kind in ("DDP", "FSDP2"):
        for tool, is_decorated in (("profile", False), ("decorate", True)):
            found[f"{kind}, {tool}"] = {
                "planted": [_trial(kind, is_decorated, slow) for slow in range(RANKS)],
                "clean": [_trial(kind, is_decorated) for _ in range(CLEAN_TRIALS)],
            }
        for every in (1, 5):
            found[f"{kind}, a loader, every={every}"] = {
                "planted": [_loader_trial(kind, every, slow) for slow in range(RANKS)],
                "clean": [_loader_trial(kind, every) for _ in range(CLEAN_TRIALS)],
            }
    with mock.patch.object(collectives, "until_pass_returns", lambda lane, steps: None):
        found["loader fault"] = [_loader_trial("DDP", 1, slow) for slow in range(RANKS)]
    with mock.patch.object(collectives, "timed", lambda lane, call, args, kw: call(*args, **kw)):
        found["fault"] = {"planted": [_trial("FSDP2", False, slow) for slow in range(RANKS)]}
    if rank == 0:
        print(json.dumps(found))
    distributed.destroy_process_group()


def _named(title, planted):
    def is_right(slow, found):
        place = "between calls" if "loader" in title else f".{slow % LAYERS}.0"
        return len(found) == 1 and found[0][0] == slow and str(found[0][1]).endswith(place)

    right = sum(is_right(slow, found) for slow, found in enumerate(planted))
    return at_least(f"{title}: the rank and place named, of {RANKS}", right, RANKS, str)


def stragglers():
    """four gloo ranks on loopback, with 12 ms planted in a layer or the loader of each in turn"""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "tests.benchmarks.ranks", f"{folder}/store"]
        found = json.loads(subprocess.check_output(command, timeout=900).splitlines()[-1])
    faulty = _named("FSDP2", found.pop("fault")["planted"])
    faulty_loader = _named("a loader", found.pop("loader fault"))
    for title, trials in found.items():
        figure = _named(title, trials["planted"])
        yield figure
        if title == "FSDP2, profile":
            yield must_miss("waiting counted as work", faulty, figure)
        if title == "DDP, a loader, every=1":
            yield must_miss("the wait for gradients counted as work", faulty_loader, figure)
        errors = [abs(error) for trial in trials["planted"] for _, _, error in trial]
        yield at_most("    worst error of the excess", max(errors, default=1.0), 0.1, units.percent)
        alarms = sum(map(bool, trials["clean"]))
        yield at_most(f"    false alarms in {CLEAN_TRIALS} runs", alarms, 1, str)


def many_ranks():
    """1,024 simulated ranks of a 300-module tree: unpickling, joining and drawing with sliders"""
    from IPython.utils.capture import capture_output

    from nbtime.notebook.output import Output
    from nbtime.notebook.widgets.panel import SweepPanel

    shell()
    blocks = [nn.Sequential(*[nn.Linear(4 + i, 4 + i) for _ in range(12)]) for i in range(23)]
    model, inputs = nn.ModuleList(blocks), [torch.ones(4 + i) for i in range(23)]
    tree = nbtime.profile(lambda: [block(x) for block, x in zip(model, inputs, strict=True)])
    slow = tree.rows[100].name
    trees = [
        simulated_ranks.jittered(tree, rank, slow if rank == 700 else None, tree.total_s / 4)
        for rank in range(1024)
    ]
    sent, shown = simulated_ranks.sent_by(trees), {}
    del trees[1:]

    def gather_and_draw():
        shown["result"] = simulated_ranks.receive(trees[0], sent)
        with capture_output() as captured:
            SweepPanel(shown["result"], Output(), None)
        shown["bytes"] = len(json.dumps(captured.outputs[-1].data))

    yield Figure("rows in a tree", str(len(tree.rows)))
    yield at_most("gathering and drawing", seconds(gather_and_draw), 10, units.seconds)
    yield at_most("the output", shown["bytes"], 10**6, "{:,} bytes".format)
    found = [(f.where["dist_rank"], f.module) for f in shown["result"].findings]
    yield Figure("the straggler", str(found), str([(700, slow)]), found == [(700, slow)])
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/job.json"
        yield Figure("saving", units.seconds(seconds(lambda: shown["result"].save(path))))
        yield Figure("its file", units.size(os.path.getsize(path)))
        yield Figure("loading", units.seconds(seconds(lambda: nbtime.load(path))))


ALL = [stragglers, many_ranks]

if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.multiprocessing.start_processes(_rank, (sys.argv[1],), RANKS, start_method="fork")
