"""torch.compile, of a model's repeated blocks or of all of it."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from nbtime.capture.torch_private import private
from nbtime.tuning import edits
from nbtime.tuning.changes.base import Change, require, require_models
from nbtime.tuning.edits import Edit
from nbtime.tuning.workload import Entry, Workload

#: With fewer like blocks than this, compiling them alone saves little time.
MIN_BLOCKS = 5


def _signature(module: nn.Module) -> tuple[Any, ...]:
    return type(module), *(weight.shape for weight in module.parameters())


def _stacks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost lists of like blocks, for which one graph may serve."""
    blocks = list(module.children())
    is_list = isinstance(module, nn.ModuleList | nn.Sequential) and len(blocks) >= MIN_BLOCKS
    if (
        is_list
        and len(set(map(_signature, blocks))) == 1
        and any(True for _ in blocks[0].children())
    ):
        yield module
    else:
        for block in blocks:
            yield from _stacks(block)


class Compile(Change):
    name, saving = "compile", 0.2

    def edits(self, workload: Workload) -> Iterator[Edit]:
        models, names = require_models(workload), workload.names
        require(not workload.has_compiled_code, "the code is already compiled")
        is_scripted = any(map(private.is_scripted, models.values()))
        require(not is_scripted, "the model is TorchScript")
        # `Module.compile()` does nothing to torch's own modules, such as `nn.Sequential`.
        call, comment = "torch.compile({1})", "Compile {}. The first calls are slow."
        comment += " Hooks that you add to its layers later may not run."
        if workload.draws:
            call = 'torch.compile({1}, options={{"fallback_random": True}})'
            comment += " The option keeps the random numbers as they are without compiling."
        stacks = workload.named([stack for model in models.values() for stack in _stacks(model)])
        inside = {id(module) for stack in stacks.values() for module in stack.modules()}
        after = None
        if 2 * len(inside & workload.modules.keys()) > len(workload.modules):
            loops = (
                edits.loop(names, "block", name, edits.wrapping(_compiling(call, stack.children())))
                for name, stack in stacks.items()
            )
            yield Edit(
                "torch.compile on the blocks",
                comment.format("the repeated blocks, which takes less time than the whole model"),
                "\n".join(loops),
                compiles=True,
            )
            after = ("kept", "failed")
        called = [entry.module for entry in workload.entries if entry.method == "forward"]
        # An adapter's `generate` calls the model inside it, and not its own `forward`.
        called += [
            _first_called(e.module, workload) for e in workload.entries if e.method != "forward"
        ]
        entries = [Entry(one, name, "forward") for name, one in workload.named(called).items()]
        code = edits.wrap_entries(names, entries, _compiling(call, called))
        yield Edit("torch.compile", comment.format("the model"), code, after, compiles=True)


def _compiling(call: str, modules: Iterable[nn.Module]) -> str:
    """Compile the class's own function where possible, so that the code can be run again.

    torch refuses to compile a wrapper around a function that it has compiled.
    """
    has_wrapper = any("forward" in vars(module) for module in modules)
    return call if has_wrapper else call.replace("{1}", "type({0}).forward")


def _first_called(model: nn.Module, workload: Workload) -> nn.Module:
    return next((one for one in model.modules() if id(one) in workload.modules), model)
