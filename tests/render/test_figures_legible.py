"""No two texts of a figure overlap, none leaves it, and names are whole."""

import itertools
import re
from collections import OrderedDict

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure
from torch import nn

import nbtime
from nbtime.render.plots import figures, screen
from nbtime.render.views.blocks import Selection
from nbtime.results import grid
from tests import legibility, samples
from tests.tables import every_kind
from tests.zoo import Layer

LONG = "torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)"
NAMES = st.sampled_from(
    ["a", "eager", "naive attention", LONG, "W" * 50, "il" * 40, *samples.HOSTILE]
)
SIZES = [[2**i for i in range(4, 12)], [1000 * i for i in range(1, 8)], [1, 10, 100, 10**7], [3]]


@st.composite
def sweeps(draw):
    def names(count):
        return draw(st.lists(NAMES, min_size=count, max_size=count, unique=True))

    variants = names(draw(st.sampled_from([6, 2, 1, 3, 4, 5])))
    shape = draw(st.sampled_from([(3, 3), (2, 2), (1, 1), (5, 1), (2, 1), (1, 7), (2, 4)]))
    x = draw(st.sampled_from(["n", "sequence_length", LONG]))
    sizes = draw(st.sampled_from([*SIZES, None])) or names(4)
    scale, chance = draw(st.sampled_from([1e-9, 1e-5, 30])), draw(st.randoms(use_true_random=True))
    cliff, failing = draw(st.sampled_from([2, 1, 3, 99])), draw(st.sampled_from([0.1, 0, 0.6]))
    chance.seed(draw(st.integers(0, 99)))
    rows = []
    for variant, dtype, heads in itertools.product(variants, names(shape[0]), range(shape[1])):
        power, factor = chance.choice([0, 1, 1, 2]), chance.choice([1, 1, 1.1, 30])
        for i, size in enumerate(sizes):
            time = scale * factor * (i + 1 if isinstance(size, str) else size / sizes[0]) ** power
            time *= 40 if i >= cliff else 1
            time = None if rows and chance.random() < failing else time
            point = {x: size, "dtype": dtype, "heads": heads}
            rows.append({**point, "variant": variant, "median_s": time})
    return nbtime.Sweep.from_records(rows, x=x)


def narrow(result, height, **choices):
    """At 3.3 inches, and this height or else the one that the refusal names."""
    try:
        return figures.make(result, Selection(size=(3.3, height), **choices), CAPTION)
    except nbtime.UsageError as refusal:
        height = float(re.search(r"size=\(3.3, ([\d.]+)\)", str(refusal))[1])
        return figures.make(result, Selection(size=(3.3, height), **choices), CAPTION)


CAPTION = "cuda:0 (NVIDIA H100 80GB HBM3), 16 threads · torch 2.6.0+cu124 · python 3.11.7"


def check_sweep(sweep, height):
    for figure in (sweep.plot(), narrow(sweep, height)):
        drawn = legibility.texts(figure)
        assert legibility.faults(drawn) == []
        assert min(one.points for one in drawn) >= 6.5
        names = [sweep.x, *filter(None, map(grid.describe, grid.slices(sweep)))]
        names += sweep.variants if len(sweep.variants) > 1 else []
        assert [name for name in names if not legibility.holds(drawn, name)] == []
        cliffs = [one for one in drawn if re.match(r"(jumps\s|↑)\S+×", one.text)]
        assert len(cliffs) == sum(finding.kind == "cliff" for finding in sweep.findings)


@settings(max_examples=5)
@given(sweeps(), st.sampled_from([8, 2.5, 4]))
def test_any_sweep_can_be_read(sweep, height):
    check_sweep(sweep, height)


def test_a_cliff_with_a_long_label_gets_a_wider_panel():
    rows = [
        {"n": 2**i, "k": k, "variant": "a", "median_s": 2**i * (1e9 if i > 1 else 1)}
        for i, k in itertools.product(range(6), range(3))
    ]
    check_sweep(nbtime.Sweep.from_records(rows, x="n"), 2.5)


def test_the_check_finds_an_overlap_and_a_clip():
    figure = Figure((2, 2))
    figure.text(0.1, 0.5, "one")
    figure.text(0.1, 0.1, "apart")
    assert legibility.faults(legibility.texts(figure)) == []
    figure.text(0.15, 0.52, "two")
    figure.add_subplot().annotate("far too long to fit", (0.9, 0.9)).axes.set_axis_off()
    found = legibility.faults(legibility.texts(figure))
    assert found == [("clipped", "far too long to fit"), ("overlap", "one", "two")]


@pytest.fixture(scope="module")
def results():
    return every_kind("a_very_long_name_of_a_module_or_variant $a_b$ <b>x</b>")


VIEWS = [(kind, None) for kind in samples.KINDS] + [("OpTable", "roofline")]
VIEWS += [("ModuleTree", "top"), ("ModuleTree", "steps")]
VIEWS += [("Sweep", kind) for kind in ("ratio", "throughput", "memory")]


@pytest.mark.parametrize("result, kind", VIEWS)
def test_every_kind_can_be_read_on_paper_and_on_a_screen(results, result, kind):
    with legibility.recording() as on_screen:
        screen.png(results[result], Selection(kind=kind))
    in_a_column = legibility.texts(narrow(results[result], 3, kind=kind))
    assert legibility.faults(on_screen) == legibility.faults(in_a_column) == []
    assert min(one.points for one in in_a_column) >= 6.5


def profiled(model):
    return nbtime.profile(lambda: model(torch.ones(1)), repeat=1)


def test_the_last_tick_stays_in_small_axes_of_the_users_whatever_the_times(clock):
    for ms in range(20, 52, 4):
        model = nn.Sequential(OrderedDict(a_long_name_for_a_layer=Layer(ms), b=Layer(1)))
        figure, tree = Figure((3.3, 2.4), layout="constrained"), profiled(model)
        tree.plot(ax=figure.subplots(), kind="top")
        assert legibility.faults(legibility.texts(figure)) == []


# Operators have real times, and so another layout in each run.
@pytest.mark.parametrize("result, kind", [view for view in VIEWS if view[0] != "OpTable"])
def test_every_kind_can_be_read_in_small_axes_of_the_users(results, result, kind):
    figure = Figure((3.3, 2.4), layout="constrained")
    results[result].plot(ax=figure.subplots(), kind=kind)
    assert legibility.faults(legibility.texts(figure)) == []
