"""Ordinary workloads to tune, as notebook cells, and each change as one would make it by hand.

Each cell defines `model` and `step()`, which returns the loss or the output.
"""

from typing import NamedTuple

_IMPORTS = """
import time
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset
torch.manual_seed(0)
"""
_BERT = """
from transformers import BertConfig, BertForSequenceClassification
config = BertConfig(hidden_size=128, num_hidden_layers=3, num_attention_heads=4,
                    intermediate_size=512, attn_implementation="eager")
model = BertForSequenceClassification(config)
ids, labels = torch.randint(1, 30000, (8, 64)), torch.randint(2, (8,))
"""
_CNN = """
def block(a, b):
    return [nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU(), nn.MaxPool2d(2)]
model = nn.Sequential(*block(3, 16), *block(16, 32), *block(32, 64),
                      nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
images, labels = torch.randn(32, 3, 48, 48), torch.randint(10, (32,))
"""
_GPT2 = """
from transformers import GPT2Config, GPT2LMHeadModel
config = GPT2Config(n_layer=3, n_embd=128, n_head=4, vocab_size=2000, n_positions=256,
                    bos_token_id=0, eos_token_id=None, pad_token_id=0)
model = GPT2LMHeadModel(config)
"""
_STEP = """
def step():
    optimizer.zero_grad()
    loss = {loss}
    loss.backward()
    optimizer.step()
    return loss.item()
"""
_ADAMW = "optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)"
_LORA = """
from peft import LoraConfig, get_peft_model
model = get_peft_model(model, LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True))
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
ids = torch.randint(2000, (8, 64))
"""
_GENERATE = """
model.eval()
model.generation_config.use_cache = False
prompt = torch.randint(1, 2000, (2, 48))
def step():
    return model.generate(prompt, max_new_tokens=16, do_sample=False)
"""
_SLOW_LOADER = """
class Files(Dataset):
    rows, labels = torch.randn(256, 256), torch.randint(10, (256,))
    def __len__(self):
        return len(self.rows)
    def __getitem__(self, index):
        time.sleep(0.002)  # the disk
        return self.rows[index], self.labels[index]
loader = DataLoader(Files(), batch_size=16, shuffle=True)
model = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 10))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
def step():
    for x, y in loader:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
    return loss.item()
"""
_LIGHTNING = """
import logging
import lightning
logging.disable(logging.WARNING)
class Classifier(lightning.LightningModule):
    options = {}
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(30000, 64), nn.Linear(64, 4)
    def forward(self, ids):
        return self.head(self.embedding(ids).mean(1))
    def training_step(self, batch):
        loss = F.cross_entropy(self(batch[0]), batch[1])
        self.last_loss = loss.item()
        return loss
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-3, **self.options)
model = Classifier()
data = TensorDataset(torch.randint(30000, (512, 32)), torch.randint(4, (512,)))
loader = DataLoader(data, batch_size=32, shuffle=True)
def step():
    trainer = lightning.Trainer(max_epochs=1, logger=False, enable_checkpointing=False,
                                enable_progress_bar=False, enable_model_summary=False)
    trainer.fit(model, loader)
    return model.last_loss
"""

#: In the order in which they are applied.
BY_HAND = {
    "attention": 'model.set_attn_implementation("sdpa")',
    "kv-cache": "model.generation_config.use_cache = True",
    "channels-last": "model.to(memory_format=torch.channels_last)",
    "int8": (
        "from torchao.quantization import Int8WeightOnlyConfig, quantize_\n"
        "quantize_(model, Int8WeightOnlyConfig())"
    ),
    "fused-optimizer": (
        "if 'optimizer' in globals():\n"
        "    optimizer = type(optimizer)(optimizer.param_groups[0]['params'],\n"
        "                                lr=optimizer.defaults['lr'], fused=True)\n"
        "else:\n"
        "    model.options = {'fused': True}"
    ),
    "loader": (
        "loader = DataLoader(loader.dataset, loader.batch_size, shuffle=True, num_workers=4)"
    ),
    "threads": "torch.set_num_threads(1)",
    "compile": "model.forward = torch.compile(model.forward)",
    "autocast": 'model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)',
    "inference-mode": "step = torch.inference_mode()(step)",
}
#: Every combination gets this too, since the tuned code may have it.
REUSE_MEMORY = """
import ctypes
ctypes.CDLL(None).mallopt(-2, 2**30)
ctypes.CDLL(None).mallopt(-3, 2**25)
[torch.empty(2**24, dtype=torch.uint8) for _ in range(64)]
"""


class Workload(NamedTuple):
    cell: str
    #: Those that apply, besides autocast, compile and threads.
    own_changes: str
    trains: bool = True

    @property
    def changes(self):
        wanted = [*self.own_changes.split(), "autocast", "compile", "threads"]
        return [name for name in BY_HAND if name in wanted]


def _cell(*parts):
    return "\n".join([_IMPORTS, *parts])


WORKLOADS = {
    "transformer training": Workload(
        _cell(_BERT, _ADAMW, _STEP.format(loss="model(ids, labels=labels).loss")),
        "attention fused-optimizer",
    ),
    "transformer inference": Workload(
        _cell(_BERT, "model.eval()\ndef step():\n    return model(ids).logits"),
        "attention inference-mode int8",
        trains=False,
    ),
    "CNN training": Workload(
        _cell(_CNN, _ADAMW, _STEP.format(loss="F.cross_entropy(model(images), labels)")),
        "channels-last fused-optimizer",
    ),
    "CNN inference": Workload(
        _cell(_CNN, "model.eval()\ndef step():\n    return model(images)"),
        "channels-last inference-mode int8",
        trains=False,
    ),
    "generate": Workload(_cell(_GPT2, _GENERATE), "kv-cache inference-mode int8", trains=False),
    "LoRA step": Workload(
        _cell(_GPT2, _LORA, _STEP.format(loss="model(input_ids=ids, labels=ids).loss")),
        "fused-optimizer",
    ),
    "slow loader": Workload(_cell(_SLOW_LOADER), "loader fused-optimizer"),
    "Lightning": Workload(_cell(_LIGHTNING), "loader fused-optimizer"),
}

#: Most changes apply to these, and none can matter: their time is in Python that prepares the data.
_PREPARING = """
model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(8, 2))
def prepare():
    total = sum(len(str(number)) for number in range(500_000))
    return torch.full((2, 1, 4, 4), total / 1e6)
"""
NOTHING_TO_GAIN = [
    _cell(_PREPARING, "model.eval()\ndef step():\n    return model(prepare())"),
    _cell(_PREPARING, _ADAMW, _STEP.format(loss="model(prepare()).square().mean()")),
]
