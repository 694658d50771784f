import re

import pypdf

import nbtime
from nbtime.render.export.pdf import pdf_writer
from tests import tables

SLICE_FOLD = r"<details data-labels=[^>]*><summary[^>]*>(heads=\d)</summary>"


def pdf_pages(results, path):
    nbtime.report(results, path)
    return pypdf.PdfReader(path).pages


def test_each_slice_of_a_tree_sweep_has_its_own_plot_and_trees(tmp_path):
    texts = [page.extract_text() for page in pdf_pages(tables.tree_sweep(), tmp_path / "r.pdf")]
    nbtime.report(tables.tree_sweep(), tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text("utf-8")
    parts = re.split(SLICE_FOLD, page)[2::2]
    assert re.findall(SLICE_FOLD, page) == ["heads=4", "heads=8"]
    assert [part.count("<img") for part in parts] == [1, 1]
    for shown in (texts, parts):
        assert [set(re.findall(r"(?:heads=|net)(\d)", one)) for one in shown] == [{"4"}, {"8"}]


def test_a_page_names_every_slice_and_those_not_measured(tmp_path):
    sweep = tables.sweep(heads=[1, 2, 3])
    sweep.axes["heads"].append(5)
    sweep.notes.append("Said once.")
    sweep.save(tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text("utf-8")
    assert re.findall(SLICE_FOLD, page) == ["heads=1", "heads=2", "heads=3"]
    assert (page.count("Not measured: (heads=5)."), page.count("Said once.")) == (1, 1)


def test_a_long_table_repeats_its_header_and_stays_inside_the_margins(tmp_path, monkeypatch):
    edges, put = [], pdf_writer._Ink.draw

    def draw(ink, renderer):
        for x, y, text, style in ink.texts:
            width, *_ = renderer.get_text_width_height_descent(text, style.font, False)
            edges.append((x, x + width * 72 / renderer.points_to_pixels(72), y))
        put(ink, renderer)

    monkeypatch.setattr(pdf_writer._Ink, "draw", draw)
    sweep = tables.sweep(["a", "long_name_" * 9], heads=[4], sizes=range(1, 61))
    texts = [page.extract_text() for page in pdf_pages({"W" * 90: sweep}, tmp_path / "r.pdf")]
    assert len(texts) >= 3 and all("median" in text for text in texts)
    assert "".join(texts).count("slower") == 60
    left, right, heights = zip(*edges, strict=True)
    assert min(left) >= pdf_writer.MARGIN and max(right) <= pdf_writer.WIDTH - pdf_writer.MARGIN + 1
    assert min(heights) > 20
