"""The total peak, its roles, what is saved for backward, and who holds what."""

import functools
import sys

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import nbtime
from nbtime.capture.core import devices
from nbtime.capture.profilers.memory import peaks, profiler
from nbtime.capture.torch_private import private
from nbtime.notes import Code
from tests.capture.profilers.allocation_logs import log_of, mlp
from tests.capture.wording import flat
from tests.zoo import Calls, cost, rows

pytestmark = pytest.mark.usefixtures("clock")
reads_graphs = pytest.mark.skipif(not private.CAN_READ_SAVED, reason="this torch cannot")
BOOKKEEPING = 64  # Room for losses, step counts and other scalars.


def training(model, x):
    optimizer = torch.optim.Adam(model.parameters(), fused=not x.is_meta)

    def step():
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    return step


@reads_graphs
@pytest.mark.parametrize("once", [False, True])
def test_the_total_peak_of_a_step_by_role(once):
    step, weights, hidden = training(mlp(), torch.ones(100, 16)), 2 * 16 * 64 * 4, 100 * 64 * 4
    step()
    log = log_of(step, once=once)
    # In GELU's backward: its saved input, a gradient coming and one going.
    assert log.roles == {
        "parameters": weights,
        "buffers": 0,
        "gradients": weights // 2,
        "optimizer": 2 * weights + 8,
        "inputs": 6400,
        "activations": 2 * hidden,
        "temporaries": pytest.approx(hidden, abs=BOOKKEEPING),
    }
    assert log.total_peak_bytes == sum(log.roles.values())
    assert log.resident_bytes == 4 * weights + 8 + 6400
    assert "Memory peaks at 109 KiB in backward" in flat(log)


def test_the_state_of_a_fresh_optimizer_is_shown():
    log = log_of(training(mlp(), torch.ones(1, 16)))
    assert log.roles["optimizer"] == 2 * 8192 + 8
    (note,) = [note for note in log.notes if note.code is Code.NEW_OPTIMIZER_STATE]
    assert "16.0 KiB of optimizer state" in note


def test_the_block_finds_models_optimizers_and_inputs_as_they_are_used():
    model, x, target = mlp(), torch.ones(2, 16), torch.ones(2, 16)
    model.register_buffer("mask", torch.ones(10))
    optimizer, unused = torch.optim.SGD(model.parameters(), 0.1, 0.9), torch.ones(1000)
    for _ in range(2):
        with nbtime.allocations() as log:
            (model(x) - target).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    found = [log.roles[role] for role in ("parameters", "buffers", "optimizer", "inputs")]
    assert found == [8192, 40, 8192, 256] and log.resident_bytes == sum(found) and unused.dim()
    assert [one.phase for one in log.passes] == ["forward", "backward", "optimizer"]


def test_tied_and_shared_storages_count_once():
    model, x = nn.Sequential(nn.Linear(8, 8, False), nn.Linear(8, 8, False)), torch.ones(4, 8)
    model[1].weight = model[0].weight
    half = x[:2]
    with torch.no_grad():
        log = log_of(lambda: model(x)[:2] + half)
    assert (log.roles["parameters"], log.roles["inputs"], log.resident_bytes) == (256, 128, 384)


def test_batches_that_torch_did_not_allocate_do_not_add_up():
    model = mlp()
    loader = DataLoader(range(9), collate_fn=lambda _: torch.from_numpy(torch.ones(50, 16).numpy()))
    with torch.no_grad():
        log = log_of(lambda: [model(batch).shape for batch in loader])
    assert log.roles["inputs"] <= 3200 and log.resident_bytes == 8192


def test_roles_stay_right_past_the_limit(monkeypatch):
    step = training(mlp(), torch.ones(100, 16))
    whole = log_of(step)
    monkeypatch.setattr(profiler, "MAX_ENTRIES", 2)
    assert log_of(step).roles == whole.roles


@reads_graphs
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_lowers_what_a_block_saves(reentrant):
    def saved(run):
        model = nn.Sequential(nn.Linear(16, 16), Calls(run, block=mlp()))
        x = torch.ones(10, 16)
        tree = nbtime.profile(lambda: model(x), backward=True, memory=True, repeat=1)
        return {path: row["saved_bytes"] for path, row in rows(tree).items()}

    plain = saved(lambda self, x: self.block(x))
    assert [plain[f"1.block.{i}"] for i in range(3)] == [640, 2560, 2560] and plain["0"] == 640
    lean = saved(lambda self, x: checkpoint(self.block, x, use_reentrant=reentrant))
    assert (plain["1"], lean["1"]) == (640 + 2 * 2560, 640)


@reads_graphs
def test_a_loop_saves_what_one_step_does_and_inference_nothing():
    model, x = mlp(), torch.ones(10, 16)

    def saved(function):
        return rows(nbtime.profile(function, memory=True, repeat=1))[""]["saved_bytes"]

    assert saved(lambda: [model(x).sum().backward() for _ in range(3)]) == 640 + 2 * 2560
    assert saved(lambda: model(x).sum().item()) == 640 + 2 * 2560
    assert saved(torch.no_grad()(lambda: model(x))) == 0


def test_looking_at_the_graph_runs_no_hook_and_keeps_its_checks():
    model, unpacked = mlp(), []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach(), unpacked.append)
    with nbtime.allocations():
        with hooks:
            packed = model(torch.ones(2, 16))
        y = model(x := torch.ones(2, 16))
    assert unpacked == [] and packed.requires_grad
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_trainable_and_frozen_parameters():
    model, x = mlp(), torch.ones(2, 16)
    model[0].requires_grad_(False)
    tree = nbtime.profile(lambda: model(x), memory=True, repeat=1)
    counts = {p: (r["trainable_parameters"], r["frozen_parameters"]) for p, r in rows(tree).items()}
    assert [counts[path] for path in ("", "0", "2")] == [(1024, 1024), (0, 1024), (1024, 0)]
    # The column is among the folded ones, which text leaves out.
    plain = nbtime.profile(lambda: model(x), repeat=1)
    assert ">frozen" in tree._repr_html_() and "frozen" not in plain._repr_html_()


@reads_graphs
def test_a_list_of_losses_holds_their_graphs():
    model, losses = mlp(), []
    with nbtime.allocations() as log:
        for _ in range(2):
            losses.append(model(torch.ones(10, 16)).square().sum())
    holders = [record["holder"] for record in log.alive()]
    assert set(holders) == {f"{how}losses[{i}]" for how in ("", "the graph of ") for i in (0, 1)}
    table = repr(log).split("Still alive at the end:")[1].splitlines()
    assert table[2].split()[:6] == ["the", "graph", "of", "losses[…]", "12.5", "KiB"]
    assert table[3].startswith("losses[…]")


class Store:
    kept = None


def generator_of(tensor):
    yield tensor


@pytest.mark.parametrize(
    "wrap, holder",
    [
        (lambda t: t.numpy()[1:], "kept"),
        (lambda t: {"a": lambda: t}, "the closure of kept['a']"),
        (lambda t: functools.partial(print, t), "kept"),
        (lambda t: t.sum, "kept"),
        (generator_of, "kept"),
        (lambda t: {t: 1}, "kept"),
        (lambda t: map(print, [t]), "kept"),
        (lambda t: type("Mine", (Store,), {"kept": t}), "kept.kept"),
    ],
)
def test_holders_that_are_no_tensors(wrap, holder):
    with nbtime.allocations() as log:
        kept = wrap(torch.ones(4))
    assert [record["holder"] for record in log.alive()] == [holder] and kept is not None


def test_each_device_has_its_own_total_and_meta_is_labelled(monkeypatch):
    monkeypatch.setattr(devices, "reserved_bytes", lambda d: 4096 if d.type == "meta" else None)
    with nbtime.allocations() as log:
        torch.ones(10), torch.ones(500, device="meta")
    assert [(total.device, total.peak_bytes) for total in log.devices] == [
        ("meta", 2000),
        ("cpu", 40),
    ]
    shown = repr(log)
    assert "On meta, 1.95 KiB: temporaries 1.95 KiB. The allocator has reserved 4.00 KiB" in shown
    assert "what they would take" in shown


def test_the_plot_stacks_the_roles_and_is_what_the_flag_saves(tmp_path):
    model, x = mlp(), torch.ones(100, 16)
    model.register_forward_hook(lambda *_: cost(5))
    path, step = tmp_path / "memory.svg", training(model, x)
    log = log_of(step, save=path)
    ax = log.plot().axes[0]
    top = max(p.vertices[:, 1].max() for area in ax.collections for p in area.get_paths())
    assert top == log.total_peak_bytes
    assert all(word in path.read_text() for word in ("optimizer", "gradients", "forward"))
    log.save(tmp_path / "log.json")
    assert nbtime.load(tmp_path / "log.json") == log


def test_a_variant_that_was_logged_uncompiled_says_so_beside_its_number(compiler):
    x, fast = torch.ones(4), torch.compile(torch.sin, backend=compiler)
    variants = {"eager": lambda: x.sin(), "fast": lambda: fast(x)}
    lines = repr(nbtime.sweep(variants, memory=True, number=1, repeat=1)).splitlines()
    assert [line.split()[0] for line in lines if "32 B (uncompiled)" in line] == ["fast"]


@reads_graphs
def test_a_graph_from_before_the_code_is_resident():
    model, x = mlp(), torch.ones(10, 16)
    loss = model(x).sum()
    reached = log_of(lambda: loss.backward(retain_graph=True))
    model.zero_grad()
    with nbtime.allocations() as met:
        loss.backward(retain_graph=True)
    for log in (reached, met):
        assert (log.roles["parameters"], log.roles["activations"]) == (8192, 640 + 2 * 2560)
        assert log.roles["gradients"] > 0


@pytest.mark.parametrize("way", ["again", "once", "block"])
def test_tensors_that_the_code_replaces_are_freed(way):
    cache = [torch.ones(100) for _ in range(4)]

    def step():
        for i in range(4):
            cache[i] = cache[i] + 1

    if way == "block":
        with nbtime.allocations() as log:
            step()
    else:
        log = log_of(step, once=way == "once")
    assert (log.resident_bytes, log.total_peak_bytes) == (1600, 2000)


def test_a_models_own_list_and_its_lazy_weights_count():
    model, x = nn.Sequential(nn.LazyLinear(10, bias=False)), torch.ones(1, 5)
    model.cache = [torch.ones(25)]
    with nbtime.allocations() as log:
        model(x)
    assert (log.roles["parameters"], log_of(lambda: model(x)).roles["buffers"]) == (200, 100)


def test_gradients_go_by_their_model_though_the_optimizer_is_nearer():
    model = nn.Sequential(nn.Sequential(nn.Sequential(nn.Sequential(mlp()))))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with nbtime.allocations() as log:
        model(torch.ones(16)).sum().backward()
        optimizer.step()
    assert {record["holder"][:6] for record in log.alive()} == {"model["}


@pytest.mark.parametrize("later_operators", [0, 1])
def test_an_interrupt_while_a_tensor_is_destroyed_stops_the_code(monkeypatch, later_operators):
    def interrupted(totals, live):
        raise KeyboardInterrupt

    def code():
        torch.ones(4)
        return [reached.append(torch.ones(4)) for _ in range(later_operators)]

    reached, hook = [], sys.unraisablehook
    monkeypatch.setattr(peaks.Totals, "destroyed", interrupted)
    with pytest.raises(KeyboardInterrupt):
        nbtime.measure(code, memory=True, once=True)
    assert reached == [] and sys.unraisablehook is hook
