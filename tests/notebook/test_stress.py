import gc
import logging
import os
import random
import signal
import sys
import threading
import warnings

import matplotlib.text
import pytest
import torch
from matplotlib.figure import Figure

import nbtime
from nbtime.capture.core import objects
from tests import zoo
from tests.notebook.controls import open_widgets

CELLS = [
    "%optime -r2 -n1 x = t.step()",
    "%%optime -r1 -n1 --threads 1 --ops --memory\nx = t.step()",
    "%%optime -q -r1 -n1 x=[1, 2]\nt.model.train(); y = x\n"
    "# optime: a\nt.step()\n# optime: b\nt.step()",
    "%modeltree -r1 t.step()",
    "%%modeltree -q -r1 --ops --memory x=[1]\nt.step()",
]


class Interrupter:
    """Raises KeyboardInterrupt where Python would: as a function starts or a built-in returns.

    It counts only while a magic runs.
    """

    def __init__(self, at):
        self.at, self.count, self.is_armed = at, 0, False

    def __call__(self, frame, event, argument):
        if frame.f_code.co_name == "_run" and frame.f_code.co_filename.endswith("magics.py"):
            self.is_armed = event != "return"
        elif self.is_armed and event in ("call", "c_return"):
            self.count += 1
            self.consider(frame, event)

    def consider(self, frame, event):
        if self.count == self.at:
            raise KeyboardInterrupt

    def run(self, notebook, cell):
        sys.setprofile(self)
        try:
            return notebook.attempt(cell)
        finally:
            sys.setprofile(None)


class AtContextManagers(Interrupter):
    """Interrupts where a context manager written in Python is entered, but will not be exited."""

    def __init__(self, done, folder):
        super().__init__(None)
        self.done, self.folder, self.place = done, folder, None

    def finds_a_place(self, notebook, cell):
        self.ending = self.run(notebook, cell)
        return self.place is not None

    def consider(self, frame, event):
        is_between = (frame.f_code.co_name, event) in (
            ("__enter__", "c_return"),
            ("__exit__", "call"),
        )
        caller = frame.f_back
        if self.place or not (is_between and caller.f_code.co_filename.startswith(self.folder)):
            return
        place = caller.f_code, caller.f_lasti, frame.f_code, torch._C._is_torch_function_enabled()
        if place not in self.done:
            self.done.add(place)
            self.place = place
            signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)


def process_state():
    stderr = os.fstat(2)
    handlers = signal.getsignal(signal.SIGINT), sys.gettrace(), warnings.showwarning
    messages = list(warnings.filters), logging.root.manager.disable
    return zoo.torch_state(), stderr.st_ino, handlers, messages


@pytest.fixture(autouse=True)
def small_heap():
    """Keep the objects of other tests out of the searches for schedulers and for leaks."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.mark.parametrize("cell", CELLS)
def test_forty_interrupts_at_random_moments_of_each_magic_leave_no_trace(
    notebook, cell, monkeypatch
):
    in_finalizers = []
    monkeypatch.setattr(sys, "unraisablehook", lambda raised: in_finalizers.append(raised.exc_type))
    notebook.run("%xmode Plain\nt, x = Training(), 'mine'")
    notebook.run(cell)
    training, moments, counter = notebook.names["t"], random.Random(7), Interrupter(None)
    counter.run(notebook, cell)
    before, torch_before = training.state(), zoo.torch_state()
    interrupted = lost = 0
    while interrupted < 40:
        at = moments.randrange(1, counter.count)
        in_finalizers.clear()
        run = (interrupter := Interrupter(at)).run(notebook, cell)
        if run.error is None:
            # Python drops an interrupt that lands in a finalizer, and some runs are shorter.
            lost += interrupter.count >= at and KeyboardInterrupt not in in_finalizers
            assert lost <= 10, "the magic swallows interrupts"
        else:
            assert isinstance(run.error, KeyboardInterrupt), f"{at}: {run.printed}"
            interrupted += 1
        assert zoo.torch_state() == torch_before, at
        zoo.assert_identical(training.state(), before)
        assert (notebook.names["x"], "y" in notebook.names) == ("mine", False), at
        assert notebook.run("print(1); display(2)").text == "2", at
    results = []
    thread = threading.Thread(
        target=lambda: results.append(nbtime.timeit(zoo.cost, 5)), daemon=True
    )
    thread.start()
    thread.join(30)
    assert results == pytest.approx([5e-3])


def interrupted_runs(notebook, cells, folder):
    """Yields the place of each interrupt, while its traceback is alive and again after that."""
    done = set()
    for cell in cells:
        while (interrupter := AtContextManagers(done, folder)).finds_a_place(notebook, cell):
            yield interrupter.place
            interrupter.ending = None
            notebook.attempt("1 / 0")
            gc.collect()
            yield interrupter.place
    assert len(done) > 10


def test_an_interrupt_at_either_end_of_each_with_statement_leaves_no_trace(notebook):
    cells = [*CELLS, "%optime -r1 -n1 --lines t.step(); large.add_(1)"]
    notebook.run("%xmode Plain\nt, x, large = Training(), 'mine', torch.zeros(2**16)")
    for cell in cells:
        notebook.run(cell)
    training = notebook.names["t"]
    before, process_before = training.state(), process_state()
    for place in interrupted_runs(notebook, cells, objects.PACKAGE_FOLDER):
        assert process_state() == process_before, place
        zoo.assert_identical(training.state(), before)
        assert not notebook.names["large"].any(), place
        assert notebook.run("print(1); display(2)").text == "2", place


def test_such_an_interrupt_in_tuning_leaves_dropout_on(notebook):
    notebook.run("""%xmode Plain
from tests.tuning.planted import *
net = Planted(factors(autocast=0.5), dropout=0.5)
def draw_more(*_):  # So that the masks differ, and the runs are repeated without dropout.
    torch.rand(9 * torch.is_autocast_enabled("cpu"))
net.dropout.register_forward_pre_hook(draw_more)
step = training(net, adamw(net), images())""")
    cell = "%optime --tune --only autocast step()"
    notebook.run(cell)
    before = process_state()
    for place in interrupted_runs(notebook, [cell], os.path.join(objects.PACKAGE_FOLDER, "tuning")):
        assert process_state() == before, place


def test_a_thousand_runs_leak_no_memory_widgets_or_figures(notebook):
    notebook.run("model, x = nn.Sequential(Layer(), Layer()), torch.ones(2)")
    shell = notebook.shell

    def runs(count):
        for number in range(count):
            shell.outputs, shell.history = {}, []
            if number % 20 == 0:
                shell.run_cell_magic("optime", "n=1..2 -r1 -n1", "model(x * n)")
            elif number % 2:
                shell.run_line_magic("optime", "-r1 -n1 model(x)")
            else:
                shell.run_line_magic("modeltree", "-r1 --backward model(x)")
        # matplotlib 3.10 keeps the sizes of its latest few thousand texts.
        if cache := getattr(matplotlib.text, "_get_text_metrics_with_cache_impl", None):
            cache.cache_clear()
        gc.collect()
        everything = gc.get_objects()
        return len(everything), len(open_widgets()), sum(type(o) is Figure for o in everything)

    early, late = runs(400), runs(600)
    # The later runs hold 30 sweeps, so one object left by any kind of run would reach this.
    assert late[0] - early[0] < 30
    assert late[1:] == (early[1], 0)
