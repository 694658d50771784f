"""The private torch names that reading the profiler's events needs. See private.py.

`profilers/kineto/events.py` reads the events' attributes directly, as there are many events. A test
checks that it reads exactly those that are declared here.
"""

import gc
from typing import Any

import torch

from nbtime.capture.torch_private.features import Feature, Name


def _profile_attribute(attribute: str) -> str:
    path = f"torch.autograd.profiler:profile.{attribute}"
    return Name(path, Feature.OPERATORS, owner=torch.autograd.profiler.profile).attribute


def _declare(cls: str, *attributes: str) -> list[Name]:
    return [Name(f"torch._C:{cls}.{attribute}", Feature.OPERATORS) for attribute in attributes]


_ENTERED, _RESULTS = _profile_attribute("entered"), _profile_attribute("kineto_results")
_tree, _list = _declare("_autograd._ProfilerResult", "experimental_event_tree", "events")
EVENT_ATTRIBUTES = [
    # The event tree, an operator's inputs in it, and the tensors among those.
    *_declare("_profiler._ProfilerEvent", "name", "children", "correlation_id", "extra_fields"),
    *_declare("_profiler._ProfilerEvent", "start_time_ns", "duration_time_ns", "start_tid"),
    *_declare("_profiler._ExtraFields_TorchOp", "inputs"),
    *_declare("_profiler._TensorMetadata", "sizes", "strides", "dtype", "layout"),
    *_declare("_profiler._TensorMetadata", "device", "impl_ptr"),
    # The flat list, which also has the driver's calls and the kernels.
    *_declare("_autograd._KinetoEvent", "name", "start_ns", "duration_ns", "concrete_inputs"),
    *_declare("_autograd._KinetoEvent", "correlation_id", "linked_correlation_id"),
    *_declare("_autograd._KinetoEvent", "device_type", "device_index", "device_resource_id"),
    *_declare("_autograd._KinetoEvent", "is_user_annotation"),
]


def recorded_events(profile: object) -> tuple[list[Any], list[Any]] | None:
    """The event tree and the flat list of a stopped profile; None if it has no results."""
    if (results := getattr(profile, _RESULTS)) is None:
        return None
    return getattr(results, _tree.attribute)(), getattr(results, _list.attribute)()


def has_unfinished_profile() -> bool:
    """Whether any profile was entered and has no results yet, as one that is warming up."""
    cls = torch.autograd.profiler.profile
    states = (vars(value) for value in gc.get_referrers(cls) if type(value) is cls)
    return any(state.get(_ENTERED) and state.get(_RESULTS, ()) is None for state in states)
