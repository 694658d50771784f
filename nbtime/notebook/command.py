"""One use of a magic: from its line and cell to a measurement."""

import ast
import re
from collections.abc import Mapping
from typing import Any

import torch

from nbtime import api
from nbtime.capture.run.collector import Collector
from nbtime.capture.run.timing import TimingCollector
from nbtime.capture.run.trees import TreeCollector
from nbtime.errors import UsageError
from nbtime.measurement import Measurement, check_earlier_tree
from nbtime.notebook import host, ranges, sections
from nbtime.notebook import line as magic_line
from nbtime.notebook.audience import CellAudience
from nbtime.notebook.cell import CellProgram
from nbtime.options import TABLE, Magic, Options
from nbtime.results.base import Result


def _join_continued(line: str, cell: str) -> tuple[str, str]:
    """Move continued lines to the magic's line. Blank lines keep the editor's line numbers."""
    blanks = "\n"
    while line.rstrip().endswith("\\"):
        more, _, cell = cell.partition("\n")
        line, blanks = f"{line.rstrip()[:-1]} {more}", blanks + "\n"
    return line, blanks + cell


_COLLECTORS: dict[Magic, type[Collector]] = {"optime": TimingCollector, "modeltree": TreeCollector}


class Command:
    def __init__(
        self,
        shell: Any,
        magic: Magic,
        line: str,
        cell: str | None,
        local_ns: Mapping[str, Any] | None,
    ) -> None:
        self._shell, self._magic = shell, magic
        self._globals: dict[str, Any] = shell.user_global_ns
        self._locals = {} if local_ns is None or local_ns is self._globals else dict(local_ns)
        self._variables = {**self._globals, **self._locals}
        if cell is not None:
            line, cell = _join_continued(line, cell)
        self._line = magic_line.parse(line, magic, cell is not None, self._variables)
        if cell is None:  # Blank lines keep the editor's line numbers.
            cell = "\n" * (host.running_line(shell) - 1) + self._line.code
        self._sections = self._split(cell)
        keywords = self._line.keywords()
        if "vs" in keywords:
            keywords["vs"] = ranges.evaluate(keywords["vs"], self._variables, "--vs")
            check_earlier_tree(keywords["vs"])
        self._options = Options(**keywords)
        self._measurement = Measurement(self._options, CellAudience(shell, self._options))

    def _split(self, code: str) -> sections.Sections:
        try:
            return sections.split(code, self._shell.transform_cell)
        except UsageError:
            if word := re.match(r"--?[a-z][-a-z]*(?=[\s=]|$)", self._line.code):
                raise magic_line.unknown_option(word[0], self._magic) from None
            raise

    def run(self) -> Result | None:
        bare = self._bare_model() if self._magic == "modeltree" else None
        if bare is None and self._options.reset:
            raise UsageError("--reset zeroes a decorated model: write `%modeltree --reset model`.")
        result = self._read_decorated(*bare) if bare else self._measure()
        if not self._options.returns:
            return None
        host.skip_echo(self._shell, result)
        return result

    def _bare_model(self) -> tuple[str, torch.nn.Module] | None:
        """The model, if the code only names one."""
        found = self._sections
        statements = [
            s for part in (found.setup, found.each, *found.variants.values()) for s in part
        ]
        if len(statements) > 1 or self._line.axes or not isinstance(statements[0], ast.Expr):
            return None
        if not isinstance(node := statements[0].value, ast.Name | ast.Attribute | ast.Subscript):
            return None
        if any(isinstance(inner, ast.Call) for inner in ast.walk(node)):
            return None
        model = ranges.evaluate(name := ast.unparse(node), self._variables, "%modeltree")
        return (name, model) if isinstance(model, torch.nn.Module) else None

    def _read_decorated(self, name: str, model: torch.nn.Module) -> Result:
        tree = api.named_tree(model, name, self._options)
        for option in map(TABLE.__getitem__, self._line.keywords()):
            if not option.suits_decorated:
                flag, usage = option.flag, option.usage
                raise UsageError(f"{flag} needs code to run, as in `%modeltree {usage} {name}(x)`.")
        result = self._measurement.deliver(tree)
        if self._options.reset:
            api.reset(model)
        return result

    def _measure(self) -> Result:
        shell, options = self._shell, self._options
        filename = shell.compile.cache(self._sections.text, host.cell_number(shell))
        program = CellProgram(
            self._sections, filename, self._globals, self._locals, options.amounts,
            lambda undo: host.mute_displays(shell, undo),
        )  # fmt: skip
        axes = [ranges.parse(name, text, self._variables) for name, text in self._line.axes]
        has_axis = axes or options.sweeps_threads
        if options.live and (not has_axis or options.static or options.once or options.quiet):
            raise UsageError(
                "--live needs an axis and its sliders; it cannot go with --static, --once or -q."
            )
        return self._measurement.run(program, _COLLECTORS[self._magic], axes)
