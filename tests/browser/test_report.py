import nbtime
from tests import samples


def test_the_report_opens_with_no_network_request(page, clock, tmp_path):
    path = tmp_path / "report.html"
    nbtime.report(samples.results("<b>x</b>").values(), path)
    requests, errors = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(path.as_uri())
    assert ([url for url in requests if not url.startswith("data:")], errors) == (
        [path.as_uri()],
        [],
    )
    widths = page.locator("img").evaluate_all("images => images.map(image => image.naturalWidth)")
    assert len(widths) >= 4 and all(widths)
    assert page.locator(".nbtime-tools").count() == page.locator(".nbtime-tree").count() == 3
    assert (
        page.locator("b", has_text="x").evaluate_all(
            "bold => bold.filter(b => b.textContent === 'x')"
        )
        == []
    )
