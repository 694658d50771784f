"""A sweep's progress: a bar with the time left, above a plot that fills in."""

import sys
import time
from collections.abc import Callable

from nbtime.notebook.output import Output
from nbtime.render import html
from nbtime.render.views import kinds
from nbtime.render.views.blocks import Picture, Selection
from nbtime.results.base import Grid

#: The plot is redrawn no more often than this, so that drawing stays a small part of the wait.
REDRAW_S = 0.5


class Progress:
    """Call it after each point. Without an output it writes to the terminal."""

    def __init__(
        self,
        result: Grid,
        total: int,
        output: Output | None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._result, self._total, self._output, self._clock = result, total, output, clock
        self._done, self._start, self._drawn = 0, clock(), -REDRAW_S
        self._report()

    def __call__(self) -> None:
        self._done += 1
        if self._done < self._total and self._clock() - self._drawn >= REDRAW_S:
            self._report()
            self._drawn = self._clock()

    def sentence(self) -> str:
        words = f"{self._done:,} of {self._total:,} points"
        if not self._done:
            return words
        left = max((self._clock() - self._start) / self._done * (self._total - self._done), 1)
        return f"{words}, about " + (
            f"{left:.0f} s left" if left < 90 else f"{left / 60:.0f} min left"
        )

    def _report(self) -> None:
        if self._output is None:
            self._write(self.sentence())
            return
        bar = html.fill("progress.html", share=self._done / self._total, sentence=self.sentence())
        if self._done:
            view = kinds.view(self._result, Selection())
            view.blocks, view.notes = [b for b in view.blocks if isinstance(b, Picture)], []
            bar += html.render_view(view)
        self._output.put({"text/html": bar, "text/plain": self.sentence()})

    def _write(self, words: str) -> None:
        if sys.stderr.isatty():
            print(f"\r\x1b[K{words}", end="", file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self._output is None:
            self._write("")
        else:
            self._output.put({"text/plain": ""})
