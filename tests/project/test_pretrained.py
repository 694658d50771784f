"""Real models from the Hugging Face hub. CI fails without them; elsewhere these tests skip."""

import collections
import contextlib
import os

import pytest
import torch
from pytest import approx

import nbtime
from tests.zoo import assert_identical, cost, rows

pytestmark = pytest.mark.usefixtures("clock")
transformers = pytest.importorskip("transformers")


def pretrained(loader, name):
    try:
        return loader.from_pretrained(name)
    except OSError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"cannot download {name}: {error}")


@pytest.fixture(scope="module")
def gpt2():
    return pretrained(transformers.AutoModelForCausalLM, "distilbert/distilgpt2")


IDS = torch.arange(100, 132).view(2, 16)


def both_trees(model, step):
    """Each tree, and how many steps it sums. Both include later calls, which take the quick way."""
    traced = nbtime.profile(step, repeat=1, max_call=600)
    nbtime.decorate(model)
    try:
        step(), step()
        return [(traced, 1), (nbtime.tree(model), 2)]
    finally:
        nbtime.undecorate(model)


@contextlib.contextmanager
def planted_costs(model):
    """Each module costs its own amount, forward and, if it has weights, backward.

    Yields the calls and the milliseconds as they are spent, by module.
    """
    calls, forward, backward = (collections.Counter() for _ in range(3))
    amounts = {module: number for number, module in enumerate(model.modules(), start=1)}

    def spend(spent, module, ms):
        spent[module] += ms
        cost(ms)

    def after_call(module, args, output):
        calls[module] += 1
        spend(forward, module, amounts[module])
        if list(module.parameters(recurse=False)):
            output.grad_fn.register_hook(lambda *_: spend(backward, module, 2 * amounts[module]))

    with contextlib.ExitStack() as hooks:
        for module in amounts:
            hooks.enter_context(module.register_forward_hook(after_call))
        yield calls, forward, backward


def assert_true_to_the_model(model, loss_of):
    """Traced and decorated runs give a plain run's bits, and each module's calls and costs."""

    def step():
        torch.manual_seed(0)
        loss = loss_of()
        return loss.detach(), torch.autograd.grad(loss, list(model.parameters()))

    plain = step()
    both_trees(model, lambda: assert_identical(step(), plain))

    with planted_costs(model) as (calls, forward, backward):
        step()
        both_ways = forward + backward
        expected = [
            (path, calls[m], forward[m], backward[m], sum(both_ways[c] for c in m.modules()))
            for path, m in model.named_modules(remove_duplicate=False)
        ]
        trees = both_trees(model, step)
    columns = ("calls", "forward_self_s", "backward_self_s", "total_s")
    for tree, steps in trees:
        modules = [row for row in rows(tree).values() if row["kind"] == "module"]
        found = [(row["path"], *((row[c] or 0) / steps for c in columns)) for row in modules]
        assert found == expected


def test_distilgpt2_forward_and_backward(gpt2):
    assert_true_to_the_model(gpt2.train(), lambda: gpt2(IDS, labels=IDS).loss)


def test_resnet_50():
    model = pretrained(transformers.AutoModelForImageClassification, "microsoft/resnet-50").train()
    pixels = torch.randn(2, 3, 64, 64)
    assert_true_to_the_model(model, lambda: model(pixels).logits.square().sum())


def test_distilgpt2_generate(gpt2):
    outputs, options = [], {"max_new_tokens": 4, "min_new_tokens": 4, "pad_token_id": 0}
    expected = gpt2.eval().generate(IDS[:1], **options)

    def one_ms_a_token(module, args, output):
        cost(output[0].shape[1])

    with gpt2.transformer.h[5].attn.register_forward_hook(one_ms_a_token):
        tree = nbtime.profile(lambda: outputs.append(gpt2.generate(IDS[:1], **options)), repeat=1)
    attention = rows(tree)["transformer.h.5.attn"]
    assert [attention[name] for name in ("calls", "output", "backward_s")] == [4, "1×16×768", None]
    assert [attention[name] for name in ("first_call_s", "later_call_s", "forward_s")] == [
        16,
        1,
        19,
    ]
    nbtime.decorate(gpt2, methods=["generate"])
    outputs.append(gpt2.generate(IDS[:1], **options))
    assert [rows(nbtime.tree(gpt2))[path]["calls"] for path in ("generate", "lm_head")] == [1, 4]
    nbtime.undecorate(gpt2)
    assert_identical(outputs, [expected] * len(outputs))


def test_distilgpt2_training_step_is_undone_and_its_peak_matches_torchs_profiler(gpt2):
    optimizer, weight = torch.optim.SGD(gpt2.train().parameters(), 0.1), gpt2.lm_head.weight.clone()

    def step():
        gpt2(IDS, labels=IDS).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    tree = nbtime.profile(step, repeat=1, memory=True, max_call=600)
    assert_identical(gpt2.lm_head.weight, weight)
    assert rows(tree)["optimizer"]["calls"] == 1
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    assert not torch.equal(gpt2.lm_head.weight, weight)
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = torch.tensor([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())])
    print("peak over the profiler's:", tree.allocations.peak_bytes / int(changes.cumsum(0).max()))
    assert tree.allocations.peak_bytes == approx(int(changes.cumsum(0).max()), rel=0.05)
