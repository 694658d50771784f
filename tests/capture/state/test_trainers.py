"""Real trainers and a real adapter: training afterwards gives an untimed run's losses."""

import pytest
import torch
from torch import nn

import nbtime
from nbtime.notes import LEADING, OF_ALL_VARIANTS, Code
from tests.capture.state.deep import files_in
from tests.zoo import assert_identical

pytestmark = pytest.mark.filterwarnings("ignore")
TOOLS = {
    "measure": lambda fn: nbtime.measure(fn, number=1, repeat=2, max_call=600),
    "profile": lambda fn: nbtime.profile(fn, repeat=1, max_call=600),
    "sweep": lambda fn: nbtime.sweep({"a": fn, "b": fn}, number=1, repeat=1, max_call=600),
}
WAYS = pytest.mark.parametrize(
    "tool, size",
    [("measure", "large"), ("profile", "small"), ("sweep", "large")],
    indirect=["size"],
)


def assert_no_trace(make, tool):
    """`make` gives the code to time, and a function that trains and returns what came of it."""
    torch.manual_seed(0)
    expected = make()[1]()
    torch.manual_seed(0)
    timed, train = make()
    result = TOOLS[tool](timed)
    assert_identical(train(), expected)
    assert len(expected[0]) > 1
    assert {note.code for note in result.notes} & (OF_ALL_VARIANTS | LEADING) <= {Code.FILES_KEPT}
    return result


def tiny_gpt2():
    transformers = pytest.importorskip("transformers")
    sizes = {"n_layer": 1, "n_embd": 16, "n_head": 2, "vocab_size": 50, "n_positions": 8}
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    )


def lightning_model():
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
            self.losses = []

        def training_step(self, batch, index):
            loss = self.net(batch).square().mean()
            self.losses.append(loss.item())
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), 0.1)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    return lightning, Model()


@WAYS
@pytest.mark.parametrize("epochs_before", [0, 1])
def test_lightning(tool, size, epochs_before, tmp_path):
    def make():
        lightning, model = lightning_model()
        loader = torch.utils.data.DataLoader(torch.randn(12, 4), 4, shuffle=True)
        trainer = lightning.Trainer(
            max_epochs=epochs_before or 2, accelerator="cpu", default_root_dir=tmp_path
        )
        if epochs_before:
            trainer.fit(model, loader)
            trainer.fit_loop.max_epochs += 1

        def train():
            trainer.fit(model, loader)
            return model.losses, model.state_dict(), trainer.global_step

        return lambda: trainer.fit(model, loader), train

    result = assert_no_trace(make, tool)
    assert result.environment["reset"]  # Otherwise the later fits would find nothing left to do.


def assert_earlier_files_stay(folder, resume, tool):
    """`resume` trains on from a checkpoint, and changes those files when run plainly."""
    before = files_in(folder)
    result = TOOLS[tool](resume)
    after = files_in(folder)
    assert {path: after.get(path) for path in before} == before
    assert not {note.code for note in result.notes} & LEADING
    for path in after.keys() - before.keys():
        path.unlink()
    for path in sorted(folder.rglob("*"), reverse=True):
        if path.is_dir() and not any(path.iterdir()):
            path.rmdir()
    resume()
    assert not before.items() <= files_in(folder).items()


@pytest.mark.parametrize("tool", TOOLS)
def test_lightning_resumes_from_a_folder_of_checkpoints(tool, tmp_path):
    lightning, model = lightning_model()
    loader = torch.utils.data.DataLoader(torch.randn(12, 4), 4)

    def trainer(epochs):
        saving = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, save_last=True)
        return lightning.Trainer(
            max_epochs=epochs, accelerator="cpu", logger=False, callbacks=saving
        )

    trainer(1).fit(model, loader)
    later = trainer(3)
    assert_earlier_files_stay(
        tmp_path, lambda: later.fit(model, loader, ckpt_path=tmp_path / "last.ckpt"), tool
    )


@pytest.mark.parametrize("tool", TOOLS)
def test_transformers_trainer_resumes_from_a_folder_of_checkpoints(tool, tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    model, data = tiny_gpt2(), [{"input_ids": i, "labels": i} for i in torch.randint(50, (8, 8))]

    def trainer(steps):
        arguments = transformers.TrainingArguments(
            tmp_path, use_cpu=True, max_steps=steps, save_steps=1, save_total_limit=2
        )
        return transformers.Trainer(model, arguments, train_dataset=data)

    (first := trainer(2)).train()
    first.save_model()
    later = trainer(5)
    assert_earlier_files_stay(
        tmp_path, lambda: [later.train(resume_from_checkpoint=True), later.save_model()], tool
    )


@WAYS
def test_transformers_trainer(tool, size, tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")

    def make():
        model = tiny_gpt2()
        data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50, (8, 8))]
        arguments = transformers.TrainingArguments(
            tmp_path, use_cpu=True, num_train_epochs=1, per_device_train_batch_size=2,
            gradient_accumulation_steps=2, logging_steps=1, save_strategy="no", learning_rate=0.01,
        )  # fmt: skip
        trainer = transformers.Trainer(model, arguments, train_dataset=data)

        def train():
            trainer.train()
            losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
            return losses, model.state_dict()

        return trainer.train, train

    assert_no_trace(make, tool)


@WAYS
def test_lora_with_its_step_and_a_merge(tool, size):
    peft = pytest.importorskip("peft")

    def make():
        config = peft.LoraConfig(
            r=2, target_modules=["c_attn"], lora_dropout=0.1, fan_in_fan_out=True
        )
        model, ids = peft.get_peft_model(tiny_gpt2(), config), torch.randint(50, (2, 8))
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.1)

        def step():
            loss = model(ids, labels=ids).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.item()

        def timed():
            model.unmerge_adapter()
            step()
            model.merge_adapter()

        step()
        return timed, lambda: ([step() for _ in range(3)], model.state_dict())

    assert_no_trace(make, tool)


def test_a_resized_vocabulary_is_restored_with_its_configuration(size):
    model, ids = tiny_gpt2().eval(), torch.arange(8)[None]
    before = model(ids).logits, model.config.to_dict(), model.config._attn_implementation

    def setup():
        model.resize_token_embeddings(64, mean_resizing=False)
        model.set_attn_implementation("eager")

    assert nbtime.sweep(lambda _: model(ids), setup=setup, number=1, repeat=1).notes == []
    assert_identical(model(ids).logits, before[0])
    assert (model.config.to_dict(), model.config._attn_implementation) == before[1:]


@pytest.mark.parametrize("length", [0, 2])
def test_each_call_gets_the_users_key_value_cache(length):
    model, ids = tiny_gpt2().eval(), torch.arange(2)[None]
    cache = pytest.importorskip("transformers").DynamicCache()
    with torch.no_grad():
        if length:
            model(ids, past_key_values=cache)
        # The model has only eight positions.
        timing = nbtime.measure(lambda: model(ids, past_key_values=cache), number=2, repeat=9)
    assert timing.environment["reset"] and cache.get_seq_length() == length
    assert not {note.code for note in timing.notes} & (OF_ALL_VARIANTS | LEADING)
