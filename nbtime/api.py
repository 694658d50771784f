"""The public functions. The magics do the same with a notebook cell in place of a function."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast, overload

import torch

from nbtime.analysis.compare import compare
from nbtime.capture.run import axes as axes_module
from nbtime.capture.run import inspection
from nbtime.capture.run.program import Amount, Functions
from nbtime.capture.run.runner import Runner
from nbtime.capture.runtime import objects
from nbtime.capture.tracing import decoration
from nbtime.errors import UsageError
from nbtime.options import Options, check_count, thread_counts
from nbtime.render.files import targets
from nbtime.results import latest
from nbtime.results.allocations import AllocationLog
from nbtime.results.base import PathLike, Result
from nbtime.results.comparison import Comparison
from nbtime.results.operators import OpTable
from nbtime.results.sweep import Sweep
from nbtime.results.timing import Timing
from nbtime.results.tree import ModuleTree
from nbtime.results.tree_sweep import TreeSweep

_Function = Callable[..., Any]
_Axes = Mapping[str, Iterable[Any]]
_Paths = PathLike | Iterable[PathLike] | None
_Model = TypeVar("_Model", bound=torch.nn.Module | type[torch.nn.Module])


def _callers_variables() -> dict[str, Any]:
    frame = sys._getframe(2)
    return {**frame.f_globals, **objects.local_variables(frame)}


def _run(
    program: Functions, axes: _Axes | None, options: Options, *, trees: bool, as_grid: bool
) -> Any:
    if axes is not None and not isinstance(axes, Mapping):
        raise UsageError("axes must be a dict of lists, such as {'n': [128, 256]}.")
    made = [axes_module.make(name, values) for name, values in (axes or {}).items()]
    runner = Runner(program, made, options, trees)
    try:
        runner.measure(runner.missing())
        runner.raise_if_hopeless()
    except BaseException:
        if any(not cell.error for cell in runner.result.cells):
            latest.remember(runner.result)
        raise
    return runner.result if as_grid or runner.axes else runner.only_result()


def _save(result: Result, paths: Iterable[PathLike]) -> None:
    try:
        for path in paths:
            result.save(path)
    except BaseException:
        latest.remember(result)
        raise


def timeit(fn: _Function, /, *args: Any, **kwargs: Any) -> float:
    """The median seconds per call of `fn(*args, **kwargs)`, waited for on its device."""
    call = functools.partial(fn, *args, **kwargs) if callable(fn) and (args or kwargs) else fn
    program = Functions(call, {})
    return cast(Timing, _run(program, None, Options(), trees=False, as_grid=False)).median


def measure(
    fn: _Function,
    *,
    number: int | None = None,
    repeat: int | None = None,
    each: _Function | None = None,
    budget: float = 1.0,
    max_call: float = 5.0,
    once: bool = False,
    device: str | torch.device | None = None,
    threads: int | None = None,
    cold: bool = False,
    items: float | None = None,
    flops: float | None = None,
    bytes: float | None = None,
    ops: bool = False,
    memory: bool = False,
    save: _Paths = None,
) -> Timing:
    """Time `fn()`, and afterwards put back the model state it changed. Options are `%optime`'s.

    `each` runs untimed before every call.
    """
    options = Options(
        number=number, repeat=repeat, budget=budget, max_call=max_call, once=once, device=device,
        threads=thread_counts(threads), cold=cold, ops=ops, memory=memory,
    )  # fmt: skip
    if isinstance(fn, Mapping) or options.threads[1:]:
        raise UsageError("measure times one function with one thread count; sweep takes several.")
    paths = targets.checked(save)
    amounts = {"items": items, "flops": flops, "bytes": bytes}
    program = Functions(fn, _callers_variables(), each=each, amounts=amounts)
    timing: Timing = _run(program, None, options, trees=False, as_grid=False)
    _save(timing, paths)
    return timing


def sweep(
    variants: _Function | Mapping[str, _Function],
    *,
    axes: _Axes | None = None,
    setup: _Function | None = None,
    number: int | None = None,
    repeat: int | None = None,
    each: _Function | None = None,
    budget: float = 1.0,
    max_call: float = 5.0,
    once: bool = False,
    device: str | torch.device | None = None,
    threads: int | Iterable[int] | None = None,
    cold: bool = False,
    items: Amount | None = None,
    flops: Amount | None = None,
    bytes: Amount | None = None,
    ops: bool = False,
    memory: bool = False,
    static: bool = False,
    save: _Paths = None,
) -> Sweep:
    """Time the variants, interleaved, at each point of the axes. Options are `%%optime`'s.

    `setup(**point)` returns the variants' arguments: a tuple is unpacked, anything else is one
    argument. Without it the variants get the point as keywords. `each` gets the same arguments if
    it needs any. `items`, `flops` and `bytes` are numbers, or functions of the point.
    """
    options = Options(
        number=number, repeat=repeat, budget=budget, max_call=max_call, once=once, device=device,
        threads=thread_counts(threads), cold=cold, ops=ops, memory=memory,
    )  # fmt: skip
    paths = targets.checked(save)
    amounts = {"items": items, "flops": flops, "bytes": bytes}
    program = Functions(variants, _callers_variables(), setup, each, amounts)
    result: Sweep = _run(program, axes, options, trees=False, as_grid=True)
    result.static = static
    _save(result, paths)
    return result


def profile(
    fn: _Function | Mapping[str, _Function],
    *,
    backward: bool = False,
    axes: _Axes | None = None,
    setup: _Function | None = None,
    repeat: int | None = None,
    each: _Function | None = None,
    budget: float = 1.0,
    max_call: float = 5.0,
    once: bool = False,
    device: str | torch.device | None = None,
    threads: int | Iterable[int] | None = None,
    ops: bool = False,
    memory: bool = False,
    samples: int | None = None,
    depth: int | None = None,
    vs: ModuleTree | None = None,
    static: bool = False,
    save: _Paths = None,
) -> ModuleTree | TreeSweep | Comparison:
    """The module tree of the models that `fn()` calls. Options are `%modeltree`'s.

    With axes or a dict of variants it gives a `TreeSweep`, and with `vs` a `Comparison`.
    """
    options = Options(
        backward=backward, repeat=repeat, budget=budget, max_call=max_call, once=once,
        device=device, threads=thread_counts(threads), ops=ops, memory=memory, samples=samples,
        depth=depth,
    )  # fmt: skip
    as_grid = isinstance(fn, Mapping)
    if isinstance(fn, torch.nn.Module) and not (setup or axes) and _needs_input(fn):
        raise UsageError(
            "profile needs a function that calls the model: profile(lambda: model(x))."
        )
    if vs is not None:
        check_earlier_tree(vs, is_grid=bool(as_grid or axes or options.threads[1:]))
    paths = targets.checked(save)
    program = Functions(fn, _callers_variables(), setup, each)
    result: ModuleTree | TreeSweep | Comparison = _run(
        program, axes, options, trees=True, as_grid=as_grid
    )
    if isinstance(result, TreeSweep):
        result.static = static
    if vs is not None:
        result = compare(vs, result)
    _save(result, paths)
    return result


def _needs_input(model: torch.nn.Module) -> bool:
    parameters = inspect.signature(model.forward).parameters.values()
    return any(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters)


def check_earlier_tree(earlier: object, is_grid: bool) -> None:
    if not isinstance(earlier, ModuleTree):
        raise UsageError(f"vs needs an earlier module tree, not {type(earlier).__name__}.")
    if is_grid:
        raise UsageError("vs compares one tree with another: leave out the axes and variants.")


def operators(fn: _Function) -> OpTable:
    """The operators that `fn()` runs, with their shapes, times and FLOPs, slowest first."""
    options = Options(number=1, repeat=1, max_call=float("inf"), ops=True)
    timing: Timing = _run(
        Functions(fn, _callers_variables()), None, options, trees=False, as_grid=False
    )
    assert timing.operators is not None
    return timing.operators


def allocations() -> AbstractContextManager[AllocationLog]:
    """Log the tensor storages made inside a `with` block. The block keeps its effects."""
    return inspection.LogAllocations()


@overload
def decorate(model: _Model, methods: Iterable[str] = ()) -> _Model: ...
@overload
def decorate(*, methods: Iterable[str] = ()) -> Callable[[_Model], _Model]: ...
def decorate(model: Any = ..., methods: Iterable[str] = ()) -> Any:
    """Make a model accumulate forward and backward time for every submodule, and return it.

    `methods` names further methods to time, such as "generate" or "encoder.embed". On a class it
    decorates every instance.
    """
    if model is ...:
        return functools.partial(decorate, methods=methods)
    if isinstance(model, torch.nn.Module):
        decoration.decorate(model, methods)
    elif isinstance(model, type) and issubclass(model, torch.nn.Module):
        decoration.decorate_class(model, methods)
    else:
        raise UsageError(
            f"decorate needs a torch.nn.Module or a subclass, not {type(model).__name__}."
        )
    return model


def _decoration(model: torch.nn.Module) -> tuple[torch.nn.Module, decoration.Decoration]:
    if found := decoration.find(model):
        return found
    raise UsageError(
        f"This {type(model).__name__} is not decorated. Call nbtime.decorate(model) before your "
        "loop, or trace one call with `%modeltree model(x)`."
    )


def tree(model: torch.nn.Module, samples: int | None = None) -> ModuleTree:
    """What a decorated model has accumulated. `samples` adds the time per sample."""
    names = [name for name, value in _callers_variables().items() if value is model]
    return named_tree(model, next((n for n in names if not n.startswith("_")), "model"), samples)


def named_tree(model: torch.nn.Module, name: str, samples: int | None) -> ModuleTree:
    if samples is not None:
        check_count("samples", samples, 1)
    decorated, accounts = _decoration(model)
    result = accounts.tree(decorated, name)
    result.samples = samples
    return result


def reset(model: torch.nn.Module) -> None:
    """Zero what a decorated model has accumulated."""
    _decoration(model)[1].reset()


def undecorate(model: _Model) -> _Model:
    """Remove the decoration, if there is one, and return the model."""
    if not isinstance(model, torch.nn.Module):
        raise UsageError(f"undecorate needs a torch.nn.Module, not {type(model).__name__}.")
    decoration.undecorate(model)
    return model


def report(
    results: Result | Iterable[Result] | Mapping[str, Result],
    path: PathLike,
    title: str = "Timing report",
) -> None:
    """Write one offline .html file, or a multi-page .pdf. A dict gives each result a heading."""
    from nbtime.render.files import report as reports

    reports.write(results, path, title)
