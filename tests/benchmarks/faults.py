"""Defects put into nbtime for the length of a `with` block, which a benchmark must notice."""

import contextlib
import itertools
from unittest import mock

from PIL import Image

from nbtime.capture.benchmark.sampling import blocks
from nbtime.capture.benchmark.values import chunks
from nbtime.capture.compiled import markers, owners
from nbtime.capture.core import scratch, session
from nbtime.capture.decorate import call_sampler
from nbtime.capture.decorate.call_sampler import CallSampler
from nbtime.capture.decorate.wrappers import WrapperSet
from nbtime.capture.hooks import torch_events
from nbtime.capture.profilers.kineto import restarts
from nbtime.capture.profilers.lines.line_clock import LineClock
from nbtime.capture.profilers.memory.peaks import Totals
from nbtime.capture.profilers.timeline.switches import SwitchLog
from nbtime.capture.state import release, snapshot
from nbtime.capture.tracing.nodes import BACKWARD
from nbtime.capture.tracing.phases import Phases
from nbtime.capture.tracing.statement import StatementTracer
from nbtime.capture.tracing.thread_clock import ThreadClock
from nbtime.render.plots import screen
from nbtime.render.views import timeline_layout
from nbtime.stats import capacity, verdicts
from nbtime.tuning import edits, trials
from nbtime.tuning.search import Search
from nbtime.tuning.tuner import Tuner
from tests.zoo import cost


def slow_backward_switches(ms):
    switch = ThreadClock.switch

    def slow_switch(thread_clock, counter):
        if counter.stage == BACKWARD:
            cost(ms)
        switch(thread_clock, counter)

    # Without the second, most hooks would switch by themselves.
    return mock.patch.multiple(ThreadClock, switch=slow_switch, switch_in_pass=slow_switch)


@contextlib.contextmanager
def slow_wrappers_left_in(ms):
    turn, call = WrapperSet.set_enabled, CallSampler.call
    with (
        mock.patch.object(WrapperSet, "set_enabled", lambda board, on: turn(board, True)),
        mock.patch.object(CallSampler, "call", lambda *args: cost(ms) or call(*args)),
    ):
        yield


def fixed_stride():
    return mock.patch.object(call_sampler, "timed_call", lambda block, every: (block + 1) * every)


def costly_clock(ms):
    clock = session.clock

    def read():
        cost(ms)
        return clock()

    return mock.patch.object(session, "clock", read)


def fast_clock(factor):
    clock = session.clock
    return mock.patch.object(session, "clock", lambda: clock() * factor)


def no_early_stop():
    return mock.patch.object(blocks, "is_tight", lambda *_: False)


def wide_dead_zone(ratio):
    return mock.patch.object(verdicts, "DEAD_ZONE", ratio)


@contextlib.contextmanager
def copying_everything():
    """Into RAM, however little is free."""
    with (
        mock.patch.object(snapshot, "SMALL_BYTES", 2**62),
        mock.patch.object(scratch, "free_on_host", lambda: 2**62),
    ):
        yield


def dropped_tensors_kept():
    return mock.patch.object(release, "unused_storages", lambda *_, **__: [])


def comparing_all_at_once():
    return mock.patch.multiple(chunks, CHUNKS=1, MAX_CHUNK=2**62)


def closures_unseen():
    return mock.patch.object(torch_events, "closures", lambda undo, wrap: None)


def slow_phases(ms):
    account = Phases.counter
    return mock.patch.object(Phases, "counter", lambda *args: cost(ms) or account(*args))


def lines_without_marks():
    return mock.patch.object(LineClock, "_mark", lambda *_: None)


@contextlib.contextmanager
def bulky_timelines():
    add, kept = SwitchLog.add, []
    with (
        mock.patch.object(
            SwitchLog, "add", lambda *args: kept.append(bytearray(1000)) or add(*args)
        ),
        mock.patch.object(timeline_layout, "CANVAS_BYTES", 2**62),
    ):
        yield


def no_breaks():
    return mock.patch.object(restarts, "is_safe", lambda *_: False)


@contextlib.contextmanager
def slow_and_confused_markers(ms):
    """Three faults at once, since each would take a compilation of its own."""
    mark, of_kernel, count = markers.mark, owners.of_kernel, itertools.count()

    def confused(*args):
        return of_kernel(*args) | {()} if next(count) else frozenset()

    with (
        mock.patch.object(markers, "mark", lambda number: cost(ms) or mark(number)),
        mock.patch.object(owners, "of_kernel", confused),
    ):
        yield


def no_residents():
    return mock.patch.object(Totals, "add_resident", lambda *_: None)


def peaks_only():
    aligned = capacity._aligned
    return mock.patch.object(
        capacity, "_aligned", lambda sizes: aligned([size._replace(levels={}) for size in sizes])
    )


def no_phases():
    nothing = dict.fromkeys(["_patch_phases", "_start_phases"], lambda _: None)
    return mock.patch.multiple(StatementTracer, **nothing)


def plots_drawn_at_each_move():
    return mock.patch.object(screen._Slices, "drawing", screen._Slices._draw)


def pictures_without_a_palette():
    return mock.patch.object(Image.Image, "quantize", lambda image, **_: image)


@contextlib.contextmanager
def edit_and_state_lost():
    fill = Tuner._fill

    def without_first_edit(tuner, result, search, workload, *rest):
        fill(tuner, result, search, workload, *rest)
        result.code = edits.source(
            [e for e in search.edits if e != search.best.edits[0]], workload.names
        )

    with (
        mock.patch.object(Tuner, "_fill", without_first_edit),
        mock.patch.object(snapshot.Snapshot, "restore_finally", lambda *_: None),
    ):
        yield


@contextlib.contextmanager
def kept_after_one_round():
    with (
        mock.patch.object(trials, "_verdict", lambda gains: gains[0] > 1 if gains else None),
        mock.patch.object(Search, "_confirm", lambda search: None),
    ):
        yield
