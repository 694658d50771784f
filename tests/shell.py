"""A real IPython shell, with what a front end would show kept in lists."""

import contextlib
import io
import re
import sys
from dataclasses import dataclass

from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

START = """
import torch, nbtime
from torch import nn
from tests.zoo import Branches, Layer, Training, cost
%load_ext nbtime
"""


class Publisher(DisplayPublisher):
    def publish(self, data, metadata=None, *args, transient=None, update=False, **kwargs):
        key = (transient or {}).get("display_id") or object()
        self.shell.history.append(data)
        if not update or key in self.shell.outputs:
            self.shell.outputs[key] = data


@dataclass
class Run:
    value: object
    error: BaseException | None
    printed: str
    outputs: list

    @property
    def text(self):
        return "\n".join(output.get("text/plain", "") for output in self.outputs)


class Notebook:
    def __init__(self, start=START):
        self._start = start

    def __enter__(self):
        config = Config({"HistoryManager": {"hist_file": ":memory:"}})
        self._main = sys.modules["__main__"]
        self.shell = InteractiveShell.instance(config=config, display_pub_class=Publisher)
        self.names = self.shell.user_ns
        self.run(self._start)
        return self

    def __exit__(self, *error):
        self.shell.extension_manager.unload_extension("nbtime")
        InteractiveShell.clear_instance()
        sys.modules["__main__"] = self._main

    def attempt(self, cell):
        self.shell.outputs, self.shell.history, printed = {}, [], io.StringIO()
        with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
            done = self.shell.run_cell(cell, store_history=True)
        text = re.sub(r"\x1b\[[\d;]*m", "", printed.getvalue())
        error = done.error_before_exec or done.error_in_exec
        return Run(done.result, error, text, list(self.shell.outputs.values()))

    def run(self, cell):
        run = self.attempt(cell)
        assert run.error is None, run.printed
        return run

    def result(self, cell):
        last = self.names["nbtime"].last
        earlier = last()
        self.run(cell)
        assert last() is not earlier, "the cell gave no result"
        return last()

    def refusal(self, cell):
        run = self.attempt(cell)
        assert type(run.error).__name__ == "UsageError", run.printed
        assert len(run.printed.strip().splitlines()) == 1, run.printed
        return str(run.error)
