"""The heading and legend above a plot's panels, and the caption below. Lengths are in points."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.text import Text
from matplotlib.transforms import Bbox, BboxTransformTo, TransformedBbox

from nbtime.render.plots import chart
from nbtime.render.plots.layout import legends
from nbtime.render.plots.layout.lettering import Lettering

MIN_POINTS = 6.5
PAD = 3.0
Host = Figure | SubFigure | Axes


def box_in(host: Host, area: Bbox) -> TransformedBbox:
    """The pixels of an area that is given in shares of the host."""
    return TransformedBbox(area, host.transAxes if isinstance(host, Axes) else host.transSubfigure)


class Surround:
    def __init__(
        self,
        host: Host,
        area: Bbox,
        ax: Axes,
        heading: str,
        entries: Sequence[chart.Entry],
        caption: str,
    ) -> None:
        """`ax` holds the legend, and gives the size and colour of the type."""
        self._host, self._box, self._scale = host, box_in(host, area), 72 / ax.figure.dpi
        self._transform, self._room = BboxTransformTo(self._box), self._size()[0] - 2 * PAD
        points = float(ax.xaxis.label.get_fontsize())
        usual = Lettering(points, ax.figure.dpi, chart.ink(ax))
        small = Lettering(min(points, max(MIN_POINTS, points - 1.5)), ax.figure.dpi, usual.ink)
        self._texts: list[Text] = []
        self._heading = self._text(heading, usual, "top")
        self._caption = self._text(caption, small, "bottom")
        self._caption.set_alpha(0.75)
        self._above_legend = PAD + usual.height(self._heading.get_text())
        #: The room that it takes above the panels, and below them.
        self.top = self._above_legend
        self.bottom = PAD + (small.height(self._caption.get_text()) + PAD if caption else 0.0)
        self._legend = legends.add(ax, entries, self._room, loc="upper left") if entries else None
        if self._legend:
            self.top += 1.04 * self._legend.get_window_extent().height * self._scale + PAD

    def _size(self) -> tuple[float, float]:
        return self._box.width * self._scale, self._box.height * self._scale

    def _text(self, words: str, lettering: Lettering, side: str) -> Text:
        wrapped = lettering.wrap(words, self._room)
        text = Text(0, 0, wrapped, transform=self._transform, va=side, **lettering.style)
        if words:
            self._texts.append(text)
            self._host.add_artist(text)
        return text

    def place(self, left: float) -> None:
        """The legend starts at `left`, where the panels do, if it has the room."""
        width, height = self._size()
        self._heading.set_position((PAD / width, 1 - PAD / height))
        self._caption.set_position((PAD / width, PAD / height))
        if self._legend:
            spare = width - PAD - 1.04 * self._legend.get_window_extent().width * self._scale
            corner = max(min(left, spare), PAD) / width, 1 - self._above_legend / height
            self._legend.set_bbox_to_anchor(corner, self._transform)

    def remove(self) -> None:
        while self._texts:
            self._texts.pop().remove()
