"""The layout of rows that fold, such as a tree's: widths for styles, and spaces for none.

A host that strips styles leaves the rows in their `<pre>`, where the spaces align them. With styles
the spaces collapse.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from html import escape

from markupsafe import Markup

from nbtime import units
from nbtime.render.views import blocks
from nbtime.render.views.blocks import Entry, Outline, Table, Tree, TreeLine

#: The width of an average character, of one level, and of a fold's marker, in em.
CHARACTER_EM, INDENT_EM, MARKER_EM = 0.58, 0.9, 1.06
#: A longer name ends in an ellipsis, and its row's title has the whole.
NAME_CHARACTERS, MAX_NAME_EM = 52, 29.0
BAR_PIXELS = 80
#: The bar follows this column, so that it and those before it show in the narrowest window.
_BAR_AFTER = "total"
_BAR_COLOURS = (blocks.FORWARD, blocks.BACKWARD, blocks.OTHER)


def swatch(colour: str, pixels: float, gap: int = 0) -> str:
    style = f"display:inline-block;height:9px;width:{pixels:.1f}px;background-color:{colour}"
    style += f";margin-right:{gap}px" if gap else ""
    return f'<span style="{style}"></span>'


def _all_lines(lines: Sequence[TreeLine], level: int = 0) -> Iterator[tuple[TreeLine, int]]:
    for line in lines:
        yield line, level
        yield from _all_lines(line.children, level + 1)


def _label(line: TreeLine, level: int) -> tuple[str, str]:
    room = max(NAME_CHARACTERS - 2 * level, 32)
    name = units.clip(line.name, max(room - len(line.detail), room * 2 // 3))
    return name, units.clip(line.detail, max(room - len(name), 8))


class Columns:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        rows = list(_all_lines(tree.lines))
        labels = [(sum(map(len, _label(line, level))) + 1, level) for line, level in rows]
        labels.append((len(tree.heading), 0))
        self._name_characters = max(length + 2 * level for length, level in labels)
        widest = max(length * CHARACTER_EM + level * INDENT_EM for length, level in labels)
        widest = min(widest, MAX_NAME_EM)
        self.name_em = round(widest + MARKER_EM + 1, 1)
        self._characters = {
            column: max([len(column), *(len(self._text(line, column)) for line, _ in rows)])
            for column in tree.columns
        }
        self._has_bar = any(any(line.bar) for line, _ in rows) and _BAR_AFTER in tree.columns
        self._keyed = {"forward": blocks.FORWARD, "backward": blocks.BACKWARD}
        if not (self._has_bar and "backward" in tree.columns):
            self._keyed = {}
        self._ems = {column: self._em(column) for column in tree.columns}
        self.figures_em = round(sum(self._ems.values()) + (8 if self._has_bar else 0) + 0.5, 1)
        self._layout = "".join(map(self._slot, tree.columns))

    @staticmethod
    def _text(line: TreeLine, column: str) -> str:
        return line.cells[column][0] if column in line.cells else ""

    def _em(self, column: str) -> float:
        heading = 1.12 * len(column) + (2 if column in self._keyed else 0)
        gap = 2.0 if column in self._tree.words else 0.9  # Words have a margin, and wider letters.
        return round(max(self._characters[column], heading) * CHARACTER_EM + gap, 1)

    def _slot(self, column: str) -> str:
        width = self._ems[column]
        if column in self._tree.words:
            style = f"width:{width - 1:.1f}em;margin-left:1em;text-align:left"
        else:
            style = f"width:{width}em"
        slot = f'<span style="display:inline-block;{style}">{{}}</span>'
        if column == _BAR_AFTER and self._has_bar:
            style = "display:inline-block;width:7em;margin-left:1em;text-align:left"
            slot += f'<i style="{style}">{{bar}}</i>'
        return slot

    def _row(self, texts: Sequence[str], bar: str, keys: Mapping[str, str]) -> Markup:
        """A cell's spaces end the cell before it, where they take no room."""
        parts = [""]
        for column, text in zip(self._ems, texts, strict=True):
            spaces = " " * (self._characters[column] - len(text))
            before, after = ("", spaces) if column in self._tree.words else (spaces, "")
            parts[-1] += f"  {before}"
            parts.append(keys.get(column, "") + escape(text) + after)
        return Markup(parts[0] + self._layout.format(*parts[1:], bar=bar))

    def headings(self) -> Markup:
        keys = {name: swatch(colour, 9, gap=4) for name, colour in self._keyed.items()}
        return self._row(list(self._ems), "", keys)

    def cells(self, line: TreeLine) -> Markup:
        """In the template this takes twice as long."""
        parts = zip(_BAR_COLOURS, line.bar, strict=True)
        bar = "".join(swatch(colour, part * BAR_PIXELS) for colour, part in parts if part >= 0.004)
        return self._row([self._text(line, column) for column in self._ems], bar, {})

    def name(self, line: TreeLine | None, level: int) -> Markup:
        """What stands in the names' column; for None, its heading."""
        name, detail = _label(line, level) if line else (self._tree.heading, "")
        # A fold's marker takes about two characters.
        before = "  " * (level if line and line.children else level + 1)
        after = " " * (self._name_characters - 2 * level - len(name) - len(detail))
        lighter = f'<span style="opacity:0.7;margin-left:4px">{escape(detail)}</span>'
        return Markup(f"{before}{escape(name)} {lighter if detail else ''}{after}")

    def name_style(self, line: TreeLine | None, level: int) -> str:
        """Names are placed against the box round the scroller, and so stay as it scrolls."""
        folds = bool(line and line.children)
        inset = level * INDENT_EM + (0 if folds else MARKER_EM)
        return (
            f"position:absolute;left:0;width:45%;max-width:{self.name_em}em;box-sizing:border-box;"
            f"padding-left:{inset:.3g}em;overflow:hidden;text-overflow:ellipsis;text-align:left"
            # The marker's shape is inherited from the summary, so it turns with no style sheet.
            + (";display:list-item" if folds else "")
            + (";opacity:0.65" if line and line.is_muted else "")
        )

    def sort_keys(self, line: TreeLine) -> str:
        values = (line.cells[column][1] if column in line.cells else None for column in self._ems)
        return ",".join("" if value is None else f"{value:.5g}" for value in values)


def pin_styles(table: Table) -> list[str]:
    """For the columns that stay as a narrow table scrolls: the first, and variants beside it."""
    count = 2 if table.columns[1:2] == ["variant"] else 1
    columns = itertools.islice(zip(table.columns, *table.rows, strict=True), count)
    first, *rest = (max(map(len, column)) for column in columns)
    beside = f"--nbtime-left:calc({first}ch + 16px);"
    return [f"--nbtime-width:{first}ch;", *(f"{beside}--nbtime-width:{n}ch;" for n in rest)]


def _entry_line(entry: Entry) -> TreeLine:
    name, detail = entry.label(NAME_CHARACTERS - 4)
    parts = [_entry_line(part) for part in entry.parts]
    if entry.more:
        parts.append(TreeLine(f"and {entry.more:,} more", is_muted=True))
    cells = {column: (text, None) for column, text in entry.cells.items()}
    return TreeLine(name, detail, dict(cells), children=parts, full_name=entry.full_name)


def outline_tree(outline: Outline) -> Tree:
    lines = [_entry_line(entry) for entry in outline.entries]
    left_out = ""
    if outline.more:
        left_out = blocks.more_text(outline.more, outline.full_listing)
    elif outline.full_listing and any(entry.more for entry in outline.entries):
        left_out = f"{outline.full_listing} has all the signatures"
    return Tree(outline.columns, lines, outline.heading, outline.words, left_out)
