"""Every private torch name that nbtime uses. tests/capture/test_private.py checks each."""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_F = TypeVar("_F", bound=Callable[..., Any])
_C: Any = torch._C
_frames = _C._dynamo.eval_frame
_never_compiled: dict[int, object] = {}

#: `Module.__call__` calls this attribute instead of PLAIN_CALL when it is not None. Unlike a
#: hook, it leaves fused paths on.
CALL_SLOT = "_compiled_call_impl"
PLAIN_CALL = "_call_impl"
MODULE_CALL = torch.nn.Module._wrapped_call_impl
#: When these, a module's own, and the global ones are all empty, PLAIN_CALL only calls `forward`.
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
GLOBAL_HOOKS = tuple(getattr(torch.nn.modules.module, f"_global{name}") for name in HOOKS)
#: The method by which DataParallel copies a module, attributes and all.
REPLICATE = "_replicate_for_data_parallel"
#: Where a module keeps what is registered on it.
CHILDREN, PARAMETERS, BUFFERS = "_modules", "_parameters", "_buffers"
#: The attribute of `torch.autograd` through which both `backward` and `grad` start the engine.
RUN_BACKWARD = "_engine_run_backward"
#: Compiled code calls this function on entering and, from the same frame, on leaving.
COMPILER_ENTRY = "_maybe_set_eval_frame"
#: The sequence number of a node that accumulates a leaf's gradient, or that raises an error.
LEAF_NUMBER = 2**64 - 1

next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr
NODE_NUMBER = "_sequence_nr"
#: -1 outside a backward pass.
backward_pass_id: Callable[[], int] = _C._current_graph_task_id
profiler_is_running: Callable[[], bool] = _C._autograd._profiler_enabled
profiler_marker: Callable[[str], Any] = _C._profiler._RecordFunctionFast
#: Swaps the function that compiles Python frames and returns the old one, None outside compiled
#: code. Its read-only twin drops a reference to None on torch 2.6, which crashes Python in time.
swap_frame_compiler: Callable[[Any], Any] = _frames.set_eval_frame


def has_usual_call(module: object) -> bool:
    return getattr(type(module), PLAIN_CALL) is getattr(torch.nn.Module, PLAIN_CALL)


def after_backward_pass(callback: Callable[[], None]) -> None:
    cast(Any, torch.autograd.Variable)._execution_engine.queue_callback(callback)


def version(tensor: torch.Tensor) -> int | None:
    """How often the tensor was written in place; inference tensors do not count."""
    return None if tensor.is_inference() else tensor._version


def set_version(tensor: torch.Tensor, number: int) -> None:
    """Put an earlier version back, so that graphs made before a write stay usable."""
    try:
        _C._autograd._unsafe_set_version_counter((tensor,), (number,))
    except TypeError:  # torch 2.6 takes one tensor
        _C._autograd._unsafe_set_version_counter(tensor, number)


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def storage_id(storage: torch.UntypedStorage) -> int:
    return int(storage._cdata)


def storage_id_and_references(storage: torch.UntypedStorage) -> tuple[int, int]:
    """References are the tensors that share the storage, leaving out its own Python object."""
    address = storage._cdata
    return address, _C._storage_Use_Count(address) - 1


def sparse_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The indices and values of a COO tensor, coalesced or not."""
    return [tensor._indices(), tensor._values()]


def direct_call(overload: Any) -> Callable[..., Any]:
    """What calling an operator comes to, less one Python frame."""
    return cast(
        Callable[..., Any], overload._op if type(overload) is torch._ops.OpOverload else overload
    )


def schema(overload: Any) -> Any:
    return overload._schema


def step_hooks() -> tuple[dict[int, Any], dict[int, Any]]:
    """The hooks that run before and after every optimizer's step."""
    module = importlib.import_module("torch.optim.optimizer")
    return module._global_optimizer_pre_hooks, module._global_optimizer_post_hooks


def custom_backend_name() -> str:
    return str(_C._get_privateuse1_backend_name())


def collectives_so_far() -> dict[Any, int]:
    """For each process group of this rank, a number that every collective raises."""
    groups = list(torch.distributed.distributed_c10d._world.pg_map)
    return {group: cast(Any, group)._get_sequence_number_for_group() for group in groups}


def compiled_original(function: object) -> object | None:
    """What `torch.compile` was given, if it returned this function."""
    if getattr(function, "_torchdynamo_disable", False):
        return None
    return getattr(function, "_torchdynamo_orig_callable", None)


def compiler_entry_module() -> Any:
    """The module that holds COMPILER_ENTRY; None until something loads the compiler."""
    return sys.modules.get("torch._dynamo.eval_frame")


def stance_place() -> tuple[dict[str, Any], str]:
    """Where `torch.compiler.set_stance` keeps its setting. This loads the compiler."""
    return vars(importlib.import_module("torch._dynamo.eval_frame")), "_stance"


def profiler_flag_place() -> tuple[dict[str, Any], str]:
    """Where Python code looks to see whether a profiler is running."""
    return vars(torch.autograd.profiler), "_is_profiler_enabled"


def compiled_module_class() -> type | None:
    """The class of `torch.compile(module)`; None until something loads the compiler."""
    return getattr(compiler_entry_module(), "OptimizedModule", None)


def wrapped_module(module: torch.nn.Module) -> torch.nn.Module | None:
    """The module that `torch.compile(module)` wraps."""
    wrapper = compiled_module_class()
    return cast(Any, module)._orig_mod if wrapper and isinstance(module, wrapper) else None


def is_inside_compiler() -> bool:
    """Whether the compiler is at work; it runs backward passes of its own, on fake tensors."""
    return torch._guards.TracingContext.try_get() is not None


def compile_callbacks() -> tuple[list[Any], list[Any]] | None:
    """The lists of functions called when a compilation starts and ends."""
    handler = getattr(sys.modules.get("torch._dynamo.callback"), "callback_handler", None)
    return handler and (handler.start_callbacks, handler.end_callbacks)


def compiler_counts() -> tuple[int, int]:
    """How many graphs were compiled so far, and how often the compiler gave up recompiling."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    refusals = counters.get("unimplemented", {}).items()
    limits = sum(
        n for why, n in refusals if "limit" in why and ("compile" in why or "cache" in why)
    )
    return counters.get("stats", {}).get("unique_graphs", 0), limits


def never_compiled(function: _F) -> _F:
    """Keep the compiler off this function's own frame when compiled code calls it."""
    code = function.__code__
    if id(code) in _never_compiled:
        return function
    if hasattr(_frames, "skip_code"):
        _frames.skip_code(code)
    else:
        actions = _frames._FrameAction
        _frames.set_code_exec_strategy(
            code, _frames._FrameExecStrategy(actions.SKIP, actions.DEFAULT)
        )
    _never_compiled[id(code)] = code
    return function


def outside_compiler(function: _F) -> _F:
    """Keep the compiler off this function and all that it calls, without importing the compiler."""

    @functools.wraps(function)
    @never_compiled
    def shielded(*args: Any, **kwargs: Any) -> Any:
        compiler = swap_frame_compiler(None)
        try:
            return function(*args, **kwargs)
        finally:
            swap_frame_compiler(compiler)

    return cast(_F, shielded)


class DispatchMode(TorchDispatchMode):
    """A dispatch mode for eager code, without the cost of shielding each call from compilation."""

    supports_higher_order_operators = True

    def switch_on(self) -> None:
        """In one step, unlike `__enter__`, so that an interrupt cannot leave it half done."""
        _C._push_on_torch_dispatch_stack(self)

    def switch_off(self) -> None:
        depth = _C._len_torch_dispatch_stack()
        if depth and _C._get_dispatch_stack_at(depth - 1) is self:
            _C._pop_torch_dispatch_stack(None)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False
