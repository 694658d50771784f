import contextlib
import dataclasses
import gc
import os
import subprocess
import sys
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from pytest import approx
from torch import nn
from torch.utils import backend_registration
from torch.utils.checkpoint import checkpoint

import nbtime
from nbtime.capture.profilers.lines import line_clock, line_places
from nbtime.capture.tracing import backward
from tests.capture.wording import flat
from tests.line_tables import by_code, costly, helpers_are_a_library, topics  # noqa: F401
from tests.zoo import MS, Layer, Spin, Training, assert_identical, cost

TIMES = ("self_s", "total_s", "forward_s", "backward_s")


def lines(function, **options):
    return nbtime.measure(function, lines=True, repeat=1, **options).lines


def leaf():
    return torch.ones(2, requires_grad=True)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = Layer(1, 2)

    def forward(self, x):
        cost(3)
        x = self.layer(x)
        return Spin.apply(x, 4)


def test_each_line_has_its_forward_time_and_the_backward_of_its_nodes():
    model, x = Model(), torch.ones(2)

    def step():
        cost(5)
        loss = model(x).sum()
        loss.backward()

    table = lines(step)
    assert by_code(table, *TIMES) == {
        "cost(5)": (5, 5, 5, 0),
        "loss = model(x).sum()": (0, 10, 4, 6),
        "loss.backward()": (0, 0, 0, 0),
        "cost(3)": (3, 3, 3, 0),
        "x = self.layer(x)": (3, 3, 1, 2),
        "return Spin.apply(x, 4)": (4, 4, 0, 4),
    }
    assert (table.total_s, table.observed_s, table.unobserved_s) == approx([15 * MS] * 3, rel=1e-4)
    assert (table.runs, table.notes, table.device_times) == (5, [], False)
    first = table.to_records()[0]
    assert list(first) == ["file", "line", "code", "function", "calls", *TIMES]
    where = __file__, step.__code__.co_firstlineno + 1, "step", 1
    assert (first["file"], first["line"], first["function"], first["calls"]) == where


@pytest.mark.parametrize("options", [{"repeat": 2}, {"once": True}, {"once": True, "ops": True}])
def test_a_tree_has_lines_and_keeps_its_rows(options):
    model, x = Model(), torch.ones(2)
    tree = nbtime.profile(lambda: model(x), backward=True, lines=True, **options)
    assert by_code(tree.lines, *TIMES)["x = self.layer(x)"] == (3, 3, 1, 2)
    assert (tree.total_s, tree.lines.total_s) == approx([10 * MS] * 2, rel=1e-4)
    assert tree.lines.unobserved_s == (None if "once" in options else approx(10 * MS, rel=1e-4))


def test_once_runs_once_and_without_the_flag_there_is_no_table():
    calls = []
    timing = nbtime.measure(lambda: calls.append(cost(2)), lines=True, memory=True, once=True)
    assert (len(calls), timing.lines.runs) == (1, 1)
    assert list(by_code(timing.lines, *TIMES).values()) == [(2, 2, 2, None)]
    assert nbtime.measure(lambda: cost(2), repeat=1).lines is None


def test_nodes_from_before_the_run_stay_with_the_line_that_starts_the_pass():
    old = Spin.apply(leaf(), 7)

    def step():
        new = Spin.apply(old, 2)
        torch.autograd.backward(new, torch.ones(2), retain_graph=True)

    assert list(by_code(lines(step), "backward_s").values()) == [2, 7]


def test_the_users_own_backward_code_is_deeper_than_the_line_that_made_the_node():
    class Slow(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            cost(6)
            return grad

    def step():
        y = Slow.apply(leaf())
        y.sum().backward()

    assert costly(lines(step), *TIMES) == {
        "y = Slow.apply(leaf())": (0, 6, 0, 6),
        "cost(6)": (6, 6, 0, 6),
    }


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_is_backward_time_of_the_lines_that_run_again(reentrant):
    def block(x):
        cost(3)
        y = Spin.apply(x, 2)
        return y.sin()

    def step():
        y = checkpoint(block, leaf(), use_reentrant=reentrant)
        y.sum().backward()

    assert costly(lines(step), *TIMES, "calls") == {
        "y = checkpoint(block, leaf(), use_reentrant=reentrant)": (0, 8, 3, 5, 1),
        "cost(3)": (6, 6, 3, 3, 2),
        "y = Spin.apply(x, 2)": (2, 2, 0, 2, 2),
    }


def test_a_shared_function_adds_to_each_caller_and_recursion_counts_once():
    def down(n):
        cost(1)
        if n:
            down(n - 1)

    def run():
        down(3)
        down(1)

    assert costly(lines(run), "self_s", "total_s", "calls") == {
        "down(3)": (0, 4, 1),
        "down(1)": (0, 2, 1),
        "cost(1)": (6, 6, 6),
        "down(n - 1)": (0, 4, 4),
    }


def test_code_may_recurse_as_deeply_as_it_does_plainly():
    def down(n):
        return down(n - 1) if n else cost(20)

    def room(n=0):
        try:
            return room(n + 1)
        except RecursionError:
            return n

    rooms = []
    table = lines(lambda: down(rooms[0] - 25), each=lambda: rooms.append(room()))
    assert table.total_s == approx(20 * MS, rel=1e-3)


def test_a_generator_is_timed_only_while_it_runs():
    def batches():
        for _ in range(3):
            cost(1)
            (yield), cost(4)

    def run():
        for _ in batches():
            cost(2)

    assert costly(lines(run), "self_s", "total_s", "calls") == {
        "for _ in batches():": (0, 15, 4),
        "cost(2)": (6, 6, 3),
        "cost(1)": (3, 3, 3),
        "(yield), cost(4)": (12, 12, 3),
    }


def test_a_generator_that_outlives_the_run_is_let_go():
    def endless():
        while True:
            yield cost(1)

    source = endless()
    assert by_code(lines(lambda: next(source), once=True), "self_s")["yield cost(1)"] == 1
    assert source.gi_frame.f_trace is None


def test_time_goes_back_to_the_line_that_catches_an_error():
    def fails():
        cost(1)
        raise KeyError

    def run():
        try:
            fails()
        except KeyError:
            cost(2)

    assert costly(lines(run), "total_s") == {"fails()": 1, "cost(2)": 2, "cost(1)": 1}


def test_comprehensions_and_lambdas_belong_to_their_line():
    def run():
        [cost(1) for _ in range(3)]
        sum(cost(2) or n for n in range(3))
        sorted([1, 2], key=lambda n: cost(4) or n)

    figures = by_code(lines(run), "self_s", "calls", "function")
    assert list(figures.values()) == [(3, 1, "run"), (6, 1, "run"), (8, 1, "run")]


def test_a_line_that_python_comes_back_to_counts_as_one_call():
    @contextlib.contextmanager
    def slow_exit():
        with contextlib.nullcontext():
            yield
        cost(8)

    def pick(flag):
        if flag:  # noqa: SIM108
            value = 1
        else:
            value = 2
        return value

    def run():
        with slow_exit():
            cost(
                cost(1) or 2,
            )
        return pick(True), pick(False)

    figures = by_code(lines(run), "total_s", "calls")
    assert figures["with slow_exit():"] == (8, 1)
    assert figures["with contextlib.nullcontext():"] == (0, 1)
    assert (figures["cost("], figures["cost(1) or 2,"]) == ((2, 1), (1, 1))
    assert figures["return value"] == (0, 2)


def test_a_mask_built_by_a_python_loop_is_the_top_line():
    class Attention(nn.Module):
        def forward(self, x):
            mask = torch.zeros(8, 8)
            for i in range(8):
                for j in range(i):
                    mask[i, j] = cost(1) or 1
            return cost(10) or x + mask

    model = Attention()
    table = nbtime.profile(lambda: model(torch.ones(8)), lines=True, repeat=1).lines
    top = max(table.rows, key=lambda row: row.self_s)
    assert (top.code, top.function, top.calls) == ("mask[i, j] = cost(1) or 1", "forward", 28)


def test_one_slow_run_moves_no_line_and_a_rare_line_is_spread_over_the_runs():
    def run():
        is_odd_one = sys.gettrace() is not earlier and next(turns) == 2
        cost(50 if is_odd_one else 2)
        if is_odd_one:
            cost(10)

    earlier, turns = sys.gettrace(), (turn for turn in range(5))
    assert costly(lines(run), "self_s", "calls") == {
        "cost(50 if is_odd_one else 2)": (2, 1),
        "cost(10)": (2, 0.2),
    }


def test_the_observers_work_is_in_no_line_but_is_stored(monkeypatch):
    def slowed(function):
        return lambda *args: cost(100) or function(*args)

    monkeypatch.setattr(line_places.LinePlaces, "step", slowed(line_places.LinePlaces.step))
    monkeypatch.setattr(backward, "borders", slowed(backward.borders))
    x = leaf()
    table = lines(lambda: Spin.apply(x, 2).sum().backward())
    assert (table.total_s, table.unobserved_s) == approx([2 * MS] * 2, rel=1e-3)
    assert table.observed_s == approx(102 * MS, rel=1e-3)
    assert "2.00 ms per run; profiling added <0.1%" in flat(table)


def test_lines_that_observing_slows_get_a_note_and_are_not_rescaled():
    earlier = sys.gettrace()
    table = lines(lambda: cost(2 if sys.gettrace() is earlier else 3))
    assert topics(table) == [("observing-cost", "")] and "1.50×" in table.notes[0]
    assert table.rows[0].self_s == approx(3 * MS, rel=1e-4)


def test_lines_that_read_too_low_get_a_note():
    earlier = sys.gettrace()
    table = lines(lambda: cost(4 if sys.gettrace() is earlier else 2))
    assert topics(table) == [("observing-cost", "")] and "only 0.50×" in table.notes[0]


def test_generated_code_stays_with_the_line_that_calls_it():
    @dataclasses.dataclass
    class Made:
        value: None = dataclasses.field(default_factory=eval("lambda: cost(2)"))

    def run():
        Made()

    assert by_code(lines(run), "self_s") == {"Made()": 2}
    table = lines(eval("lambda: cost(2)"))
    assert (table.rows, topics(table)) == ([], [("unseen-lines", "none")])
    assert table.outside_s == approx(2 * MS, rel=1e-4)


def test_compiled_code_is_one_line_and_does_not_compile_again(compiler):
    def inner(x):
        y = x.sin()
        torch._dynamo.graph_break()
        return y.cos()

    compiled, x = torch.compile(inner, backend=compiler), leaf()

    def run():
        y = compiled(x)
        cost(20)
        y.sum().backward()

    for options in ({"once": True}, {}):
        table = nbtime.measure(run, lines=True, **(options or {"repeat": 1})).lines
        assert by_code(table, "self_s") == {
            "y = compiled(x)": 0,
            "cost(20)": 20,
            "y.sum().backward()": 0,
        }
        assert topics(table) == [("unseen-lines", "compiled")]
    run()
    assert compiler.count == 2


def test_other_threads_are_named_as_unseen():
    def work():
        cost(20)

    start = threading.Thread.start
    with ThreadPoolExecutor(1) as pool:
        table = lines(lambda: pool.submit(work).result())
    assert [row.function for row in table.rows] == ["<lambda>"]
    assert topics(table) == [("unseen-lines", "elsewhere")]
    assert threading.Thread.start is start


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_worker_is_not_traced():
    def run():
        if not (child := os.fork()):
            os._exit(sys.gettrace() is not None)
        statuses.append(os.waitpid(child, 0)[1])

    statuses = []
    lines(run, once=True)
    assert statuses == [0]


def test_an_earlier_trace_function_is_restored_also_after_an_error():
    def debugger(frame, event, argument):
        return None

    def fails_when_observed():
        cost(20)
        assert sys.gettrace() is debugger

    earlier = sys.gettrace()
    sys.settrace(debugger)
    try:
        lines(lambda: cost(1))
        assert sys.gettrace() is debugger
        with pytest.raises(AssertionError):
            lines(fails_when_observed)
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(earlier)


def test_code_that_takes_the_trace_function_is_noticed():
    assert topics(lines(lambda: sys.settrace(None), once=True)) == [("unseen-lines", "displaced")]


def test_a_training_step_leaves_no_trace_and_keeps_no_tensor():
    training, made = Training(), []
    before = training.state()
    lines(lambda: training.step())
    assert_identical(training.state(), before)

    def run():
        y = leaf() * 2
        made.append(weakref.ref(y))
        y.sum().backward()

    table = lines(run, once=True)
    assert table.rows and made[0]() is None


def test_memory_is_flat_in_a_long_loop(monkeypatch):
    monkeypatch.setattr(line_clock, "MAX_MARKS", 100)
    x, sizes = leaf(), []

    def run():
        for _ in range(2):
            for _ in range(2000):
                x * 2
                x * 3
            gc.collect(0)
            sizes.append(tracemalloc.get_traced_memory()[0])

    tracemalloc.start()
    try:
        lines(run, once=True)
    finally:
        tracemalloc.stop()
    assert sizes[1] - sizes[0] < 10_000


def test_a_graph_too_long_to_remember_says_so(monkeypatch):
    monkeypatch.setattr(line_clock, "MAX_MARKS", 8)

    def run():
        y = leaf()
        for _ in range(20):
            y = Spin.apply(y, 1)
        y.sum().backward()

    table = lines(run)
    assert topics(table) == [("unseen-lines", "forgotten")]
    assert table.total_s == approx(20 * MS, rel=1e-4)


def test_each_cell_of_a_sweep_keeps_its_table_and_axes_keep_their_names():
    sweep = nbtime.sweep(
        lambda line, file: cost(line), axes={"line": [1, 2], "file": ["a"]}, lines=True, repeat=1
    )
    assert [cell.timing.lines.total_s for cell in sweep.cells] == approx([MS, 2 * MS], rel=1e-4)
    assert sweep.lines is sweep.cells[-1].timing.lines
    assert [(r["line"], r["file"]) for r in sweep.to_records()] == [(1, "a"), (2, "a")]


def test_line_profiler_counts_the_same_calls():
    line_profiler = pytest.importorskip("line_profiler")

    def run():
        total = 0
        for i in range(7):
            for j in range(i):
                total += j
        return total

    profiler = line_profiler.LineProfiler(run)
    profiler.runcall(run)
    [theirs] = profiler.get_stats().timings.values()
    ours = lines(run, once=True).rows
    assert {row.line: row.calls for row in ours} == {n: hits for n, hits, _ in theirs}


@pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="the simulated device needs torch 2.10",
)
def test_on_the_simulated_device():
    command = [sys.executable, "-m", "pytest", "-q", "tests/devices/lines_on_simulated_device.py"]
    root = Path(__file__).parents[3]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
