"""A step is one iteration of the user's loop, and the wait for a batch is `data`."""

import pytest
import torch
from torch.utils.data import DataLoader

import nbtime
from tests.capture.tracing.trees import in_ms
from tests.zoo import Layer, cost, named_rows

pytestmark = pytest.mark.usefixtures("clock")
X = torch.ones(1)


class Learner:
    def __init__(self, ms):
        self.model = Layer(ms)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)

    def update(self):
        self.model(X).sum().backward()
        self.optimizer.step()

    def predict(self):
        self.model.eval()
        with torch.no_grad():
            self.model(X)
        self.model.train()


def batches(count):
    for _ in range(count):
        cost(10)
        yield X


def gan(a, b):
    for _ in range(3):
        a.update()
        b.update()


def real_then_fake(a, b):
    for _ in range(3):
        a.update()
        a.update()
        b.update()


def critic(a, b):
    for _ in range(3):
        for _ in range(5):
            a.update()
        b.update()


def one_after_another(a, b):
    for _ in range(2):
        for _ in DataLoader(range(2)):
            a.update()
        for _ in DataLoader(range(2)):
            b.update()


def a_loop_for_each(a, b):
    for _ in batches(3):
        for _ in range(5):
            a.update()
        for _ in range(2):
            b.update()


def accumulation_and_its_rest(a, b):
    for _ in range(2):
        for iteration in range(6):
            a.update() if iteration == 3 else a.model(X).sum().backward()
        a.optimizer.step()


def validation_in_the_middle(a, b):
    for _ in batches(3):
        a.update()
        for _ in batches(2):
            a.predict()
            cost(50)


def folds(a, b):
    for learner in (a, b):
        for _ in range(2):
            learner.update()


def validation(a, b):
    for _ in range(2):
        for _ in DataLoader(range(2)):
            a.update()
        for _ in DataLoader(range(4)):
            a.predict()


def pseudo_labels(a, b):
    for _ in DataLoader(range(3)):
        a.predict()
        a.update()


def alternating(a, b):
    for iteration in range(4):
        if iteration % 2 == 0:
            a.update()
        if iteration % 2 == 1:
            b.update()


def alternating_by_index(a, b):
    for _ in range(2):
        for iteration in range(4):
            (a, b)[iteration % 2].update()


def loop_over_optimizers(a, b):
    for _ in range(3):
        for learner in (a, b):
            learner.update()


def critic_in_a_while_loop(a, b):
    left = 3
    while left := left - 1:
        cost(10)
        for _ in range(5):
            a.update()
        b.update()


def validation_with_gradients(a, b):
    for _ in range(2):
        for _ in range(2):
            a.update()
        for _ in range(4):
            a.model(X)


def one_function_trains_and_validates(a, b):
    for is_training in (True, False) * 2:
        for _ in range(2):
            a.update() if is_training else a.model(X)


@pytest.mark.parametrize(
    "loop, totals",
    [
        (gan, [3] * 3),
        (real_then_fake, [4] * 3),
        (critic, [7] * 3),
        (one_after_another, [1, 1, 2, 2] * 2),
        (folds, [1, 1, 2, 2]),
        (validation, [1] * 4),
        (pseudo_labels, [2] * 3),
        (a_loop_for_each, [19] * 3),
        (accumulation_and_its_rest, [4, 2] * 2),
        (validation_in_the_middle, [11] * 3),
        (alternating, [1, 2] * 2),
        (alternating_by_index, [1, 2] * 4),
        (loop_over_optimizers, [3] * 3),
        (critic_in_a_while_loop, [17] * 2),
        (validation_with_gradients, [1] * 4),
        (one_function_trains_and_validates, [1] * 4),
    ],
)
def test_a_step_is_one_iteration(loop, totals):
    a, b = Learner(1), Learner(2)
    assert in_ms(nbtime.profile(lambda: loop(a, b), once=True), "total") == totals


@pytest.mark.parametrize("inner", [list, dict.items, lambda parts: (key for key in parts)])
def test_the_wait_for_a_generator_is_data_whatever_loop_is_inside(inner):
    learner = Learner(1)

    def epoch():
        for _ in batches(3):
            for _ in inner({"a": 1, "b": 2}):
                learner.model(X).sum().backward()
            learner.optimizer.step()

    code = epoch.__code__
    assert in_ms(nbtime.profile(epoch, once=True), "total", "data") == [(12, 10)] * 3
    assert epoch.__code__ is code


@pytest.mark.parametrize(
    "predict",
    [
        lambda model: [model(x) for x in batches(3)],
        lambda model: sum(model(x) for x in batches(3)),
        lambda model: {i: model(x) for i, x in enumerate(batches(3))},
    ],
)
def test_a_comprehensions_wait_for_a_generator_is_data(predict):
    model = Layer(1)
    assert (
        in_ms(nbtime.profile(lambda: predict(model), once=True), "total", "data") == [(11, 10)] * 3
    )


@pytest.mark.parametrize("layers", ["children", "named_children"])
def test_a_loop_over_layers_reads_no_batches(layers):
    model = torch.nn.Sequential(Layer(1), Layer(1))

    def epoch():
        for x in batches(3):
            for item in getattr(model, layers)():
                (item[1] if layers == "named_children" else item)(x)

    data = named_rows(nbtime.profile(epoch, once=True))["data"]
    assert (data["calls"], data["total_s"]) == (3, 30)


def test_loops_in_inner_scopes_run_as_they_are_written():
    model, seen = Layer(1), []

    def step():
        class Table:
            for letter in "ab":
                seen.append(letter)

        def inner(rows=[n for n in range(2)]):  # noqa: B006, C416
            return [[n for n in range(row)] for row in rows]  # noqa: C416

        for row in (lambda: [len(one) for one in inner()])():
            seen.append(row)
        return model(X)

    nbtime.profile(step, once=True)
    assert seen == ["a", "b", 0, 1]


def test_percentiles_need_enough_steps():
    learner = Learner(1)

    def shown(count):
        return repr(nbtime.profile(lambda: [learner.update() for _ in range(count)], once=True))

    assert "p95" not in shown(5) and "p99" not in shown(5)
    assert "p95" in shown(30) and "p99" not in shown(30)
    assert "p99" in shown(120)
