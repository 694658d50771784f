"""To other tools, a decorated model is a plain one."""

import copy
import inspect
import io
import pickle
import subprocess
import sys
import textwrap

import pytest
import torch
from torch import nn

import nbtime
from tests.zoo import Layer, assert_identical, cost, rows

pytestmark = [pytest.mark.usefixtures("clock"), pytest.mark.filterwarnings("ignore")]
X = torch.ones(2, 2)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(2, 2)

    def forward(self, x):
        return self.encode(x) + 1

    def encode(self, x, scale: float = 2.0):
        """The first half."""
        return self.a(x) * scale


class Wrapper(nn.Module):
    def __init__(self, base, take=lambda self, base: vars(self).update(vars(base))):
        super().__init__()
        take(self, base)

    def forward(self, x):
        return x * 0

    def encode(self, x):
        return x * 7


def through_a_file(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


TOOLS = {
    "jit.trace": lambda m: torch.jit.trace(m, X),
    "jit.script": lambda m: torch.jit.script(m),
    "jit.trace_module": lambda m: torch.jit.trace_module(m, {"forward": X, "encode": X}),
    "fx": torch.fx.symbolic_trace,
    "export": lambda m: torch.export.export(m, (X,), strict=False).module(),
    "strict export": lambda m: torch.export.export(m, (X,), strict=True).module(),
    "compile": lambda m: torch.compile(m, backend="eager", fullgraph=True),
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "save": through_a_file,
}


@pytest.mark.parametrize("methods", [[], ["encode"]])
@pytest.mark.parametrize("tool", TOOLS)
def test_tools_take_it_and_their_tracing_is_not_counted(tool, methods, compiler):
    if tool.startswith("jit") and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    model = nbtime.decorate(Net(), methods)
    made = TOOLS[tool](model)
    if not tool.startswith("jit.trace"):  # That one also runs the model, to check its trace.
        assert rows(nbtime.tree(model))["a"]["calls"] == 0
    assert_identical(made(X), model(X))
    assert rows(nbtime.tree(model))["a"]["output"] == "2×2"


@pytest.mark.parametrize("tool", TOOLS)
def test_tools_take_it_while_its_wrappers_are_out(tool, compiler):
    if tool.startswith("jit") and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    model = nbtime.decorate(Net(), ["encode"], every=10**6)
    expected = [model(X), model(X)][1]
    assert_identical(TOOLS[tool](model)(X), expected)
    if not tool.startswith("jit.trace"):
        assert rows(nbtime.tree(model))["a"]["calls"] == 1


@pytest.mark.parametrize("duplicate", [through_a_file, copy.deepcopy])
def test_a_graph_module_can_be_copied(duplicate):
    model = nbtime.decorate(torch.fx.symbolic_trace(Net()))
    assert_identical(duplicate(model)(X), model(X))
    assert b"nbtime" not in pickle.dumps(model)
    assert rows(nbtime.tree(model))["a"]["calls"] == 1


@pytest.mark.parametrize("methods", [[], ["encode"]])
@pytest.mark.parametrize("fate", ["alive", "dead", "undecorated", "decorated again"])
def test_a_wrapper_with_its_attributes_runs_its_own_code(fate, methods):
    base = nbtime.decorate(Net(), methods)
    [base(X) for _ in range(3)]
    wrapper = Wrapper(base)
    if fate == "dead":
        del base
    elif fate != "alive":
        (nbtime.undecorate if fate == "undecorated" else nbtime.decorate)(base)
    for module in (wrapper, copy.deepcopy(wrapper), through_a_file(wrapper)):
        assert_identical([module(X), module.encode(X)], [X * 0, X * 7])
    assert rows(nbtime.profile(lambda: wrapper(X), repeat=2))[""]["type"] == "Wrapper"


@pytest.mark.parametrize(
    "take",
    [
        lambda self, base: vars(self).update(vars(base)),
        lambda self, base: setattr(self, "__dict__", vars(base)),
    ],
)
def test_such_a_wrapper_may_replace_a_child(take):
    model = nbtime.decorate(nn.Sequential(child := Layer(2)))
    [model(X) for _ in range(3)]
    model[0] = Wrapper(child, take)
    assert_identical([model(X), child(X)], [X * 0, X])
    assert rows(nbtime.tree(model))["0"]["calls"] == 4
    assert_identical([nbtime.decorate(model)(X), child(X)], [X * 0, X])
    assert [rows(nbtime.tree(model))["0"][name] for name in ("type", "calls")] == ["Wrapper", 1]


def test_a_model_that_nothing_copied_never_reads_its_callers_frame(monkeypatch):
    model = nbtime.decorate(nn.Sequential(Layer()))
    monkeypatch.setattr("nbtime.capture.tracing.thread_clock._getframe", None)
    [model(X) for _ in range(3)]
    assert rows(nbtime.tree(model))["0"]["calls"] == 3


def test_a_timed_method_looks_like_the_plain_one():
    plain, model = Net(), nbtime.decorate(Net(), ["encode"])
    for look in (inspect.signature, inspect.getfullargspec, inspect.ismethod, inspect.getsource):
        assert look(model.encode) == look(plain.encode)
    assert model.encode.__self__ is model and model.encode.__func__ is Net.encode
    assert list(vars(model)) == list(vars(plain))
    for clone in (copy.deepcopy(model.encode), pickle.loads(pickle.dumps(model.encode))):
        assert_identical(clone(X), model.a(X) * 2)
    assert rows(nbtime.tree(model))["encode"]["calls"] == 0


def test_a_timed_method_outlives_the_models_variable():
    model = nbtime.decorate(Net(), ["encode"])
    encode, expected = model.encode, model.encode(X)
    del model
    assert_identical(encode(X), expected)


def test_timed_methods_still_count_after_a_measurement():
    model = nbtime.decorate(Net(), ["encode"])
    nbtime.measure(lambda: (cost(1), model.eval()(X)), repeat=2)
    model(X)
    assert model.training and rows(nbtime.tree(model))["encode"]["calls"] == 1


def test_a_decorated_class_keeps_its_signature():
    @nbtime.decorate
    class Own(nn.Linear):
        def __init__(self, width, bias=True):
            super().__init__(width, width, bias)

    class Heir(Own):
        pass

    class Explicit(Heir):
        def __init__(self, width, bias=True):
            Heir.__init__(self, width, bias)

    for cls in (Own, Heir, Explicit):
        assert list(inspect.signature(cls).parameters) == ["width", "bias"]
        assert list(inspect.signature(cls.__init__).parameters) == ["self", "width", "bias"]
        (model := cls(2))(X)
        assert rows(nbtime.tree(model))[""]["calls"] == 1


@pytest.mark.parametrize("mode", ["2", "2 --full"])
def test_a_decorated_class_survives_autoreload(tmp_path, mode):
    pytest.importorskip("IPython", "9" if "full" in mode else "8")
    script = f"""
        import os, pathlib, sys
        from IPython.core.interactiveshell import InteractiveShell

        def write(size):
            path = pathlib.Path({str(tmp_path)!r}, "edited.py")
            path.write_text(
                "import nbtime, torch\\n@nbtime.decorate\\nclass Edited(torch.nn.Module):\\n"
                f"    def __init__(self):\\n        super().__init__()\\n"
                f"        self.size = {{size}}\\n"
            )
            os.utime(path, (2e9 + size, 2e9 + size))

        sys.path.insert(0, {str(tmp_path)!r})
        write(1)
        shell = InteractiveShell.instance()
        shell.run_cell("import nbtime\\n%load_ext autoreload\\n%autoreload {mode}").raise_error()
        shell.run_cell("from edited import Edited").raise_error()
        shell.run_cell("pass")
        for size in (22, 333):
            write(size)
            shell.run_cell(f"m = Edited(); nbtime.tree(m); assert m.size == {{size}}").raise_error()
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], check=True)


def test_lightning_calls_a_timed_training_step(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Lit(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = Layer(1, 2)

        def training_step(self, batch, i):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    lit = nbtime.decorate(Lit(), methods=["training_step"])
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", default_root_dir=tmp_path, **quiet)
    trainer.fit(lit, torch.utils.data.DataLoader(torch.ones(3, 2)))
    found = rows(nbtime.tree(lit))
    assert (found["training_step"]["calls"], found["layer"]["total_s"]) == (3, 9)


@pytest.mark.parametrize("every", [1, 3])
def test_its_parameters_can_be_swapped(every):
    model = nbtime.decorate(nn.Sequential(nn.Linear(2, 2)), every=every)
    model(torch.ones(2)).sum().backward()
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model.double().load_state_dict(model.state_dict())
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert model(torch.ones(2).double()).dtype == torch.float64
