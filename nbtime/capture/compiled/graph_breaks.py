"""The graph breaks that a run went through.

Dynamo keeps those of the whole process, so each needs a sign that it is this run's: the function
that resumes after it ran, the graph that it ended ran, or the function that it left uncompiled ran.
"""

from __future__ import annotations

import contextlib
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

from nbtime.capture.profilers.lines import line_sources
from nbtime.capture.torch_private import private, private_compiler
from nbtime.capture.torch_private.private_compiler import GRAPH_PREFIX
from nbtime.results.graph_breaks import GraphBreak

#: Dynamo's words for breaks that it does not explain.
_PLAINER = {
    "generic_jump": "Data-dependent branching: a condition depends on a tensor's value",
    "step_unsupported": "Dynamo cannot go on from here, so the rest of the function runs eagerly",
    "comprehension_graph_break": "A comprehension holds something that Dynamo cannot trace",
}
_UNRECORDED = "torch did not keep the reason"
_Place = tuple[str, int]


def summary(message: str) -> str:
    """Dynamo's title and the first sentence of its explanation, without hints and context."""
    title = message.strip().partition("\n")[0]
    if plainer := _PLAINER.get(title.partition(" ")[0]):
        return plainer
    explanation = re.search(r"Explanation: (.+?)(?:\.\s|\.?$)", message, re.MULTILINE)
    return f"{title}: {explanation[1]}" if explanation else title


def _innermost(reason: Any) -> tuple[_Place, str]:
    frame = reason.user_stack[-1]
    return (frame.filename, frame.lineno), summary(reason.reason)


def _ending_graphs(code: types.CodeType, names: dict[str, Any]) -> Iterator[tuple[_Place, str]]:
    for name in graph_names(code):
        graph = private_compiler.graph_behind(names.get(name))
        reason = getattr(graph, "compile_subgraph_reason", None)
        if reason and reason.graph_break and reason.user_stack:
            yield _innermost(reason)


def _met(survey: Survey) -> Iterator[tuple[_Place, str]]:
    reasons = {
        (reason.user_stack[0].filename, reason.user_stack[0].lineno): reason
        for reason in private_compiler.break_reasons()
        if reason.user_stack
    }
    latest = {
        (record.co_filename, record.co_firstlineno, record.co_name): record
        for record in private_compiler.recent_compilations()
    }
    explained: set[_Place] = set()
    for code, names in survey.functions():
        if resumed := private_compiler.RESUMED.fullmatch(code.co_name):
            place = code.co_filename, int(resumed[1])
            if place not in explained:
                yield _innermost(reasons[place]) if place in reasons else (place, _UNRECORDED)
        for place, reason in _ending_graphs(code, names):
            explained.add(place)
            yield place, reason
        record = latest.get((code.co_filename, code.co_firstlineno, code.co_name))
        if record and record.fail_reason and not graph_names(code):
            place = (
                record.fail_user_frame_filename or code.co_filename,
                record.fail_user_frame_lineno or code.co_firstlineno,
            )
            yield place, f"{code.co_name} runs eagerly. {summary(record.fail_reason)}"


def found_by(survey: Survey) -> list[GraphBreak]:
    """One for each line. A break inside a call also breaks its callers, which goes unsaid."""
    reasons: dict[_Place, str] = {}
    for place, reason in _met(survey):
        reasons.setdefault(place, reason)
    return [
        GraphBreak(
            file=line_sources.file_name(path),
            line=line,
            code=line_sources.text(path, line).strip(),
            reason=reason,
        )
        for (path, line), reason in reasons.items()
    ]


def graph_names(code: types.CodeType) -> list[str]:
    """The globals through which this code calls compiled graphs."""
    return [name for name in code.co_names if name.startswith(GRAPH_PREFIX)]


class Survey:
    def __init__(self) -> None:
        #: By id, since code objects from different files can be equal.
        self._met: dict[int, tuple[types.CodeType, dict[str, Any]]] = {}

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        met, before = self._met, sys.gettrace()

        @private.never_compiled
        def hear(frame: types.FrameType, event: str, argument: object) -> None:
            met[id(frame.f_code)] = frame.f_code, frame.f_globals

        try:
            sys.settrace(hear)
            yield
        finally:
            sys.settrace(before)

    def functions(self) -> list[tuple[types.CodeType, dict[str, Any]]]:
        """The code of each with its globals, in the order of their first calls."""
        return list(self._met.values())

    def namespaces(self) -> list[dict[str, Any]]:
        """The globals that hold the compiled graphs that ran."""
        found = {id(names): names for code, names in self._met.values() if graph_names(code)}
        return list(found.values())
