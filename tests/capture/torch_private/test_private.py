"""Each private torch name, so that a torch release that moves one says which."""

import operator
import sys

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from nbtime.capture.core.session import Undo
from nbtime.capture.torch_private import private


def test_the_call_slot_and_the_registries():
    module, callers = nn.BatchNorm1d(1), []
    vars(module)[private.CALL_SLOT] = lambda: callers.append(sys._getframe(1).f_code)
    module()
    assert callers == [private.MODULE_CALL.__code__] and nn.Module.__call__ is private.MODULE_CALL
    assert getattr(module, private.PLAIN_CALL)(torch.ones(2, 1)).shape == (2, 1)
    assert [
        len(vars(module)[name]) for name in (private.CHILDREN, private.PARAMETERS, private.BUFFERS)
    ] == [0, 2, 3]


def test_operators_that_the_dispatcher_does_not_know():
    aten = torch.ops.aten
    operators = aten.reshape.default, aten.view.default, aten.sym_size.default
    assert list(map(private.is_composite, operators)) == [True, False, False]


def test_symbolic_tracing_is_known():
    seen = []
    torch.fx.symbolic_trace(lambda x: seen.append(private.is_making_graph()))
    assert (seen, private.is_making_graph()) == ([True], False)


def test_the_hooks_that_a_plain_call_looks_for_are_the_ones_we_do():
    read = getattr(nn.Module, private.PLAIN_CALL).__code__.co_names
    before_shortcut = {name for name in read[: read.index("set")] if name.endswith("hooks")}
    assert before_shortcut == {*private.HOOKS, *(f"_global{name}" for name in private.HOOKS)}
    with nn.modules.module.register_module_forward_hook(print):
        assert [len(hooks) for hooks in private.GLOBAL_HOOKS] == [1, 0, 0, 0]


def test_node_numbers_and_backward_passes(monkeypatch):
    events, engine = [], getattr(torch.autograd, private.RUN_BACKWARD)
    monkeypatch.setattr(
        torch.autograd,
        private.RUN_BACKWARD,
        lambda *a, **k: events.append("start") or engine(*a, **k),
    )
    number = private.next_node_number()
    y = torch.ones(1, requires_grad=True) * 2
    nodes = y.grad_fn, y.grad_fn.next_functions[0][0]
    assert [getattr(node, private.NODE_NUMBER)() for node in nodes] == [number, private.LEAF_NUMBER]
    y.register_hook(lambda _: events.append(private.backward_pass_id() >= 0))
    y.register_hook(lambda _: private.after_backward_pass(lambda: events.append("end")))
    y.backward()
    assert (events, private.backward_pass_id()) == (["start", True, "end"], -1)


def test_nodes_share_a_hook_and_a_functions_forward_is_known():
    seen, x = [], torch.ones(1, requires_grad=True)
    carrier, outputs = private.hook_carrier(lambda grad: seen.append(grad.item())), [x * 2, x * 3]
    for output in outputs:
        getattr(output.grad_fn, private.SHARE_HOOKS)(carrier)
    (outputs[0] * 5 + outputs[1] * 7).backward()
    assert (seen, x.grad.item()) == ([7, 5], 31)

    def look(x):
        seen.append(private.is_in_function_forward())
        return x * 1

    checkpoint(look, x, use_reentrant=True)
    torch.no_grad()(look)(x), torch.inference_mode()(look)(x)
    assert seen[2:] == [True, False, False]


def test_versions_views_and_storages():
    x = torch.ones(2)
    assert private.version(x.add_(1)) == 1
    private.set_version(x, 0)
    view = x[1:]
    assert private.version(x) == 0 and private.view_base(view) is x
    assert private.storage_id(view.untyped_storage()) == private.storage_id(x.untyped_storage())
    assert private.storage_id_and_references(x.untyped_storage())[1] == 2
    assert private.direct_call(torch.ops.aten.neg.default)(x).tolist() == [-2, -2]
    assert [part.shape for part in private.sparse_parts(x.to_sparse())] == [(1, 2), (2,)]
    assert private.schema(torch.ops.aten.add_.Tensor).is_mutable


def test_step_hooks():
    order, undo = [], Undo()
    with undo.scope():
        for hooks, name in zip(private.step_hooks(), ("before", "after"), strict=True):
            undo.set_item(hooks, -5, lambda *_, name=name: order.append(name))
        torch.optim.SGD(nn.Linear(1, 1).parameters()).step(lambda: order.append("step"))
    assert order == ["before", "step", "after"]


def test_the_profiler_and_dispatch_modes():
    class Names(private.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(str(func))
            return func(*args, **kwargs)

    seen, mode = [], Names()
    with torch.profiler.profile() as profile, private.profiler_marker("marker"):
        assert private.profiler_is_running() and operator.getitem(*private.profiler_flag_place())
        mode.switch_on()
        torch.ones(1)
        mode.switch_off()
        torch.zeros(1)
    with torch.compiler.set_stance("force_eager"):
        assert operator.getitem(*private.stance_place()).stance == "force_eager"
    assert "marker" in [event.name for event in profile.events()]
    assert seen == ["aten.ones.default"]


def test_the_compiler(compiler):
    states, inside, undo, inner = [], [], Undo(), nn.ReLU()

    @private.never_compiled
    def state():
        found = private.swap_frame_compiler(None)
        private.swap_frame_compiler(found)
        states.append(found is not None)
        return torch.ones(1) + 1

    torch.compile(
        lambda x: -x, backend=lambda g, _: inside.append(private.is_inside_compiler()) or g
    )(torch.ones(1))
    assert (inside, private.is_inside_compiler()) == ([True], False)
    assert private.compiled_original(torch.compile(state)) is state
    assert private.wrapped_module(torch.compile(inner)) is inner
    torch.compile(state, backend=compiler)()
    torch.compile(private.outside_compiler(state), backend=compiler)()
    assert (states, compiler.count) == ([True, False], 0)
    graphs = private.compiler_counts()[0]
    with undo.scope():
        for callbacks, name in zip(private.compile_callbacks(), ("start", "end"), strict=True):
            undo.add_to(callbacks, lambda *_, name=name: states.append(name))
        torch.compile(lambda x: x + 1, backend=compiler)(torch.ones(1))
    assert (states[2:], private.compiler_counts()[0]) == (["start", "end"], graphs + 1)


def test_compiled_code_enters_and_leaves_from_one_frame(compiler, monkeypatch):
    compiled, frames = torch.compile(lambda: None, backend=compiler), []
    original = getattr(private.compiler_entry_module(), private.COMPILER_ENTRY)

    @private.never_compiled
    def entry(callback):
        frames.append((sys._getframe(1), callback is None))
        return original(callback)

    monkeypatch.setattr(private.compiler_entry_module(), private.COMPILER_ENTRY, entry)
    compiled()
    assert [leaves for frame, leaves in frames if frame is frames[0][0]] == [False, True]


def test_collectives_are_counted():
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    shared = torch.ones(1)  # torch 2.6 can deadlock if a worker frees it as the group ends.
    try:
        before = private.collectives_so_far()
        torch.distributed.all_reduce(shared)
        assert [n - before[group] for group, n in private.collectives_so_far().items()] == [1]
    finally:
        torch.distributed.destroy_process_group()
