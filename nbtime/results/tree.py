"""Where a model's time goes, module by module."""

from dataclasses import dataclass, field
from typing import Literal

from nbtime.notes import Code, code_of
from nbtime.results import steps as stepping
from nbtime.results.activity import Activity
from nbtime.results.allocations import AllocationLog
from nbtime.results.base import Record, Result
from nbtime.results.graph_breaks import GraphBreak
from nbtime.results.lines import LineTable
from nbtime.results.operators import OpTable, RowKey, row_key
from nbtime.results.steps import Step
from nbtime.results.timeline import Timeline

COLUMNS = (
    *("kind", "model", "path", "parent", "type", "calls", "forward_s", "forward_self_s"),
    *("backward_s", "backward_self_s", "total_s", "self_s", "iqr_s", "host_s", "first_call_s"),
    *("later_call_s", "parameters", "output", "status"),
)
#: Columns that appear when an option asks for them.
OPTIONAL_COLUMNS = ("flops", "flops_partial", "allocated_bytes", "kept_bytes")
DERIVED_COLUMNS = ("share", "per_sample_s", "flops_per_s", "exponent")

RowKind = Literal["module", "method", "optimizer", "phase", "region", "shared", "outside"]
Status = Literal["container", "not called", "fused", "no kernel", "compiled", "scripted"]
#: What was seen of a row that a remedy follows from.
Evidence = Literal["no workers", "not fused", "not foreach", "unused gradients"]
PHASES = (
    *("data", "transfer", "loss", "clip", "scheduler", "zero_grad", "sync", "communication"),
    "sampling",
)


@dataclass(kw_only=True, slots=True)
class Row:
    """A module or method; an optimizer, phase or region (`model` is its name); or the rest."""

    kind: RowKind
    model: str | None = None
    path: str | None = None
    parent: str | None = None
    type: str | None = None
    calls: int | float | None = None
    forward_s: float | None = None
    forward_self_s: float | None = None
    backward_s: float | None = None
    backward_self_s: float | None = None
    total_s: float | None = None
    self_s: float | None = None
    #: The span of the middle half of `total_s` over the runs.
    iqr_s: float | None = None
    #: On an accelerator, the time the host spent launching this row's work.
    host_s: float | None = None
    #: Forward time per call during the model's first call, and during its later ones.
    first_call_s: float | None = None
    later_call_s: float | None = None
    parameters: int | None = None
    output: str | None = None
    status: Status | None = None
    flops: int | float | None = None
    #: Whether there is arithmetic in it or under it that `flops` leaves out.
    flops_partial: bool = False
    allocated_bytes: int | None = None
    kept_bytes: int | None = None
    saved_bytes: int | None = None
    trainable_parameters: int | None = None
    #: Under the profiler: its kernels' time, and the device's idle time while the host was in it.
    kernel_s: float | None = None
    idle_s: float | None = None
    backward_kernel_s: float | None = None
    backward_idle_s: float | None = None
    #: The part of `total_s` spent in collectives, where the code makes any.
    wait_s: float | None = None
    #: For a module with several places, the name of its first row, on each of its rows.
    shared_as: str | None = None
    #: Calls during backward, as checkpointing makes. They are not among `calls`.
    recomputed_calls: int | float | None = None
    #: For a region, or a phase that holds some, the time from its start to its end.
    enclosed_s: float | None = None
    evidence: Evidence | None = None
    #: For `sampling`: by how much the sequence that came back was longer than its prompt.
    new_tokens: int | None = None
    #: For kernels that compiling fused from several rows' work, the names of those rows.
    owners: list[str] = field(default_factory=list)
    #: Self time in each run.
    self_samples: list[float] = field(default_factory=list)
    #: The part of each that was spent in collectives. Empty if none was.
    wait_samples: list[float] = field(default_factory=list)

    @property
    def key(self) -> RowKey:
        return row_key(self.model, self.path, self.kind == "region")

    @property
    def frozen_parameters(self) -> int | None:
        if self.parameters is None or self.trainable_parameters is None:
            return None
        return self.parameters - self.trainable_parameters

    @property
    def parent_key(self) -> RowKey | None:
        return None if self.parent is None else (self.model, self.parent)

    @property
    def name(self) -> str:
        """The path from the model's variable, such as `model.encoder.0`."""
        return ".".join(filter(None, (self.model, self.path))) or "outside modules"


@dataclass(kw_only=True, repr=False)
class ModuleTree(Result):
    """Time by module, parents first: per run of a statement, or a decorated model's totals."""

    rows: list[Row]
    #: The runs averaged, or the calls of a decorated model.
    runs: int
    accumulated: bool = False
    #: Where a decorated model's totals are estimates, how many of those calls were timed.
    timed_runs: int | None = None
    #: The same statement without tracing, and its first run.
    untraced_s: float | None = None
    first_call: float | None = None
    #: The total of every traced and every untraced run, in order, outliers included.
    traced_samples: list[float] = field(default_factory=list)
    untraced_samples: list[float] = field(default_factory=list)
    device: str = "cpu"
    #: The user's count of samples processed, for time per sample.
    samples: int | None = None
    #: The deepest level shown.
    depth: int | None = None
    #: Empty unless there were several; from the median run.
    steps: list[Step] = field(default_factory=list)
    #: For a decorated model, the time outside it from its first call to its last.
    between_s: float | None = None
    #: The part of that in collectives, and the rest for one call in stretches of the latest calls.
    between_wait_s: float | None = None
    between_samples: list[float] = field(default_factory=list)
    #: None unless they were looked for.
    graph_breaks: list[GraphBreak] | None = None
    operators: OpTable | None = None
    allocations: AllocationLog | None = None
    lines: LineTable | None = None
    timeline: Timeline | None = None
    activity: Activity | None = None

    def __post_init__(self) -> None:
        seen: set[RowKey | None] = {None}
        for row in self.rows:
            if row.parent_key not in seen or row.key in seen:
                raise ValueError(f"the row {row.name} is repeated or comes before its parent")
            seen.add(row.key)
        if len({len(row.self_samples) for row in self.rows} - {0}) > 1:
            raise ValueError("the rows hold different numbers of runs")
        stepping.check(self.steps)

    @property
    def total_s(self) -> float:
        """The traced time, which the top-level rows add up to."""
        return sum(row.total_s or 0.0 for row in self.rows if row.parent is None)

    def to_records(self) -> list[Record]:
        total = self.total_s
        columns = list(COLUMNS)
        if self.operators:
            columns += ["flops", "flops_partial"]
        if self.allocations:
            columns += ["allocated_bytes", "kept_bytes", "saved_bytes"]
            columns += ["trainable_parameters", "frozen_parameters"]
        if self.activity:
            columns += ["kernel_s", "idle_s", "backward_kernel_s", "backward_idle_s"]
        if any(row.wait_s is not None for row in self.rows):
            columns.append("wait_s")
        records = []
        for row in self.rows:
            record = {column: getattr(row, column) for column in columns}
            time = row.total_s
            record["share"] = time / total if time is not None and total else None
            if self.samples:
                record["per_sample_s"] = time_per_sample(self, time)
            if self.operators:
                record["flops_per_s"] = row.flops / time if row.flops and time else None
            records.append(record)
        return records


def calls_in(tree: ModuleTree) -> int:
    """The calls that a tree's times are the sum of."""
    return max(tree.runs, 1) if tree.accumulated else 1


def time_per_sample(tree: ModuleTree, seconds: float | None) -> float | None:
    """Unknown while the totals leave out calls, whose samples the user has counted."""
    if seconds is None or not tree.samples or Code.NOT_SAMPLED in map(code_of, tree.notes):
        return None
    return seconds / tree.samples
