"""A sweep as a colleague gets it: in a reopened notebook, and as a page."""

import json
import subprocess
import sys

import pytest

from tests.browser.lab import expect

CELLS = (
    "import time, nbtime\n%load_ext nbtime",
    """%%optime n=[1, 2, 4] k=[1, 3] mode=["<b>x", "y"] -r1 -n1 -v result
# optime: slow
time.sleep(n * k / 500)
# optime: quick
time.sleep(n / 5000)""",
    "result.save('page.html')",
)


@pytest.fixture(scope="module")
def saved(lab):
    """The notebook is run by nbconvert, which also stores the widgets' state."""
    lab.write("sweep.ipynb", *CELLS)
    for arguments in (
        ["nbconvert", "--to", "notebook", "--execute", "--inplace"],
        ["nbconvert", "--to", "html", "--output", "light"],
        ["nbconvert", "--to", "html", "--output", "dark", "--theme", "dark"],
        ["jupyter", "trust"],
    ):
        command = [sys.executable, "-m", *arguments, "sweep.ipynb"]
        subprocess.run(command, cwd=lab.folder, env=lab.env, check=True, capture_output=True)
    lab.copy_untrusted("sweep.ipynb", "untrusted.ipynb")
    return lab


def point_at(page, plot, series, number):
    x, y, _ = json.loads(plot.get_attribute("data-plot"))["series"][series]["points"][number]
    plot.scroll_into_view_if_needed()
    box = plot.bounding_box()
    page.mouse.move(box["x"] + x * box["width"] / 100, box["y"] + y * box["height"] / 100)


def use_the_sweep(page):
    plot, tip = page.locator(".nbtime-plot:visible"), page.locator(".nbtime-tip:visible")
    expect(plot).to_have_count(1)
    sources = {plot.locator("img").get_attribute("src")}
    page.get_by_label("k", exact=True).press("ArrowRight")
    sources.add(plot.locator("img").get_attribute("src"))
    page.locator(".nbtime-controls select").select_option(label="y")
    sources.add(whole := plot.locator("img").get_attribute("src"))
    assert len(sources) == 3

    page.locator("input[aria-label=n]:visible").press("ArrowLeft")
    expect(page.locator(".nbtime tbody tr:visible td:first-child")).to_have_text(["2", "2"])
    point_at(page, plot, series=0, number=2)
    expect(tip).to_contain_text("slow, n=4: 2")

    plot.get_by_label("slow").click()
    assert plot.locator("img").get_attribute("src") != whole
    page.get_by_label("k", exact=True).press("ArrowLeft")
    expect(plot.get_by_label("slow")).to_have_attribute("aria-pressed", "false")
    point_at(page, plot, series=0, number=2)
    expect(page.locator(".nbtime-tip:visible", has_text="slow")).to_have_count(0)
    point_at(page, plot, series=1, number=2)
    expect(tip).to_contain_text("quick, n=4")


@pytest.mark.parametrize("theme", ["Light", "Dark"])
@pytest.mark.parametrize("app", ["lab", "notebook"])
def test_a_reopened_notebook(saved, page, app, theme):
    saved.open(page, "sweep.ipynb", app)
    saved.set_theme(page, theme)
    use_the_sweep(page)
    page.screenshot(path=saved.folder / f"{app}-{theme}.png")


@pytest.mark.parametrize("scheme", ["light", "dark"])
@pytest.mark.parametrize("name", ["nbconvert", "page"])
def test_a_page_at_350_pixels(saved, page, name, scheme):
    page.route("http*://**", lambda route: route.abort())
    page.emulate_media(color_scheme=scheme)
    page.set_viewport_size({"width": 350, "height": 1200})
    page.goto((saved.folder / f"{scheme if name == 'nbconvert' else name}.html").as_uri())
    use_the_sweep(page)
    image = page.locator(".nbtime-plot:visible img")
    assert image.evaluate("e => e.getBoundingClientRect().right") <= 350
    page.screenshot(path=saved.folder / f"{name}-{scheme}.png")


def test_an_untrusted_notebook_has_every_slice_to_unfold(saved, page):
    saved.open(page, "untrusted.ipynb")
    plots = page.locator(".nbtime img:visible")
    expect(plots).to_have_count(1)
    for name in ("k=1, mode=y", "k=3, mode=<b>x", "k=3, mode=y"):
        page.locator("summary", has_text=name).click()
    expect(plots).to_have_count(4)
    expect(page.locator(".nbtime-headline:visible")).to_have_count(4)


def test_with_a_kernel_save_view_follows_the_legend_and_a_moved_cell_says_so(lab, page):
    lab.write("live.ipynb", *CELLS[:2], "")
    lab.open(page, "live.ipynb")
    lab.command(page, "notebook:run-all-cells")
    panel = page.locator(".nbtime-panel")
    panel.get_by_label("slow").click()
    panel.locator(".noUi-handle").last.press("ArrowRight")
    expect(panel.locator(".nbtime-byline")).to_contain_text("k=3")
    expect(panel.get_by_label("slow")).to_have_attribute("aria-pressed", "false")
    panel.locator(".widget-text input:visible").fill("view.svg")
    panel.get_by_role("button", name="Save view").click()
    expect(panel).to_contain_text("Saved view.svg")
    figure = (lab.folder / "view.svg").read_text("utf-8")
    assert ">quick<" in figure and ">slow<" not in figure

    warning = panel.get_by_text("the saved notebook will not have this change")
    panel.get_by_role("button", name="Extend to n=8").click()
    expect(panel.get_by_role("button", name="Extend to n=16")).to_be_visible()
    expect(warning).to_be_hidden()
    page.locator(".jp-Cell .cm-content").nth(1).click()
    for command in ("notebook:cut-cell", "notebook:paste-cell-below"):
        lab.command(page, command)
    panel.get_by_role("button", name="Extend to n=16").click()
    expect(warning).to_be_visible()
