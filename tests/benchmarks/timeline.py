"""What a long timeline costs. Each case runs in a fresh process, which reads its own peak size."""

import contextlib
import json
import subprocess
import sys

import torch

from nbtime import units
from nbtime.render import html, text
from tests.benchmarks import faults
from tests.benchmarks.state import peak_bytes
from tests.benchmarks.tools import Figure, at_most, must_miss, seconds, shell

TOKENS = 2000


def megabytes(size):
    return f"{size / 1e6:.3g} MB"


def generate(flag):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.set_num_threads(1)
    sizes = {"n_layer": 6, "n_embd": 32, "n_head": 2, "vocab_size": 200, "n_positions": TOKENS + 1}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).eval()
    options = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS, "pad_token_id": 0}
    notebook = shell(model=model, prompt=torch.ones(1, 1, dtype=torch.long), options=options)
    line = f"-qo --once {flag} model.generate(prompt, **options)"
    timing, output = notebook.run_line_magic("optime", line), {}
    drawing_s = seconds(lambda: output.update(html=html.render(timing), text=text.render(timing)))
    return {
        "peak": peak_bytes(),
        "output": len(json.dumps(output)),
        "run_s": timing.median,
        "drawing_s": drawing_s,
        "notes": timing.timeline.notes if timing.timeline else [],
    }


def in_a_process(flag, fault=""):
    command = [sys.executable, "-m", "tests.benchmarks.timeline", flag, fault]
    return json.loads(subprocess.check_output(command).splitlines()[-1])


def long_timeline():
    """a 2,000-token generate of a small GPT-2, timed once with --timeline and once without"""
    plain, drawn = in_a_process(""), in_a_process("--timeline")
    faulty = in_a_process("--timeline", "bulky_timelines")
    yield (
        growth := at_most("growth of the process", drawn["peak"] - plain["peak"], 200e6, megabytes)
    )
    bulky = at_most("", faulty["peak"] - plain["peak"], 200e6, megabytes)
    yield must_miss("1 kB kept for every switch", bulky, growth)
    yield (output := at_most("the notebook's output", drawn["output"], 1e6, megabytes))
    yield must_miss("every span drawn", at_most("", faulty["output"], 1e6, megabytes), output)
    yield Figure("the run, over the run without it", units.ratio(drawn["run_s"] / plain["run_s"]))
    yield Figure("drawing it", units.seconds(drawn["drawing_s"]))
    yield from (Figure(note, "") for note in drawn["notes"])


ALL = [long_timeline]

if __name__ == "__main__":
    flag, fault = sys.argv[1:]
    with getattr(faults, fault, contextlib.nullcontext)():
        print(json.dumps(generate(flag)))
