"""An instrumented copy of a compiled graph: Dynamo's own graph, compiled again with markers.

Dynamo does not run again, so its caches, guards and recompile counts are never touched.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from nbtime.capture.compiled import markers, owners
from nbtime.capture.compiled.owners import Owners
from nbtime.capture.core.session import Undo
from nbtime.capture.torch_private import private_compiler
from nbtime.errors import one_line

_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
#: Inductor compiles the bodies of these apart. They run any number of times, and get no markers.
_CONTROL_FLOW = ("cond", "while_loop", "scan", "map_impl", "invoke_subgraph")


class CannotInstrument(Exception):
    """A graph cannot hold markers. The message completes a sentence after "because"."""


def options_of(backend: Any, args: Sequence[Any]) -> dict[str, Any]:
    """The backend's Inductor options. Raises if code compiled with them cannot hold markers."""
    options = private_compiler.inductor_options(backend)
    if options is None:
        name = getattr(backend, "compiler_name", None) or getattr(backend, "__name__", "another")
        raise CannotInstrument(
            f"its backend is {name}, and nbtime supports only Inductor, the default"
        )
    is_set = functools.partial(private_compiler.inductor_setting, options)
    is_on_cuda = any(isinstance(arg, torch.Tensor) and arg.is_cuda for arg in args)
    if is_set("triton.cudagraphs") and is_on_cuda:
        raise CannotInstrument(
            "it replays CUDA graphs. Compile with the default mode or "
            'mode="max-autotune-no-cudagraphs"'
        )
    for wrapper in ("cpp_wrapper", "fx_wrapper"):
        if is_set(wrapper):
            raise CannotInstrument(f"Inductor's {wrapper} is on. Compile without it")
    if is_set("freezing") and not torch.is_grad_enabled():
        raise CannotInstrument("Inductor's freezing is on. Compile without it")
    if private_compiler.uses_compiled_autograd():
        raise CannotInstrument("compiled autograd is on. Turn it off while you profile")
    return options


def _marked_copy(original: GraphModule) -> GraphModule:
    """Copy a graph, since Inductor changes the one it is given. The tensors are shared."""
    graph = copy.deepcopy(original.graph)
    owners.mark_own_code(graph)
    marked = GraphModule(original, graph)
    marked.meta.update(original.meta)
    for old, new in [(original, marked), *zip(original.graph.nodes, graph.nodes, strict=True)]:
        # Dynamo stores the inputs' sources in these attributes.
        vars(new).update({name: v for name, v in vars(old).items() if name not in vars(new)})
    for name, child in list(marked.named_children()):
        if isinstance(child, GraphModule):
            setattr(marked, name, _marked_copy(child))
    return marked


def _inlined_nodes(module: GraphModule) -> Iterator[Node]:
    """The graph's nodes, with those of bodies that become part of it, as a checkpoint's does."""
    for node in module.graph.nodes:
        body = getattr(module, node.target, None) if node.op == "get_attr" else None
        if not isinstance(body, GraphModule):
            yield node
        elif not any(str(user.target) in _CONTROL_FLOW for user in node.users):
            yield from _inlined_nodes(body)


def _layout(value: object) -> tuple[Any, ...]:
    if isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested:
        return (*value.shape, *value.stride())
    return ()


def _is_symbolic(value: object) -> bool:
    return any(isinstance(part, _SYMBOLS) for part in (value, *_layout(value)))


def _examples(module: GraphModule, args: Sequence[Any]) -> tuple[list[Any], Any]:
    """Inputs to compile for, and their fake mode.

    With dynamic shapes these are Dynamo's, so the kernels are tuned for the sizes that it saw.
    """
    values = {node: node.meta.get("example_value") for node in module.graph.nodes}
    if not any(map(_is_symbolic, values.values())):
        mode = private_compiler.static_fake_mode()
        # Given real tensors, the compiler would make their sizes symbols.
        static = functools.partial(mode.from_tensor, static_shapes=True)
        return [static(arg) if isinstance(arg, torch.Tensor) else arg for arg in args], mode
    examples = [value for node, value in values.items() if node.op == "placeholder"]
    for example, arg in zip(examples, args, strict=True):
        expected, actual = _layout(example), _layout(arg)
        pairs = zip(expected, actual, strict=False)
        if len(expected) != len(actual) or any(type(a) is int and a != b for a, b in pairs):
            raise CannotInstrument(
                "its shapes are dynamic, and torch has not kept an input's layout. Compile with "
                "dynamic=False"
            )
    modes = (value.fake_mode for value in values.values() if hasattr(value, "fake_mode"))
    return examples, next(modes)


class InstrumentedGraph:
    """A graph compiled again, with a marker wherever its kernels' owners change.

    `compiling()` is entered around all compilation, and `running(is_backward)` around each pass.
    """

    def __init__(
        self,
        graph: GraphModule,
        options: dict[str, Any],
        args: Sequence[Any],
        compiling: Callable[[], contextlib.AbstractContextManager[object]],
        running: Callable[[bool], contextlib.AbstractContextManager[object]],
    ) -> None:
        self._compiling, self._running = compiling, running
        #: What each marker's number stands for. It grows when the backward pass is compiled.
        self.owners: list[Owners] = []
        self.module_calls = owners.module_calls(_inlined_nodes(graph))
        try:
            with compiling():
                examples, fake_mode = _examples(graph, args)
                self.call = private_compiler.compile_with_inductor(
                    _marked_copy(graph), examples, fake_mode, options, self._compile_pass
                )
        except CannotInstrument:
            raise
        except Exception as error:
            raise CannotInstrument(
                f"compiling an instrumented copy failed with {one_line(error)}"
            ) from None

    def _compile_pass(self, compile_pass: Callable[[], Any], is_backward: bool) -> Any:
        undo = Undo()
        with self._compiling(), undo.scope():
            markers.write_while(undo, self.owners)
            code = compile_pass()
        # For a graph with nothing to compute, Inductor writes no code.
        if run := getattr(code, "current_callable", None):

            def run_marked(inputs: list[Any]) -> Any:
                with self._running(is_backward):
                    return run(inputs)

            code.current_callable = run_marked
        return code
