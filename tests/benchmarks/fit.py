"""`fit` from three small sizes, beside the largest size found by trying."""

import bisect
from unittest import mock

import torch
import transformers
from torch import nn

import nbtime
from nbtime.capture.benchmark import fitting
from tests.benchmarks.tools import Figure, must_miss

SIZES = [1, 2, 4]


def _training(model, loss):
    optimizer = torch.optim.AdamW(model.parameters())

    def step(n):
        loss(model, n).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _on_ones(model, *shape):
    return _training(model, lambda model, n: model(torch.ones(n, *shape)).square().mean())


def _gpt2(attention):
    config = transformers.GPT2Config(
        n_layer=2, n_embd=64, n_head=2, vocab_size=500, bos_token_id=0, eos_token_id=None
    )
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def _language_model(attention):
    def loss(model, n):
        ids = torch.zeros(n, 32, dtype=torch.long)
        return model(ids, labels=ids).loss

    return _training(_gpt2(attention).train(), loss)


def _generate():
    model = _gpt2("sdpa").eval()

    def generate(n):
        ids = torch.ones(n, 16, dtype=torch.long)
        model.generate(ids, attention_mask=ids, max_new_tokens=4, pad_token_id=0)

    return generate


def _cases():
    """Each with its limit in MB."""
    mlp = nn.Sequential(nn.Linear(512, 1024), nn.ReLU(), nn.Linear(1024, 512))
    cnn = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 32, 3))
    encoder = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    yield "MLP", _on_ones(mlp, 512), 40
    yield "CNN", _on_ones(cnn, 3, 32, 32), 40
    yield "encoder", _on_ones(encoder, 32, 128), 40
    yield "GPT-2, eager attention", _language_model("eager"), 40
    yield "GPT-2, sdpa", _language_model("sdpa"), 40
    yield "generate", _generate(), 10


def _by_trying(step, limit):
    def peak(n):
        return nbtime.measure(lambda: step(n), once=True, memory=True).allocations.total_peak_bytes

    high = 8
    while peak(high) <= limit:
        high *= 2
    return bisect.bisect(range(1, high), limit, lo=high // 2 - 1, key=peak)


def _figure(name, step, limit, tried):
    sweep = nbtime.sweep(step, axes={"n": SIZES}, fit=limit, number=1, repeat=1)
    answer = next((finding.value for finding in sweep.findings if finding.kind == "fit"), 0)
    return Figure(name, f"{answer:,} of {tried:,}", "90% to 100%", 0.9 * tried <= answer <= tried)


def settled_fit():
    """the largest batch from 1, 2 and 4, and that found by trying"""
    sound, faulty = [], []
    for name, step, megabytes in _cases():
        step(1)
        case = name, step, megabytes * 10**6, _by_trying(step, megabytes * 10**6)
        sound.append(_figure(*case))
        yield sound[-1]
        with mock.patch.object(fitting, "MAX_SIZES", 0):
            faulty.append(_figure(*case))
    missed = [figure for figure in faulty if not figure.is_met]
    yield must_miss(
        "no further sizes",
        Figure("", f"{len(missed)} of {len(faulty)} miss", is_met=not missed),
        Figure("", "", is_met=all(figure.is_met for figure in sound)),
    )


ALL = [settled_fit]
