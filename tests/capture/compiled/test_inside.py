"""--compiled on real Inductor code, with planted costs on the fake clock."""

import sys

import pytest
import torch
from torch import nn
from torch._dynamo.eval_frame import _debug_get_cache_entry_list
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import nbtime
from nbtime.capture.compiled import markers
from nbtime.capture.torch_private import features, private_compiler
from nbtime.notes import Code
from tests import zoo
from tests.capture.compiled.planted import Block, Spin, block_at, self_times, spin
from tests.zoo import MS, Calls, named_rows

pytestmark = pytest.mark.usefixtures("inductor")


def leaf(size=2):
    return torch.ones(size, requires_grad=True)


def tree_of(function, **options):
    return nbtime.profile(function, **{"compiled": True, "backward": True, "repeat": 2} | options)


def said(result, code):
    return " ".join(note for note in result.notes if note.code is code)


def test_a_wrapped_model_has_its_eager_rows_and_stays_as_it_was():
    eager = Block()
    model, x = torch.compile(eager), leaf()
    model(x).sum().backward()

    def compiler_state():
        graphs = dict(vars(sys.modules[Block.__module__]))
        entries = len(_debug_get_cache_entry_list(Block.forward))
        stored = [counters["inductor"][f"fxgraph_cache_{what}"] for what in ("hit", "miss")]
        return graphs, entries, stored, dict(counters["frames"]), sys.gettrace()

    before, gradient = compiler_state(), x.grad.clone()
    with torch._dynamo.config.patch(cache_size_limit=1):
        tree = tree_of(lambda: model(x), timeline=True, ops=True)
    assert self_times(tree) == block_at("model")
    assert tree.untraced_s == pytest.approx(21 * MS, rel=1e-3)
    found = {name: (row["status"], row["calls"]) for name, row in named_rows(tree).items()}
    assert found == {
        "model": ("compiled", 1),
        "model.first": (None, 1),
        "model.parts": ("container", None),
        "model.parts.a-b": (None, 1),
        "model.unused": ("no kernel", None),
        "outside modules": (None, None),
    }
    assert "compiled an instrumented copy of 1 graph," in said(tree, Code.COMPILED_AGAIN)
    assert tree.graph_breaks == [] and not said(tree, Code.COMPILED_ROW)
    assert compiler_state() == before and torch.equal(x.grad, gradient)

    spans = [
        (span.name, span.phase, span.depth, round(span.duration_s / MS))
        for span in tree.timeline.rows
        if span.kind == "module"
    ]
    assert spans == [
        ("model", "forward", 1, 9),
        ("model.first", "forward", 2, 3),
        ("model.parts.a-b", "forward", 2, 5),
        ("model", "backward", 2, 12),
        ("model.parts.a-b", "backward", 3, 6),
        ("model.first", "backward", 3, 4),
    ]
    spins = {(row.module, row.phase) for row in tree.operators.rows if "spin" in row.op}
    assert spins == {(path, phase) for path in Block.PLANTED for phase in ("forward", "backward")}

    change = nbtime.compare(nbtime.profile(lambda: eager(x), backward=True, repeat=2), tree)
    ratios = {row.key["path"]: row.ratio for row in change.rows if row.key["kind"] == "module"}
    assert ratios == pytest.approx(dict.fromkeys([*Block.PLANTED, "parts"], 1), rel=1e-3)

    with pytest.MonkeyPatch.context() as patch, torch.compiler.set_stance("fail_on_recompile"):
        patch.setattr(markers._MarkerListener, "listener", staticmethod(pytest.fail))
        patch.delattr(markers._thread, "listener")
        model(x).sum().backward()
        plain = nbtime.profile(lambda: model(x), repeat=1)
    assert [row.name for row in plain.rows] == ["model", "outside modules"]
    assert "--compiled" in said(plain, Code.COMPILED_ROW) and plain.graph_breaks is None


def test_eager_calls_and_the_allocation_log_use_the_same_rows():
    model, x = torch.compile(Block()), leaf()
    tree = tree_of(lambda: model.get_submodule("_orig_mod")(model(x)), memory=True)
    assert self_times(tree) == block_at("model", 2, 2)
    first = named_rows(tree)["model.first"]
    assert first["calls"] == 2
    first = named_rows(tree_of(lambda: model(x), memory=True))["model.first"]
    assert first["allocated_bytes"] == 2 * x.nbytes


def test_blocks_that_share_a_graph_keep_their_own_rows():
    one, other = Block(), Block()
    one.compile()
    model = Calls(
        lambda self, x: self.other(self.between(self.one(self.one(x)))),
        one=one,
        between=Spin(7, 8),
        other=torch.compile(other),
    )
    x = leaf()
    tree = tree_of(lambda: model(x.clone()))
    assert self_times(tree) == {
        **block_at("model.one", 2, 2),
        "model.between": (7, 8),
        **block_at("model.other"),
    }
    assert [named_rows(tree)[f"model.{name}.first"]["calls"] for name in ("one", "other")] == [2, 1]
    assert "compiled an instrumented copy of 1 graph," in said(tree, Code.COMPILED_AGAIN)


def test_a_compiled_step_with_dynamic_shapes_in_a_sweep():
    model = Block()

    @torch.compile(dynamic=True)
    def step(x):
        spin(model(x), 7, 8).backward(x)

    trees = tree_of(lambda n: step(leaf(n)), axes={"n": [3, 5]}, backward=False)
    for cell in trees.cells:
        assert self_times(cell.tree) == {**block_at("model"), "outside modules": (7, 8)}
        assert [one.code for one in cell.tree.graph_breaks] == ["spin(model(x), 7, 8).backward(x)"]
    assert not said(trees.cells[1].tree, Code.COMPILED)


@pytest.mark.parametrize("where", ["inside", "outside", "outside, reentrant"])
def test_recomputation_is_backward_time(where):
    class Squaring(torch.autograd.Function):
        """It saves its input, so that there is something to recompute."""

        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return spin(x, 0, 0)

        @staticmethod
        def backward(ctx, grad):
            return ctx.saved_tensors[0] @ grad

    inner = Calls(lambda self, x: Squaring.apply(self.first(x)), first=Spin(3, 4))
    reentrant = "reentrant" in where
    model = Calls(lambda self, x: checkpoint(self.inner, x, use_reentrant=reentrant), inner=inner)
    (model if where == "inside" else inner).compile()
    x = leaf((2, 2))
    assert self_times(tree_of(lambda: model(x))) == {"model.inner.first": (3, 7)}


class Breaking(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.after = Spin(1, 2), Spin(3, 4)

    def forward(self, x):
        x = self.before(x)
        torch._dynamo.graph_break()
        return spin(self.after(x), 5, 6)


def test_modules_keep_their_rows_across_a_graph_break():
    model = torch.compile(Calls(lambda self, x: self.inner(x), inner=Breaking()))
    x = leaf()
    tree = tree_of(lambda: model(x))
    assert self_times(tree) == {
        "model.inner": (5, 6),
        "model.inner.before": (1, 2),
        "model.inner.after": (3, 4),
    }
    assert named_rows(tree)["model.inner"]["calls"] == 1
    assert [(one.file, one.code) for one in tree.graph_breaks] == [
        (__file__, "torch._dynamo.graph_break()")
    ]
    assert not said(tree, Code.BETWEEN_GRAPHS)


class Looping(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.ModuleList([Breaking(), Breaking()]), nn.Linear(2, 2)
        self.head.register_forward_hook(torch.compiler.disable(lambda *_: zoo.cost(7)))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def test_modules_that_run_eagerly_between_graphs_have_their_times():
    model, x = torch.compile(Looping()), leaf()
    model(x).sum().backward()
    frames = dict(counters["frames"])
    tree = tree_of(lambda: model(x))
    found = self_times(tree)
    assert found["model.head"] == (7, 0) and "model" not in found
    for block in ("model.blocks.0", "model.blocks.1"):
        assert [found[block + path] for path in ("", ".before", ".after")] == [
            (5, 6),
            (1, 2),
            (3, 4),
        ]
        assert [named_rows(tree)[block + path]["calls"] for path in ("", ".after")] == [1, 1]
    assert dict(counters["frames"]) == frames and sys.getprofile() is None

    sys.setprofile(theirs := torch.compiler.disable(lambda *_: None))
    try:
        assert said(tree_of(lambda: model(x)), Code.BETWEEN_GRAPHS) and sys.getprofile() is theirs
    finally:
        sys.setprofile(None)


def test_a_fused_kernel_is_shared_and_the_state_goes_back():
    inner = nn.Sequential(nn.Linear(2, 2, bias=False), nn.ReLU(), nn.Tanh())
    model, x = torch.compile(nn.Sequential(inner)), torch.randn(3, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    weight = inner[0].weight.detach().clone()

    def step():
        model(x).sum().backward()
        optimizer.step()

    tree = tree_of(step, backward=False)
    (shared,) = [row for row in tree.rows if row.kind == "shared"]
    assert (shared.name, shared.parent) == ("model.0.(1 + 2)", "0")
    assert shared.owners == ["model.0.1", "model.0.2"]
    assert shared.forward_s > 0 and shared.backward_s > 0
    fused = named_rows(tree)["model.0.1"]
    assert (fused["status"], fused["total_s"], fused["calls"]) == ("fused", None, 1)
    assert sum(row.self_s or 0 for row in tree.rows) == pytest.approx(tree.total_s)
    assert said(tree, Code.SHARED_KERNELS) and not said(tree, Code.FUSED)
    assert not said(tree, Code.NOT_PUT_BACK)
    zoo.assert_identical((inner[0].weight.detach(), inner[0].weight.grad), (weight, None))


@pytest.mark.skipif(not torch.distributed.is_gloo_available(), reason="torch has no gloo")
def test_a_graph_that_ddp_splits_at_its_buckets():
    def layer(*costs):
        return nn.Sequential(nn.Linear(600, 600, bias=False), Spin(*costs))

    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        layers = Calls(lambda self, x: self.b(self.a(x)), a=layer(1, 2), b=layer(3, 4))
        model = torch.compile(nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=1))
        x = torch.ones(2, 600)
        tree = tree_of(lambda: model(x))
    finally:
        torch.distributed.destroy_process_group()
    assert self_times(tree) == {"model.module.a.1": (1, 2), "model.module.b.1": (3, 4)}
    assert "compiled an instrumented copy of 2 graphs," in said(tree, Code.COMPILED_AGAIN)


def lose_a_name(patch):
    patch.setattr(features, "DECLARED", [])
    features.Name("torch:_gone", features.Feature.INSIDE_COMPILED)


def break_inductor(patch):
    patch.setattr(private_compiler, "compile_with_inductor", lambda *_: 1 / 0)


@pytest.mark.parametrize(
    "backend, spoil, why",
    [
        ("aot_eager", None, "its backend is aot_eager"),
        ("aot_eager", lose_a_name, "needs torch._gone, which torch"),
        ("inductor", break_inductor, "failed with ZeroDivisionError"),
    ],
)
def test_code_that_cannot_be_instrumented_stays_one_row_and_says_why(
    backend, spoil, why, monkeypatch
):
    model, x = torch.compile(Block(), backend=backend), leaf()
    if spoil:
        spoil(monkeypatch)
    tree = tree_of(lambda: model(x))
    assert self_times(tree) == {"model": (9, 12)}
    assert [row.name for row in tree.rows] == ["model", "outside modules"]
    assert why in said(tree, Code.NOT_INSTRUMENTED) and not said(tree, Code.COMPILED_AGAIN)
    assert said(tree, Code.COMPILED_ROW) == "A compiled module is timed as one row: model."


def test_a_function_that_cannot_be_instrumented_is_refused_with_the_reason():
    model = Block()
    step = torch.compile(lambda x: model(x), backend="eager")
    with pytest.raises(nbtime.UsageError, match="its backend is eager"):
        tree_of(lambda: step(leaf()))


def test_a_compiled_function_that_runs_its_model_eagerly_has_a_tree():
    model = nn.Sequential(nn.ReLU())

    @torch.compile
    def step(x):
        for _ in range(2):
            torch._dynamo.graph_break()
            model(x)

    found = named_rows(tree_of(lambda: step(leaf()), backward=False))
    assert (found["model"]["calls"], found["model.0"]["calls"]) == (2, 2)


def test_the_flag_on_eager_code_changes_nothing_and_says_so():
    model = Block()
    tree = tree_of(lambda: model(leaf()))
    assert self_times(tree) == block_at("model")
    assert named_rows(tree)["model.unused"]["status"] == "not called"
    assert "No compiled graph ran" in said(tree, Code.NOT_INSTRUMENTED)


def test_once_is_refused_and_a_slow_call_is_not_repeated():
    model, x = torch.compile(Block(), backend="eager"), leaf()
    with pytest.raises(nbtime.UsageError, match="leave out once"):
        nbtime.profile(lambda: model(x), compiled=True, once=True)
    model(x)
    tree = nbtime.profile(lambda: model(x), compiled=True, max_call=MS)
    assert "Raise --max-call" in said(tree, Code.NOT_INSTRUMENTED) and len(tree.rows) == 2


def test_this_torch_has_every_name():
    needing = [n for n in features.DECLARED if features.Feature.INSIDE_COMPILED in n.features]
    assert needing and [name.dotted for name in needing if name.is_missing] == []


@pytest.mark.filterwarnings("ignore")
def test_a_compiled_model_under_a_trainer():
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.block, self.weight = Block(), nn.Parameter(torch.ones(2))

        def training_step(self, batch, index):
            return spin(self.block(self.weight), 7, 8)[0]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    plain = Model()
    model = torch.compile(plain)

    def fit():
        trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", **quiet)
        trainer.fit(model, torch.utils.data.DataLoader([1, 2]))

    tree = tree_of(fit, backward=False, repeat=1)
    assert self_times(tree) == {"model": (14, 16), **block_at("model.block", 2, 2)}
    assert plain.weight.tolist() == [1, 1]


def test_the_instrumented_graph_of_static_code_has_static_shapes(monkeypatch):
    model, x, seen = nn.Linear(4, 4), torch.ones(3, 4), []
    compile_pass = private_compiler.compile_with_inductor

    def look(graph, examples, mode, *rest):
        compiled = compile_pass(graph, examples, mode, *rest)
        seen.append(dict(mode.shape_env.var_to_range))
        return compiled

    monkeypatch.setattr(private_compiler, "compile_with_inductor", look)
    with torch.no_grad():
        tree = tree_of(torch.compile(lambda: model(x)), backward=False)
    assert seen == [{}] and named_rows(tree)["model"]["calls"] == 1


@pytest.mark.parametrize("measure", [nbtime.measure, nbtime.profile])
def test_a_compiled_optimizer_step_does_not_compile_again(measure, compiler):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    update = torch.compile(optimizer.step, backend=compiler)

    def step():
        zoo.cost(50)
        model(torch.ones(2)).sum().backward()
        update()

    step()
    weight = model.weight.detach().clone()
    with torch.compiler.set_stance("fail_on_recompile"):
        measure(step, repeat=2)
        zoo.assert_identical(model.weight.detach(), weight)
        step()
