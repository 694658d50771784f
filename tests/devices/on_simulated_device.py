"""Run by test_devices.py in a process of their own."""

import threading

import pytest
import torch
from pytest import approx
from torch import nn
from torch.utils.checkpoint import checkpoint

import nbtime
from tests.devices import simulated
from tests.zoo import MS, Calls, assert_identical, cost, named_rows, rows

LIBRARY = simulated.install()


@pytest.fixture(autouse=True)
def timeline(clock):
    simulated.timeline = simulated.Timeline(clock)
    return simulated.timeline


@pytest.fixture
def x():
    return torch.randn(4, 4).to("sim")


def layers(count=2):
    return nn.Sequential(*[nn.Linear(4, 4) for _ in range(count)]).to("sim")


def test_timing_waits_for_the_device_and_names_it(x):
    timing = nbtime.measure(lambda: x @ x)
    assert (timing.median, timing.first_call, timing.device_time) == approx([5 * MS] * 3, rel=1e-3)
    assert (timing.device, timing.notes) == ("sim:0", [])
    assert "5.00 ms on the device" in repr(timing)


def test_the_device_is_found_however_the_code_reaches_it(x):
    hidden = globals()["HIDDEN"] = {"x": x, "model": layers(1)}

    def made_inside():
        y = torch.ones(2, 2).to("sim")
        y @ y

    def through_a_module():
        globals()["HIDDEN"]["model"](globals()["HIDDEN"]["x"])

    ways = [
        made_inside,
        through_a_module,
        lambda: globals()["HIDDEN"]["x"].mm(globals()["HIDDEN"]["x"]),
        lambda: [hidden["x"] @ hidden["x"]].clear(),
    ]
    for way in ways:
        timing = nbtime.measure(way)
        assert (timing.first_call, timing.median) == approx([5 * MS] * 2, rel=1e-3)


def test_earlier_work_and_the_each_section_are_not_counted(x):
    x @ x @ x
    timing = nbtime.measure(lambda: x @ x, each=lambda: x @ x @ x)
    assert (timing.first_call, timing.max) == approx([5 * MS] * 2, rel=1e-3)


def test_cpu_code_says_cpu_and_a_chosen_device_overrides_detection(x):
    assert nbtime.measure(lambda: cost(5)).device == "cpu"
    assert nbtime.measure(lambda: cost(5), device="sim").device == "sim:0"
    assert nbtime.measure(lambda: x @ x, device="cpu").median == approx(0.1 * MS)


def test_cold_times_both_clocks(x, monkeypatch):
    monkeypatch.setattr("nbtime.capture.core.devices.ASSUMED_CACHE_BYTES", 64)
    timing = nbtime.measure(lambda: x @ x, cold=True)
    assert (timing.median, timing.device_time) == approx([5 * MS] * 2, rel=1e-3)


def test_values_are_compared_across_devices(x):
    host = x.cpu()
    variants = {
        "cpu": lambda: cost(5) or host @ host,
        "sim": lambda: x @ x,
        "wrong": lambda: x @ -x,
    }
    sweep = nbtime.sweep(variants)
    assert [r["device"] for r in sweep.to_records()] == ["cpu", "sim:0", "sim:0"]
    assert [note.split(" · ")[0] for note in sweep.notes if "Mismatch" in note] == ["wrong"]


def test_a_training_step_is_undone_from_host_copies(x):
    model = layers()
    optimizer, before = (
        torch.optim.SGD(model.parameters(), 0.1, foreach=False),
        [p.cpu() for p in model.parameters()],
    )
    timing = nbtime.measure(lambda: [model(x).sum().backward(), optimizer.step()])
    assert timing.median == approx(25 * MS, rel=1e-3)
    assert_identical([p.cpu() for p in model.parameters()], before)


def device_and_host(tree, *paths):
    return [
        tuple(rows(tree)[p][name] for name in ("forward_s", "backward_s", "host_s")) for p in paths
    ]


def test_modules_get_device_time_without_a_wait_each(x, timeline):
    model, threads = layers(20), set()
    model[0].weight.register_hook(lambda _: threads.add(threading.get_ident()))
    tree = nbtime.profile(lambda: model(x), backward=True, repeat=2)
    assert device_and_host(tree, "0", "19") == [(5, 5, 0.2), (5, 10, 0.3)]
    assert tree.total_s == approx(tree.untraced_s, rel=1e-3)
    assert timeline.waits < 15
    assert threads and threading.get_ident() not in threads
    assert tree.notes == ["Changed and not restored: threads."]


def test_a_single_run_takes_up_a_device_when_it_meets_a_model_there(x):
    globals()["HIDDEN"] = layers(1), x

    def run():
        model, batch = globals()["HIDDEN"]
        return model(batch)

    tree = nbtime.profile(run, once=True)
    assert rows(tree)["0"]["forward_s"] == 5 and "launch times" not in " ".join(tree.notes)


def test_a_single_run_says_so_when_it_found_the_device_too_late(x):
    globals()["HIDDEN"] = Calls(lambda self, batch: batch @ batch.T), x

    def run():
        model, batch = globals()["HIDDEN"]
        return model(batch)

    assert "launch times" in " ".join(nbtime.profile(run, once=True).notes)
    assert rows(nbtime.profile(run, once=True, device="sim"))[""]["forward_s"] == 5


def test_transfers_and_waits_have_rows_and_steps_go_by_the_devices_clock(x):
    model, on_host = layers(2), x.cpu()

    def loop():
        for _ in range(3):
            loss = model(on_host.to("sim")).sum()
            cost(1)  # The device is still busy, so this delays nothing.
            loss.item()
            cost(2)

    tree = nbtime.profile(loop, repeat=2)
    found = named_rows(tree)
    assert (found["transfer"]["calls"], found["sync"]["calls"]) == (3, 3)
    assert (found["sync"]["total_s"], found["sync"]["host_s"]) == (0, approx(3 * 8.8))
    steps = [(step["forward_s"] / MS, step["other_s"] / MS) for step in tree.steps]
    assert steps == [approx(pair, abs=1e-3) for pair in ((10, 0), (10, 2), (10, 2))]


def test_the_time_between_a_decorated_models_calls_is_the_devices(x):
    model = nbtime.decorate(layers(2))
    for _ in range(3):
        model(x).sum().item()
        cost(2)
    assert nbtime.tree(model).between_s == approx(4 * MS, rel=1e-3)


def test_a_launch_bound_model_earns_a_note(x, timeline):
    model, timeline.launch_ms = layers(), 8
    note = nbtime.profile(lambda: model(x)).notes[0]
    assert "The CPU took 16.0 ms to launch" in note and "mostly measure the CPU" in note
    note = nbtime.measure(lambda: model(x)).notes[0]
    assert "The CPU was busy for nearly the whole call, launching kernels" in note


def test_a_device_without_events_is_waited_for_at_each_module(x, monkeypatch):
    monkeypatch.delattr(torch.sim, "Event")
    model = layers()
    tree = nbtime.profile(lambda: model(x), backward=True)
    assert device_and_host(tree, "1") == [(5, 10, None)]
    assert "had to synchronize at each module" in tree.notes[0]
    assert nbtime.measure(lambda: model(x)).device_time is None
    nbtime.decorate(model)(x)
    assert "launch times" in nbtime.tree(model).notes[0]


def test_a_decorated_model_never_waits_and_reuses_its_events(x, timeline):
    model = nbtime.decorate(layers())
    for _ in range(200):
        model(x).sum().backward()
        cost(30)
    assert timeline.waits == 0 and timeline.events < 40
    assert device_and_host(nbtime.tree(model), "0", "1") == [(1000, 1000, 40), (1000, 2000, 60)]


def test_sampled_calls_get_device_time_and_never_wait(x, timeline):
    model = nbtime.decorate(layers(), every=10)
    for _ in range(41):
        model(x).sum().backward()
        cost(30)
    assert timeline.waits == 0
    tree = nbtime.tree(model)
    assert device_and_host(tree, "0", "1") == [(205, 205, 8.2), (205, 410, 12.3)]
    assert (tree.timed_runs, tree.between_s) == (5, approx(40 * 5.5 * MS, rel=1e-3))


def test_recomputation_on_the_worker_thread(x):
    # Only the reentrant kind: the other aborts torch on a device written in Python.
    def forward(self, x):
        return checkpoint(
            self.block, self.first(x), use_reentrant=True, preserve_rng_state=False
        ).tanh()

    model = Calls(forward, first=layers(1), block=layers(2))
    traced = nbtime.profile(lambda: model(x), backward=True)
    nbtime.decorate(model)(x).sum().backward()
    for tree in (traced, nbtime.tree(model)):
        assert [times[:2] for times in device_and_host(tree, "first", "block.0")] == [
            (5, 5),
            (5, 15),
        ]


def test_operators_and_allocations(x):
    model = layers(1)
    tree = nbtime.profile(lambda: model(x), backward=True, ops=True, memory=True)
    assert "no kernel times" in " ".join(tree.operators.notes)
    made = [
        r
        for r in tree.allocations.to_records()
        if r["phase"] == "backward" and r["op"] == "aten::mm"
    ]
    # The log lists the tensors inside a wrapper, and this device keeps its values on the host.
    assert (made[0]["device"], made[0]["module"], made[0]["nbytes"]) == ("cpu", "0", 64)
    with nbtime.allocations() as log:
        loss = model(x).sum()
        loss.backward()
    stacks = [record["stack"] for record in log.to_records() if record["phase"] == "backward"]
    assert stacks and all(stack.endswith("loss.backward()") for stack in stacks)
