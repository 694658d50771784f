"""The log's totals against torch's MemTracker, and --fit against trying."""

import bisect
import functools
from unittest import mock

import torch
from torch import nn
from torch.distributed._tools.mem_tracker import MemTracker

import nbtime
from nbtime import units
from tests.benchmarks import faults
from tests.benchmarks.lines import Attention
from tests.benchmarks.tools import PERCENT, Figure, at_most, must_miss
from tests.zoo import small_gpt2

_THEIR_NAMES = {"parameters": "Parameter", "gradients": "Gradient", "optimizer": "Optstate"}


class Lora(nn.Module):
    def __init__(self, base):
        super().__init__()
        inputs, outputs = base.weight.shape
        self.base, self.down, self.up = (
            base,
            nn.Linear(inputs, 8, False),
            nn.Linear(8, outputs, False),
        )

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def _distilgpt2(with_lora=False):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    if with_lora:
        for block in model.requires_grad_(False).transformer.h:
            block.attn.c_attn = Lora(block.attn.c_attn)
        for frozen in (p for p in model.parameters() if not p.requires_grad):
            # MemTracker hooks every parameter, which a frozen one refuses.
            frozen.register_hook = frozen.register_post_accumulate_grad_hook = lambda _: mock.Mock()
    ids = torch.randint(2000, (2, 128))
    return model, {"input_ids": ids, "labels": ids}


def _resnet50():
    from transformers import ResNetConfig, ResNetForImageClassification

    batch = {"pixel_values": torch.randn(4, 3, 224, 224), "labels": torch.randint(1000, (4,))}
    return ResNetForImageClassification(ResNetConfig(num_labels=1000)).train(), batch


def _training(model):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])

    def step(batch):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step, optimizer


def _log(function):
    return nbtime.measure(function, once=True, memory=True).allocations


def total_peak():
    """a training step with AdamW, beside torch's MemTracker"""
    lora = functools.partial(_distilgpt2, with_lora=True)
    for name, make in (("distilgpt2", _distilgpt2), ("ResNet-50", _resnet50), ("LoRA", lora)):
        model, batch = make()
        step, optimizer = _training(model)
        (call := functools.partial(step, batch))()
        tracker = MemTracker()
        tracker.track_external(model, optimizer, *batch.values())
        with tracker:
            call()
        peak = tracker.get_tracker_snapshot("peak")[torch.device("cpu")]
        theirs = {getattr(kind, "value", kind): nbytes for kind, nbytes in peak.items()}
        log = _log(call)
        what = f"{name}, {units.size(log.total_peak_bytes)}: apart by"
        figure = at_most(
            what, abs(log.total_peak_bytes / theirs["Total"] - 1), 0.02, "{:.3%}".format
        )
        yield figure
        for role, their_name in _THEIR_NAMES.items():
            excess = log.roles[role] - theirs[their_name]
            yield Figure(f"    {role}, over theirs", f"{excess:,} B", "exact", excess == 0)
    with faults.no_residents():
        apart = abs(_log(call).total_peak_bytes / theirs["Total"] - 1)
    yield must_miss("only the increase", at_most("", apart, 0.02, PERCENT), figure)


def _fit_error(step, sizes, limit, highest):
    sweep = nbtime.sweep(step, axes={"n": sizes}, fit=limit, number=1, repeat=1)

    def answer():
        return next((finding.value for finding in sweep.findings if finding.kind == "fit"), highest)

    def peak(n):
        return _log(lambda: step(n)).total_peak_bytes

    step(sizes[0])
    tried = bisect.bisect(range(1, highest), limit, key=peak)
    what = f"{answer():,} from {sizes}, {tried:,} by trying"
    yield (figure := at_most(what, abs(answer() / tried - 1), 0.05, PERCENT))
    with faults.peaks_only():
        faulty = at_most("", abs(answer() / tried - 1), 0.05, PERCENT)
    yield must_miss("a fit of the peaks alone", faulty, figure)


def largest_fit():
    """the batch of the small GPT-2, and the length for naive attention"""
    train, _ = _training(small_gpt2().train())

    def by_batch(n):
        ids = torch.zeros(n, 16, dtype=torch.long)
        train({"input_ids": ids, "labels": ids})

    layer = Attention(512)
    optimizer = torch.optim.AdamW(layer.parameters())

    def by_length(n):
        layer(torch.ones(1, n, 512), False).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    yield from _fit_error(by_batch, [1, 2, 4], 200 * 10**6, 256)
    yield from _fit_error(by_length, [16, 32, 64], 100 * 10**6, 4096)


ALL = [total_peak, largest_fit]
