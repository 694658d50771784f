"""Being told, for a while, of module calls, backward passes, optimizer steps and compilations.

Each watch lasts until its `Undo` unwinds, and none makes compiled code recompile for good.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from nbtime.capture.core.session import Undo
from nbtime.capture.hooks import compiled_regions
from nbtime.capture.torch_private import private, private_state

Call = Callable[..., Any]
StepListener = Callable[[torch.optim.Optimizer], None]
_before_step: list[StepListener] = []
_after_step: list[StepListener] = []
_closure_wraps: list[Callable[[Call], Call]] = []
_HOOK_KEY = -1


@private.never_compiled
def _watched_call(self: torch.nn.Module, *args: Any, _nbtime_route: Any, **kwargs: Any) -> Any:
    return _nbtime_route(self)(*args, **kwargs)


def module_calls(
    undo: Undo, meet: Callable[[torch.nn.Module], Call | None], known: dict[int, Call]
) -> None:
    """Route eager module calls through `known[id(module)]`, or else through `meet(module)`.

    `meet` returns None to leave the call alone. The watch swaps the code of `Module.__call__`,
    which reaches modules made during the run and leaves nothing on any of them. Hooks would switch
    fused paths off, and Python 3.13 stops optimising a class that is changed a thousand times.
    """
    function, slot, plain = private.MODULE_CALL, private.CALL_SLOT, private.PLAIN_CALL

    @private.never_compiled
    def route(module: torch.nn.Module) -> Any:
        call = None
        if not is_dynamo_compiling() and (call := known.get(id(module))) is None:
            if (compiler := private.swap_frame_compiler(None)) is None:
                call = meet(module)
            else:
                private.swap_frame_compiler(compiler)
        return call or getattr(module, slot) or getattr(module, plain)

    unwatched = function.__code__
    undo.set_attribute(function, "__kwdefaults__", {"_nbtime_route": route})
    undo.set_attribute(function, "__code__", _watched_call.__code__)
    # Compiled code must find torch as it always is, or it would compile again.
    compiled_regions.watch(
        undo,
        entered=lambda: setattr(function, "__code__", unwatched),
        left=lambda: setattr(function, "__code__", _watched_call.__code__),
    )


def compiled_writes(undo: Undo, before: Callable[[Sequence[torch.Tensor]], None]) -> None:
    """Be told of the inputs that compiled code is about to write."""
    name = private_state.COUNT_WRITES
    count_writes = name.get()

    @private.outside_compiler
    def announce(tensors: Iterable[torch.Tensor]) -> None:
        before(written := tuple(tensors))
        count_writes(written)

    undo.set_attribute(name.owner(), name.attribute, announce)


def compilations(undo: Undo, started: Callable[[], None], ended: Callable[[], None]) -> None:
    if lists := private.compile_callbacks():
        undo.add_to(lists[0], lambda *_: started())
        undo.add_to(lists[1], lambda *_: ended())


def backward_passes(undo: Undo, around: Callable[[list[Any], Callable[[], Any]], Any]) -> None:
    """Have `around(root_nodes, run)` stand in for each `backward()` and `autograd.grad()`."""
    engine = getattr(torch.autograd, private.RUN_BACKWARD)

    @private.outside_compiler
    def run_backward(outputs: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        if private.is_inside_compiler():
            return engine(outputs, *args, **kwargs)
        # An output is a tensor or a gradient edge.
        roots = [out.grad_fn if isinstance(out, torch.Tensor) else out.node for out in outputs]
        return around([root for root in roots if root], lambda: engine(outputs, *args, **kwargs))

    undo.set_attribute(torch.autograd, private.RUN_BACKWARD, run_backward)


@private.outside_compiler
def _tell(listeners: list[StepListener], optimizer: torch.optim.Optimizer) -> None:
    for listener in listeners:
        listener(optimizer)


@private.never_compiled
def _step_starts(
    optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    if is_dynamo_compiling():
        return None
    _tell(_before_step, optimizer)
    compiler = private.swap_frame_compiler(None)
    if compiler is not None:  # A new closure would make a compiled step compile again.
        private.swap_frame_compiler(compiler)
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
        _tell(_after_step, optimizer)


def optimizer_steps(undo: Undo, before: StepListener, after: StepListener | None = None) -> None:
    pairs = list(zip(private.step_hooks(), (_step_starts, _step_ends), strict=True))

    def add_hooks() -> None:
        for hooks, hook in pairs:
            hooks[_HOOK_KEY] = hook

    def remove_hooks() -> None:
        for hooks, _ in pairs:
            hooks.pop(_HOOK_KEY, None)

    if _HOOK_KEY not in pairs[0][0]:
        undo.push_hook(remove_hooks)
    add_hooks()
    # A compiled step would compile again for other hooks.
    compiled_regions.watch(undo, entered=remove_hooks, left=add_hooks)
    undo.add_to(_before_step, before)
    if after:
        undo.add_to(_after_step, after)


def closures(undo: Undo, wrap: Callable[[Call], Call]) -> None:
    """Have `wrap(closure)` stand in for each closure, while `optimizer_steps` watches."""
    undo.add_to(_closure_wraps, wrap)
