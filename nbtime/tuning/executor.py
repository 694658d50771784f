"""Running the code under some edits. Each run starts again from the user's state."""

import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import fmean, median
from typing import Any

import torch
from torch.utils.data import DataLoader

from nbtime.capture.benchmark.first_calls import FirstCalls, devices_of
from nbtime.capture.benchmark.point import PointRun
from nbtime.capture.benchmark.variant import Reset, ResetMode, VariantRun
from nbtime.capture.core.objects import is_a
from nbtime.capture.hooks import torch_events
from nbtime.capture.hooks.patches import PatchSet
from nbtime.capture.state.guard import BACKWARD
from nbtime.capture.state.reach import Reach
from nbtime.capture.torch_private import private
from nbtime.errors import UsageError
from nbtime.tuning import edits, heap, outputs
from nbtime.tuning.dropout import WithoutDropout
from nbtime.tuning.edits import Edit
from nbtime.tuning.names import Names
from nbtime.tuning.observer import Observer
from nbtime.tuning.outputs import Outputs
from nbtime.tuning.recorder import MAX_STEPS, Recorder
from nbtime.tuning.replay import Replay
from nbtime.tuning.workload import Workload

#: A sample lasts this share of the budget, within these seconds, unless a single call is longer.
SAMPLE_SHARE, SAMPLE_S, MAX_NUMBER = 1 / 200, (0.02, 0.1), 20_000
#: A longer call gains nothing from warm caches, so its samples need no warm-up call.
LONG_CALL_S = 0.2
#: Unless its first call changed state and was this much slower, as when a dataset fills a cache.
FILLING_FACTOR = 1.5
#: A run that is compared has at least so many training steps, and more if they fit in this time.
MIN_STEPS, STEPS_S = 3, 0.5
#: The most calls from one optimizer step to the next, as under gradient accumulation.
MAX_PERIOD = 32
#: Where each call needs its own fresh state, a sample has at most so many.
MAX_RESTARTS = 5
#: Fewer page faults than these, in a call and in a second, take only a few percent of the time.
MIN_FAULTS, MIN_FAULTS_PER_S = 50, 20_000
#: Their number varies with the heap's layout, so up to so many samples are taken to show them.
FAULT_SAMPLES = 3
_SHORTEST_S = 1e-9


@dataclass(eq=False)
class Candidate:
    """The code under some edits, and what has been measured of it."""

    edits: list[Edit] = field(default_factory=list)
    #: False to time it with the page faults that it would have in a fresh process.
    reuses_memory: bool = True
    #: The mean time per call in each sample, and the page faults per call.
    samples: list[float] = field(default_factory=list)
    faults: list[float] = field(default_factory=list)
    #: For each sample, all the time that it took, and the time of the edits and the first call.
    sample_costs: list[float] = field(default_factory=list)
    startups: list[float] = field(default_factory=list)
    #: The same for its first run, which includes all one-time costs.
    first_startup: float = 0.0
    #: The quickest call in that run, which was watched and so is slower than it would be.
    watched_s: float = 0.0
    #: The share of that run that went to waiting for loaders.
    data_share: float = 0.0
    #: What it computes, by whether dropout was on.
    outputs: dict[bool, Outputs] = field(default_factory=dict)

    @property
    def call_s(self) -> float:
        return median(self.samples)

    @property
    def compiles(self) -> bool:
        return any(edit.compiles for edit in self.edits)


class Executor:
    def __init__(self, point: PointRun) -> None:
        assert point.guard
        self._point, self._session, self._guard = point, point.session, point.guard
        [self._variant] = point.variants
        reach = self._variant.reach
        self.names, self.replay = Names(point.program.namespace, reach), Replay(reach)
        self.heap = heap.Heap(self._session.undo)
        self._modules: dict[int, torch.nn.Module] = {}
        self._module_calls = 0
        self._leaves: list[torch.Tensor] = []
        #: Whether a call can follow another without the state being restored between them.
        self._repeats = True
        #: Whether even a long call needs a warm-up call after the state is restored.
        self._fills_cache = False
        #: The calls from one optimizer step to the next, and in a run that is compared.
        self._period = self.compared_calls = 1
        self.call_s = self._call_start = 0.0
        #: The page faults per call in each part of the latest sample. The timed calls come last.
        self._faults: list[float] = []

    def first_call(self) -> float:
        """Run the code once under the state guard's eye, and return how long that took."""
        point, variant = self._point, self._variant
        first_calls = FirstCalls(point)
        optimizers = [one for _, one in variant.reach.training_state if hasattr(one, "state")]
        self._fresh_optimizers: list[Any] = [one for one in optimizers if not one.state]

        def on_module(module: torch.nn.Module) -> None:
            self._modules[id(module)] = module
            self._module_calls += 1
            first_calls.on_module(module)

        def run(variant: VariantRun) -> None:
            with self._session.undo.scope():
                torch_events.module_calls(self._session.undo, on_module, {})
                first_calls.time(variant, variant.code.call)

        first_calls.make_all(run)
        if variant.error:
            raise variant.error
        if variant.exit:
            raise UsageError("The code ends in sys.exit, so it cannot be repeated and tuned.")
        variant.accumulating, variant.is_slow = [], False
        self._session.undo.push(self._guard.adopt_changes)
        assert variant.first_call is not None
        self.call_s = max(variant.first_call - variant.compile_s, _SHORTEST_S)
        return self.call_s

    def observe(self, plain: Candidate) -> Workload:
        """Find out how the code can be repeated, what it does and what it computes."""
        variant, reach = self._variant, self._variant.reach
        assert variant.work
        passes = variant.work.first_events[BACKWARD]
        self._repeats = self._can_repeat()
        if self._repeats and passes:
            self._find_period()
            steps = min(max(MIN_STEPS, int(STEPS_S / self.call_s) * passes), MAX_STEPS)
            self.compared_calls = max(math.ceil(steps / passes), self._period + 1)
            self._keep_optimizer_state(passes)
        if self._repeats and any(is_a(one.value, DataLoader) for one in reach.found.values()):
            # A dataset may change as it is read, and workers would change only their own copies.
            self.compared_calls = max(self.compared_calls, 2)
        known = [one.value for one in reach.found.values() if is_a(one.value, torch.Tensor)]
        known += [one for module in self._modules.values() for one in module.parameters(False)]
        self._leaves = list({id(t): t for t in known if t.requires_grad and t.is_leaf}.values())
        found = [*variant.used.used, *sorted(devices_of(self._modules.values()), key=str)]
        workload = Workload(self.names, found[0] if found else torch.device("cpu"))
        if workload.device.type == "cpu" and heap.NAME not in (self._point.options.skip or ()):
            self.heap.reserve()
        observer = Observer(self._session, workload, self.replay, self._leaves, variant.used)
        self._start(plain, with_values=True)
        seconds = self._record(observer)
        plain.outputs[True] = observer.outputs
        total_s = max(sum(seconds), _SHORTEST_S)
        plain.data_share = observer.data_s / total_s
        workload.shares = {"optimizer": observer.optimizer_s / total_s, "data": plain.data_share}
        workload.has_backward, workload.steps = bool(passes), observer.backward_passes
        workload.has_compiled_code = variant.has_compiled_code
        workload.has_outputs = bool(observer.outputs.values)
        scalers = (one for _, one in reach.training_state if is_a(one, torch.amp.GradScaler))
        workload.has_scaler = any(scaler.is_enabled() for scaler in scalers)  # type: ignore[attr-defined]
        changed = [
            *workload.named(workload.loaders).values(),
            *workload.training_arguments.values(),
        ]
        self._guard.own(changed)
        self._calibrate(plain)
        return workload

    def _can_repeat(self) -> bool:
        """False where a second call would do more or less than the first, as `trainer.fit` does."""
        variant, first = self._variant, self._module_calls
        self._point.choose_resets()
        mode, variant.reset = variant.reset.mode, Reset()
        if variant.error or mode is ResetMode.EACH_CALL:
            variant.error = None
            return False

        def count(module: torch.nn.Module) -> None:
            self._module_calls += 1

        with self._session.undo.scope():
            torch_events.module_calls(self._session.undo, count, {})
            try:
                seconds = self._time(1)
            except Exception:
                return False
        if 2 * (self._module_calls - first) < first:
            return False
        has_changes = bool(variant.work and variant.work.first)
        self._fills_cache = has_changes and self.call_s > FILLING_FACTOR * seconds
        self.call_s = seconds
        return True

    def _find_period(self) -> None:
        def steps() -> int:
            return sum(count for key, count in self._guard.events.items() if key != BACKWARD)

        if steps() >= 2 or not self._variant.reach.training_state:
            return
        gaps = [0]
        while len(gaps) < 3 and gaps[-1] < min(MAX_PERIOD, self._point.budget / 20 / self.call_s):
            before = steps()
            self._time(1)
            gaps[-1] += 1
            gaps += [0] * (steps() > before)
        self._period = gaps[1] if len(gaps) == 3 else 1

    def _keep_optimizer_state(self, passes: int) -> None:
        """Start later runs from here, or each long step would allocate that state anew."""
        has_grown = any(optimizer.state for optimizer in self._fresh_optimizers)
        if has_grown and self.call_s >= LONG_CALL_S and passes < MIN_STEPS:
            self._guard.adopt_changes()
            with self._session.without_collection():
                self._guard.take_snapshot([Reach([self._variant.code.scope])])
            for module in self._modules.values():
                self._guard.register_module(module)
            self._fills_cache = False

    def _calibrate(self, plain: Candidate) -> None:
        try:
            self.sample(plain, self.call_s)
        except Exception:  # A schedule may run out, for one.
            if not self._repeats:
                raise
            self._repeats = False
            self.sample(plain, self.call_s)

    def _start(self, candidate: Candidate, with_values: bool) -> float:
        """Restore the user's state and make the edits. Returns how long the edits took."""
        self._variant.code.reset()
        self._guard.rewind(with_values)
        if not candidate.edits:
            return 0.0
        script = _compiled(edits.source(candidate.edits, self.names))
        scope = {**self.names.variables, "__name__": "__main__"}
        self._session.undo.push(scope.clear)
        start = self._session.now()
        exec(script, scope)
        self._variant.used.wait()
        return self._session.now() - start

    def _time(self, number: int) -> float:
        """The mean time of so many calls."""
        variant, now, total = self._variant, self._session.now, 0.0
        faults = heap.page_faults()
        for count in [1] * number if variant.code.each else [number]:
            variant.prepare()
            variant.used.wait()
            start = now()
            with self._guard.refusing():
                variant.code.loop(count)
            variant.used.wait()
            total += now() - start
        self._faults.append((heap.page_faults() - faults) / number)
        variant.code.reset()
        return max(total / number, _SHORTEST_S)

    def sample(self, candidate: Candidate, call_s: float) -> float:
        """Take one sample, of as many calls as suit calls of `call_s`."""
        begun, graphs = self._session.clock(), private.compiler_counts()[0]
        sample_s = min(max(SAMPLE_SHARE * self._point.budget, SAMPLE_S[0]), SAMPLE_S[1])
        number = min(max(round(sample_s / call_s), 1), MAX_NUMBER)
        startup = self._start(candidate, with_values=not self._repeats)
        self._faults.clear()
        # A new heap has the most page faults, and the user's may have none by luck.
        layout = self.heap.without_reuse(as_found=len(candidate.samples) % 2 == 1)
        with contextlib.nullcontext() if candidate.reuses_memory else layout:
            first, seconds = self._time_sample(candidate, call_s, number)
        if private.compiler_counts()[0] > graphs and not candidate.samples:
            # A new shape was compiled, which is a one-time cost. If that goes on, it counts.
            candidate.first_startup += self._session.clock() - begun
            candidate.samples.append(seconds)
            seconds = self.sample(candidate, call_s)
            candidate.first_startup -= candidate.sample_costs[-1]
            del candidate.samples[0]
            return seconds
        candidate.samples.append(seconds)
        candidate.faults.append(self._faults[-1])
        candidate.startups.append(startup + first)
        candidate.sample_costs.append(self._session.clock() - begun)
        return seconds

    def _time_sample(self, candidate: Candidate, call_s: float, number: int) -> tuple[float, float]:
        """The time of the first call, and the mean time of about `number` calls."""
        if not self._repeats:
            times = [self._time(1)]
            for _ in range(1, min(number, MAX_RESTARTS)):
                self._start(candidate, with_values=True)
                times.append(self._time(1))
            return times[0], fmean(times)
        if call_s >= LONG_CALL_S and not self._fills_cache:
            return (seconds := self._time(self._period)), seconds
        first = self._time(1)
        if more := self._period * max(number // 4 // self._period, 1) - 1:
            self._time(more)
        return first, self._time(self._period * math.ceil(number / self._period))

    def with_page_faults(self, candidate: Candidate) -> Candidate | None:
        """The candidate as a fresh process would run it, if page faults slow it there."""
        if not self.heap.edit or self.heap.is_full:
            return None
        fresh, call_s = Candidate(candidate.edits, reuses_memory=False), candidate.call_s
        limit = min(candidate.faults) + max(MIN_FAULTS, MIN_FAULTS_PER_S * call_s)
        for _ in range(FAULT_SAMPLES):
            self.sample(fresh, call_s)
            if self._faults[-1] > limit:
                return fresh
            if len(fresh.samples) == 1 and self._faults[0] <= limit:  # No call can have more.
                break
        return None

    def outputs(
        self,
        candidate: Candidate,
        with_dropout: bool = True,
        check_time: Callable[[float], None] | None = None,
    ) -> Outputs:
        """What the candidate computes. `check_time` gets the seconds that a call has run for."""
        if with_dropout in candidate.outputs:
            return candidate.outputs[with_dropout]
        undo = self._session.undo

        def check_call() -> None:
            assert check_time
            check_time(self._session.now() - self._call_start)

        check = check_call if check_time else None
        recorder = Recorder(self._session, self.names, self.replay, self._leaves, check)
        startup = self._start(candidate, with_values=True)
        with undo.scope():
            if not with_dropout:
                WithoutDropout().switch_on(undo)
            if check and (candidate.compiles or self._variant.has_compiled_code):
                _check_while_compiling(check).apply(undo)
            seconds = self._record(recorder)
        if with_dropout:
            candidate.first_startup, candidate.watched_s = startup + seconds[0], min(seconds)
            candidate.data_share = recorder.data_s / max(sum(seconds), _SHORTEST_S)
            if candidate.compiles:  # A second call may compile for other shapes.
                candidate.first_startup += sum(one - min(seconds) for one in seconds[1:])
        candidate.outputs[with_dropout] = recorder.outputs
        return recorder.outputs

    def _record(self, recorder: Recorder) -> list[float]:
        """Make the calls that are compared, and return the time of each."""
        session, variant, times = self._session, self._variant, list[float]()
        with session.undo.scope(), self._guard.refusing():
            recorder.start()
            for number in range(self.compared_calls):
                variant.prepare()
                self._call_start = start = session.now()
                value = variant.code.call()
                variant.used.wait()
                times.append(session.now() - start)
                if not number:
                    recorder.outputs.add(outputs.RETURNED, value)
                del value
                variant.code.reset()
        return times


@functools.lru_cache(maxsize=32)
def _compiled(source: str) -> Any:
    return compile(source, "<tuning>", "exec", dont_inherit=True)


def _check_while_compiling(check_time: Callable[[], None]) -> PatchSet:
    """The compiler interprets each graph several times, and expects errors from any node."""
    run_node = torch.fx.Interpreter.run_node

    def checked(interpreter: Any, node: Any) -> Any:
        check_time()
        return run_node(interpreter, node)

    return PatchSet().add_attribute(torch.fx.Interpreter, "run_node", checked)
