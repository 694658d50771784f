"""What the code does, as far as it decides which changes apply."""

import collections
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import DataLoader

from nbtime.capture.core.objects import is_a
from nbtime.tuning.names import Names


@dataclass(eq=False)
class Entry:
    """A method of a named model that the code calls from outside any model."""

    module: torch.nn.Module
    name: str
    #: "forward", or Hugging Face's "generate".
    method: str
    is_in_inference_mode: bool = False
    returns_a_tensor: bool = False
    #: The classes of what it returns that hold tensors and are no containers, such as dataclasses.
    returned_objects: list[str] = field(default_factory=list)
    #: The names of the keywords in its first call.
    keywords: set[str] = field(default_factory=set)
    #: For "generate": whether it had the model use a key-value cache.
    uses_cache: bool = False


@dataclass
class Workload:
    names: Names
    device: torch.device
    entries: list[Entry] = field(default_factory=list)
    #: Every module that was called, by id.
    modules: dict[int, torch.nn.Module] = field(default_factory=dict)
    #: The ids of those that were called in training mode.
    in_training_mode: set[int] = field(default_factory=set)
    #: The ids of the `MultiheadAttention` modules that returned weights without being asked to.
    default_attention: set[int] = field(default_factory=set)
    optimizers: list[torch.optim.Optimizer] = field(default_factory=list)
    #: The loaders that the code starts to iterate over.
    loaders: list[DataLoader[Any]] = field(default_factory=list)
    #: The share of a call that goes to "optimizer" steps, and to waiting for "data".
    shares: dict[str, float] = field(default_factory=dict)
    has_backward: bool = False
    has_autocast: bool = False
    has_compiled_code: bool = False
    has_scaler: bool = False
    #: Whether there is any output by which to judge a loss of precision.
    has_outputs: bool = False
    #: Whether a model draws random numbers, as dropout does.
    draws: bool = False
    #: By what revealed it, the padded positions and all positions in the models' inputs.
    padding: dict[str, tuple[int, int]] = field(default_factory=dict)
    steps: int = 0
    #: How often each line of the user's read a number from an accelerator.
    reads: collections.Counter[str] = field(default_factory=collections.Counter)

    @property
    def models(self) -> dict[str, torch.nn.Module]:
        """The entries' modules by name, without those that are part of another."""
        found = {entry.name: entry.module for entry in self.entries}
        inner = {id(part) for model in found.values() for part in [*model.modules()][1:]}
        return {name: model for name, model in found.items() if id(model) not in inner}

    def called(self, kind: Any) -> list[Any]:
        """The models' modules of this class, if they may have run."""
        every = (module for model in self.models.values() for module in model.modules())
        # A compiled model does not show its calls.
        ran = (one for one in every if self.has_compiled_code or id(one) in self.modules)
        return [module for module in ran if is_a(module, kind)]

    def named(self, values: list[Any]) -> dict[str, Any]:
        return {name: value for value in values if (name := self.names.of(value))}

    @property
    def training_arguments(self) -> dict[str, Any]:
        """The settings from which a Hugging Face `Trainer` builds its optimizer and loaders."""
        return self.names.matching(
            lambda value: any(cls.__name__ == "TrainingArguments" for cls in type(value).__mro__)
        )
