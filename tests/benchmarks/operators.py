"""The memory that a long operator table takes. Each case runs in a fresh process."""

import contextlib
import subprocess
import sys

import torch

import nbtime
from nbtime import units
from tests.benchmarks import faults
from tests.benchmarks.state import peak_bytes
from tests.benchmarks.tools import at_most, must_miss

LIMIT_BYTES = 300 * 2**20


def generation(tokens):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=100, num_hidden_layers=1, **sizes)).eval()
    lengths = {"max_new_tokens": tokens, "min_new_tokens": tokens}
    return lambda: model.generate(torch.arange(8)[None], **lengths, pad_token_id=0)


def additions(count):
    x = torch.ones(2)

    def loop():
        for _ in range(count):
            x + x

    return loop


def growth(case, size, fault=""):
    command = [sys.executable, "-m", "tests.benchmarks.operators", case.__name__, str(size), fault]
    return at_most("", int(subprocess.check_output(command)), LIMIT_BYTES, units.size)


def long_profiles():
    """growth of the process under nbtime.operators"""
    for what, case, size, faulty_size in (
        ("a one-layer Llama generates 2,000 tokens", generation, 2000, 400),
        ("a million additions, with no module", additions, 10**6, 300_000),
    ):
        figure = growth(case, size)
        figure.what = what
        yield figure
        faulty = growth(case, faulty_size, "no_breaks")
        yield must_miss(f"no breaks, at {faulty_size:,}", faulty, figure)


ALL = [long_profiles]

if __name__ == "__main__":
    name, size, fault = sys.argv[1:]
    torch.set_num_threads(1)
    nbtime.operators(globals()[name](1))
    (function := globals()[name](int(size)))()
    before = peak_bytes()
    with getattr(faults, fault, contextlib.nullcontext)():
        nbtime.operators(function)
    print(peak_bytes() - before)
