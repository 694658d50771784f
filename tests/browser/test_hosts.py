"""Trees in hosts that treat an output otherwise than JupyterLab does."""

import json
import re

import pytest

from nbtime.results.operators import Operator, OpTable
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


def is_on_screen(cell):
    """Whether a click would reach it. Playwright takes a clipped element for visible."""
    return cell.evaluate("""cell => {
        const box = cell.getBoundingClientRect();
        return document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2) === cell;
    }""")


def check_that_columns_unfold(page):
    share, own = (page.locator(".nbtime-head span", has_text=name) for name in ("share", "self"))
    assert is_on_screen(share.last) and not is_on_screen(own.last)
    page.get_by_text("more columns").click()
    assert is_on_screen(own.last) and "submodules" in own.last.get_attribute("title")


@pytest.mark.parametrize("html", [PAGE, INLINE_ONLY], ids=["trusted", "untrusted"])
def test_the_other_columns_are_one_click_away(page, html):
    page.set_content(html)
    check_that_columns_unfold(page)


def test_the_other_columns_unfold_after_jupyterlab_has_sanitized_them(lab, page):
    lab.write("columns.ipynb", "tree")
    path = lab.folder / "columns.ipynb"
    notebook = json.loads(path.read_text())
    output = {"output_type": "display_data", "metadata": {}, "data": {"text/html": PAGE}}
    notebook["cells"][0]["outputs"] = [output]
    path.write_text(json.dumps(notebook))
    lab.open(page, "columns.ipynb")
    page.get_by_text("more columns").wait_for()
    assert page.locator(".nbtime style, .nbtime-tools").count() == 0
    check_that_columns_unfold(page)


def test_hot_path_shows_the_costliest_row_even_after_a_filter(page):
    tree = two_levels(3, 40, "unlike_{}_x".format)
    page.set_content(tree._repr_html_())
    named = re.search(r"(?:of them|next) is (\S+),", repr(tree))[1]
    row = page.locator(f'.nbtime-row[title^="{named} "]')
    assert row.is_visible()
    page.get_by_label("Filter modules").fill("nothing")
    assert not row.is_visible()
    page.get_by_role("button", name="Hot path").click()
    assert row.is_visible()


def test_arrow_keys_move_through_operators(page):
    alike = dict.fromkeys(("dtype", "axis", "model", "module", "flops"))
    alike |= {"strides": ((1,),), "inplace": False, "phase": "forward", "calls": 1, "time_s": 1.0}
    rows = [Operator(op=op, shapes=((n,),), **alike) for op in ("mm", "add") for n in (2, 3)]
    page.set_content(OpTable(rows=rows)._repr_html_())
    page.locator("summary").first.focus()
    page.keyboard.press("ArrowDown")
    page.keyboard.press("ArrowRight")
    assert page.locator("details").evaluate_all("all => all.map(d => d.open)") == [False, True]
