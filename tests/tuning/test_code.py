"""The code that tuning hands back, and the state that it leaves."""

import collections
import copy
import gc
import pickle
import weakref

import pytest
import torch
from pytest import approx
from torch import nn

import nbtime
from tests import zoo
from tests.tuning.planted import Planted, adamw, factors, images, rows, training
from tests.zoo import MS, assert_identical

pytestmark = pytest.mark.usefixtures("clock")
FASTER = factors(autocast=0.5, channels_last=0.8, inference_mode=0.9)
CHEAP = "autocast,channels-last,fused-optimizer,inference-mode"
START = """
from tests.tuning.planted import *
net = Planted(factors(autocast=0.5, channels_last=0.8))
opt = adamw(net)
step = training(net, opt, images())
"""


def took(clock, call):
    start = clock.now
    call()
    return clock.now - start


def test_pasted_code_is_as_fast_as_reported_and_assigns_none_of_the_users_names(notebook, clock):
    notebook.run(START + "group, state, with_autocast = 1, 2, 3\nstep()")
    run = notebook.run(f"%optime --tune --only {CHEAP} -v tuning step()")
    tuning, names = notebook.names["tuning"], notebook.names
    assert (
        run.text.startswith("140 ms → 50.0 ms, 2.80× faster\nstep() · cpu")
        and tuning.code in run.text
    )
    assert "nbtime" not in tuning.code and tuning.code.count("\n\n# ") == 4
    assert took(clock, names["step"]) == approx(140 * MS)
    notebook.run(tuning.code)
    assert took(clock, names["step"]) == approx(50 * MS)
    assert [names[name] for name in ("group", "state", "with_autocast")] == [1, 2, 3]


def test_an_import_takes_another_name_where_the_users_variable_has_its_own(notebook, clock):
    notebook.run(START + "wraps = 3\nfrom types import MethodType\nstep()")
    notebook.run("%optime --tune --only autocast -v tuning step()")
    code = notebook.names["tuning"].code
    assert "import wraps as wraps_\n" in code and "import MethodType\n" in code
    notebook.run(code)
    assert took(clock, notebook.names["step"]) == approx(90 * MS) and notebook.names["wraps"] == 3


def test_the_tuned_loop_follows_the_plain_loss_curve():
    def losses(is_tuned):
        torch.manual_seed(0)
        model = Planted(FASTER)
        step = training(model, adamw(model), images())
        step()  # The optimizer's state has the old layout.
        if is_tuned:
            nbtime.tune(step, only="channels-last,fused-optimizer").apply()
            assert not model.conv.weight.is_contiguous()
        return [step().item() for _ in range(50)]

    assert losses(True) == approx(losses(False), rel=1e-4)


@pytest.mark.parametrize("is_saved_tuned", [False, True])
def test_a_fused_optimizer_resumes_from_a_checkpoint_with_the_other_layout(is_saved_tuned):
    def start(is_tuned):
        torch.manual_seed(0)
        model = Planted(FASTER)
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=True)
        step = training(model, optimizer, images())
        if is_tuned:
            nbtime.tune(step, only="channels-last").apply()
            assert not model.conv.weight.is_contiguous()
        return step, [model, optimizer]

    step, first = start(is_saved_tuned)
    for _ in range(10):
        step()
    resumed, second = start(not is_saved_tuned)
    for saved, loading in zip(first, second, strict=True):
        loading.load_state_dict(copy.deepcopy(saved.state_dict()))
    assert [resumed().item() for _ in range(9)] == approx([step().item() for _ in range(9)], 1e-4)


def new_optimizer(model, optimizer):
    new = torch.optim.AdamW(model.parameters())
    new.load_state_dict(optimizer.state_dict())
    return new


def default_layout(model, optimizer):
    model.to(memory_format=torch.contiguous_format)
    return optimizer


def flat_gradients(model, optimizer):
    def assign(weight):
        weight.grad = weight.grad.contiguous()

    model.conv.weight.register_post_accumulate_grad_hook(assign)
    return optimizer


@pytest.mark.parametrize("later", [new_optimizer, default_layout, flat_gradients])
@pytest.mark.parametrize("onlys", [["channels-last,fused-optimizer"], CHEAP.split(",")[1:3]])
def test_a_fused_optimizer_stays_right_whatever_happens_to_the_layouts(later, onlys):
    def weight(onlys):
        torch.manual_seed(0)
        model, x = Planted(FASTER), images()
        optimizer = adamw(model)
        step = training(model, optimizer, x)
        for only in onlys:
            nbtime.tune(step, only=only).apply()
        assert bool(optimizer.param_groups[0]["fused"]) == bool(onlys)
        for _ in range(5):
            step()
        step = training(model, later(model, optimizer), x)
        for _ in range(5):
            step()
        return model.conv.weight

    torch.testing.assert_close(weight([]), weight(onlys))


def test_the_global_hook_outlives_a_reset_of_the_notebook(notebook):
    notebook.run(START + "%optime --tune --only channels-last,fused-optimizer -v tuning step()")
    notebook.run(notebook.names["tuning"].code)
    model, optimizer, step = (notebook.names[name] for name in ("net", "opt", "step"))
    step()
    notebook.run("%reset -f")
    model.to(memory_format=torch.contiguous_format)
    step()
    assert optimizer.state_dict()["state"][0]["exp_avg"].is_contiguous()


def test_the_global_hook_comes_only_with_apply_and_keeps_no_model_alive():
    model, before = Planted(FASTER), zoo.torch_state()
    tuning = nbtime.tune(step := training(model, adamw(model), images()), only=CHEAP)
    assert zoo.torch_state() == before
    tuning.apply()
    assert zoo.torch_state() != before
    find = weakref.ref(model.conv.weight)
    del model, step
    gc.collect()
    assert find() is None


@pytest.mark.parametrize("is_training", [False, True])
def test_inference_mode_leaves_an_inputs_gradient(is_training):
    model, x = Planted(FASTER).train(is_training), images()
    expected = torch.autograd.functional.jacobian(model, x)
    nbtime.tune(lambda: model(x), only="inference-mode").apply()
    assert model(x).is_inference()
    torch.testing.assert_close(torch.autograd.functional.jacobian(model, x), expected)


def test_apply_needs_no_variable_that_is_only_named_like_one_in_its_functions(notebook):
    notebook.run(START + "output, state = 1, None")
    notebook.run(f"%optime --tune --only {CHEAP} -v tuning step()")
    notebook.run("del output\ntuning.apply()")
    assert not notebook.names["net"].conv.weight.is_contiguous()


def test_the_code_says_which_outputs_autocast_leaves_in_bfloat16():
    def forward(self, x):
        return x, torch.distributions.Normal(self.inner(x), 1)

    model, x = zoo.Calls(forward, inner=Planted(FASTER)), images()
    tuning = nbtime.tune(lambda: model(x)[1].mean, only="autocast")
    tuning.apply()
    assert model(x)[1].mean.dtype is torch.bfloat16
    assert "except the tensors inside Normal" in tuning.code.replace("\n# ", " ")


def test_everything_is_as_it_was():
    job, log, recent, count = zoo.Training(), [], collections.deque(maxlen=5), 0

    def step():
        nonlocal count
        count += 1
        log.append(job.step())
        recent.append(count)

    before, attributes = job.state(), dict(vars(job.model))
    tuning = nbtime.tune(step, skip="compile", tolerance=1)
    assert rows(tuning)["autocast"].status == "no gain"
    assert_identical(job.state(), before)
    assert (
        vars(job.model) == attributes
        and (log, list(recent), count) == ([], [], 0)
        and not tuning.notes
    )


def test_a_tuned_model_can_be_copied_pickled_and_trained():
    model, x = nn.Sequential(Planted(FASTER)).eval(), images()
    tuning = nbtime.tune(lambda: model(x), only=CHEAP)
    assert len(tuning.kept) == 3
    tuning.apply()
    assert model(x).dtype is torch.float32 and model(x).is_inference()
    twin = copy.deepcopy(model)
    nn.init.zeros_(twin[0].linear.weight)
    assert not torch.equal(twin(x), model(x))
    model[0].costs = len
    assert pickle.loads(pickle.dumps(model))(x).shape == (8, 8)
    assert model.train()(x).requires_grad


def test_outputs_that_are_changed_in_place_get_no_grad():
    model, x = Planted(FASTER).eval(), images()
    tuning = nbtime.tune(lambda: model(x).add_(1), only="inference-mode")
    assert rows(tuning)["inference-mode"].title == "torch.no_grad"


@pytest.mark.parametrize(
    "set_up, statement, expression",
    [
        (
            "models = {'a\\nb': [Planted(FASTER)]}",
            "models['a\\nb'][0](x)",
            "models['a\\nb'][0].to(",
        ),
        ("a, b = Planted(FASTER), Planted(FASTER)", "a(x) + b(x)", "for module in (a, b):"),
        ("job = SimpleNamespace(net=Planted(FASTER))", "job.net(x)", "job.net.to("),
        ("run = Planted(FASTER).__call__", "run(x)", "run.__self__.to("),
        (
            "model = 1; run = (lambda model: lambda: model(x))(Planted(FASTER))",
            "run()",
            "model_ = inspect.getclosurevars(run).nonlocals['model']",
        ),
    ],
)
def test_the_code_names_objects_wherever_they_are_held(
    notebook, clock, set_up, statement, expression
):
    notebook.run(
        "from tests.tuning.test_code import *; from types import SimpleNamespace; x = images()"
    )
    notebook.run(set_up)
    tuning = notebook.result(f"%optime --tune --only channels-last {statement}")
    assert expression in tuning.code
    notebook.run(tuning.code)
    assert took(clock, lambda: notebook.run(statement)) == approx(tuning.after_s)


def test_a_model_that_the_code_builds_cannot_be_changed():
    tuning = nbtime.tune(lambda: Planted(FASTER)(images()), only="autocast")
    assert rows(tuning)["autocast"].reason == "no variable holds the model before the code runs"


def test_apply_takes_the_variable_as_it_is_now(notebook):
    notebook.run(START)
    tuning = notebook.result("%optime --tune --only channels-last step()")
    notebook.run(START)
    tuning.apply()
    assert not notebook.names["net"].conv.weight.is_contiguous()
    notebook.run("del net")
    with pytest.raises(nbtime.UsageError, match="net no longer exists"):
        tuning.apply()


def test_a_result_keeps_no_model_alive_and_a_saved_one_runs_no_code(tmp_path):
    models, x = [Planted(FASTER)], images()
    model = models[0]
    tuning = nbtime.tune(lambda: models[0](x), only=CHEAP, save=tmp_path / "tuning.json")
    for saved in (nbtime.load(tmp_path / "tuning.json"), pickle.loads(pickle.dumps(tuning))):
        assert saved.code == tuning.code != "" and saved.rows == tuning.rows
        with pytest.raises(nbtime.UsageError, match="A saved Tuning cannot be applied"):
            saved.apply()
    alive = weakref.ref(models.pop())
    del model
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    "cell, message",
    [
        ("%optime --tune --memory 1", "--memory cannot go with --tune"),
        ("%optime --tune -n 3 1", "-n cannot go with --tune"),
        ("%optime --only compile 1", "--only needs --tune"),
        ("%optime --tune --tolerance 2% 1", "--tolerance needs a number"),
        ("%%optime --tune n=1..4\nn", "leave out the axes"),
        ("%%optime --tune\n# optime: a\n1\n# optime: b\n2", "one piece of code"),
        ("%modeltree --tune 1", "%optime"),
    ],
)
def test_what_cannot_go_with_tune_is_refused(notebook, cell, message):
    assert message in notebook.refusal(cell)


def test_a_model_from_the_set_up_is_gone_and_the_output_says_where_to_paste(notebook):
    tuning = notebook.result(f"%%optime --tune --only autocast, int8{START}# optime:\nstep()")
    assert tuning.kept == ["autocast"] and rows(tuning)["int8"].status == "not applicable"
    assert "The set-up made net, and has been undone" in repr(tuning)


def test_progress_names_each_change(notebook):
    notebook.run(START)
    notebook.run(f"%optime --tune --only {CHEAP} step()")
    shown = " ".join(output.get("text/html", "") for output in notebook.shell.history)
    assert "Trying fused AdamW; 1.75× faster so far" in shown
