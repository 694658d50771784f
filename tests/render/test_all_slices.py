"""A sweep's HTML holds every slice, and leads with its answer."""

import html
import json
import re

import pytest

import nbtime
from nbtime import units
from nbtime.render.views import all_slices
from tests.large_trees import two_levels
from tests.zoo import cost

pytestmark = pytest.mark.usefixtures("clock")


def swept(variants, **axes):
    return nbtime.sweep(variants, axes=axes, repeat=8, number=1)


def headline(result):
    return repr(result).splitlines()[0]


def plots(page):
    return [json.loads(html.unescape(data)) for data in re.findall(r"data-plot='([^']*)'", page)]


def test_every_slice_has_its_plot_its_answer_and_all_its_points():
    variants = {"slow": lambda n, k: cost(n * k), "quick": lambda n, k: cost(n)}
    page = swept(variants, n=[1, 2, 4], k=[2, 3, 5])._repr_html_()
    for k, plot in zip((2, 3, 5), plots(page), strict=True):
        assert f"At n=4, quick is {k}.00× faster than slow: 4.00 ms against {4 * k}" in page
        assert [text for _, _, text in plot["series"][0]["points"]] == [
            f"slow, n={n}: {units.seconds(n * k / 1e3)}" for n in (1, 2, 4)
        ]
    assert ["axes" in plot for plot in plots(page)] == [True, False, False]
    assert page.count("<script>") == 1


@pytest.mark.parametrize(
    "costs, answer",
    [
        ((2, 6, 4), "a is 2.00× faster than c: 2.00 ms against 4.00 ms."),
        ((6, 4, 2), "c is 3.00× faster than a: 2.00 ms against 6.00 ms."),
        ((2, 2), "a and b take the same time: 2.00 ms against 2.00 ms."),
        ((2,), "a takes 2.00 ms."),
    ],
)
def test_the_answer_for_variants(costs, answer):
    variants = {name: lambda ms=ms: cost(ms) for name, ms in zip("abc", costs, strict=False)}
    assert headline(swept(variants)).replace("b and a", "a and b") == answer


def test_one_sample_gives_no_verdict():
    sweep = nbtime.sweep({"a": lambda: cost(9), "b": lambda: cost(1)}, repeat=1, number=1)
    assert (
        headline(sweep) == "b looks faster than a, but that may be noise: 1.00 ms against 9.00 ms."
    )


def test_the_answer_for_one_variant_names_its_ends_and_its_slice():
    assert headline(swept(lambda n, k: cost(n * k), n=[4, 1, 2], k=[3, 5])).endswith(
        "takes 3.00 ms at n=1, and 12.0 ms at n=4 (k=3)."
    )


def test_a_variant_that_failed_at_the_largest_size_is_compared_where_it_ran():
    variants = {"a": lambda n: cost(n), "b": lambda n: cost(2 * n // (n < 4))}
    assert headline(swept(variants, n=[1, 2, 4])).startswith("At n=2, a is 2.00× faster than b")


def test_past_the_limit_slices_keep_their_figures_and_lose_their_plots(monkeypatch):
    monkeypatch.setattr(all_slices, "MAX_PLOTS", 2)
    page = swept(lambda n, k: cost(n * k), n=[1, 2], k=[3, 5, 7])._repr_html_()
    assert page.count("<img") == 2 and "14.0 ms at n=2" in page
    monkeypatch.setattr(all_slices, "MAX_SLICES", 3)
    page = swept(lambda n, k: cost(n * k), n=[1, 2], k=[3, 5, 7, 9, 11])._repr_html_()
    assert "14.0 ms at n=2" in page and "18.0 ms" not in page and "2 more slices" in page


def test_a_sweep_of_large_trees_stays_under_a_megabyte():
    from nbtime.results.tree_sweep import TreeCell

    axes = {"n": [1, 2], "k": [1, 2, 3, 4, 5, 6]}
    points = [{"n": n, "k": k} for n in axes["n"] for k in axes["k"]]
    cells = [TreeCell(point=point, variant="main", tree=two_levels(30, 10)) for point in points]
    page = nbtime.TreeSweep(axes=axes, variants=["main"], cells=cells)._repr_html_()
    assert page.count('class="nbtime-tree"') == 12 and len(page.encode()) < 1e6


def test_a_failure_of_a_whole_tree_belongs_to_no_line(notebook):
    notebook.run("class Other(Layer): pass\nmodel = nn.Sequential(Layer(6), Other(1))")
    pages = [
        notebook.result(f"%%modeltree -q n=[1, 2, 3] -r1\nassert n != {n}\nmodel(torch.ones(1))")
        for n in (0, 3)
    ]
    assert [bool(plots(page._repr_html_())[0]["shared"]) for page in pages] == [False, True]


def test_a_tree_sweep_names_the_type_that_grows_fastest(notebook):
    notebook.run("class Grows(Layer): pass\nmodel = nn.Sequential(Layer(6), Grows(1))")
    cell = (
        "%%modeltree -q n=[2, 6, 18] -r2\nmodel[1].forward_ms = n\n# optime:\nmodel(torch.ones(1))"
    )
    assert headline(notebook.result(cell)) == (
        "Grows grows fastest: from 25% of the time at n=2 to 75% at 18, not counting submodules."
    )
