"""Being told, for a while, of module calls, backward passes, optimizer steps and compilations.

Each watch lasts until its `Undo` unwinds, and none makes compiled code recompile for good.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from nbtime.capture import private
from nbtime.capture.session import Undo

Call = Callable[..., Any]
StepListener = Callable[[torch.optim.Optimizer], None]
_before_step: list[StepListener] = []
_after_step: list[StepListener] = []
#: Compiled optimizers depend on the keys of the hooks, so ours never changes.
_HOOK_KEY = -1


def module_calls(
    undo: Undo, meet: Callable[[torch.nn.Module], Call | None], known: dict[int, Call]
) -> None:
    """Route eager module calls through `known[id(module)]`, or else through `meet(module)`.

    `meet` returns None to leave the call alone. The watch is a property in the class's call slot,
    so it reaches modules made during the run and leaves nothing on any of them.
    """
    slot = private.CALL_SLOT

    @private.never_compiled
    def read(module: torch.nn.Module) -> Call | None:
        if is_dynamo_compiling():
            return None
        call = known.get(id(module))
        if call is None and sys._getframe(1).f_code is private.MODULE_CALL_CODE:
            compiler = private.swap_frame_compiler(None)
            if compiler is None:
                call = meet(module)
            else:
                private.swap_frame_compiler(compiler)
        return call or module.__dict__.get(slot)

    def write(module: torch.nn.Module, call: Call) -> None:
        module.__dict__[slot] = call

    watching = property(read, write)
    undo.set_attribute(torch.nn.Module, slot, watching)
    # The compiler must see the class as it will be afterwards, or it would compile again then.
    compilations(
        undo,
        lambda: setattr(torch.nn.Module, slot, None),
        lambda: setattr(torch.nn.Module, slot, watching),
    )


def compilations(undo: Undo, started: Callable[[], None], ended: Callable[[], None]) -> None:
    if lists := private.compile_callbacks():
        undo.add_to(lists[0], lambda *_: started())
        undo.add_to(lists[1], lambda *_: ended())


def backward_passes(undo: Undo, around: Callable[[list[Any], Callable[[], Any]], Any]) -> None:
    """Have `around(root_nodes, run)` stand in for each `backward()` and `autograd.grad()`."""
    engine = getattr(torch.autograd, private.RUN_BACKWARD)

    @private.outside_compiler
    def run_backward(outputs: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        # An output is a tensor or a gradient edge.
        roots = [out.grad_fn if isinstance(out, torch.Tensor) else out.node for out in outputs]
        return around([root for root in roots if root], lambda: engine(outputs, *args, **kwargs))

    undo.set_attribute(torch.autograd, private.RUN_BACKWARD, run_backward)


@private.outside_compiler
def _tell(listeners: list[StepListener], optimizer: torch.optim.Optimizer) -> None:
    for listener in listeners:
        listener(optimizer)


@private.never_compiled
def _step_starts(optimizer: torch.optim.Optimizer, args: object, kwargs: object) -> None:
    if not is_dynamo_compiling():
        _tell(_before_step, optimizer)


@private.never_compiled
def _step_ends(optimizer: torch.optim.Optimizer, args: object, kwargs: object) -> None:
    if not is_dynamo_compiling():
        _tell(_after_step, optimizer)


def optimizer_steps(undo: Undo, before: StepListener, after: StepListener | None = None) -> None:
    for hooks, hook in zip(private.step_hooks(), (_step_starts, _step_ends), strict=True):
        undo.set_item(hooks, _HOOK_KEY, hook)
    undo.add_to(_before_step, before)
    if after:
        undo.add_to(_after_step, after)
