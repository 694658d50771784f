"""The changes and the advice on real models. Each edit is run, whether or not it is faster here."""

import pytest
import torch
from torch import nn

import nbtime
from nbtime.capture.torch_private import private, private_state
from nbtime.tuning import trials
from tests import zoo
from tests.tuning.planted import Planted, factors, images, rows, training
from tests.zoo import Calls, cost

pytestmark = pytest.mark.usefixtures("clock")


@pytest.fixture
def any_gain(monkeypatch):
    """Keep every change that is right."""
    monkeypatch.setattr(trials, "_verdict", lambda gains: True if gains else None)
    monkeypatch.setattr("nbtime.tuning.search.Search._confirm", lambda search: None)
    monkeypatch.setattr("nbtime.tuning.search.MIN_GAIN", 1)


@pytest.fixture
def eager_compile(monkeypatch, compiler):
    """Dynamo without Inductor, which takes many seconds."""
    real = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda function, options=None: real(function, backend=compiler)
    )
    return compiler


def gpt2(**settings):
    transformers = pytest.importorskip("transformers")
    sizes = {"n_layer": 2, "n_embd": 16, "n_head": 2, "vocab_size": 50, "n_positions": 32}
    tokens = {"bos_token_id": 0, "eos_token_id": None, "pad_token_id": 0}
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, **tokens, **settings)
    ).eval()


def tune(call, only, **options):
    return nbtime.tune(lambda: cost(200) or call(), only=only, **options)


def test_hugging_face_attention(any_gain):
    model, ids = gpt2(attn_implementation="eager"), torch.randint(50, (2, 8))
    tuning = tune(lambda: model(ids), "attention,autocast")
    assert len(tuning.kept) == 2 and model.config._attn_implementation == "eager"
    tuning.apply()
    assert model.config._attn_implementation == "sdpa" and model(ids).logits.dtype is torch.float32


def test_attention_weights_that_are_asked_for_stay(any_gain):
    model, ids = gpt2(attn_implementation="eager"), torch.randint(50, (2, 8))
    assert not tune(lambda: model(ids, output_attentions=True), "attention").kept


@pytest.mark.parametrize(
    "use, status", [("none", "kept"), ("return", "inexact"), ("keep", "not applicable")]
)
def test_multihead_attention_skips_only_unused_weights(any_gain, use, status):
    def forward(self, x):
        output, weights = self.attention(x, x, x)
        self.kept = weights if use == "keep" else None
        return (output, weights) if use == "return" else output

    model, x = Calls(forward, attention=nn.MultiheadAttention(8, 2)), torch.randn(3, 2, 8)
    assert rows(tune(lambda: model(x), "attention"))["attention"].status == status


@pytest.mark.parametrize("where", ["generation_config", "call", "nowhere"])
def test_the_key_value_cache(where):
    model, ids = gpt2(), torch.randint(1, 50, (1, 8))
    model.lm_head.register_forward_hook(lambda *_: cost(1))
    model.transformer.wte.register_forward_hook(lambda _, args, out: cost(10 * args[0].numel()))
    model.generation_config.use_cache = where != "generation_config"
    options = {"use_cache": False} if where == "call" else {}
    tuning = nbtime.tune(lambda: model.generate(ids, max_new_tokens=3, **options), only="kv-cache")
    assert tuning.speedup == pytest.approx(1 if where == "nowhere" else 273 / 103)
    assert model.generation_config.use_cache == (where != "generation_config")
    assert (rows(tuning)["kv-cache"].status == "not applicable") == (where == "nowhere")
    assert ("model.generate = " in tuning.code) == (where == "call")


def test_int8_is_undone_and_can_be_applied(any_gain):
    pytest.importorskip("torchao")
    model, x = nn.Sequential(nn.Linear(64, 64)).eval().requires_grad_(False), torch.randn(4, 64)
    weight, expected = model[0].weight, model(x)
    tuning = tune(lambda: model(x), "int8")
    assert tuning.kept == ["int8"] and model[0].weight is weight and torch.equal(model(x), expected)
    tuning.apply()
    tuning.apply()
    assert float((model(x) - expected).norm() / expected.norm()) == pytest.approx(
        tuning.error, 1e-3
    )
    assert rows(tune(lambda: model(x), "int8"))["int8"].status == "not applicable"


def test_a_sequential_is_really_compiled_and_the_cache_is_left_empty(any_gain, eager_compile):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU()), torch.randn(2, 4)
    tuning = tune(lambda: model(x), "compile")
    assert tuning.kept == ["compile"] and eager_compile.count == 1
    assert private_state.compiled_code() == []
    tuning.apply()
    model(x)
    assert eager_compile.count == 2
    assert (
        rows(tune(lambda: model(x), "compile"))["compile"].reason == "the code is already compiled"
    )


def test_code_that_compiles_and_wraps_can_be_run_twice(any_gain, eager_compile):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU()), torch.randn(2, 4)
    tuning = tune(lambda: model(x), "compile,autocast", tolerance=1)
    assert len(tuning.kept) == 2
    tuning.apply()
    once, graphs = model(x), eager_compile.count
    tuning.apply()
    assert torch.equal(model(x), once) and eager_compile.count == graphs


def test_like_blocks_are_compiled_once_before_the_whole_model_is(any_gain, eager_compile):
    blocks = (nn.Sequential(nn.Linear(4, 4), nn.ReLU()) for _ in range(6))
    model, x = nn.Sequential(*blocks).eval().requires_grad_(False), torch.randn(2, 4)
    tuning = tune(lambda: model(x), "compile")
    assert (
        eager_compile.count == 2
        and "model.forward = " in tuning.code
        and "block" not in tuning.code
    )


def test_the_budget_stops_the_compiler_and_leaves_it_usable(monkeypatch, compiler):
    def slow(graph, inputs):
        cost(10**6)
        torch.fx.Interpreter(graph).run(*inputs)
        return graph

    real, model, x = torch.compile, nn.Sequential(nn.Linear(4, 4)), torch.randn(2, 4)
    monkeypatch.setattr(torch, "compile", lambda function: real(function, backend=slow))
    row = rows(tune(lambda: model(x), "compile"))["compile"]
    assert (row.status, row.reason) == ("not tried", "the budget ran out during its first run")
    assert not private.is_inside_compiler()
    real(model.forward, backend=compiler)(x)
    assert compiler.count == 1


def test_lightning_gets_a_fused_optimizer_whose_state_is_saved_in_the_default_layout(any_gain):
    lightning = pytest.importorskip("lightning")

    class Lit(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Conv2d(2, 1, 2)

        def training_step(self, batch):
            return self.net(batch).square().mean()

        def configure_optimizers(self):
            return {"optimizer": torch.optim.Adam(self.parameters())}

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lit, trainer = Lit(), lightning.Trainer(max_epochs=1, enable_model_summary=False, **quiet)
    loader = torch.utils.data.DataLoader(torch.randn(8, 2, 3, 3), 2)
    tuning = tune(lambda: trainer.fit(lit, loader), "fused-optimizer,channels-last")
    assert len(tuning.kept) == 2 and trainer.global_step == 0
    tuning.apply()
    trainer.fit(lit, loader)
    assert trainer.global_step == 4 and trainer.optimizers[0].param_groups[0]["fused"]
    saved = trainer.optimizers[0].state_dict()["state"][0]["exp_avg"]
    assert saved.is_contiguous() and not lit.net.weight.is_contiguous()


@pytest.mark.parametrize("is_frozen, title", [(False, "fused SGD"), (True, "foreach SGD")])
def test_sgd_is_not_fused_while_a_weight_may_start_to_train_later(any_gain, is_frozen, title):
    model = Planted(factors())
    model.conv.requires_grad_(not is_frozen)
    step = training(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), images())
    tuning = tune(step, "fused-optimizer")
    assert rows(tuning)["fused-optimizer"].title == title
    tuning.apply()
    step()
    model.requires_grad_()
    step()


def test_the_optimizer_inside_a_wrapper_is_fused(any_gain):
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, optimizer):
            self.optimizer = optimizer

    model = Planted(factors())
    wrapper = Wrapper(torch.optim.Adam(model.parameters()))
    tuning = tune(lambda: training(model, wrapper.optimizer, images())(), "fused-optimizer")
    assert "in wrapper.optimizer.param_groups" in tuning.code


def test_a_hugging_face_trainer_is_changed_through_its_arguments(any_gain, tmp_path):
    model = gpt2()
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        tmp_path, max_steps=3, optim="adamw_torch", save_strategy="no", report_to=[], use_cpu=True
    )
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50, (16, 4))]
    trainer = Trainer(model, arguments, train_dataset=data)
    tuning = tune(trainer.train, "fused-optimizer")
    assert tuning.kept and (trainer.optimizer, arguments.optim) == (None, "adamw_torch")
    tuning.apply()
    trainer.train()
    assert trainer.optimizer.param_groups[0]["fused"]


def test_float16_training_is_not_offered_without_a_scaler(any_gain, monkeypatch):
    monkeypatch.setattr("nbtime.tuning.changes.autocast._has_bfloat16", lambda device: False)
    job = zoo.Training()
    assert rows(tune(job.step, "autocast", tolerance=1))["autocast"].title == "float16 autocast"
    model, x = job.model, job.x
    row = rows(tune(lambda: model(x).sum().backward(), "autocast"))["autocast"]
    assert row.status == "not applicable" and "needs a GradScaler" in row.reason


def test_training_mode_in_inference_is_advice_with_its_gain():
    model, x = Planted(factors(), dropout=0.5), images()
    model.dropout.register_forward_hook(lambda layer, *_: cost(50 * layer.training))
    tuning = nbtime.tune(lambda: model(x), only=[])
    [note] = tuning.notes
    assert "model is in training mode (1 Dropout)" in note and "1.50× faster" in note
    assert model.training and not tuning.code
    assert not nbtime.tune(lambda: model(x).sum().backward(), only=[]).notes


@pytest.mark.parametrize("length, notes", [(2, 1), (6, 0)])
def test_batches_that_are_mostly_padding_are_advice(length, notes):
    model, ids = nn.Embedding(9, 2, padding_idx=0), (torch.arange(8) < length).long()[None]
    found = tune(lambda: model(ids), []).notes
    assert [note.startswith("75% of the positions") for note in found] == [True] * notes
    masked = Calls(lambda self, x: x, layer=nn.Linear(1, 1))
    masked.forward = lambda x, attention_mask: x
    assert len(tune(lambda: masked(ids, ids), []).notes) == notes
