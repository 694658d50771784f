import statistics

import torch

import nbtime
from nbtime import units
from tests.benchmarks.tools import Figure, at_most, seconds, shell


def verdicts():
    """40 trials each at the default budget, on about 1 ms of matrix products"""
    size = min(
        (48, 64, 96, 128, 160),
        key=lambda n: abs(20 * nbtime.timeit(torch.mm, *torch.ones(2, n, n)) - 1e-3),
    )
    a = torch.randn(size, size)

    def products(count):
        def run():
            for _ in range(count):
                a @ a

        return run

    def trials(count):
        sweeps = (nbtime.sweep({"a": products(20), "b": products(count)}) for _ in range(40))
        return [sweep.to_records()[1]["verdict"] for sweep in sweeps]

    same, more = trials(20), trials(21).count("slower")
    yield Figure("one call", units.seconds(nbtime.timeit(products(20))))
    yield at_most(
        "identical code called faster or slower",
        same.count("faster") + same.count("slower"),
        1,
        str,
    )
    yield Figure("5% more work called slower", str(more), "at least 36", more >= 36)


def redrawing():
    """a stored view of 2 variants at 8 sizes, from a control's change to the finished output"""
    from IPython.utils.capture import capture_output

    from nbtime.notebook.output import Output
    from nbtime.notebook.panel import Panel

    shell()
    variants = {"add": lambda x: x + x, "exp": torch.exp}
    axes = {"n": [4**i for i in range(2, 10)], "k": [1, 2, 3]}
    sweep = nbtime.sweep(variants, axes=axes, setup=lambda n, k: torch.ones(k, n), budget=0.1)
    with capture_output():
        size, further = Panel(sweep, Output(), None).widget.children[0].children
        medians = [
            statistics.median(
                seconds(lambda c=control, i=i: setattr(c, "index", (i + 1) % 3)) for i in range(30)
            )
            for control in (size, further)
        ]
    yield at_most("the size slider", medians[0], 0.1, units.seconds)
    yield at_most("another axis's slider, which draws a new plot", medians[1], 0.1, units.seconds)


ALL = [verdicts, redrawing]
