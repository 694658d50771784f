import dataclasses
import re
import weakref

import pytest
import torch
from pytest import approx
from torch import nn
from torch.utils.checkpoint import checkpoint

import nbtime
from tests.capture.tracing.trees import column
from tests.capture.wording import flat
from tests.zoo import MS, Branches, Calls, Layer, Spin, assert_identical, cost, rows

pytestmark = pytest.mark.usefixtures("clock")
X = torch.ones(2)


@pytest.mark.parametrize(
    "differentiate",
    [
        lambda loss, model: loss.backward(),
        lambda loss, model: torch.autograd.grad(loss, model.first.weight),
    ],
)
def test_planted_forward_and_backward_costs(tree_of, differentiate):
    tree = tree_of(Branches(), lambda model: differentiate(model(X)["out"].sum(), model))
    found = column(tree, "forward_self_s", "backward_self_s")
    assert {path: found[path] for path in Branches.PLANTED} == Branches.PLANTED
    assert column(tree, "forward_s", "backward_s", "total_s")[""] == (11, 10, 21)


def test_the_backward_option_starts_from_the_loss_or_else_from_every_output():
    model = Calls(
        lambda self, x: {"loss": self.a(x).sum(), "other": self.b(x)}, a=Layer(1, 2), b=Layer(1, 3)
    )
    with_loss = column(nbtime.profile(lambda: model(X), backward=True), "backward_s")
    without = column(nbtime.profile(lambda: list(model(X).values()), backward=True), "backward_s")
    assert (with_loss["a"], with_loss["b"], without["a"], without["b"]) == (
        (2,),
        (None,),
        (2,),
        (3,),
    )
    assert model.a.weight.grad is None
    with pytest.raises(nbtime.UsageError, match="nothing to start from"):
        nbtime.profile(lambda: model(X)["other"].detach(), backward=True)


def test_rows_add_up_to_the_cell():
    class Slow(torch.optim.SGD):
        def step(self):
            cost(6)
            super().step()

    net = Branches()
    sgd = Slow(net.parameters())

    def step():
        cost(4)
        Spin.apply(net(X)["out"], 1).sum().backward()
        sgd.step()

    tree = nbtime.profile(step)
    found = rows(tree)
    assert [found[k]["total_s"] for k in ("", "optimizer", "outside")] == [21, 6, 5]
    assert (found[""]["model"], found["optimizer"]["model"], found["optimizer"]["calls"]) == (
        "net",
        "sgd",
        1,
    )
    assert (tree.total_s, tree.untraced_s) == approx((32 * MS, 32 * MS), rel=1e-4)
    assert "Biggest cost: the 3 Layer modules, 50%" in repr(tree)
    assert "the slowest of them is net.left, with 22%" in flat(tree)


def test_the_headline_does_not_call_like_modules_the_slowest_one():
    net = nn.Sequential(nn.Sequential(*(Layer(1) for _ in range(40))), Layer(10))
    assert re.search(r"the largest part is \S+, with 80%", flat(nbtime.profile(lambda: net(X))))


def test_a_closure_inside_an_optimizer_step_is_attributed_to_the_model():
    model = Layer(2, 3)
    optimizer = torch.optim.SGD(model.parameters())
    found = rows(nbtime.profile(lambda: optimizer.step(lambda: model(X).sum().backward())))
    assert (found[""]["total_s"], found["optimizer"]["total_s"]) == (5, 0)


def test_each_model_gets_a_root_named_after_its_variable():
    teacher, student = Layer(3), Layer(1)
    records = nbtime.profile(lambda: teacher(X) + student(X)).to_records()
    assert [(r["model"], round(r["total_s"] / MS)) for r in records[:2]] == [
        ("teacher", 3),
        ("student", 1),
    ]


def test_a_model_made_anew_in_each_run_is_one_root():
    tree = nbtime.profile(lambda: nn.Sequential(Layer(2), Layer(3))(X), repeat=4)
    assert column(tree, "total_s", "calls") == {
        "": (5, 1),
        "0": (2, 1),
        "1": (3, 1),
        "outside": (0, None),
    }


def test_calling_forward_directly_still_finds_the_model():
    model = nn.Sequential(Layer(2), Layer(3))
    assert column(nbtime.profile(lambda: model.forward(X)), "total_s")[""] == (5,)


def test_a_module_called_four_times(tree_of):
    model = Calls(lambda self, x: [self.a(x) for _ in range(4)], a=Layer(5))
    tree = tree_of(model, lambda model: model(X))
    assert column(tree, "calls", "total_s", "output", "parameters")["a"] == (4, 20, "2", 1)
    assert tree._repr_html_().count(">20.0 ms") >= 3


def test_one_activation_under_three_parents(tree_of):
    shared = Layer(1, 2)

    def parent(times):
        return Calls(lambda self, x: sum(self.act(x) for _ in range(times)), act=shared)

    tree = tree_of(nn.Sequential(parent(1), parent(2), parent(3)), lambda m: m(X).sum().backward())
    found = column(tree, "calls", "forward_s", "backward_s")
    assert [found[f"{i}.act"] for i in range(3)] == [(1, 1, 2), (2, 2, 4), (3, 3, 6)]
    assert rows(tree)[""]["parameters"] == 1


def test_one_module_twice_in_a_sequence(tree_of):
    shared = Layer(1)
    found = column(tree_of(nn.Sequential(shared, Layer(2), shared), lambda m: m(X)), "calls")
    assert found["0"] == found["2"] == (1,)


def test_containers_sum_their_children_and_self_plus_children_is_the_total(tree_of):
    parts = nn.ModuleDict({"stack": nn.ModuleList([Layer(1), Layer(2)])})
    model = Calls(lambda self, x: [cost(10)] + [f(x) for f in self.parts["stack"]], parts=parts)
    found = column(tree_of(model, lambda m: m(X)), "total_s", "self_s", "parent")
    assert (found[""], found["parts"], found["parts.stack"]) == (
        (13, 10, None),
        (3, None, ""),
        (3, None, "parts"),
    )


def test_a_child_that_never_runs_is_not_called_rather_than_zero(tree_of):
    tree = tree_of(nn.MultiheadAttention(2, 1), lambda m: m(X[None], X[None], X[None]))
    assert column(tree, "total_s", "status")["out_proj"] == (None, "not called")


def test_the_first_call_is_told_apart_from_the_rest(tree_of):
    model = Calls(lambda self, x: self.a(x), a=Calls(lambda self, ms: cost(ms)))
    tree = tree_of(model, lambda m: [m(ms) for ms in (9, 1, 3)])
    assert column(tree, "first_call_s", "later_call_s", "calls")["a"] == (9, 2, 3)


def test_an_outlying_run_is_dropped_whole():
    amounts = iter([1, 1, 1, 500] * 2 + [1] * 99)
    model = Calls(lambda self, x: cost(next(amounts)))
    tree = nbtime.profile(lambda: model(X), repeat=12)
    assert (rows(tree)[""]["total_s"], tree.runs < 12) == (1, True)


@dataclasses.dataclass
class Output:
    value: torch.Tensor
    nothing: None = None


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.linear, self.relu = nn.LSTM(2, 2), nn.Linear(2, 2), nn.ReLU(inplace=True)
        self.quiet = Calls(lambda self, x: None)

    def forward(self, *, x):
        y = self.relu(self.linear(self.lstm(x)[0]))
        self.quiet(y)
        z = self.linear(y)
        z += y
        return Output(z)


def test_outputs_and_gradients_are_bit_identical(tree_of):
    model, x, results = Awkward(), torch.randn(3, 1, 2), []

    def run(model):
        out = model(x=x).value.relu_()
        results.append((out, torch.autograd.grad(out.sum(), list(model.parameters()))))

    run(model)
    found = rows(tree_of(model, run))
    for result in results[1:]:
        assert_identical(result, results[0])
    assert found["lstm"]["backward_s"] is not None
    assert found["quiet"]["output"] == "None"


def test_the_fused_path_stays_on(tree_of):
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()
    tree = tree_of(layer, torch.no_grad()(lambda m: m(torch.ones(1, 3, 8))))
    assert column(tree, "total_s", "status")["linear1"] == (None, "fused")
    assert "fused operator" in " ".join(tree.notes)


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_counts_as_backward_and_activations_are_freed(tree_of, reentrant):
    block, inner, freed = nn.Sequential(Layer(2, 3), Layer(4, 5), nn.Tanh()), [], []
    block[0].register_forward_hook(lambda module, args, out: inner.append(weakref.ref(out)))

    def forward(self, x):
        out = self.last(checkpoint(self.block, self.first(x), use_reentrant=reentrant))
        freed.append(inner[-1]() is None)
        return out

    model = Calls(forward, first=Layer(1, 1), block=block, last=Layer(1, 7))
    found = column(
        tree_of(model, lambda m: m(X).sum().backward()), "calls", "forward_s", "backward_s"
    )
    assert [found[p] for p in ("first", "block.0", "block.1", "last")] == [
        (1, 1, 1),
        (1, 2, 5),
        (1, 4, 9),
        (1, 1, 7),
    ]
    assert all(freed)


NO_SCRIPT = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch has no jit.script")


@pytest.mark.parametrize("how", ["wrapped", "in place", pytest.param("scripted", marks=NO_SCRIPT)])
def test_a_compiled_child_is_one_row_and_never_recompiles(tree_of, compiler, how):
    child = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
    if how == "scripted":
        child = torch.jit.script(child)
    else:
        child = Calls(lambda self, x: self.inner(x), inner=child)
        child.inner[0].register_forward_hook(lambda module, args, out: out + 1)
        child = torch.compile(child, backend=compiler) if how == "wrapped" else child
        child.compile(backend=compiler) if how == "in place" else None
    model = nn.Sequential(Layer(), child)
    found = column(tree_of(model, lambda m: m(X).sum().backward()), "status", "calls")
    model(X)
    assert found["1"] == ("scripted" if how == "scripted" else "compiled", 1)
    assert not [path for path in found if path.startswith("1.")]
    assert compiler.count == (how != "scripted")


def test_a_compiled_root_has_its_compile_time_apart(compiler):
    def slow_backend(graph, inputs):
        cost(9000)
        return compiler(graph, inputs)

    model = torch.compile(nn.Sequential(nn.Linear(2, 2)), backend=slow_backend)
    tree = nbtime.profile(lambda: [cost(5), model(X)])
    assert column(tree, "type", "status", "total_s")[""] == ("Sequential", "compiled", 0)
    assert "9.00 s of it compiling" in tree.notes[0]
    assert compiler.count == 1


def test_a_compiled_backward_is_attributed_to_its_row(compiler):
    inner = Calls(lambda self, x: self.a(x).sin(), a=nn.Linear(2, 2))
    model = nn.Sequential(Layer(1, 2), torch.compile(inner, backend="aot_eager"))
    tree = nbtime.profile(lambda: model(X), backward=True, repeat=2)
    assert column(tree, "backward_s")["0"] == (2,) and rows(tree)["1"]["backward_s"] is not None
    assert [p.grad for p in model.parameters()] == [None] * 3 and len(tree.notes) == 2


def test_code_that_calls_no_module_is_told_what_to_type(compiler):
    model = nn.Linear(2, 2)
    compiled = torch.compile(lambda: model(X), backend=compiler)

    for function, advice in [
        (lambda: X + 1, "model\\(x\\)"),
        (compiled, "uncompiled"),
        (model, "lambda"),
    ]:
        with pytest.raises(nbtime.UsageError, match=advice):
            nbtime.profile(function)


def test_trees_by_size_give_each_row_its_exponent():
    model = Calls(
        lambda self, n: (self.flat(n), self.steep(n)),
        flat=Calls(lambda self, n: cost(n)),
        steep=Calls(lambda self, n: cost(n * n)),
    )
    sweep = nbtime.profile(lambda n: model(n), axes={"n": [1, 2, 4]}, repeat=2)
    found = {r["path"]: r["exponent"] for r in sweep.to_records() if r["n"] == 4}
    assert (found["flat"], found["steep"]) == approx((1, 2), abs=1e-3)


def test_variants_show_each_tree_and_their_difference():
    a, b = nn.Sequential(Layer(1), Layer(1)), nn.Sequential(Layer(1), Layer(4))
    text = repr(nbtime.profile({"old": lambda: a(X), "new": lambda: b(X)}))
    difference = text.split("new against old")[1].splitlines()[2].split()
    assert "old: a (Sequential)" in text and "new: b (Sequential)" in text
    assert (difference[0], *difference[-4:]) == ("b.1", "4.0×", "slower", "+3.00", "ms")


def test_a_call_slot_that_the_model_fills_before_a_modules_first_call_is_used():
    def forward(self, x):
        self.inner._compiled_call_impl = lambda x: cost(7) or x
        return self.inner(x)

    model = Calls(forward, inner=nn.Identity())
    tree = nbtime.profile(lambda: model(torch.ones(1)), once=True)
    assert tree.rows[1].total_s == approx(7e-3)


@pytest.mark.parametrize("once", [False, True])
@pytest.mark.parametrize("name", ["old", "new"])
def test_a_submodule_that_forward_makes_is_a_row_of_the_same_model(name, once):
    def forward(self, x):
        setattr(self, name, Calls(lambda self, x: cost(3) or x, inner=nn.Linear(2, 2)))
        return getattr(self, name)(x)

    block = Calls(forward, old=Calls(lambda self, x: x, inner=nn.Linear(2, 2)))
    model = nn.Sequential(block)
    tree = nbtime.profile(lambda: model(X), **({"once": True} if once else {"repeat": 3}))
    assert {row.model for row in tree.rows} == {"model", None}
    [made] = [row for row in tree.rows if row.path == f"0.{name}"]
    assert (made.calls, made.total_s, made.shared_as) == (1, approx(3e-3), None)
    assert (tree.rows[0].total_s, tree.rows[0].parameters) == (approx(3e-3), 6)
