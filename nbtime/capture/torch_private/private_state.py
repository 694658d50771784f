"""The private torch names needed to snapshot and restore state. See private.py."""

import contextvars
import functools
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch

from nbtime.capture.torch_private.features import Feature, Name

# Tensors

#: Whether a tensor exists only inside a function transform such as `vmap`.
is_inside_a_transform: Callable[[torch.Tensor], bool] = Name(
    "torch._C:_functorch.is_functorch_wrapped_tensor", Feature.REPEATS
).get(lambda tensor: False)
#: Exchanges all that two tensors are in C++, and leaves the Python objects.
swap_contents: Callable[[torch.Tensor, torch.Tensor], None] = Name(
    "torch._C:_swap_tensor_impl", Feature.REPEATS
).get()
_HOOKS = [
    Name("torch:Tensor._backward_hooks", Feature.REPEATS).attribute,
    Name("torch:Tensor._post_accumulate_grad_hooks", Feature.REPEATS).attribute,
]
#: The compiler leaves these on the inputs that it saves for backward, and on functions it skips.
COMPILERS_MARKS = (
    "_dynamo_propagated_dynamic_indices",
    "_dynamo_weak_dynamic_indices",
    "__dynamo_disable",
)
#: Compiled code calls this function with the inputs that it is about to write.
COUNT_WRITES = Name("torch._C:_increment_version", Feature.LARGE_TENSORS)
#: The method that counts a tensor's references in C++. Without it nothing is freed early.
USE_COUNT = Name("torch:Tensor._use_count")
STORAGE_USE_COUNT = Name("torch._C:_storage_Use_Count")
#: The methods of torch's C++ classes that write to a path, which is their first argument.
FILE_WRITERS = (
    Name("torch._C:PyTorchFileWriter.__init__", Feature.REPEATS),
    Name("torch._C:ScriptModule.save"),
    Name("torch._C:ScriptFunction.save"),
)


def tensor_hooks(tensor: torch.Tensor) -> tuple[Any, Any]:
    """A tensor's backward hooks and post-accumulate-grad hooks. Each is a dict or None."""
    return getattr(tensor, _HOOKS[0], None), getattr(tensor, _HOOKS[1], None)


_script_attributes = Name("torch._C:_jit_debug_module_iterators").get(None)


def plain_attributes_of(module: torch.nn.Module) -> list[str]:
    """The names of the attributes that can be restored on a module whose state is in C++."""
    handle = vars(module).get("_c")
    if handle is None or _script_attributes is None:
        return ["training"]
    pairs = _script_attributes(handle)["named_attributes"]
    return [name for name, value in pairs if isinstance(value, int | float | str)]


# Settings that have no public way to be read. One that torch no longer has needs no restoring.

is_nnpack_enabled: Callable[[], bool] = Name("torch._C:_get_nnpack_enabled").get(lambda: False)
_default_device = Name("torch:_GLOBAL_DEVICE_CONTEXT")
_print_options = Name("torch._tensor_str:PRINT_OPTS")
_config_class = Name("torch.utils._config_module:ConfigModule")
_not_overridden = Name("torch.utils._config_module:_UNSET_SENTINEL")


def chosen_default_device() -> torch.device | None:
    """What `torch.set_default_device` was given."""
    return getattr(getattr(_default_device.get(None), "device_context", None), "device", None)


_validation = Name("torch.distributions:Distribution._validate_args")
_compilers_patch = Name("torch._dynamo.eval_frame:TorchPatcher.patch.cache_info")


def choose_default_device(device: torch.device | None) -> None:
    torch.set_default_device(device)
    if device is None:  # On torch 2.6 what this leaves behind breaks `get_default_device`.
        getattr(_default_device.get(None), "__dict__", {}).pop("device_context", None)


def distribution_checks() -> tuple[bool, bool]:
    """Whether distributions check their arguments, and whether the compiler has patched torch."""
    calls = _compilers_patch.get(None)
    return bool(_validation.get(True)), bool(calls and calls().currsize)


def set_distribution_checks(state: tuple[bool, bool]) -> None:
    """Restore them, unless a first `torch.compile` has since turned them off and relies on it."""
    if state[1] == distribution_checks()[1]:
        torch.distributions.Distribution.set_default_validate_args(state[0])


def print_options() -> object:
    return _print_options.get(None)


def global_hook_namespaces() -> list[dict[str, Any]]:
    """The namespaces of the global module and optimizer hooks, whose names start `_global_`."""
    return [vars(sys.modules[m]) for m in ("torch.nn.modules.module", "torch.optim.optimizer")]


def _override_reader(entry: Any) -> Callable[[], Any]:
    if isinstance(entry.user_override, contextvars.ContextVar):
        return entry.user_override.get
    return functools.partial(getattr, entry, "user_override")


@functools.lru_cache(maxsize=1)
def _config_entries(loaded_modules: int) -> list[tuple[Callable[[], Any], Any, tuple[Any, str]]]:
    """Each config entry's reader, default and location. The argument is only a cache key."""
    kind = () if _not_overridden.is_missing else _config_class.get(())
    modules = (module for module in list(sys.modules.values()) if issubclass(type(module), kind))
    entries = ((m, name, entry) for m in modules for name, entry in vars(m)["_config"].items())
    return [(_override_reader(entry), entry.default, (m, name)) for m, name, entry in entries]


def config_overrides() -> dict[tuple[Any, str], Any]:
    """What has been assigned in `torch._dynamo.config` and its like."""
    unset = _not_overridden.get()
    return {
        place: value
        for read, default, place in _config_entries(len(sys.modules))
        # Reading a list or a dict stores a copy of its default.
        if (value := read()) is not unset and value != default
    }


def set_config_overrides(wanted: dict[tuple[Any, str], Any]) -> None:
    for module, name in {**config_overrides(), **wanted}:
        setattr(module, name, wanted.get((module, name), _not_overridden.get()))


_stance = Name("torch._dynamo.eval_frame:_stance")


def chosen_stance() -> Any:
    """What `torch.compiler.set_stance` was given; None for the default."""
    stance = _stance.get(None)
    return None if stance is None or stance == type(stance)() else stance


def choose_stance(stance: Any) -> None:
    if (present := _stance.get(None)) is not None:
        setattr(_stance.owner(), _stance.attribute, stance or type(present)())


_seen_code = Name("torch._dynamo.convert_frame:input_codes")
_reset_code = Name("torch._dynamo.eval_frame:reset_code")


def compiled_code() -> list[types.CodeType]:
    """The code objects that Dynamo has compiled, or tried to."""
    references = getattr(_seen_code.get(None), "seen", ())
    return list(filter(None, (reference() for reference in references)))


def forget_compiled_code(except_for: Iterable[types.CodeType]) -> None:
    """Drop what Dynamo has cached for all other code, unlike `torch.compiler.reset()`."""
    if (reset := _reset_code.get(None)) and (seen := _seen_code.get(None)):
        spared = list(except_for)
        for code in {id(one): one for one in compiled_code()}.values():
            if not any(code is other for other in spared):
                reset(code)
        seen.clear()
        for code in spared:
            seen.add(code)
