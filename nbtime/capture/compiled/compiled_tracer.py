"""During each traced run, replaces the user's compiled graphs with instrumented copies."""

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from nbtime import units
from nbtime.capture.compiled import callers, graph_breaks, instrumented_graph, labels
from nbtime.capture.compiled.eager_calls import EagerCalls
from nbtime.capture.compiled.graph_tracer import GraphTracer
from nbtime.capture.compiled.instrumented_graph import CannotInstrument, InstrumentedGraph
from nbtime.capture.compiled.placement import SharedRows
from nbtime.capture.core.session import Session
from nbtime.capture.torch_private import features, private, private_compiler
from nbtime.capture.tracing.statement import StatementTracer
from nbtime.errors import UsageError
from nbtime.notes import Code, Note
from nbtime.results.graph_breaks import GraphBreak
from nbtime.results.tree import ModuleTree

Call = Callable[..., Any]
#: The dict and the key under which a compiled graph is looked up when it is called.
_Slot = tuple[dict[str, Any], str]
_NOT_RUN_AGAIN = (
    "Timing the modules inside compiled code takes more runs. Raise --max-call (max_call=) to "
    "allow them."
)


class CompiledTracer:
    """Extends a variant's tracer into its compiled code."""

    def __init__(self, session: Session, tracer: StatementTracer) -> None:
        self._session, self._tracer = session, tracer
        self._shared = SharedRows(tracer.roots)
        self._eager = EagerCalls(tracer)
        self._namespaces: list[dict[str, Any]] = []
        #: For each of the user's compiled graphs that has been called; None if not instrumented.
        self._graphs: dict[Call, GraphTracer | None] = {}
        self._breaks: list[GraphBreak] | None = None
        #: Why some or all of the compiled code is not instrumented.
        self._refusals: list[str] = [_NOT_RUN_AGAIN]
        self._compile_s = 0.0
        self._is_compiling = False
        tracer.roots.opens_compiled = True

    def prepare(self, run_untraced: Callable[[], None], run_traced: Callable[[], None]) -> None:
        """Run twice: to find the compiled graphs, and then to compile their instrumented copies."""
        executed = graph_breaks.record_calls(run_untraced)
        self._refusals.remove(_NOT_RUN_AGAIN)
        try:
            if features.compiler_is_loaded():
                private.require(private.Feature.INSIDE_COMPILED)
                self._breaks = graph_breaks.found_by(executed)
                self._namespaces = graph_breaks.namespaces(executed)
        except UsageError as missing:
            self._refusals.append(str(missing))
        self._tracer.on_start = self._patch_graphs
        run_traced()

    def _slots(self) -> Iterator[_Slot]:
        """The slots of all graphs in the namespaces, as later runs may take other paths."""
        for names in self._namespaces:
            for name in list(names):
                if isinstance(name, str) and name.startswith(private_compiler.GRAPH_PREFIX):
                    yield from private_compiler.pieces_of(names.get(name)) or [(names, name)]

    def _patch_graphs(self) -> None:
        if self._refusals:  # Without its graphs' rows, a module is better left as one.
            self._eager.rows.clear()
        else:
            self._eager.watch(self._session.undo)
        for graph in filter(None, self._graphs.values()):
            graph.start_run()
        for names, name in self._slots():
            if original := names.get(name):
                wrapper = self._wrapper_for(original)
                self._session.undo.push(functools.partial(_restore, names, name, original, wrapper))
                names[name] = wrapper

    def _wrapper_for(self, original: Call) -> Call:
        @private.never_compiled
        def wrapper(*args: Any) -> Any:
            compiler = private.swap_frame_compiler(None)
            try:
                if not self._tracer.may_time_compiled_code():
                    return original(*args)
                with self._eager.paused():
                    return self._call(original, compiler, sys._getframe(1), args)
            finally:
                private.swap_frame_compiler(compiler)

        return wrapper

    def _call(
        self, original: Call, compiler: object, frame: types.FrameType, args: Sequence[Any]
    ) -> Any:
        while frame.f_back and not graph_breaks.graph_names(frame.f_code):  # Skips DDP's graph.
            frame = frame.f_back
        if original not in self._graphs:
            with self._session.pause():
                compiler = compiler or callers.entry_compiler(frame)
                self._graphs[original] = self._tracer_for(original, compiler, args)
        graph = self._graphs[original]
        return graph.call(frame, args) if graph else original(*args)

    def _tracer_for(
        self, original: Call, compiler: object, args: Sequence[Any]
    ) -> GraphTracer | None:
        try:
            options = instrumented_graph.options_of(private_compiler.backend_of(compiler), args)
            if (graph := private_compiler.graph_behind(original)) is None:
                raise CannotInstrument("torch has not kept its graph")
            instrument = functools.partial(InstrumentedGraph, graph, options, args, self._compiling)
            return GraphTracer(self._session, self._tracer, self._shared, instrument)
        except CannotInstrument as why:
            self._refusals.append(f"Cannot time the modules inside compiled code, because {why}.")
            return None

    @contextlib.contextmanager
    def _compiling(self) -> Iterator[None]:
        """Pause the clocks during a compilation, and add up its time."""
        was_compiling, start = self._is_compiling, self._session.clock()
        try:
            self._is_compiling = True
            with self._session.pause():
                yield
        finally:
            self._is_compiling = was_compiling
            if not was_compiling:
                self._compile_s += self._session.clock() - start

    def why_no_module(self) -> str:
        return self._refusals[0] if self._refusals else "No module ran in the compiled code."

    def add_to(self, tree: ModuleTree) -> None:
        graphs = list(filter(None, self._graphs.values()))
        seen = {row for graph in graphs for row in graph.rows()} | self._eager.rows
        closed = labels.finish(tree, seen, self._shared.owners)
        tree.graph_breaks = self._breaks
        tree.notes += self._notes(len(graphs), closed)

    def _notes(self, graphs: int, closed: list[str]) -> Iterator[Note]:
        if graphs:
            yield Note(
                Code.COMPILED_AGAIN,
                "To time its modules, nbtime compiled an instrumented copy of "
                f"{units.plural(graphs, 'graph')}, in {units.seconds(self._compile_s)}. The time "
                "per run is that of your own compiled code, which is unchanged.",
            )
        if graphs and self._breaks and (self._eager.was_blocked or self._refusals):
            yield Note(
                Code.BETWEEN_GRAPHS,
                "Code that runs eagerly between graphs, modules included, counts in the self "
                "column of the row that called the compiled code.",
            )
        for refusal in dict.fromkeys(self._refusals):
            yield Note(Code.NOT_INSTRUMENTED, refusal, topic=refusal)
        if not (self._graphs or self._refusals):
            text = "No compiled graph ran, so --compiled (compiled=True) had no effect."
            yield Note(Code.NOT_INSTRUMENTED, text)
        if closed:
            text = f"A compiled module is timed as one row: {units.listing(closed)}."
            yield Note(Code.COMPILED_ROW, text)


def _restore(names: dict[str, Any], name: str, original: Call, wrapper: Call) -> None:
    """Restore the original, unless Dynamo has removed the name on freeing the code that used it."""
    if names.get(name) is wrapper:
        names[name] = original
