"""The rule: holders of tensors and overwritten files go back, and other changes are named."""

import contextlib
import copy
import functools
import gc
import itertools
import random
import shutil
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy
import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import nbtime
from nbtime.capture.state import snapshot
from nbtime.capture.state.files import backups
from nbtime.notes import OF_ALL_VARIANTS
from tests.capture.state.deep import describe, files_in
from tests.shell import Notebook
from tests.zoo import cost

pytestmark = pytest.mark.usefixtures("clock")
POOL = ThreadPoolExecutor(1)
HELD = None


class Swapped(nn.Linear):
    pass


class Average:
    def __init__(self, parameters):
        self.shadow, self.updates, self.log = [p.detach().clone() for p in parameters], 0, []

    def update(self):
        self.updates += 1
        self.log.append(self.updates)
        self.shadow[0].add_(1)
        self.shadow[1] = self.shadow[1] + 1


def make_job():
    """All that is put back, two steps into training; and the user's own things."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 4))
    model.config = SimpleNamespace(scale=1.0, sizes=[4], inner={"deep": SimpleNamespace(k=1)})
    teacher = copy.deepcopy(model).requires_grad_(False)
    parametrizations.weight_norm(model[3])
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    owned = SimpleNamespace(model=model, teacher=teacher, optimizer=optimizer)
    owned.scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
    owned.generators = torch.Generator(), numpy.random.default_rng(0), random.Random(0)
    train(owned), train(owned)
    owned.batch, owned.array = torch.ones(3), numpy.ones(3)
    owned.average = Average(teacher.parameters())
    owned.cache = {"keys": [torch.ones(2)], "length": 2}
    owned.sampler = SimpleNamespace(generator=random.Random(1), epoch=0)
    mine = {"my_list": [1], "my_dict": {}, "my_set": set()}
    mine |= {"my_object": SimpleNamespace(n=0), "my_items": iter(range(999))}
    return SimpleNamespace(owned=owned, old_alias=teacher[0].bias.numpy()), mine


def train(owned):
    x = torch.randn(6, 4, generator=owned.generators[0]) * owned.model.config.scale
    x = (x + owned.generators[1].normal() + owned.generators[2].random()).to(owned.model[0].weight)
    owned.optimizer.zero_grad(set_to_none=False)
    loss = (owned.model(x).float() - owned.teacher(x.float())).square().mean()
    loss.backward()
    owned.optimizer.step()
    owned.scheduler.step()
    return loss.item()


def on_a_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


TENSORS = {
    "weight": lambda owned: owned.model[0].weight,
    "frozen weight": lambda owned: owned.teacher[0].weight,
    "buffer": lambda owned: owned.model[1].running_mean,
    "gradient": lambda owned: owned.model[0].bias.grad,
    "moment": lambda owned: owned.optimizer.state[owned.model[0].weight]["exp_avg"],
    "batch": lambda owned: owned.batch,
    "average": lambda owned: owned.average.shadow[0],
}
ALIASES = {
    "itself": torch.no_grad()(lambda t: t.add_(1)),
    "data": lambda t: t.data.neg_(),
    "slice": lambda t: t.detach()[1:2].fill_(7),
    "mask": lambda t: t.data.__setitem__(t == t.max(), 5),
    "foreach": lambda t: torch._foreach_add_([t.data], 2),
    "out": lambda t: torch.add(t.data, 3, out=t.data),
    "other dtype": lambda t: t.data.view(torch.uint8).zero_(),
    "storage": lambda t: t.untyped_storage().fill_(1),
    "numpy": lambda t: t.detach().numpy().fill(2),
    "dlpack": lambda t: torch.from_dlpack(t.detach()).add_(1),
    "new data": lambda t: setattr(t, "data", t.data + 1),
    "thread": lambda t: on_a_thread(lambda: t.data.add_(1)),
    "pool": lambda t: POOL.submit(t.data.add_, 1).result(),
}


def hook(*_):
    return None


def unparametrize(module):
    if parametrize.is_parametrized(module):
        parametrize.remove_parametrizations(module, "weight")


OF_MODELS = {
    "mode": lambda o: o.model.eval(),
    "freezing": lambda o: o.model[1].requires_grad_(False),
    "dtype": lambda o: o.model.double(),
    "no gradients": lambda o: o.model[1].zero_grad(),
    "attribute": lambda o: setattr(o.model[2], "p", 0.1),
    "new attribute": lambda o: setattr(o.model, "extra", nn.Parameter(torch.ones(1))),
    "child": lambda o: o.model.__setitem__(2, nn.Tanh()),
    "config": lambda o: setattr(o.model.config, "scale", 2.0),
    "config's list": lambda o: o.model.config.sizes.append(1),
    "config's depths": lambda o: setattr(o.model.config.inner["deep"], "k", 2),
    "class": lambda o: setattr(o.teacher[0], "__class__", Swapped),
    "parametrization": lambda o: parametrize.register_parametrization(
        o.teacher[3], "bias", nn.Tanh()
    ),
    "no parametrization": lambda o: unparametrize(o.model[3]),
    "pruning": lambda o: prune.l1_unstructured(o.teacher[1], "weight", 1),
    "forward hook": lambda o: o.model.register_forward_hook(hook, with_kwargs=True),
    "backward hook": lambda o: o.model[0].register_full_backward_hook(hook),
    "state dict hook": lambda o: o.model.register_state_dict_pre_hook(hook),
    "tensor hook": lambda o: o.model[0].weight.register_hook(hook),
    "accumulation hook": lambda o: o.model[0].bias.register_post_accumulate_grad_hook(hook),
    "step hook": lambda o: o.optimizer.register_step_post_hook(hook),
    "rate": lambda o: o.optimizer.param_groups[0].update(lr=5.0),
    "group": lambda o: o.optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))]}),
    "loading": lambda o: o.optimizer.load_state_dict(copy.deepcopy(o.optimizer.state_dict())),
    "schedule": lambda o: o.scheduler.step(),
    "draws": lambda o: [torch.rand(1), o.generators[1].random(), o.generators[2].random()],
    "array": lambda o: o.array.fill(4),
    "average": lambda o: o.average.update(),
    "cache": lambda o: o.cache.update(keys=[torch.cat(2 * o.cache["keys"])], length=4),
    "sampler": lambda o: setattr(o.sampler, "epoch", o.sampler.generator.random()),
}
OF_THE_USER = {
    "my_list": lambda items: items.append(1),
    "my_dict": lambda entries: entries.update({len(entries): 1}),
    "my_set": lambda members: members.add(1),
    "my_object": lambda thing: setattr(thing, "n", thing.n + 1),
    "my_items": next,
}
OF_FILES = {
    "save": lambda folder: torch.save(torch.rand(3), folder / "best.pt"),
    "text": lambda folder: (folder / "notes.txt").write_text("other"),
    "delete": lambda folder: (folder / "old.pt").unlink(missing_ok=True),
    "folder": lambda folder: shutil.rmtree(folder / "run", ignore_errors=True),
    "replace": lambda folder: [(new := folder / "t").touch(), new.replace(folder / "notes.txt")],
}
#: These come first, while the model still suits them.
FIRST = {
    "training": lambda job: train(job.owned),
    "earlier numpy alias": lambda job: job.old_alias.fill(3),
    "writing what is there": lambda job: job.owned.batch.mul_(1),
}


def in_a_global(job, run):
    global HELD
    HELD = job
    return lambda *_: run(HELD)


def in_a_chain(job, run):
    link = job
    for _ in range(40):
        link = [link]

    def call(*_, inner=link):
        while isinstance(inner, list):
            inner = inner[0]
        run(inner)

    return call


def in_a_long_list(job, run):
    items = [*([i] for i in range(1500)), job]
    return lambda *_: run(items[-1])


def in_a_class(job, run):
    holder = type("Holder", (), {"job": job, "call": lambda self, *_: run(self.job)})
    return holder().call


HOLDERS = {
    "closure": lambda job, run: lambda *_: run(job),
    "partial": lambda job, run: functools.partial(lambda job, *_: run(job), job),
    "global": in_a_global,
    "chain": in_a_chain,
    "long list": in_a_long_list,
    "class": in_a_class,
}


def idle(*_):
    cost(5)


def in_a_magic(magic):
    def run(code):
        with Notebook("import torch, nbtime\n%load_ext nbtime") as notebook:
            notebook.names["code"] = code
            if error := notebook.attempt(f"{magic} -q code(); torch.nn.Identity()(1)").error:
                raise error
        return nbtime.last()

    return run


PLACES = {
    "timed": lambda code: nbtime.measure(code, number=1, repeat=2),
    "set-up": lambda code: nbtime.sweep(idle, setup=code, number=1, repeat=1),
    "each": lambda code: nbtime.measure(idle, each=code, number=1, repeat=1),
    "variant": lambda code: nbtime.sweep({"a": idle, "b": code, "c": code}, number=1, repeat=2),
    "traced": lambda code: nbtime.profile(lambda: [code(), nn.Identity()(1)], repeat=1),
    "%optime": in_a_magic("%optime -n1 -r2"),
    "%modeltree": in_a_magic("%modeltree -r1"),
}
#: What stops the code, and in which call.
ENDINGS = [None, None, *itertools.product([ZeroDivisionError, KeyboardInterrupt], [1, 2])]


def some(table, most):
    return st.lists(st.sampled_from(sorted(table)), max_size=most, unique=True)


@pytest.fixture(autouse=True)
def small_heap():
    """Keep the objects of other tests out of the search for schedulers."""
    make_job()
    gc.freeze()
    yield
    gc.unfreeze()


def check(
    first=(),
    writes=(),
    of_models=(),
    of_the_user=(),
    holder="closure",
    place="timed",
    size="small",
    of_files=(),
    ending=None,
):
    def run(job):
        cost(5)
        for name in first:
            if name != "training" or job.owned.model.config.sizes == [4]:
                FIRST[name](job)
        for tensor, alias in writes:
            if (target := TENSORS[tensor](job.owned)) is not None:
                ALIASES[alias](target)
        if job.owned.model.config.sizes == [4]:  # Some of these cannot be made twice.
            for name in of_models:
                OF_MODELS[name](job.owned)
            job.owned.model.config.sizes.append(0)
        for name in of_the_user:
            OF_THE_USER[name](mine[name])
        for name in of_files:
            OF_FILES[name](folder)
        if ending and next(calls) >= ending[1]:
            raise ending[0]

    (job, mine), calls = make_job(), itertools.count(1)
    owned, before = describe(job.owned), {name: describe(v) for name, v in mine.items()}
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).joinpath("run").mkdir()
        for file in ("best.pt", "notes.txt", "old.pt", "run/last.pt"):
            (folder / file).write_text(file)
        files = files_in(folder)
        for limit in {"medium": ["SMALL"], "large": ["SMALL", "MEDIUM"]}.get(size, ()):
            patch.setattr(snapshot, f"{limit}_BYTES", 0)
        with contextlib.suppress(*(ending or ())[:1]):
            result = PLACES[place](HOLDERS[holder](job, run))
        assert files_in(folder) == files
    assert describe(job.owned) == owned
    if not ending:
        kept = {name for name, value in mine.items() if describe(value) != before[name]}
        losses = " ".join(note for note in result.notes if note.code in OF_ALL_VARIANTS)
        assert kept == {name for name in mine if name in losses} and bool(losses) == bool(kept)
        # An object with no tensor goes back only where the calls differ.
        assert kept == set(of_the_user) or (
            result.environment["reset"] and kept == set(of_the_user) - {"my_object"}
        )
    trained = [train(job.owned) for _ in range(3)]
    untimed, _ = make_job()
    assert trained == [train(untimed.owned) for _ in range(3)]


@settings(max_examples=120, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
@given(
    first=some(FIRST, 2),
    writes=st.lists(
        st.tuples(*map(st.sampled_from, (sorted(TENSORS), sorted(ALIASES)))), max_size=2
    ),
    of_models=some(OF_MODELS, 3),
    of_the_user=some(OF_THE_USER, 2),
    holder=st.sampled_from(sorted(HOLDERS)),
    place=st.sampled_from(sorted(PLACES)),
    size=st.sampled_from(["small", "medium", "large"]),
    of_files=some(OF_FILES, 3),
    ending=st.sampled_from(ENDINGS),
)
def test_any_program_obeys_the_rule(**program):
    check(**program)


@pytest.mark.parametrize("alias", ALIASES)
def test_each_alias_past_the_copy_limit(alias):
    check(writes=[(tensor, alias) for tensor in TENSORS], size="large")


@pytest.mark.parametrize("name", OF_MODELS)
def test_each_change_is_a_change_and_is_restored(name):
    job, _ = make_job()
    before = describe(job.owned)
    OF_MODELS[name](job.owned)
    assert describe(job.owned) != before
    check(of_models=[name], place="variant")


def test_the_check_fails_when_nothing_is_restored(monkeypatch):
    monkeypatch.setattr(snapshot.Snapshot, "write", lambda self, changes: None)
    with pytest.raises(AssertionError):
        check(writes=[("buffer", "data")])


def test_the_check_fails_when_files_are_not_restored(monkeypatch):
    monkeypatch.setattr(backups.Backups, "restore", lambda self: None)
    with pytest.raises(AssertionError):
        check(of_files=["save"])
