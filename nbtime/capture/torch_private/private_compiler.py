"""The private torch names that looking inside compiled code needs. See private.py.

Loading Inductor takes seconds, so nothing here is looked up before it is used.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from nbtime.capture.torch_private import private
from nbtime.capture.torch_private.features import Feature, Name


def _name(path: str) -> Name:
    return Name(path, Feature.INSIDE_COMPILED)


# What Dynamo has made

#: The bytecode of a compiled frame calls each graph through a global with this prefix.
GRAPH_PREFIX = "__compiled_fn_"
#: The function that resumes after a graph break is named after the line of the break.
RESUMED = re.compile(r"torch_dynamo_resume_in_.*_at_(\d+)")
#: The keys of a node's `meta` that say in which modules it, or its forward node, was made.
MODULE_STACK, FORWARD_MODULE_STACK = "nn_module_stack", "fwd_nn_module_stack"
_break_reasons = _name("torch._dynamo.utils:graph_break_reasons")
_metrics = _name("torch._dynamo.utils:get_compilation_metrics")
_inductor_backend = _name("torch:_TorchCompileInductorWrapper")
_compiled_autograd = _name("torch._dynamo.config:compiled_autograd")


def break_reasons() -> list[Any]:
    """Every graph break since the compiler was reset, each with a `reason` and a `user_stack`."""
    return list(_break_reasons.get())


def recent_compilations() -> list[Any]:
    """The records of the latest few dozen frames that Dynamo compiled, or gave up on."""
    return list(_metrics.get()())


def backend_of(compiler: Any) -> Any:
    """The backend behind the function that compiles a compiled region's frames."""
    while inner := getattr(compiler, "_torchdynamo_orig_backend", None) or (
        private.compiled_original(compiler)  # up to torch 2.8
    ):
        compiler = inner
    return compiler


def inductor_options(backend: Any) -> dict[str, Any] | None:
    """The Inductor settings that `mode` and `options` resolved to; None for another backend."""
    return dict(backend.config) if type(backend) is _inductor_backend.get() else None


def graph_behind(compiled: object) -> torch.fx.GraphModule | None:
    """Dynamo's graph of a compiled callable, found by a bound method that AOTAutograd forwards."""
    graph = getattr(getattr(compiled, "zero_grad", None), "__self__", None)
    return graph if isinstance(graph, torch.fx.GraphModule) else None


def pieces_of(compiled: object) -> list[tuple[dict[str, Any], str]]:
    """The dict and key of each compiled subgraph, where DDP has split a graph at its buckets."""
    whole = private.wrapped_module(compiled) if isinstance(compiled, torch.nn.Module) else None
    pieces = [] if whole is None else map(vars, whole.children())
    return [(attributes, "submod") for attributes in pieces if "submod" in attributes]


def uses_compiled_autograd() -> bool:
    return bool(_compiled_autograd.get())


def running_node_number() -> int:
    """The sequence number of the autograd node that this thread is running; -1 with none."""
    node = private.running_node()
    return -1 if node is None else int(getattr(node, private.NODE_NUMBER)())


# Compiling a graph again

_compile = _name("torch._inductor.compile_fx:compile_fx")
_compile_one_pass = _name("torch._inductor.compile_fx:compile_fx_inner")
_inductor_config = _name("torch._inductor.config:patch")
_autograd_config = _name("torch._functorch.config:patch")
_fake_mode = _name("torch._subclasses.fake_tensor:FakeTensorMode")
_shapes = _name("torch.fx.experimental.symbolic_shapes:ShapeEnv")
_context = _name("torch._guards:TracingContext")
_tracing = _name("torch._guards:tracing")
_copied_fields = _name("torch.fx.proxy:_COPY_META_FIELDS")
_before_node = _name("torch._inductor.scheduler:Scheduler.enter_context")
_lowering = _name("torch._inductor.virtualized:V")
#: A cache hit would return code without markers, and a store would give the user markers.
_NO_CACHES = {"fx_graph_cache": False, "fx_graph_remote_cache": False}
_NO_AUTOGRAD_CACHES = {"enable_autograd_cache": False, "enable_remote_autograd_cache": False}
Compile = Callable[..., Any]


def inductor_setting(options: dict[str, Any], name: str) -> Any:
    """A setting as code with these options finds it; None if this torch has no such setting."""
    if name in options:
        return options[name]
    config = _inductor_config.owner()
    return functools.reduce(lambda owner, word: getattr(owner, word, None), name.split("."), config)


def static_fake_mode() -> Any:
    return _fake_mode.get()(shape_env=_shapes.get()(), static_shapes=True)


@contextlib.contextmanager
def _keeping_forward_stacks() -> Iterator[None]:
    """Have the nodes that replace a pattern in a backward graph inherit its modules."""
    fields = _copied_fields.get()
    fields.append(FORWARD_MODULE_STACK)
    try:
        yield
    finally:
        fields.remove(FORWARD_MODULE_STACK)


def compile_with_inductor(
    graph: torch.fx.GraphModule,
    inputs: list[Any],
    fake_mode: Any,
    options: dict[str, Any],
    around_pass: Callable[[Callable[[], Any], bool], Any],
) -> Compile:
    """Compile without the graph caches. The backward pass is compiled when it first runs.

    `around_pass(compile, is_backward)` is called in place of compiling each pass.
    """

    def compile_pass(*args: Any, **kwargs: Any) -> Any:
        work = functools.partial(_compile_one_pass.get(), *args, **kwargs)
        with _keeping_forward_stacks():
            return around_pass(work, bool(kwargs.get("is_backward")))

    with (
        _tracing.get()(_context.get()(fake_mode)),
        _autograd_config.get()(_NO_AUTOGRAD_CACHES),
        _keeping_forward_stacks(),
    ):
        compiled: Compile = _compile.get()(
            graph, inputs, inner_compile=compile_pass, config_patches=options | _NO_CACHES
        )
    return compiled


def scheduler_hook() -> tuple[type, str]:
    """The method that Inductor's scheduler calls with each node, before writing its code."""
    return _before_node.owner(), _before_node.attribute


def graph_being_written() -> Any:
    return _lowering.get().graph
