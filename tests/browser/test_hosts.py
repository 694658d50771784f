"""Trees in hosts that treat an output otherwise than JupyterLab does."""

import re

import pytest

from tests.large_trees import two_levels

TREE = two_levels(2, 2)
TREE.rows[2].type = "NonDynamicallyQuantizableLinearWithAVeryLongNameThatIsCut"
PAGE = TREE._repr_html_()
NO_SCRIPTS = re.sub(r"<script>.*?</script>", "", PAGE, flags=re.DOTALL)
INLINE_ONLY = re.sub(r"<style>.*?</style>", "", NO_SCRIPTS, flags=re.DOTALL)


def right_edges(page, text):
    script = """(row, pattern) => {
        const walker = document.createTreeWalker(row, NodeFilter.SHOW_TEXT);
        while (walker.nextNode()) {
            const found = walker.currentNode.data.match(pattern);
            if (!found) continue;
            const range = new Range();
            range.setStart(walker.currentNode, found.index);
            range.setEnd(walker.currentNode, found.index + found[0].length);
            return range.getBoundingClientRect().right;
        }
    }"""
    return [row.evaluate(script, text) for row in page.locator("[data-sort]").all()]


def test_with_no_styles_the_columns_align_and_levels_are_indented(page):
    page.set_content(re.sub(r' (style|class)="[^"]*"', "", INLINE_ONLY))
    shares = right_edges(page, r"\d%")
    assert len(shares) == 7 and max(shares) - min(shares) < 4
    model, block, leaf = right_edges(page, r"\S")[:3]
    assert model + 10 < block < leaf - 10


@pytest.mark.parametrize("html", [PAGE, INLINE_ONLY], ids=["trusted", "untrusted"])
def test_at_350_pixels_name_share_and_total_show(page, html):
    page.set_viewport_size({"width": 350, "height": 600})
    page.set_content(html)
    assert max(right_edges(page, " ms")) < 350
    assert page.evaluate("document.documentElement.scrollWidth") == 350


def test_a_script_that_runs_away_from_its_output_gives_every_tree_its_controls(page):
    page.set_content(NO_SCRIPTS * 2)
    page.add_script_tag(content=re.search(r"<script>(.*?)</script>", PAGE, re.DOTALL)[1])
    assert page.locator(".nbtime-tools").count() == 2
    page.get_by_label("Filter modules").last.fill(TREE.rows[2].type)
    assert page.locator(".nbtime-tree").last.locator(".nbtime-row:visible").count() == 3
