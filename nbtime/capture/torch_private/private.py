"""Every private torch name that nbtime uses, declared with the features that need it.

Importing this module never fails for want of a name. A feature calls `require` before it runs any
of the user's code; what other features share with it falls back to doing nothing.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch

from nbtime.capture.torch_private.features import Feature, Name, compiler_is_loaded, load
from nbtime.capture.torch_private.features import require as require

_F = TypeVar("_F", bound=Callable[..., Any])
#: The features that follow a statement from module to module.
_TRACERS = (Feature.TREES, Feature.OPERATORS, Feature.ALLOCATIONS)
_ALL_MEASURING = (Feature.TIMING, *_TRACERS, Feature.DECORATE)
#: The features that look at storages, and those that watch operators with a dispatch mode.
_STORAGES = (Feature.ALLOCATIONS, Feature.REPEATS)
_MODES = (Feature.ALLOCATIONS, Feature.LARGE_TENSORS)
#: The features that record operators.
_PROFILERS = (Feature.OPERATORS, Feature.ALLOCATIONS)
#: Only a tree has a form with no backward pass in it.
_BACKWARD_TRACERS = (Feature.BACKWARD, Feature.DECORATE, Feature.OPERATORS, Feature.ALLOCATIONS)
#: A decorated model may be compiled at any later time.
_NEAR_COMPILED_CODE = (Feature.COMPILED, Feature.DECORATE)


# Modes

# These guards are written in C++, so that no interrupt can come between a block and its exit. That
# holds only where a `with` statement names them itself, and not for a context manager around them.
no_torch_functions: Callable[[], Any] = Name(
    "torch._C:DisableTorchFunction", Feature.REPEATS, *_BACKWARD_TRACERS
).get(contextlib.nullcontext)
_no_dispatch_modes = Name(
    "torch._C:_DisableTorchDispatch", Feature.REPEATS, *_BACKWARD_TRACERS
).get(contextlib.nullcontext)
_no_transforms = Name("torch._C:_DisableFuncTorch", Feature.REPEATS).get(contextlib.nullcontext)
inference_mode: Callable[[bool], Any] = Name("torch._C:_InferenceMode").get(torch.inference_mode)
innermost_function_mode: Callable[[], object] = Name(
    "torch.overrides:_get_current_function_mode", Feature.TUNING
).get()
tree_leaves: Callable[[object], list[object]] = Name(
    "torch.utils._pytree:tree_leaves", Feature.TUNING
).get()


def without_modes(function: _F) -> _F:
    """Make `function` run outside the user's modes and transforms, for nbtime's own tensors."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with no_torch_functions(), _no_dispatch_modes(), _no_transforms():
            return function(*args, **kwargs)

    return cast(_F, call)


# Modules


def _module_attribute(name: str, *features: Feature) -> Name:
    return Name(f"torch.nn:Module.{name}", *features, owner=torch.nn.Module)


#: `Module.__call__` calls this attribute instead of PLAIN_CALL when it is not None. Unlike a
#: hook, it leaves fused paths on.
CALL_SLOT = _module_attribute("_compiled_call_impl", *_ALL_MEASURING).attribute
PLAIN_CALL = _module_attribute("_call_impl", *_ALL_MEASURING).attribute
MODULE_CALL = Name("torch.nn:Module._wrapped_call_impl", Feature.TIMING, *_TRACERS).get()
#: Where a module keeps what is registered on it.
CHILDREN = _module_attribute("_modules", *_ALL_MEASURING).attribute
PARAMETERS = _module_attribute("_parameters", *_ALL_MEASURING).attribute
BUFFERS = _module_attribute("_buffers", *_ALL_MEASURING).attribute

#: When these, a module's own, and the global ones are all empty, PLAIN_CALL only calls `forward`.
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_own_hooks = [_module_attribute(name) for name in HOOKS]
_global_hooks = [
    Name("torch.nn.modules.module:_global_forward_hooks"),
    Name("torch.nn.modules.module:_global_forward_pre_hooks"),
    Name("torch.nn.modules.module:_global_backward_hooks"),
    Name("torch.nn.modules.module:_global_backward_pre_hooks"),
]
GLOBAL_HOOKS = tuple(name.get(None) for name in _global_hooks)
_HOOKS_ARE_KNOWN = not any(name.is_missing for name in _own_hooks + _global_hooks)


def may_skip_hooks(module: object) -> bool:
    """Whether calling `forward` is as good as PLAIN_CALL, while all the hooks are empty."""
    is_usual = getattr(type(module), PLAIN_CALL) is getattr(torch.nn.Module, PLAIN_CALL)
    return _HOOKS_ARE_KNOWN and is_usual


def has_forward_hooks(module: object) -> bool:
    return bool(vars(module).get(HOOKS[0]) or GLOBAL_HOOKS[0])


# TorchScript is public, but torch is removing it bit by bit.

_SCRIPT_MODULE = Name("torch.jit:ScriptModule").get(())
#: The class of the objects in which quantized modules keep their weights, and their usual name.
SCRIPT_OBJECT = Name("torch:ScriptObject").get(())
PACKED_WEIGHTS = "_packed_params"
#: The methods by which their modules give those weights as tensors.
UNPACKERS = ("_weight_bias", "_weight")
is_script_tracing: Callable[[], bool] = Name("torch.jit:is_tracing").get(lambda: False)


def is_scripted(module: torch.nn.Module) -> bool:
    return isinstance(module, _SCRIPT_MODULE)


def keep_slot_scriptable() -> None:
    """Drop CALL_SLOT's type annotation, on which torch.jit.script fails once the slot is filled."""
    torch.nn.Module.__annotations__.pop(CALL_SLOT, None)


_fx_patcher = Name("torch.fx._symbolic_trace:CURRENT_PATCHER", Feature.DECORATE)
_fx_module = _fx_patcher.owner()


def is_making_graph() -> bool:
    """Whether modules are being called only to be traced, by torch.jit, torch.fx or export."""
    is_symbolic = getattr(_fx_module, _fx_patcher.attribute, None) is not None
    return is_symbolic or is_script_tracing() or torch.compiler.is_compiling()


# Autograd and optimizers

_node_class = functools.partial(getattr, torch.autograd.function, "BackwardCFunction")
#: The attribute of `torch.autograd` through which both `backward` and `grad` start the engine.
RUN_BACKWARD = Name("torch.autograd:_engine_run_backward", Feature.REPEATS, *_TRACERS).attribute
#: The method that gives a node's sequence number.
NODE_NUMBER = Name(
    "torch.autograd.graph:Node._sequence_nr", *_BACKWARD_TRACERS, owner=_node_class
).attribute
#: The sequence number of a node that accumulates a leaf's gradient, or that raises an error.
LEAF_NUMBER = 2**64 - 1
_next_number = Name("torch._C:_autograd._get_sequence_nr", *_BACKWARD_TRACERS)
next_node_number: Callable[[], int] = _next_number.get(lambda: 0)
_pass_id = Name("torch._C:_current_graph_task_id", *_BACKWARD_TRACERS)
#: -1 outside a backward pass.
backward_pass_id: Callable[[], int] = _pass_id.get(lambda: -1)
after_backward_pass: Callable[[Callable[[], None]], None] = Name(
    "torch.autograd:Variable._execution_engine.queue_callback",
    Feature.DECORATE,
    Feature.DISTRIBUTED,
).get()
#: The node whose hooks or backward function are running, or None.
running_node: Callable[[], Any] = Name(
    "torch._C:_current_autograd_node", Feature.DECORATE, Feature.INSIDE_COMPILED
).get()
_has_forward_ad = Name("torch._C:_is_fwd_grad_enabled", Feature.DECORATE).get(lambda: True)


def is_in_function_forward() -> bool:
    """Whether the `forward` of an autograd function is running, as in a reentrant checkpoint."""
    return not (_has_forward_ad() or torch.is_inference_mode_enabled())


_TENSOR_HOOKS = Name("torch:Tensor._backward_hooks", *_BACKWARD_TRACERS).attribute
#: The method by which a node takes on a tensor's hooks. It costs a twentieth of `register_prehook`.
SHARE_HOOKS = Name(
    "torch.autograd.graph:Node._register_hook_dict", *_BACKWARD_TRACERS, owner=_node_class
).attribute


@without_modes
def hook_carrier(hook: Callable[[Any], None]) -> torch.Tensor:
    """An empty tensor for SHARE_HOOKS, which gives `hook` for good to any number of nodes."""
    carrier = torch.empty(0, device="cpu")
    setattr(carrier, _TENSOR_HOOKS, {0: hook})
    return carrier


@without_modes
def clear_hooks(carrier: torch.Tensor) -> None:
    getattr(carrier, _TENSOR_HOOKS).clear()


_before_step = Name("torch.optim.optimizer:_global_optimizer_pre_hooks", Feature.REPEATS, *_TRACERS)
_after_step = Name("torch.optim.optimizer:_global_optimizer_post_hooks", *_TRACERS)


def step_hooks() -> tuple[dict[int, Any], dict[int, Any]]:
    """The hooks that run before and after every optimizer's step."""
    return _before_step.get(), _after_step.get({})


# Data loaders

LOADER_ITERATOR = Name(
    "torch.utils.data.dataloader:_BaseDataLoaderIter", Feature.TREES, Feature.TUNING
).get(None)


# Tensors and storages

_VERSION = Name("torch:Tensor._version", Feature.REPEATS).attribute
_set_version = Name("torch._C:_autograd._unsafe_set_version_counter", Feature.REPEATS).get()
_VIEW_BASE = Name("torch:Tensor._base", Feature.DECORATE).attribute
_SPARSE_INDICES = Name("torch:Tensor._indices", *_STORAGES).attribute
_SPARSE_VALUES = Name("torch:Tensor._values", *_STORAGES).attribute
Name("torch:UntypedStorage._cdata", *_STORAGES)
_use_count = Name("torch._C:_storage_Use_Count", Feature.ALLOCATIONS).get()


def version(tensor: torch.Tensor) -> int | None:
    """How often the tensor was written in place; inference tensors do not count."""
    return None if tensor.is_inference() else getattr(tensor, _VERSION, None)


def set_version(tensor: torch.Tensor, number: int) -> None:
    """Restore an earlier version, so that graphs made before a write stay usable."""
    # Trying the other form first would not do: the error spells out the tensor, freed or not.
    if "arg0: torch.Tensor" not in (_set_version.__doc__ or ""):
        _set_version((tensor,), (number,))
    else:  # torch 2.6 takes one tensor
        _set_version(tensor, number)


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    return cast("torch.Tensor | None", getattr(tensor, _VIEW_BASE))


def sparse_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The indices and values of a COO tensor, coalesced or not."""
    return [getattr(tensor, _SPARSE_INDICES)(), getattr(tensor, _SPARSE_VALUES)()]


def dispatches_in_python(tensor: torch.Tensor) -> bool:
    """Whether the tensor's class handles operators itself, as a wrapper of other tensors does."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


SAVED_TENSOR = Name("torch._C:_autograd.SavedTensor").get(())
#: An autograd node's attributes that start so give what it saved, without running any hook.
SAVED_PREFIX = "_raw_saved_"
CAN_READ_SAVED = hasattr(SAVED_TENSOR, "data") and hasattr(SAVED_TENSOR, "unpack_hook")


def storage_id(storage: torch.UntypedStorage) -> int:
    return int(storage._cdata)


def storage_id_and_references(storage: torch.UntypedStorage) -> tuple[int, int]:
    """The id, and how many tensors share the storage (not counting its Python object)."""
    address = storage._cdata
    return address, _use_count(address) - 1


# Operators, dispatch modes and the profiler


def _an_overload() -> object:
    return torch.ops.aten.neg.default


_OVERLOAD = Name("torch._ops:OpOverload").get(None)
_DIRECT_CALL = Name("torch._ops:OpOverload._op", owner=_an_overload).attribute
_SCHEMA = Name(
    "torch._ops:OpOverload._schema", Feature.OPERATORS, *_MODES, owner=_an_overload
).attribute
_dispatcher_has = Name("torch._C:_dispatch_has_kernel", *_PROFILERS).get()


def is_composite(overload: Any) -> bool:
    """Whether an operator is written in terms of others."""
    # Tensor subclasses get operators such as aten::sym_size, which the dispatcher does not know.
    # Asking it for their kernels aborts the process.
    return bool(
        _dispatcher_has(overload.name())
        and overload.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)
    )


def direct_call(overload: Any) -> Callable[..., Any]:
    """The callable behind an operator overload, which saves one Python frame."""
    call = getattr(overload, _DIRECT_CALL, overload) if type(overload) is _OVERLOAD else overload
    return cast(Callable[..., Any], call)


def schema(overload: Any) -> Any:
    return getattr(overload, _SCHEMA)


if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode as _Mode
else:
    _Mode = Name("torch.utils._python_dispatch:TorchDispatchMode", *_MODES).get(object)
_push_mode = Name("torch._C:_push_on_torch_dispatch_stack", *_MODES).get()
_pop_mode = Name("torch._C:_pop_torch_dispatch_stack", *_MODES).get()
_count_modes = Name("torch._C:_len_torch_dispatch_stack", *_MODES).get()
_mode_at = Name("torch._C:_get_dispatch_stack_at", *_MODES).get()


class DispatchMode(_Mode):
    """A dispatch mode for eager code, without the cost of shielding each call from compilation."""

    supports_higher_order_operators = True

    @property
    def is_on(self) -> bool:
        """Whether it is on this thread's mode stack."""
        return any(_mode_at(depth) is self for depth in range(_count_modes()))

    def switch_on(self) -> None:
        """Push it in one step, unlike `__enter__`, which an interrupt can leave half done."""
        _push_mode(self)

    def switch_on_beneath(self) -> None:
        """Insert it under the active modes, each of which expects to be on top when it exits."""
        if not self.is_on:
            above = [_pop_mode(None) for _ in range(_count_modes())]
            for mode in (self, *reversed(above)):
                _push_mode(mode)

    def switch_off(self) -> None:
        """Remove it from the stack, even from under modes that were pushed later."""
        above = []
        while self.is_on:
            above.append(_pop_mode(None))
        for mode in reversed(above[:-1]):
            _push_mode(mode)

    @contextlib.contextmanager
    def on_this_thread(self) -> Iterator[None]:
        try:
            self.switch_on_beneath()
            yield
        finally:
            self.switch_off()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


profiler_is_running: Callable[[], bool] = Name(
    "torch._C:_autograd._profiler_enabled", *_PROFILERS
).get()
profiler_marker: Callable[[str], Any] = Name(
    "torch._C:_profiler._RecordFunctionFast", Feature.OPERATORS
).get()
_profiler_flag = Name("torch.autograd.profiler:_is_profiler_enabled", Feature.OPERATORS)


def profiler_flag_place() -> tuple[dict[str, Any], str]:
    """Where Python code looks to see whether a profiler is running."""
    return vars(_profiler_flag.owner()), _profiler_flag.attribute


_step_counts = Name("torch.autograd.profiler:KinetoStepTracker._step_dict")


def has_torch_profiler() -> bool:
    """Whether a `torch.profiler.profile` may be under way. Each counts its steps here."""
    return "ProfilerStep" in _step_counts.get(["ProfilerStep"])


record_spans: Callable[[bool], None] = Name(
    "torch._C:_autograd._enable_record_function", Feature.OPERATORS
).get()
_block_opener = Name("torch:ops.profiler._record_function_enter_new", Feature.OPERATORS)


def block_opener_place() -> tuple[Any, str]:
    """Where `record_function` finds the operator that opens its span."""
    return _block_opener.owner(), _block_opener.attribute


# Devices

#: A number for the current stream of a CUDA device, by the device's index.
cuda_stream_number: Callable[[int], int] = Name("torch._C:_cuda_getCurrentRawStream").get(
    lambda index: torch.accelerator.current_stream(index).stream_id
)
has_cuda_context: Callable[[int], bool] = Name("torch._C:_cuda_hasPrimaryContext").get(
    lambda index: True
)


# Distributed jobs

_groups = Name("torch.distributed.distributed_c10d:_world.pg_map", Feature.DISTRIBUTED)
_COLLECTIVES = Name(
    "torch.distributed:ProcessGroup._get_sequence_number_for_group", Feature.DISTRIBUTED
).attribute


def collectives_so_far() -> dict[Any, int]:
    """For each process group of this rank, a number that every collective raises."""
    counts: dict[Any, int] = {}
    for group in list(_groups.get()):
        for backend in _backends_of(group):
            with contextlib.suppress(RuntimeError):  # Some backends keep no such number.
                counts[group] = getattr(backend, _COLLECTIVES)() + counts.get(group, 0)
    return counts


_DEVICE_TYPES = Name("torch.distributed:ProcessGroup._device_types").attribute
_GET_BACKEND = Name("torch.distributed:ProcessGroup._get_backend").attribute


def _backends_of(group: Any) -> list[Any]:
    """What to ask for a group's count. With "cpu:gloo,cuda:nccl", it counts only one backend's."""
    devices = getattr(group, _DEVICE_TYPES, ()) if hasattr(group, _GET_BACKEND) else ()
    found = {type(one := getattr(group, _GET_BACKEND)(device)): one for device in devices}
    can_count = all(hasattr(backend, _COLLECTIVES) for backend in found.values())
    return list(found.values()) if len(found) > 1 and can_count else [group]


# The compiler


def _a_wrapped_function() -> object:
    return torch.compiler.disable(lambda: None) if compiler_is_loaded() else None


#: This tells which code is compiled, so it is needed before any is known to be.
_ORIGINAL = Name(
    "torch:compile(f)._torchdynamo_orig_callable",
    Feature.REPEATS,
    *_TRACERS,
    *_NEAR_COMPILED_CODE,
    owner=_a_wrapped_function,
).attribute
_DISABLED = Name(
    "torch:compiler.disable(f)._torchdynamo_disable",
    *_TRACERS,
    Feature.DECORATE,
    owner=_a_wrapped_function,
).attribute
_entry = Name("torch._dynamo.eval_frame:_maybe_set_eval_frame", Feature.COMPILED)
#: Compiled code calls this function on entering and, from the same frame, on leaving.
COMPILER_ENTRY = _entry.attribute
#: From torch 2.7 on it calls this one, beside COMPILER_ENTRY, before all else.
COMPILER_PAUSE = "set_eval_frame"
#: The wrapper of compiled code has this in its closure, and that of `compiler.disable` has not.
COMPILER_VARIABLE = "callback"
_eval_frame = functools.partial(load, "torch._dynamo.eval_frame")
_stance = Name("torch._dynamo.eval_frame:_stance", Feature.ALLOCATIONS, owner=_eval_frame)
#: Each call of compiled code passes its compiler through this function; disabled code passes None.
STANCE_FILTER = Name(
    "torch._dynamo.eval_frame:_callback_from_stance", Feature.ALLOCATIONS, owner=_eval_frame
).attribute
_compiled_module = Name("torch._dynamo.eval_frame:OptimizedModule", *_NEAR_COMPILED_CODE)
_counters = Name("torch._dynamo.utils:counters", *_NEAR_COMPILED_CODE)
_on_start = Name("torch._dynamo.callback:callback_handler.start_callbacks", Feature.COMPILED)
_on_end = Name("torch._dynamo.callback:callback_handler.end_callbacks", Feature.COMPILED)
_compilation = Name("torch._guards:TracingContext.try_get", Feature.COMPILED).get(lambda: None)


def compiled_original(function: object) -> object | None:
    """What `torch.compile` was given, if it returned this function."""
    if getattr(function, _DISABLED, False):
        return None
    return getattr(function, _ORIGINAL, None)


def compiler_entry_module() -> Any:
    """The module that holds COMPILER_ENTRY; None until something loads the compiler."""
    return _entry.owner()


def stance_place() -> tuple[dict[str, Any], str]:
    """Where `torch.compiler.set_stance` keeps its setting. This loads the compiler."""
    return vars(_stance.owner()), _stance.attribute


def compiled_module_class() -> type | None:
    """The class of `torch.compile(module)`; None until something loads the compiler."""
    return cast("type | None", _compiled_module.get(None))


def wrapped_module(module: torch.nn.Module) -> torch.nn.Module | None:
    """The module that `torch.compile(module)` wraps."""
    wrapper = compiled_module_class()
    is_wrapper = wrapper is not None and isinstance(module, wrapper)
    return next(module.children(), None) if is_wrapper else None


def is_inside_compiler() -> bool:
    """Whether the compiler is at work; it runs backward passes of its own, on fake tensors."""
    return _compilation() is not None


def compile_callbacks() -> tuple[list[Any], list[Any]] | None:
    """The lists of functions called when a compilation starts and ends."""
    on_start, on_end = _on_start.get(None), _on_end.get(None)
    return None if on_start is None or on_end is None else (on_start, on_end)


def compiler_counts() -> tuple[int, int]:
    """How many graphs were compiled so far, and how often the compiler gave up recompiling."""
    counts = _counters.get({})
    refusals = counts.get("unimplemented", {}).items()
    limits = (n for why, n in refusals if "limit" in why and ("compile" in why or "cache" in why))
    return counts.get("stats", {}).get("unique_graphs", 0), sum(limits)


# Keeping the compiler off nbtime's own frames


def _frame_name(name: str, *features: Feature) -> Name:
    return Name(f"torch._C:_dynamo.eval_frame.{name}", *features)


def _code_skipper() -> Callable[[Any], object]:
    if skip := _frame_name("skip_code").get(None):  # torch 2.6
        return cast(Callable[[Any], object], skip)
    actions = ("_FrameAction.SKIP", "_FrameAction.DEFAULT")
    names = ("set_code_exec_strategy", "_FrameExecStrategy", *actions)
    parts = [_frame_name(name, *_NEAR_COMPILED_CODE).get(None) for name in names]
    if any(part is None for part in parts):
        return lambda code: None
    set_strategy, strategy, this_frame, its_calls = parts
    return lambda code: set_strategy(code, strategy(this_frame, its_calls))


_keep_compiler_off = _code_skipper()
_never_compiled: dict[int, object] = {}
_swap = _frame_name("set_eval_frame", *_NEAR_COMPILED_CODE)
#: Swaps the function that compiles Python frames and returns the old one, None outside compiled
#: code. Its getter drops a reference to None on torch 2.6, which crashes Python in time.
swap_frame_compiler: Callable[[Any], Any] = _swap.get(lambda compiler: None)


def never_compiled(function: _F) -> _F:
    """Keep the compiler off this function's own frame when compiled code calls it."""
    code = function.__code__
    if id(code) not in _never_compiled:
        _keep_compiler_off(code)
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
