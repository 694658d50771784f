import statistics
import subprocess
import sys

import torch
from torch.utils import benchmark

from nbtime import units
from tests.benchmarks.tools import Figure, at_most, seconds, shell
from tests.zoo import cost

PERCENT = "{:.1%}".format


def planted_costs():
    """error of the median on busy waits"""
    notebook = shell(cost=cost)
    for ms in (0.1, 1, 10, 200):
        median = notebook.run_line_magic("optime", f"-qo cost({ms})").median
        yield at_most(f"{ms} ms", abs(median * 1e3 / ms - 1), 0.03, PERCENT)
    yield at_most(
        "empty statement",
        notebook.run_line_magic("optime", "-qo pass").median,
        50e-9,
        units.seconds,
    )


def time_to_answer():
    """a 128×128 matrix product, 12 answers from each tool in turn"""
    a = torch.randn(128, 128)
    notebook = shell(a=a)
    timer = benchmark.Timer("a @ a", globals={"a": a}, num_threads=torch.get_num_threads())
    tools = {
        "%optime": lambda: notebook.run_line_magic("optime", "-qo a @ a").median,
        "%timeit": lambda: notebook.run_line_magic("timeit", "-q -o a @ a").average,
        "torch.utils.benchmark": lambda: timer.blocked_autorange().median,
    }
    answers, waits = {name: [] for name in tools}, {name: [] for name in tools}
    for _ in range(12):
        for name, tool in tools.items():
            waits[name].append(seconds(lambda name=name, tool=tool: answers[name].append(tool())))
    wait = {name: statistics.median(times) for name, times in waits.items()}
    varies = {name: statistics.stdev(got) / statistics.mean(got) for name, got in answers.items()}
    for name in tools:
        yield Figure(
            f"{name}: wait, and variation of the answers",
            f"{units.seconds(wait[name])}, {varies[name]:.1%}",
        )
    sooner = wait["%timeit"] / wait["%optime"]
    yield Figure("sooner than %timeit", f"{sooner:.1f}×", "at least 10×", sooner >= 10)
    for peer in ("%timeit", "torch.utils.benchmark"):
        yield at_most(
            f"variation over that of {peer}", varies["%optime"] / varies[peer], 1, "{:.2f}×".format
        )


def loading():
    """%load_ext nbtime once torch is imported, median of 5 fresh processes"""
    script = (
        "import time, torch, IPython; shell = IPython.InteractiveShell.instance(); "
        "start = time.perf_counter(); shell.run_line_magic('load_ext', 'nbtime'); "
        "print(time.perf_counter() - start)"
    )
    times = [float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(5)]
    yield at_most("added time", statistics.median(times), 0.1, units.seconds)


ALL = [planted_costs, time_to_answer, loading]
