"""What a probe is: a way to look inside runs of the code, with a result of its own."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

from nbtime.capture.core.devices import Devices
from nbtime.capture.core.session import Session
from nbtime.capture.profilers.kineto.recording import Recording
from nbtime.capture.state.reach import Scope
from nbtime.capture.tracing.statement import StatementTracer
from nbtime.results.base import Result


@dataclass(frozen=True)
class ProfiledCode:
    """What a probe is attached to."""

    session: Session
    #: Says which module is running.
    tracer: StatementTracer
    used: Devices
    #: Where a search for what the code can get at starts.
    scope: Scope
    #: The user's variables as they are at the time, by name.
    variables: Callable[[], Iterable[tuple[str, Any]]]
    #: The profiler, which the probes of one run share.
    recording: Callable[[], Recording]
    #: The storages that the code has just dropped, which nbtime holds so as to put them back.
    dropped: Callable[[], list[int]]
    #: What a call takes with nothing watching it, where that was measured.
    unobserved_s: float | None = None
    #: With `once`, the run is also the one that is timed.
    shares_the_only_run: bool = False


class Profiler:
    """Made inside an undo scope, and watches until that ends."""

    #: The option that asks for it, the field of a timing or tree that it fills, and its name.
    option: ClassVar[str]
    field: ClassVar[str]
    title: ClassVar[str]
    #: More runs than this add nothing.
    max_runs: ClassVar[int] = 1
    #: Whether it asks the tracer which module is running. If not, it is given the plain call.
    needs_modules: ClassVar[bool] = True
    #: Whether it runs the profiler on a device, which stays attached and slows later launches.
    profiles: ClassVar[bool] = False

    def __init__(self, target: ProfiledCode) -> None:
        self.target = target

    def run(self, call: Callable[[], Any]) -> Any:
        """Watch one run, and return its value."""
        raise NotImplementedError

    def result(self) -> Result:
        """Called once the scope has ended."""
        raise NotImplementedError

    def further_fields(self) -> dict[str, Any]:
        """What else it fills in a timing or tree."""
        return {}
