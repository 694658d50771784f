"""Owners, names and refusals, on hand-built graphs and nodes."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from nbtime.capture.compiled import callers, instrumented_graph, owners
from nbtime.capture.compiled.placement import Placement, SharedRows
from nbtime.capture.state.reach import Reach
from nbtime.capture.tracing.roots import Roots

aten = torch.ops.aten


class Graph:
    def __init__(self):
        self.graph = torch.fx.Graph()
        self.x = self.graph.placeholder("x")

    def add(self, owner, *inputs, op=aten.neg.default, key="nn_module_stack"):
        node = self.graph.call_function(op, inputs or (self.x,))
        if owner:
            node.meta[key] = {part: (part.partition("@")[0], object) for part in owner.split("/")}
        return node


def names(found):
    return sorted("/".join(stack) for stack in found)


def test_a_fused_kernel_has_the_owners_that_do_work_in_it():
    g = Graph()
    view = g.add("viewer", op=aten.view.default)
    first = g.add("block/act", view)
    second = g.add("block", first, key="fwd_nn_module_stack")
    assert names(owners.of_nodes([view, first, second, g.add(None, second)])) == [
        "block",
        "block/act",
    ]
    assert names(owners.of_nodes([view])) == ["viewer"]
    zero = g.add("whoever was first", op=aten.full.default)
    assert names(owners.of_nodes([zero, g.add("loss", zero)])) == ["loss"]


def test_the_functions_own_code_is_an_owner_and_the_compilers_is_not():
    g = Graph()
    own = g.add(None, first := g.add("a"))
    owners.mark_own_code(g.graph)
    assert names(owners.of_nodes([first, own, g.add(None, own)])) == ["", "a"]


def test_nodes_that_the_compiler_made_follow_their_neighbours():
    g = Graph()
    made = g.add(None, g.add("a"), g.add(None, g.add("b")))
    assert names(owners.of_nodes([made])) == ["a", "b"]
    g.add("c", made)
    assert names(owners.of_nodes([made])) == ["c"]
    made.meta["is_gradient_acc"] = True
    assert names(owners.of_nodes([made])) == ["a", "b"]


def scheduled(origins, reads=(), **buffer):
    part = SimpleNamespace(
        node=SimpleNamespace(get_origins=lambda: origins, **buffer),
        read_writes=SimpleNamespace(reads=[SimpleNamespace(name=name) for name in reads]),
    )
    part.get_nodes = lambda: [part]
    return part


def test_a_kernel_does_not_own_the_history_of_what_it_reads():
    g = Graph()
    chain = [early := g.add("a"), stored := g.add("b", early), last := g.add("c", stored)]
    buffers = {"buf0": SimpleNamespace(origin_node=stored)}.get
    assert names(owners.of_kernel(scheduled(chain), buffers)) == ["a", "b", "c"]
    assert names(owners.of_kernel(scheduled(chain, ["buf0", "arg1"]), buffers)) == ["c"]
    library_call = scheduled(chain, fx_node=last)
    assert names(owners.of_kernel(library_call, buffers)) == ["c"]
    fused = SimpleNamespace(get_nodes=lambda: [library_call, scheduled([early])])
    assert names(owners.of_kernel(SimpleNamespace(get_nodes=lambda: [fused]), buffers)) == [
        "a",
        "c",
    ]


def test_each_call_of_a_module_counts_once():
    g = Graph()
    nodes = [g.add(owner) for owner in ("a/b", "a/b", "a/b@1", "a", None)]
    assert owners.module_calls(nodes) == [("a",), ("a", "b"), ("a", "b")]


@pytest.mark.parametrize(
    "source, is_found",
    [
        ("L['self'].0.a-b", True),
        ("L['self']._modules['0']._modules['a-b']", True),
        ("getattr(getattr(L['self'], '0'), 'a-b')", True),
        ("G['models'][0].0['a-b']", True),
        ("L['gone'].0", False),
        ("L['self'].training", False),
        ("print(L['self'])", False),
    ],
)
def test_dynamos_expressions_lead_to_modules(source, is_found):
    wanted = nn.ReLU()
    model = nn.Sequential(nn.ModuleDict({"a-b": wanted}))
    found = callers.module_at(source, {"self": model}, {"models": [model]})
    assert found is (wanted if is_found else None)


def test_a_shared_row_is_under_the_nearest_common_parent():
    model = nn.Sequential(nn.Sequential(*(nn.ReLU() for _ in range(6))), nn.Tanh())
    roots = Roots({"model": model}, Reach([]))
    roots.add_model(model, None)
    rows = {(node.path,): node for node in roots.nodes() if node.path is not None}
    placement = Placement(roots.outside, {(): roots.outside, **rows}, [], SharedRows(roots))
    sets = [
        "0.1",
        "0.1 0.0",
        "0.0 0.1",
        "0 0.2",
        "1 0.5",
        *(f"0.0 0.1 0.2 0.{n}" for n in "45"),
    ]
    placement.resolve_markers([frozenset((path,) for path in text.split()) for text in sets])
    placement.resolve_markers([frozenset()] * len(sets) + [frozenset({(), ("1",)}), frozenset()])
    assert [(row.name, row.parent and row.parent.path) for row in placement.kernel_rows] == [
        ("0.1", "0"),
        ("0.(0 + 1)", "0"),
        ("0.(0 + 1)", "0"),
        ("0.(self + 2)", "0"),
        ("(0.5 + 1)", ""),
        ("0.(0 + 1 + 2 + 1 more)", "0"),
        ("0.(0 + 1 + 2 + 1 more) #2", "0"),
        ("(model.1 + outside modules)", None),
        (None, None),
    ]


class OnCuda(torch.Tensor):
    is_cuda = True


@pytest.mark.parametrize(
    "options, why",
    [
        ({"triton.cudagraphs": True}, "replays CUDA graphs"),
        ({"cpp_wrapper": True}, "cpp_wrapper is on"),
        ({"freezing": True}, "freezing is on"),
    ],
)
def test_modes_that_can_hold_no_markers_are_refused(options, why):
    backend = torch._TorchCompileInductorWrapper(None, options, None)
    with torch.no_grad(), pytest.raises(instrumented_graph.CannotInstrument, match=why):
        instrumented_graph.options_of(backend, [torch.ones(1).as_subclass(OnCuda)])


def test_cuda_graphs_do_not_stand_in_the_way_on_the_cpu():
    backend = torch._TorchCompileInductorWrapper("reduce-overhead", None, None)
    assert instrumented_graph.options_of(backend, [torch.ones(1)]) == {"triton.cudagraphs": True}
