"""Real models from the Hugging Face hub. CI fails without them; elsewhere these tests skip."""

import os

import pytest
import torch
from pytest import approx

import nbtime
from tests.zoo import assert_identical, rows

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


def assert_true_to_the_model(model, loss_of):
    """Traced and decorated runs give a plain run's bits, and calls as hooks count them."""
    runs, calls = [], dict.fromkeys(model.modules(), 0)

    def step():
        torch.manual_seed(0)
        loss = loss_of()
        result = loss.detach(), torch.autograd.grad(loss, list(model.parameters()))
        runs[:] = runs or [result]
        assert_identical(result, runs[0])

    hooks = [m.register_forward_hook(lambda m, *_: calls.update({m: calls[m] + 1})) for m in calls]
    step()
    [hook.remove() for hook in hooks]
    traced = nbtime.profile(step, repeat=1)
    nbtime.decorate(model)
    step()
    for tree in (traced, nbtime.tree(model)):
        modules = [record for record in tree.to_records() if record["kind"] == "module"]
        named = list(model.named_modules(remove_duplicate=False))
        assert [(r["path"], r["calls"] or 0) for r in modules] == [(p, calls[m]) for p, m in named]
        assert sum(r["self_s"] or 0 for r in modules) == approx(modules[0]["total_s"])
        assert all(r["backward_s"] for r in modules if r["calls"] and r["parameters"])
    nbtime.undecorate(model)


def test_distilgpt2_forward_and_backward(gpt2):
    assert_true_to_the_model(gpt2.train(), lambda: gpt2(IDS, labels=IDS).loss)


def test_resnet_50():
    model = pretrained(transformers.AutoModelForImageClassification, "microsoft/resnet-50").train()
    pixels = torch.randn(2, 3, 64, 64)
    assert_true_to_the_model(model, lambda: model(pixels).logits.square().sum())


def test_distilgpt2_generate(gpt2):
    outputs, options = [], {"max_new_tokens": 4, "min_new_tokens": 4, "pad_token_id": 0}
    expected = gpt2.eval().generate(IDS[:1], **options)
    tree = nbtime.profile(lambda: outputs.append(gpt2.generate(IDS[:1], **options)), repeat=1)
    attention = rows(tree)["transformer.h.5.attn"]
    assert (attention["calls"], attention["output"], attention["backward_s"]) == (
        4,
        "1×16×768",
        None,
    )
    assert attention["first_call_s"] + 3 * attention["later_call_s"] == approx(
        attention["forward_s"], abs=0.01
    )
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
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = torch.tensor([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())])
    print("peak over the profiler's:", tree.allocations.peak_bytes / int(changes.cumsum(0).max()))
    assert tree.allocations.peak_bytes == approx(int(changes.cumsum(0).max()), rel=0.05)
