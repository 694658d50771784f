import statistics

import torch

import nbtime
from nbtime import units
from tests.benchmarks import faults
from tests.benchmarks.tools import Figure, at_least, at_most, must_miss, seconds, shell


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

    def trials(count, repeats=40):
        sweeps = (nbtime.sweep({"a": products(20), "b": products(count)}) for _ in range(repeats))
        return [sweep.to_records()[1]["verdict"] for sweep in sweeps]

    same, more = trials(20), trials(21).count("slower")
    yield Figure("one call", units.seconds(nbtime.timeit(products(20))))
    yield at_most(
        "identical code called faster or slower",
        same.count("faster") + same.count("slower"),
        1,
        str,
    )
    figure = at_least("5% more work called slower", more, 36, str)
    yield figure
    with faults.wide_dead_zone(1.1):
        called = trials(21, repeats=10).count("slower")
    faulty = at_least(figure.what, called, 9, "{} of 10".format)
    yield must_miss("no verdict on differences under 10%", faulty, figure)


def redrawing():
    """a stored view of 2 variants at 8 sizes, from a control's change to the finished output"""
    from IPython.utils.capture import capture_output

    from nbtime.notebook.output import Output
    from nbtime.notebook.widgets.panel import SweepPanel

    shell()
    variants = {"add": lambda x: x + x, "exp": torch.exp}
    axes = {"n": [4**i for i in range(2, 10)], "k": [1, 2, 3]}
    sweep = nbtime.sweep(variants, axes=axes, setup=lambda n, k: torch.ones(k, n), budget=0.1)

    def move(control, view):
        shown = view.outputs
        took = seconds(lambda: setattr(control, "index", (control.index + 1) % 3))
        # A panel catches errors, so a redraw that fails would count as a quick one.
        assert view.outputs != shown, f"moving {control.description} drew nothing new"
        return took

    def medians():
        with capture_output():
            controls, _, view = SweepPanel(sweep, Output(), None).widget.children
            return [
                statistics.median(move(control, view) for _ in range(30))
                for control in controls.children
            ]

    size, other = medians()
    yield at_most("the size slider", size, 0.04, units.seconds)
    yield (figure := at_most("another axis's slider", other, 0.04, units.seconds))
    with faults.plots_drawn_at_each_move():
        faulty = at_most(figure.what, medians()[1], 0.04, units.seconds)
    yield must_miss("no plot drawn ahead", faulty, figure)


def _megabytes(page):
    return at_most("its size", len(page.encode()) / 1e6, 1, "{:.2f} MB".format)


def saved_sweep():
    """the notebook output of 2 variants at 8 sizes in 6 slices"""
    variants = {"add": lambda x: x + x, "exp": torch.exp}
    axes = {"n": [4**i for i in range(2, 10)], "k": [1, 2, 3, 4, 5, 6]}
    sweep = nbtime.sweep(variants, axes=axes, setup=lambda n, k: torch.ones(k, n), budget=0.05)
    page = []
    yield Figure("drawing it", units.seconds(seconds(lambda: page.append(sweep._repr_html_()))))
    yield (figure := _megabytes(page[0]))
    with faults.pictures_without_a_palette():
        yield must_miss("pictures without a palette", _megabytes(sweep._repr_html_()), figure)


ALL = [verdicts, redrawing, saved_sweep]
