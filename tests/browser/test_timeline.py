import re

import pytest

from tests import timelines
from tests.browser.lab import expect
from tests.timelines import HOSTILE

#: The middle of the first two levels of the first track, in pixels from the canvas's top.
FIRST, SECOND = 50, 69


@pytest.fixture(scope="module")
def output():
    return timelines.step()._repr_html_()


def point(page, share, y, number=0):
    box = page.locator("canvas").nth(number).bounding_box()
    return round(box["x"] + share * box["width"]), box["y"] + y


def drag(page, start, end, number=0):
    page.mouse.move(*point(page, start, FIRST, number))
    page.mouse.down()
    page.mouse.move(*point(page, end, FIRST, number), steps=2)
    page.mouse.up()


def shown(page):
    """Each timeline's range in whole milliseconds; empty when it shows the whole run."""
    ranges = page.locator(".nbtime-range").all_text_contents()
    return [[round(float(ms)) for ms in re.findall(r"[\d.]+", text)] for text in ranges]


def test_each_timeline_zooms_pans_and_explains_by_itself(page, output):
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    page.set_content(output * 2)
    assert (page.locator("canvas").count(), page.locator("img").count()) == (2, 0)
    tip = page.locator(".nbtime-tip:visible > div")
    page.mouse.move(*point(page, 0.5, SECOND))
    assert tip.all_text_contents() == [
        "model.layers.0",
        "Linear · module · forward",
        "10.0 ms · 10% of the run · starts at 45 ms",
    ]
    page.mouse.move(*point(page, 0.2, FIRST))
    assert tip.first.text_content() == HOSTILE
    page.mouse.move(*point(page, 0.2, SECOND))
    assert tip.count() == 0

    drag(page, 0.6, 0.4)
    assert shown(page) == [[40, 60], []]
    page.keyboard.down("Shift")
    drag(page, 0.75, 0.25)
    page.keyboard.up("Shift")
    assert shown(page) == [[50, 70], []]
    for name, expected in [
        ("Zoom out", [40, 80]),
        ("Later", [53, 93]),
        ("Later", [60, 100]),
        ("Zoom in", [70, 90]),
        ("Earlier", [63, 83]),
        ("Reset the zoom", []),
    ]:
        page.get_by_role("button", name=name).first.press("Space")
        assert shown(page) == [expected, []]
    page.mouse.dblclick(*point(page, 0.5, SECOND, 1))
    assert shown(page) == [[], [45, 55]]
    page.locator(".nbtime-scrollbar").last.click(position={"x": 1, "y": 7})
    assert (shown(page), errors) == ([[], [0, 10]], [])


def test_the_wheel_scrolls_the_page_unless_control_is_held(page, output):
    page.set_content(f'{output}<div style="height:5000px"></div>')
    page.mouse.move(*point(page, 0.5, FIRST))
    page.mouse.wheel(0, 20)
    page.wait_for_function("scrollY === 20")
    assert shown(page) == [[]]
    page.keyboard.down("Control")
    page.mouse.wheel(0, -100)
    expect(page.locator(".nbtime-range")).not_to_be_empty()
    assert (shown(page), page.evaluate("scrollY")) == ([[17, 83]], 20)


def test_it_follows_the_width_and_the_pixel_ratio(browser, output):
    page = browser.new_page(viewport={"width": 900, "height": 600}, device_scale_factor=2)
    page.set_content(f'<body style="margin:0">{output}')
    canvas = page.locator("canvas")
    expect(canvas).to_have_attribute("width", "1800")
    page.set_viewport_size({"width": 350, "height": 600})
    expect(canvas).to_have_attribute("width", "700")
    page.mouse.move(*point(page, 0.79, FIRST))
    assert page.locator(".nbtime-tip").is_visible()
    assert page.evaluate("document.documentElement.scrollWidth") == 350
    pixel = "c => [...c.getContext('2d').getImageData(555, 84, 1, 1).data]"
    assert canvas.evaluate(pixel) == [238, 191, 115, 255]
    page.close()


def test_the_script_may_run_away_from_its_output_as_in_vs_code(page, output):
    page.evaluate("html => { document.body.innerHTML = html }", output * 2)
    assert (page.locator("canvas").count(), page.locator("img:visible").count()) == (0, 2)
    page.evaluate("for (const script of document.scripts) eval(script.textContent)")
    assert (page.locator("canvas").count(), page.locator("img").count()) == (2, 0)


def test_chromiums_performance_panel_reads_the_trace(page, tmp_path):
    """chrome://tracing does not open in Debian's Chromium, so this uses the DevTools' reader."""
    timelines.step().save(path := tmp_path / "step.trace.json")
    page.goto("devtools://devtools/bundled/trace_app.html")
    read = """async (text) => {
        const { TraceModel } = await import("./models/trace/trace.js");
        const model = TraceModel.Model.createWithAllHandlers();
        await model.parse(JSON.parse(text).traceEvents);
        const parsed = model.parsedTrace(0);
        const [process] = (parsed.data ?? parsed).Renderer.processes.values();
        const nested = ({ entry, children }) =>
            [entry.name, entry.ts / 1000, entry.dur / 1000, ...children.map(nested)];
        return [...process.threads.values()].map((t) => [t.name, ...[...t.tree.roots].map(nested)]);
    }"""
    model = ["model", 40, 20, ["model.layers.0", 45, 10]]
    assert page.evaluate(read, path.read_text()) == [
        ["host", ["run", 0, 80, [HOSTILE, 0, 40], model, ["backward", 60, 20]]],
        ["cuda:0", ["run", 0, 100, ["model", 40, 60]]],
    ]


def test_in_jupyterlab_it_zooms_and_untrusted_it_is_a_picture(lab, page):
    start = "import torch\n%load_ext nbtime\nmodel, x = torch.nn.Linear(2, 2), torch.ones(2)"
    lab.write("timeline.ipynb", start, "%optime -r2 -n1 --timeline model(x)")
    lab.open(page, "timeline.ipynb")
    lab.command(page, "notebook:run-all-cells")
    expect(page.locator(".nbtime-timeline canvas")).to_be_visible()
    drag(page, 0.2, 0.6)
    expect(page.locator(".nbtime-range")).to_contain_text(" to ")
    lab.command(page, "docmanager:save")
    lab.copy_untrusted("timeline.ipynb", "foreign.ipynb")
    lab.open(page, "foreign.ipynb")
    expect(page.locator(".nbtime-timeline img")).to_be_visible()
    assert page.locator(".nbtime-timeline").inner_text().strip() == ""
    assert page.locator(".nbtime-timeline canvas").count() == 0
