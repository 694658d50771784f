"""Records of what belongs to the whole process: torch's settings and global hooks."""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.utils.deterministic

from nbtime.capture.core import devices
from nbtime.capture.state.records import python_objects
from nbtime.capture.state.records.python_objects import Record, State
from nbtime.capture.torch_private import private_state
from nbtime.errors import without_warnings

#: Settings with a function to read them and one to write them, under `torch`.
_FUNCTIONS = """
get_num_threads set_num_threads
get_default_dtype set_default_dtype
is_grad_enabled set_grad_enabled
get_float32_matmul_precision set_float32_matmul_precision
is_warn_always_enabled set_warn_always
is_autocast_cache_enabled set_autocast_cache_enabled
autograd.is_multithreading_enabled autograd.set_multithreading_enabled
multiprocessing.get_sharing_strategy multiprocessing.set_sharing_strategy
__future__.get_swap_module_params_on_conversion __future__.set_swap_module_params_on_conversion
__future__.get_overwrite_module_params_on_conversion
    __future__.set_overwrite_module_params_on_conversion
jit.onednn_fusion_enabled jit.enable_onednn_fusion
backends.mha.get_fastpath_enabled backends.mha.set_fastpath_enabled
backends.cuda.flash_sdp_enabled backends.cuda.enable_flash_sdp
backends.cuda.mem_efficient_sdp_enabled backends.cuda.enable_mem_efficient_sdp
backends.cuda.math_sdp_enabled backends.cuda.enable_math_sdp
backends.cuda.cudnn_sdp_enabled backends.cuda.enable_cudnn_sdp
backends.cuda.fp16_bf16_reduction_math_sdp_allowed backends.cuda.allow_fp16_bf16_reduction_math_sdp
backends.cuda.preferred_linalg_library backends.cuda.preferred_linalg_library
backends.cuda.preferred_blas_library backends.cuda.preferred_blas_library
""".split()
#: Objects whose every property that can be assigned is a setting.
_FLAG_HOLDERS = """
backends.cudnn backends.mkldnn backends.miopen backends.opt_einsum backends.quantized
utils.deterministic
""".split()
#: More attributes. The older switches for TF32 also set `fp32_precision`, so that comes last,
#: from the general to the particular.
_ATTRIBUTES = """
backends.cuda.matmul.allow_tf32 backends.cuda.matmul.allow_fp16_accumulation
backends.cuda.matmul.allow_fp16_reduced_precision_reduction
backends.cuda.matmul.allow_bf16_reduced_precision_reduction
backends.fp32_precision backends.cudnn.fp32_precision backends.mkldnn.fp32_precision
backends.cuda.matmul.fp32_precision backends.cudnn.conv.fp32_precision
backends.cudnn.rnn.fp32_precision backends.mkldnn.matmul.fp32_precision
backends.mkldnn.conv.fp32_precision backends.mkldnn.rnn.fp32_precision
""".split()
_UNKNOWN = object()


class _Setting(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], object]

    def value(self) -> Any:
        try:
            return self.read()
        except (RuntimeError, AttributeError):  # Not in this torch, or TF32 was set in both ways.
            return _UNKNOWN


def _find(path: str) -> Any:
    found: Any = torch
    for name in path.split("."):
        found = getattr(found, name, None)
    return found


def _attribute(owner: object, name: str) -> _Setting:
    return _Setting(lambda: getattr(owner, name), lambda value: setattr(owner, name, value))


def _set_sparse_checks(is_on: bool) -> None:
    checks = torch.sparse.check_sparse_tensor_invariants
    (checks.enable if is_on else checks.disable)()


def _irregular_settings() -> Iterator[_Setting]:
    yield _Setting(
        lambda: (
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        ),
        lambda pair: torch.use_deterministic_algorithms(pair[0], warn_only=pair[1]),
    )
    yield _Setting(
        lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
        lambda pair: torch.set_anomaly_enabled(*pair),
    )
    # torch cannot say whether it flushes denormal numbers, but the processor shows it.
    yield _Setting(lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal)
    yield _Setting(private_state.chosen_default_device, private_state.choose_default_device)
    yield _Setting(private_state.distribution_checks, private_state.set_distribution_checks)
    yield _Setting(private_state.is_nnpack_enabled, torch.backends.nnpack.set_flags)
    yield _Setting(torch.sparse.check_sparse_tensor_invariants.is_enabled, _set_sparse_checks)
    for kind in ("cpu", "cuda", "xpu", "mps"):
        for read, write in (
            (torch.is_autocast_enabled, torch.set_autocast_enabled),
            (torch.get_autocast_dtype, torch.set_autocast_dtype),
        ):
            yield _Setting(functools.partial(read, kind), functools.partial(write, kind))


@functools.cache
def _settings() -> list[_Setting]:
    pairs = zip(map(_find, _FUNCTIONS[::2]), map(_find, _FUNCTIONS[1::2]), strict=True)
    found = [_Setting(read, write) for read, write in pairs if read and write]
    for holder in filter(None, map(_find, _FLAG_HOLDERS)):
        names = [name for name, flag in vars(type(holder)).items() if hasattr(flag, "__set__")]
        found += [_attribute(holder, name) for name in names if not name.startswith("_")]
    for path in _ATTRIBUTES:
        owner, _, name = path.rpartition(".")
        found.append(_attribute(_find(owner), name))
    return [*found, *_irregular_settings()]


def _device_settings() -> list[_Setting]:
    """The settings of the backends that have started. Reading another's would start it."""
    found = []
    for backend in devices.started_backends():
        found.append(_Setting(backend.current_device, backend.set_device))
        found.append(_Setting(backend.current_stream, backend.set_stream))
        if hasattr(backend, "get_sync_debug_mode"):
            found.append(_Setting(backend.get_sync_debug_mode, backend.set_sync_debug_mode))
    return found


class Settings(Record):
    @without_warnings  # Some say that they are deprecated.
    def read(self) -> State:
        return tuple(setting.value() for setting in self.value)

    def has_changed(self) -> bool:
        return self.read() != self.saved

    @without_warnings  # Some say that they are experimental.
    def write(self, state: State) -> None:
        for setting, value in zip(self.value, state, strict=True):
            if value is not _UNKNOWN and setting.value() != value:
                setting.write(value)


class CompilerSettings(Record):
    """The compiler's settings that differ from their defaults; none until it is loaded."""

    def read(self) -> State:
        return private_state.config_overrides(), private_state.chosen_stance()

    def has_changed(self) -> bool:
        return self.read() != self.saved

    def write(self, state: State) -> None:
        private_state.set_config_overrides(state[0])
        private_state.choose_stance(state[1])


def of_process() -> list[Record]:
    found = [
        Settings([*_settings(), *_device_settings()]),
        CompilerSettings(None),
        python_objects.Attributes(private_state.print_options()),
    ]
    for namespace in private_state.global_hook_namespaces():
        hooks = {name: value for name, value in namespace.items() if name.startswith("_global_")}
        found.append(python_objects.Variables(namespace, hooks.keys()))
        found += filter(None, map(python_objects.of_container, hooks.values()))
    return found
