"""A whole step: its phases, under plain loops and under trainers."""

import contextlib
import io
import logging
import statistics
import tempfile
import tracemalloc
import warnings

import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.nn.utils import clip_grad_norm_
from torch.profiler import record_function
from torch.utils.data import DataLoader, default_collate

import nbtime
from nbtime import units
from nbtime.analysis import headline
from tests.benchmarks import faults
from tests.benchmarks.tools import (
    PERCENT,
    Figure,
    at_most,
    must_miss,
    one_thread,
    ratios_to_first,
    seconds,
)
from tests.benchmarks.trees import traced_seconds
from tests.zoo import Calls, Layer, Spin, cost, named_rows, small_gpt2


def _worst_planted_error():
    def forward(self, x):
        with record_function("inner"):
            cost(10)
            return Spin.apply(self.layer(x), 15)

    model, x = Calls(forward, layer=Layer(0, 0)), torch.ones(1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    optimizer.register_step_pre_hook(lambda *_: cost(20))
    loader = DataLoader([x] * 2, collate_fn=lambda items: cost(20) or x)

    def closure():
        cost(25)
        with record_function("outer"):
            cost(10)
            loss = Spin.apply(model(x), 12)
        Spin.apply(loss, 18).backward()

    found = named_rows(nbtime.profile(lambda: [optimizer.step(closure) for _ in loader], repeat=9))
    planted = {
        ("data", "total_s"): 20,
        ("optimizer", "total_s"): 20,
        ("outside modules", "forward_s"): 25,
        ("outside modules", "backward_s"): 18,
        ("outer", "forward_s"): 10,
        ("outer", "backward_s"): 12,
        ("model.inner", "forward_s"): 10,
        ("model.inner", "backward_s"): 15,
    }
    return max(abs(found[row][column] / (2 * ms) - 1) for (row, column), ms in planted.items())


def planted_phases():
    """busy waits of 10 to 25 ms in a loader, two regions, an optimizer and its closure"""
    figure = at_most("worst error, forward and backward", _worst_planted_error(), 0.05, PERCENT)
    yield figure
    with faults.closures_unseen():
        faulty = at_most("", _worst_planted_error(), 0.05, PERCENT)
    yield must_miss("closures left to their optimizer", faulty, figure)


def _gpt2_loop(model, batches):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer)
    loader = DataLoader(torch.randint(2000, (2 * batches, 64)), 2)

    def loop():
        for ids in loader:
            cross_entropy(model(ids).logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten()).backward()
            clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()

    return loop


def outside_modules():
    """what is left over in a plain training loop of distilgpt2"""
    from transformers import AutoModelForCausalLM

    loop = _gpt2_loop(AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train(), 3)

    def share():
        tree = nbtime.profile(loop, once=True)
        return at_most("its share", named_rows(tree)["outside modules"]["share"], 0.02, PERCENT)

    yield (figure := share())
    with faults.no_phases():
        yield must_miss("no phases", share(), figure)


def phase_overhead():
    """a traced step of the small GPT-2, with phases over without, one thread"""
    loop = _gpt2_loop(small_gpt2().train(), 1)

    def without():
        with faults.no_phases():
            return traced_seconds(loop, 2)

    def ratio(rounds):
        timers = {"without": without, "with": lambda: traced_seconds(loop, 2)}
        return at_most("wall time", ratios_to_first(timers, rounds)["with"], 1.01)

    with one_thread():
        yield (figure := ratio(40))
        with faults.slow_phases(ms=1):
            yield must_miss("1 ms in every phase", ratio(6), figure)


def _slow_collate(items):
    cost(10)
    return default_collate(items)


class _Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 512))

    def forward(self, x):
        return {"loss": mse_loss(self.net(x), x)}


def _is_headline(what, tree):
    sentence = headline.sentences(tree)[0]
    share = PERCENT(named_rows(tree)["data"]["share"])
    return Figure(what, share, "the headline", sentence.startswith("Waiting for data"))


def _lightning_fit(data, folder, profiler=None):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.inner = _Regression()

        def training_step(self, batch, index):
            return self.inner(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    off = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
    trainer = lightning.Trainer(
        max_epochs=1, default_root_dir=folder, profiler=profiler, **dict.fromkeys(off, False)
    )
    model, loader = Model(), DataLoader(data, 32, collate_fn=_slow_collate)
    return lambda: trainer.fit(model, loader)


def _lightnings_share(data, folder):
    from lightning.pytorch.profilers import SimpleProfiler

    profiler = SimpleProfiler()
    fit = _lightning_fit(data, folder, profiler)
    whole = seconds(fit)
    spans = profiler.recorded_durations.items()
    return sum(sum(times) for name, times in spans if "train_dataloader_next" in name) / whole


def slow_loader():
    """the share of a collate that takes 10 ms, in 100 steps"""
    import transformers

    data = [{"x": x} for x in torch.randn(3200, 512)]
    model = _Regression()
    optimizer = torch.optim.AdamW(model.parameters())

    def plain():
        for batch in DataLoader(data, 32, collate_fn=_slow_collate):
            model(**batch)["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()

    yield _is_headline("a plain loop", nbtime.profile(plain, once=True))
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        settings = {"per_device_train_batch_size": 32, "num_train_epochs": 1, "save_strategy": "no"}
        arguments = transformers.TrainingArguments(folder, disable_tqdm=True, **settings)
        trainer = transformers.Trainer(_Regression(), arguments, _slow_collate, data)
        with contextlib.redirect_stdout(io.StringIO()):
            tree = nbtime.profile(trainer.train, once=True)
        yield _is_headline("transformers' Trainer.train", tree)
        gaps = []
        for _ in range(5):
            tree = nbtime.profile(_lightning_fit(data, folder), once=True)
            gaps.append(named_rows(tree)["data"]["share"] - _lightnings_share(data, folder))
    yield _is_headline("Lightning's Trainer.fit", tree)
    yield at_most("    apart from its own profiler's", abs(statistics.median(gaps)), 0.05, PERCENT)


def long_watch():
    """the most that Python holds while --once watches a training loop"""
    model, x = nn.Sequential(*[nn.Linear(2, 2) for _ in range(4)]), torch.ones(2)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)

    def peak(count):
        def loop():
            for _ in range(count):
                model(x).sum().backward()
                optimizer.step()

        tracemalloc.start()
        try:
            nbtime.profile(loop, once=True)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(10)
    short = peak(10_000)
    yield Figure("10,000 steps", units.size(short))
    yield at_most("30,000 steps over 10,000", peak(30_000) / short, 1.1)


ALL = [planted_phases, outside_modules, phase_overhead, slow_loader, long_watch]
