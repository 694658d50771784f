"""A loop's steps, each by part."""

import time

import pytest
import torch
from pytest import approx
from torch import nn
from torch.utils.data import DataLoader

import nbtime
from nbtime.capture.tracing import backward
from nbtime.capture.tracing.steps import step_log
from nbtime.notes import Code
from tests.capture.tracing.trees import in_ms
from tests.capture.wording import flat
from tests.zoo import MS, Branches, Layer, cost, named_rows

pytestmark = pytest.mark.usefixtures("clock")
X = torch.ones(1)


def slow_optimizer(model, **options):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, **options)
    optimizer.register_step_pre_hook(lambda *_: cost(3))
    return optimizer


def test_a_step_ends_at_the_optimizers_and_its_parts_add_up():
    model = Layer(1, 2)
    optimizer, batches = slow_optimizer(model), DataLoader([4, 8, 4], collate_fn=lambda b: cost(*b))

    def epoch():
        for _ in batches:
            cost(5)
            model(X).backward()
            optimizer.step()
        cost(100)

    tree = nbtime.profile(epoch, repeat=3)
    assert list(tree.steps[0]) == (
        "index total_s forward_s backward_s optimizer_s data_s other_s".split()
    )
    assert [step["index"] for step in tree.steps] == [0, 1, 2]
    assert in_ms(tree, "total", "forward", "backward", "optimizer", "data", "other") == [
        (15, 1, 2, 3, 4, 5),
        (19, 1, 2, 3, 8, 5),
        (15, 1, 2, 3, 4, 5),
    ]


def test_accumulation_and_a_second_optimizer_stay_in_one_step():
    model = nn.Sequential(Layer(1, 2), Layer(1, 2))
    optimizers = [slow_optimizer(layer) for layer in model]

    def loop():
        for _ in range(2):
            for _ in range(4):
                model(X).backward()
            for optimizer in optimizers:
                optimizer.step()

    assert in_ms(nbtime.profile(loop, repeat=1), "total", "optimizer") == [(30, 6)] * 2


def test_one_step_makes_no_list():
    model = Layer()
    assert nbtime.profile(lambda: model(X), backward=True, repeat=2).steps == []


def test_without_an_optimizer_a_step_is_a_call_of_the_top_model_with_its_backward_pass():
    model, criterion = Layer(5, 2), Layer(1, 1)
    tree = nbtime.profile(lambda: [criterion(model(X)).backward() for _ in range(3)], repeat=1)
    assert in_ms(tree, "forward", "backward") == [(6, 3)] * 3


def test_generate_reads_as_tokens():
    class Translator(Branches):
        def generate(self, x):
            self.right(x)  # An encoder.
            return [cost(2) or self(x) for _ in range(6)]

    model = Translator()
    tree = nbtime.profile(lambda: model.generate(X), repeat=1)
    assert in_ms(tree, "total") == [18, 13, 13, 13, 13, 13]
    shown = repr(tree)
    assert "The median token takes 13.0 ms, and the first takes 18.0 ms.\n6 tokens" in shown
    assert "p95" not in shown
    assert "76.9 tokens/s" in shown


def test_the_view_gives_the_first_step_apart_from_the_percentiles():
    model, costs = Layer(0), [500, *range(1, 101)]
    tree = nbtime.profile(lambda: [cost(ms) or model(X) for ms in costs], once=True)
    assert "The median step takes 50.5 ms, and the first takes 500 ms." in flat(tree)
    assert "101 steps · p95 95.0 ms · p99 99.0 ms" in repr(tree)
    assert tree._repr_html_().count("<img") == 1
    ax = tree.plot(kind="steps").axes[0]
    assert ax.get_ylim()[1] == approx(198 * MS, rel=1e-3) and ax.texts[0].get_text() == "↑ 500 ms"


@pytest.mark.parametrize("trains", [False, True])
def test_a_long_run_keeps_its_first_and_latest_steps(trains, monkeypatch):
    monkeypatch.setattr(step_log, "FIRST_KEPT", 2)
    monkeypatch.setattr(step_log, "LATEST_KEPT", 3)
    model = Layer(0)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def loop():
        for ms in range(20):
            cost(ms)
            model(X)
            if trains:
                optimizer.step()

    tree = nbtime.profile(loop, once=True)
    assert [step["index"] for step in tree.steps] == in_ms(tree, "total") == [0, 1, 17, 18, 19]
    assert "20 steps" in repr(tree) and "Only 5 are kept: the first and the latest." in repr(tree)


def test_marks_stay_few_in_a_long_run_and_every_pass_is_still_counted(monkeypatch):
    monkeypatch.setattr(backward, "FEW_MARKS", 40)
    sizes, trim = [], backward.Trimmer.trim
    monkeypatch.setattr(
        backward.Trimmer, "trim", lambda self: (sizes.append(len(self._marks.numbers)), trim(self))
    )
    model = nn.Sequential(Layer(1, 2), Layer(1, 3))

    def pipeline():
        in_flight = [model(X) for _ in range(3)]
        for _ in range(200):
            in_flight.append(model(X))
            in_flight.pop(0).backward()

    found = named_rows(nbtime.profile(pipeline, once=True))
    assert (found["model.0"]["backward_s"], found["model.1"]["backward_s"]) == (400, 600)
    assert max(sizes) < 60


def test_a_graph_whose_marks_were_forgotten_earns_a_note(monkeypatch):
    monkeypatch.setattr(backward, "FEW_MARKS", 40)
    model = Layer(0, 1)

    def run():
        early = model(X)
        for _ in range(100):
            model(X).backward()
        early.backward()

    tree = nbtime.profile(run, once=True)
    assert named_rows(tree)["outside modules"]["backward_s"] == 1
    assert Code.OLD_GRAPH in [note.code for note in tree.notes]


def train(model, optimizer, count, micro_batches=1):
    for _ in range(count):
        for _ in range(micro_batches):
            cost(10)
            model(X).backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("fused", [False, True])
def test_a_decorated_model_shows_its_steps_and_the_time_between_its_calls(fused):
    model = nbtime.decorate(Layer(1, 2))
    train(model, slow_optimizer(model, fused=fused), 3, micro_batches=2)
    tree = nbtime.tree(model)
    assert in_ms(tree, "total", "forward", "backward", "other") == [
        (16, 2, 4, 10),
        (29, 2, 4, 23),
        (29, 2, 4, 23),
    ]
    assert {(step["optimizer_s"], step["data_s"]) for step in tree.steps} == {(None, None)}
    assert "18.0 ms in 6 calls · 56.0 ms in all between them" in repr(tree)
    assert "Most of the time, 76%, is spent between the model's calls." in repr(tree)
    nbtime.reset(model)
    cost(1000)
    model(X)
    assert (nbtime.tree(model).steps, nbtime.tree(model).between_s) == ([], None)


def test_a_decorated_model_keeps_its_latest_thousand_steps():
    model = nbtime.decorate(Layer(1))
    with torch.no_grad():
        for _ in range(2500):
            model(X)
    assert [step["index"] for step in nbtime.tree(model).steps] == list(range(1500, 2500))


def test_timing_a_decorated_model_adds_no_steps():
    model = nbtime.decorate(Layer(1, 2))
    optimizer = slow_optimizer(model)
    train(model, optimizer, 3)
    before = nbtime.tree(model)
    nbtime.measure(lambda: train(model, optimizer, 1), repeat=3)
    after = nbtime.tree(model)
    assert (after.steps, after.between_s) == (before.steps, before.between_s)


def test_the_time_between_cells_is_not_between_calls(notebook):
    notebook.run("import nbtime, torch\nfrom tests.zoo import Layer, cost")
    notebook.run("model = nbtime.decorate(Layer(1)); x = torch.ones(1)")
    for _ in range(2):
        notebook.run("model(x); cost(2); model(x); cost(1000)")
    notebook.run("assert round(nbtime.tree(model).between_s, 5) == 0.004")


def test_a_python_loop_in_forward_is_time_in_no_operator():
    class Masked(nn.Linear):
        def forward(self, x):
            time.sleep(0.05)  # The profiler has its own clock. This is a floor, not a target.
            return super().forward(x)

    model = nn.Sequential(Masked(1, 1))
    tree = nbtime.profile(lambda: model(X), once=True, ops=True)
    (gap,) = [gap for gap in tree.operators.gaps if gap.module == "0"]
    assert gap.time_s >= 0.05 and "(no operator)" in repr(tree.operators)
    assert all(record["op"].startswith("aten::") for record in tree.operators.to_records())


def test_steps_that_make_several_tokens_are_not_called_tokens():
    class Speculator(Layer):
        def generate(self, prompt):
            [self(X) for _ in range(5)]
            return torch.ones(1, prompt.shape[1] + 20)

    model = Speculator(10)
    shown = repr(nbtime.profile(lambda: model.generate(torch.ones(1, 3)), repeat=1))
    assert "the first takes 10.0 ms.\n5 steps" in shown
    assert "20 tokens in all, 400 tokens/s" in shown


def test_a_stall_among_few_steps_and_time_after_the_last_are_shown():
    model = Layer(5)
    tree = nbtime.profile(
        lambda: [[cost(ms) or model(X) for ms in (0, 0, 95, 0)], cost(200)], once=True
    )
    assert "The median step takes 5.00 ms" in flat(tree)
    assert "slowest 100 ms · 200 ms after the last step" in repr(tree)


def test_a_loss_module_made_in_each_step_has_one_row():
    model = Layer(5)
    tree = nbtime.profile(lambda: [nn.MSELoss()(model(X), X) for _ in range(12)], repeat=2)
    calls = {name: row["calls"] for name, row in named_rows(tree).items() if "MSE" in name}
    assert calls == {"MSELoss": 12}
