"""One use of a magic: read it, measure, then store, show and save the result."""

import ast
import re
from collections.abc import Mapping
from typing import Any

import torch

from nbtime import api
from nbtime.analysis.compare import compare
from nbtime.capture.run.runner import Runner
from nbtime.errors import UsageError, one_line
from nbtime.notebook import display, host, live, ranges, sections
from nbtime.notebook import line as magic_line
from nbtime.notebook.cell import CellProgram
from nbtime.notebook.output import Output
from nbtime.notebook.progress import Progress
from nbtime.options import Options, thread_counts
from nbtime.render.files import targets
from nbtime.results import grid, latest
from nbtime.results.base import Result
from nbtime.results.timing import WORK

_NUMBERS = {
    "number": "-n",
    "repeat": "-r",
    "budget": "--budget",
    "max_call": "--max-call",
    "samples": "--samples",
    "depth": "--depth",
}
_SWITCHES = ("once", "cold", "ops", "memory", "backward")
#: What makes sense for a decorated model, which is read rather than run.
_FOR_DECORATED = frozenset("-v -o -q --static --save --samples --depth --reset --vs".split())


def _join_continued(line: str, cell: str) -> tuple[str, str]:
    """Move continued lines to the magic's line. Blank lines keep the editor's line numbers."""
    blanks = "\n"
    while line.rstrip().endswith("\\"):
        more, _, cell = cell.partition("\n")
        line, blanks = f"{line.rstrip()[:-1]} {more}", blanks + "\n"
    return line, blanks + cell


class Command:
    def __init__(
        self,
        shell: Any,
        magic: str,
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
        self._sections = self._split(self._line.code if cell is None else cell)
        self._paths = targets.checked(self._line.values.get("--save"))
        given = self._line
        self._options = Options(
            device=given.text("--device"),
            threads=thread_counts(given.numbers("--threads")),
            **{
                name: given.number(option)
                for name, option in _NUMBERS.items()
                if option in given.values
            },
            **{name: f"--{name}" in given.flags for name in _SWITCHES},
        )
        vs = given.text("--vs")
        self._earlier = None if vs is None else ranges.evaluate(vs, self._variables, "--vs")

    def _split(self, code: str) -> sections.Sections:
        try:
            return sections.split(code, self._shell.transform_cell)
        except UsageError:
            if word := re.match(r"--?[a-z][-a-z]*(?=[\s=]|$)", self._line.code):
                raise magic_line.unknown_option(word[0], self._magic) from None
            raise

    def run(self) -> Result | None:
        bare = self._bare_model() if self._magic == "modeltree" else None
        if bare is None and "--reset" in self._line.flags:
            raise UsageError("--reset zeroes a decorated model: write `%modeltree --reset model`.")
        result = self._read_decorated(*bare) if bare else self._measure()
        if "-o" not in self._line.flags:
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
        tree = api.named_tree(model, name, self._options.samples)
        if extra := sorted({*self._line.flags, *self._line.values} - _FOR_DECORATED):
            raise UsageError(
                f"{extra[0]} needs code to run, as in `%modeltree {extra[0]} {name}(x)`."
            )
        self._check_earlier(is_grid=False)
        tree.depth = self._options.depth
        result = self._deliver(tree)
        if "--reset" in self._line.flags:
            api.reset(model)
        return result

    def _check_earlier(self, is_grid: bool) -> None:
        if "--vs" in self._line.values:
            api.check_earlier_tree(self._earlier, is_grid)

    def _program(self) -> CellProgram:
        shell = self._shell
        filename = shell.compile.cache(self._sections.text, host.cell_number(shell))
        amounts = {name: text for name in WORK if (text := self._line.text(f"--{name}"))}
        return CellProgram(
            self._sections, filename, self._globals, self._locals, amounts,
            lambda undo: host.mute_displays(shell, undo),
        )  # fmt: skip

    def _measure(self) -> Result:
        flags, program = self._line.flags, self._program()
        axes = [ranges.parse(name, text, self._variables) for name, text in self._line.axes]
        runner = Runner(program, axes, self._options, trees=self._magic == "modeltree")
        is_grid = bool(runner.axes or program.variants[1:])
        self._check_earlier(is_grid)
        if "--live" in flags and (not runner.axes or flags & {"--static", "--once", "-q"}):
            raise UsageError(
                "--live needs an axis and its sliders; it cannot go with --static, --once or -q."
            )
        if is_grid:
            return self._sweep(runner, program)
        runner.measure(runner.missing())
        return self._deliver(runner.only_result())

    def _sweep(self, runner: Runner, program: CellProgram) -> Result:
        flags, result = self._line.flags, runner.result
        result.static = "--static" in flags
        output = Output() if host.shows_html(self._shell) else None
        # A terminal has no slider that would ask for the rest.
        is_lazy = "--live" in flags and output is not None
        points = runner.missing()
        if is_lazy:
            points = live.shown_points(runner, grid.slices(result)[0], points[0][result.x or ""])
        progress = None if "-q" in flags else Progress(result, len(points), output)
        try:
            runner.measure(points, progress)
            runner.raise_if_hopeless()
        except BaseException:
            if progress:
                progress.clear()
            if any(not cell.error for cell in result.cells):
                if left := len([point for point in runner.missing() if point in points]):
                    result.notes.append(
                        f"Stopped early: {left:,} of {len(points):,} points are not measured."
                    )
                self._keep_and_show(result, output, None)
            raise
        if progress and not output:
            progress.clear()
        has_panel = output and progress and runner.axes and not result.static
        return self._deliver(
            result, output, live.LiveSweep(runner, program, is_lazy) if has_panel else None
        )

    def _keep_and_show(
        self, result: Result, output: Output | None, sweep: live.LiveSweep | None
    ) -> None:
        latest.remember(result)
        if name := self._line.text("-v"):
            self._shell.user_ns[name] = result
        if "-q" not in self._line.flags:
            display.show(result, output, sweep)

    def _deliver(
        self, result: Result, output: Output | None = None, sweep: live.LiveSweep | None = None
    ) -> Result:
        if self._earlier is not None:
            result = compare(self._earlier, result)
        self._keep_and_show(result, output, sweep)
        for path in self._paths:
            try:
                result.save(path)
            except OSError as error:
                problem = f"Could not write {path.name} ({one_line(error)})."
                raise UsageError(f"{problem} The result is in nbtime.last().") from None
        return result
