"""Finds the graph breaks that one run went through.

Dynamo records the breaks of the whole process. One belongs to this run if the run executed the
function that resumes after it, the graph that it ended, or the function that it left uncompiled.
"""

import re
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from nbtime.capture.profilers.lines import line_sources
from nbtime.capture.torch_private import private, private_compiler
from nbtime.results.graph_breaks import GraphBreak

#: Plainer text for the breaks that Dynamo names but does not explain.
_PLAINER = {
    "generic_jump": "Data-dependent branching: a condition depends on a tensor's value",
    "step_unsupported": "torch.compile stops here, so the rest of the function runs eagerly",
    "comprehension_graph_break": "A comprehension contains code that cannot be compiled",
}
_UNRECORDED = "torch did not keep the reason"
_Line = tuple[str, int]
#: The functions that a run called, in order, each with its globals. By the id of the code, since
#: code objects from different files can be equal.
ExecutedCode = dict[int, tuple[types.CodeType, dict[str, Any]]]


def summary(message: str) -> str:
    """Dynamo's title and the first sentence of its explanation, without hints and context."""
    title = message.strip().partition("\n")[0]
    if plainer := _PLAINER.get(title.partition(" ")[0]):
        return plainer
    explanation = re.search(r"Explanation: (.+?)(?:\.\s|\.?$)", message, re.MULTILINE)
    return f"{title}: {explanation[1]}" if explanation else title


def _innermost(reason: Any) -> tuple[_Line, str]:
    frame = reason.user_stack[-1]
    return (frame.filename, frame.lineno), summary(reason.reason)


def _ending_graphs(code: types.CodeType, names: dict[str, Any]) -> Iterator[tuple[_Line, str]]:
    for name in graph_names(code):
        graph = private_compiler.graph_behind(names.get(name))
        reason = getattr(graph, "compile_subgraph_reason", None)
        if reason and reason.graph_break and reason.user_stack:
            yield _innermost(reason)


def _breaks_in(executed: ExecutedCode) -> Iterator[tuple[_Line, str]]:
    reasons = {
        (reason.user_stack[0].filename, reason.user_stack[0].lineno): reason
        for reason in private_compiler.break_reasons()
        if reason.user_stack
    }
    latest = {
        (record.co_filename, record.co_firstlineno, record.co_name): record
        for record in private_compiler.recent_compilations()
    }
    explained: set[_Line] = set()
    for code, names in executed.values():
        if resumed := private_compiler.RESUMED.fullmatch(code.co_name):
            line = code.co_filename, int(resumed[1])
            if line not in explained:
                yield _innermost(reasons[line]) if line in reasons else (line, _UNRECORDED)
        for line, reason in _ending_graphs(code, names):
            explained.add(line)
            yield line, reason
        record = latest.get((code.co_filename, code.co_firstlineno, code.co_name))
        if record and record.fail_reason and not graph_names(code):
            line = (
                record.fail_user_frame_filename or code.co_filename,
                record.fail_user_frame_lineno or code.co_firstlineno,
            )
            yield line, f"{code.co_name} runs eagerly. {summary(record.fail_reason)}"


def found_by(executed: ExecutedCode) -> list[GraphBreak]:
    """One graph break per line. The breaks that one causes in its callers are omitted."""
    reasons: dict[_Line, str] = {}
    for line, reason in _breaks_in(executed):
        reasons.setdefault(line, reason)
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
    return [name for name in code.co_names if name.startswith(private_compiler.GRAPH_PREFIX)]


def record_calls(run: Callable[[], None]) -> ExecutedCode:
    executed: ExecutedCode = {}
    before = sys.gettrace()

    @private.never_compiled
    def on_call(frame: types.FrameType, event: str, argument: object) -> None:
        executed[id(frame.f_code)] = frame.f_code, frame.f_globals

    try:
        sys.settrace(on_call)
        run()
    finally:
        sys.settrace(before)
    return executed


def namespaces(executed: ExecutedCode) -> list[dict[str, Any]]:
    """The globals that hold the compiled graphs that ran."""
    found = {id(names): names for code, names in executed.values() if graph_names(code)}
    return list(found.values())
