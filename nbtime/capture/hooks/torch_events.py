"""Hooks on module calls, backward passes, optimizer steps and compilations.

Each lasts until its `Undo` unwinds, and none makes compiled code recompile for good.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from nbtime.capture.core.session import Undo
from nbtime.capture.hooks.patches import Call, PatchSet, is_eager
from nbtime.capture.torch_private import private, private_state

StepListener = Callable[[torch.optim.Optimizer], None]
#: Makes a module's call, given the module, its args and its kwargs. Unpacking those is slower.
ModuleRun = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
_before_step: list[StepListener] = []
_after_step: list[StepListener] = []
_closure_wraps: list[Callable[[Call], Call]] = []
_HOOK_KEY = -1


@private.never_compiled
def call_of(module: torch.nn.Module) -> Any:
    """What `Module.__call__` goes on to when it is not patched."""
    return getattr(module, private.CALL_SLOT) or getattr(module, private.PLAIN_CALL)


@private.never_compiled
def _watched_call(self: torch.nn.Module, *args: Any, _nbtime: Any, **kwargs: Any) -> Any:
    """This code runs with the globals of torch's own file, so `_nbtime` holds all that it needs."""
    is_compiling, known, find, plain = _nbtime
    if not is_compiling() and (run := known.get(id(self)) or find(self)):
        return run(self, args, kwargs)
    return plain(self)(*args, **kwargs)


def module_calls(
    undo: Undo,
    on_unknown: Callable[[torch.nn.Module], ModuleRun | None],
    known: dict[int, ModuleRun],
) -> None:
    """Replace each eager module call by `known[id(module)]`, or else by `on_unknown(module)`.

    `on_unknown` returns None to leave the call alone. This swaps the code of `Module.__call__`,
    which reaches modules made during the run and leaves nothing on any of them. Forward hooks would
    switch fused paths off, and Python 3.13 slows a class that is changed a thousand times.
    """

    @private.never_compiled
    def find(module: torch.nn.Module) -> ModuleRun | None:
        return on_unknown(module) if is_eager() else None

    patches = PatchSet(eager_only=True)
    needed = is_dynamo_compiling, known, find, call_of
    patches.add_code(private.MODULE_CALL, _watched_call.__code__, _nbtime=needed)
    patches.apply(undo)


def compiled_writes(undo: Undo, before: Callable[[Sequence[torch.Tensor]], None]) -> None:
    """Call `before` with the inputs that compiled code is about to write."""
    name = private_state.COUNT_WRITES
    count_writes = name.get()

    @private.outside_compiler
    def announce(tensors: Iterable[torch.Tensor]) -> None:
        before(written := tuple(tensors))
        count_writes(written)

    PatchSet().add_attribute(name.owner(), name.attribute, announce).apply(undo)


def compilations(undo: Undo, started: Callable[[], None], ended: Callable[[], None]) -> None:
    if lists := private.compile_callbacks():
        undo.add_to(lists[0], lambda *_: started())
        undo.add_to(lists[1], lambda *_: ended())


class BackwardPass(functools.partial[Any]):
    """A call of autograd's engine, with the outputs, gradients, two flags and inputs."""

    @property
    def is_plain_backward(self) -> bool:
        """Whether it is a plain `backward()`, which runs every node and retains none."""
        return self.args[2:] == (False, False, ()) and bool(self.keywords.get("accumulate_grad"))


def backward_passes(undo: Undo, around: Callable[[list[Any], BackwardPass], Any]) -> None:
    """Run each `backward()` and `autograd.grad()` through `around(root_nodes, run)`."""
    engine = getattr(torch.autograd, private.RUN_BACKWARD)

    @private.outside_compiler
    def run_backward(outputs: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        if private.is_inside_compiler():
            return engine(outputs, *args, **kwargs)
        # An output is a tensor or a gradient edge.
        roots = [out.grad_fn if isinstance(out, torch.Tensor) else out.node for out in outputs]
        run = BackwardPass(engine, outputs, *args, **kwargs)
        return around([root for root in roots if root], run)

    PatchSet().add_attribute(torch.autograd, private.RUN_BACKWARD, run_backward).apply(undo)


@private.outside_compiler
def _notify(listeners: list[StepListener], optimizer: torch.optim.Optimizer) -> None:
    for listener in listeners:
        listener(optimizer)


@private.never_compiled
def _step_starts(
    optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    if is_dynamo_compiling():
        return None
    _notify(_before_step, optimizer)
    if not is_eager():  # A new closure would make a compiled step compile again.
        return None
    for wrap in _closure_wraps:
        if callable(kwargs.get("closure")):
            kwargs = {**kwargs, "closure": wrap(kwargs["closure"])}
        elif len(args) > 1 and callable(args[1]):
            args = (args[0], wrap(args[1]), *args[2:])
    return args, kwargs


@private.never_compiled
def _step_ends(optimizer: torch.optim.Optimizer, args: object, kwargs: object) -> None:
    if not is_dynamo_compiling():
        _notify(_after_step, optimizer)


def optimizer_steps(undo: Undo, before: StepListener, after: StepListener | None = None) -> None:
    # `register_optimizer_step_pre_hook` does not serve. The hooks must be removed and added around
    # each compiled call, or a compiled step would recompile. Each registration would then advance
    # `RemovableHandle.next_id`, and an interrupt before its handle was stored would leak the hook.
    pre_hooks, post_hooks = private.step_hooks()
    if _HOOK_KEY not in pre_hooks:
        patches = PatchSet(eager_only=True).add_item(pre_hooks, _HOOK_KEY, _step_starts)
        patches.add_item(post_hooks, _HOOK_KEY, _step_ends).apply(undo)
    undo.add_to(_before_step, before)
    if after:
        undo.add_to(_after_step, after)


def closures(undo: Undo, wrap: Callable[[Call], Call]) -> None:
    """Replace each optimizer closure by `wrap(closure)`. Needs `optimizer_steps` to be on."""
    undo.add_to(_closure_wraps, wrap)
