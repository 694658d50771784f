import pytest

from tests.browser.lab import expect

START = """
import torch, nbtime
from torch import nn
%load_ext nbtime
wide = nn.Sequential(nn.Linear(8, 4096), nn.Linear(4096, 8))
model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), wide)
model.add_module("$a_b$ <b>x</b>", nn.ReLU())
timed = []
"""
LIVE = """%%optime n=8..32 k=[1, 2] --live -r5 -v result
timed.append((n, k))
# optime:
torch.ones(n, k)"""
TREE = "%modeltree -r5 --backward model(torch.ones(256, 8))"


def plots(page):
    return page.locator(".nbtime img:visible, .jp-RenderedImage img:visible")


def run(lab, page, name, *cells):
    lab.write(name, START, *cells)
    lab.open(page, name)
    lab.command(page, "notebook:run-all-cells")


def test_sliders_change_the_plot_and_exactly_one_plot_shows_in_every_state(lab, page):
    run(lab, page, "live.ipynb", LIVE, "len(timed), len(result.to_records())")
    sliders, panel = page.locator(".nbtime-panel .noUi-handle"), page.locator(".nbtime-panel")
    expect(sliders).to_have_count(2)
    expect(plots(page)).to_have_count(1)
    sliders.first.press("ArrowLeft")
    expect(panel.locator("tbody tr:visible td").first).to_have_text("16")
    before = plots(page).get_attribute("src")
    sliders.last.press("ArrowRight")
    expect(panel.locator(".nbtime-byline")).to_contain_text("k=2")
    expect(plots(page)).not_to_have_attribute("src", before)
    page.locator(".jp-Cell .cm-content").last.click()
    lab.command(page, "notebook:run-cell")
    expect(page.locator(".jp-OutputArea-output").last).to_have_text("(6, 6)")
    expect(plots(page)).to_have_count(1)

    on_screen = plots(page).get_attribute("src")
    lab.command(page, "docmanager:save")
    lab.copy_untrusted("live.ipynb", "untrusted.ipynb")
    lab.command(page, "notebook:shutdown-kernel")
    for name, is_trusted in (("live.ipynb", True), ("untrusted.ipynb", False)):
        lab.open(page, name)
        expect(plots(page)).to_have_count(1)
        assert page.locator(".nbtime style").count() == is_trusted
        assert plots(page).get_attribute("src") == on_screen
        if is_trusted:
            expect(page.get_by_text("model not found")).to_have_count(1)
        assert "Error" not in page.locator(".jp-Notebook").inner_text()


def names(page):
    return [
        text.split()[0]
        for text in page.locator(".nbtime-row .nbtime-name:visible").all_inner_texts()
    ]


def test_the_tree_folds_sorts_and_filters_by_keyboard_and_reads_untrusted(lab, page):
    run(lab, page, "tree.ipynb", TREE)
    expect(page.locator(".nbtime-tools")).to_have_count(1)
    everything = ["model", "0", "1", "2", "0", "1", "$a_b$", "outside"]
    assert names(page) == everything
    page.locator("summary.nbtime-row").first.focus()
    for key in ("ArrowDown", "ArrowLeft"):
        page.keyboard.press(key)
    assert names(page) == ["model", "0", "1", "2", "$a_b$", "outside"]
    page.get_by_text("more columns").press("Enter")
    page.get_by_role("button", name="params").press("Enter")
    assert names(page)[:3] == ["model", "2", "0"]
    page.locator("summary.nbtime-row").nth(1).press("Enter")
    assert len(names(page)) == len(everything)
    page.get_by_label("Filter modules").press_sequentially("tanh")
    assert names(page) == ["model", "1"]
    page.get_by_label("Filter modules").fill("sequential")
    assert names(page) == ["model", "2", "0", "1", "$a_b$"]
    page.get_by_label("Filter modules").fill("")

    def colours():
        script = "e => [e, e.closest('.jp-OutputArea-output')].map(x => getComputedStyle(x).color)"
        return page.locator(".nbtime-row").first.evaluate(script)

    light = colours()
    lab.command(page, "apputils:change-theme", theme="JupyterLab Dark")
    expect(page.locator(".nbtime-row").first).not_to_have_css("color", light[0])
    assert light[0] == light[1] and len(set(colours())) == 1

    lab.command(page, "docmanager:save")
    lab.copy_untrusted("tree.ipynb", "foreign.ipynb")
    lab.open(page, "foreign.ipynb")
    expect(page.locator(".nbtime-row:visible")).to_have_count(len(everything))
    assert (names(page), page.locator(".nbtime-tools").count()) == (everything, 0)
    boxes = [last.bounding_box() for last in page.locator(".nbtime-cells > :last-child").all()]
    assert len({round(box["x"] + box["width"]) for box in boxes}) == 1
    page.locator("summary.nbtime-row").first.click()
    assert names(page) == ["model", "outside"]


@pytest.mark.parametrize("cell", ["%optime 1 / 0", "%optime --nope 1"])
def test_an_error_stops_the_queued_cells(lab, page, cell):
    name = f"error{len(cell)}.ipynb"
    run(lab, page, name, cell, "print('went' + ' on')")
    expect(page.locator(".jp-OutputArea-output")).to_have_count(1)
    expect(page.locator(".jp-OutputArea-output")).to_contain_text("Error")
    assert "went on" not in page.content()


def test_jupyter_gets_the_keys_that_a_tree_has_no_use_for(lab, page):
    run(lab, page, "keys.ipynb", TREE, "1")
    expect(page.locator(".nbtime-tools")).to_have_count(1)
    page.locator("summary.nbtime-row").first.click()
    page.keyboard.press("Control+s")
    page.wait_for_function("!window.jupyterapp.shell.currentWidget.context.model.dirty")
    assert "nbtime-tree" in (lab.folder / "keys.ipynb").read_text()
    prompt = page.locator(".jp-InputPrompt").nth(1)
    page.keyboard.press("Shift+Enter")
    expect(prompt).to_have_text("[4]:")
    page.get_by_label("Filter modules").click()
    page.keyboard.type("dd")
    page.keyboard.press("Shift+Enter")
    expect(prompt).to_have_text("[5]:")


TREES = """%%modeltree n=8..32 -r2 --backward
x = torch.ones(n, 8)
# optime:
model(x)"""


def test_a_tree_under_sliders_keeps_its_folds_and_order_and_survives_a_reload(lab, page):
    run(lab, page, "trees.ipynb", TREES)
    panel = page.locator(".nbtime-panel")
    panel.get_by_text("more columns").click()
    panel.get_by_role("button", name="params").click()
    panel.locator("summary.nbtime-row").nth(1).click()
    before = names(page)
    assert before == ["model", "2", "0", "1", "$a_b$", "outside"]
    panel.locator(".noUi-handle").press("ArrowLeft")
    expect(panel).to_contain_text("n=16")
    assert names(page) == before
    panel.get_by_label("Filter modules").fill("tanh")
    panel.locator(".noUi-handle").press("ArrowLeft")
    expect(panel).to_contain_text("n=8")
    assert names(page) == ["model", "1"] and "reloaded" not in panel.inner_text()

    lab.command(page, "docmanager:save")
    lab.open(page, "trees.ipynb")
    panel.get_by_role("button", name="Extend to n=64").click()
    expect(panel).to_contain_text("n=64: model")
    expect(panel.get_by_text("the saved notebook will not have this change")).to_be_visible()


def assert_fits(page):
    """Name, share and total show, the plot fits, and names stay while the rest scrolls."""
    for image in plots(page).all():
        box, area = image.bounding_box(), page.locator(".jp-Notebook").bounding_box()
        assert box["x"] + box["width"] <= area["x"] + area["width"]
    for tree in page.locator(".nbtime-tree:visible").all():
        scroller, row = tree.locator(".nbtime-scroller"), tree.locator(".nbtime-row").first
        window, name = scroller.bounding_box(), row.locator(".nbtime-name").bounding_box()
        total = row.locator(".nbtime-cells > span").nth(1).bounding_box()
        assert name["width"] > 60 and name["x"] + name["width"] <= window["x"] + 1
        assert total["x"] + total["width"] <= window["x"] + window["width"] + 1
        scroller.evaluate("e => e.scrollLeft = 150")
        assert row.locator(".nbtime-name").bounding_box() == name
        scroller.evaluate("e => e.scrollLeft = 0")


def test_outputs_fit_narrow_and_wide_windows_in_both_themes_live_and_reopened(lab, page):
    """The screenshots are left in the test's folder, to be looked at."""

    def look(state):
        expect(page.locator(".nbtime-tree:visible")).to_have_count(2)
        expect(plots(page)).to_have_count(2)
        for theme in ("Dark", "Light"):
            lab.set_theme(page, theme)
            for width in (800, 1400):
                page.set_viewport_size({"width": width, "height": 2400})
                page.wait_for_timeout(200)
                assert_fits(page)
                page.screenshot(path=lab.folder / f"{state}-{theme}-{width}.png")

    run(lab, page, "widths.ipynb", TREE, LIVE, TREES)
    look("live")
    lab.command(page, "docmanager:save")
    lab.copy_untrusted("widths.ipynb", "widths-untrusted.ipynb")
    lab.open(page, "widths-untrusted.ipynb")
    look("reopened")


PRINTING = """%%optime n=[1, 2] -r2 -n1 -v result
import time; print("set up", n); time.sleep(0.3)
# optime:
torch.ones(n)"""


def test_a_sweep_that_prints_extends_once_on_a_double_click_and_outlives_its_kernel(lab, page):
    run(lab, page, "prints.ipynb", PRINTING, "result.axes")
    page.get_by_role("button", name="Extend to n=4").dblclick()
    expect(page.get_by_role("button", name="Extend to n=8")).to_be_visible()
    page.locator(".jp-Cell .cm-content").last.click()
    lab.command(page, "notebook:run-cell")
    expect(page.locator(".jp-OutputArea-output").last).to_have_text("{'n': [1, 2, 4]}")
    lab.command(page, "docmanager:save")
    page.evaluate("window.jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    expect(page.locator(".nbtime-panel .noUi-handle")).to_be_hidden()
    expect(plots(page)).to_have_count(1)
    lab.command(page, "notebook:shutdown-kernel")
    lab.open(page, "prints.ipynb")
    expect(page.get_by_text("model not found")).to_have_count(1)
    shown = page.locator(".jp-Cell").nth(1).locator(".jp-OutputArea").inner_text()
    assert "Error" not in shown and shown.strip().startswith("set up 1")
