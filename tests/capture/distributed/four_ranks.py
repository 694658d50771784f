"""A job of four gloo ranks on loopback, forked from this process, which runs every case in turn.

Each rank has a fake clock of its own, on which a call costs more the higher the rank. So ranks that
are left to themselves choose different counts. Arguments: the cases to run, if not all.
It prints the name of each case that passed, and stops at the first that fails.
"""

import datetime
import faulthandler
import gc
import itertools
import multiprocessing.connection
import signal
import socket
import sys
from unittest import mock

import pytest
import torch
from torch import distributed, nn
from torch.distributed import _functional_collectives, fsdp
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh

import nbtime
from nbtime.capture.core import session
from nbtime.capture.distributed import rank_group, rendezvous
from nbtime.capture.torch_private import private
from nbtime.errors import RankError, UsageError
from tests import zoo
from tests.zoo import cost

SIZE, TIMEOUT_S = 4, 30
QUICK = {"budget": 0.006}
CASES = []


def case(function):
    CASES.append(function)
    return function


def gathered(value):
    values = [None] * SIZE
    distributed.all_gather_object(values, value)
    return values


def alike(value, ranks=range(SIZE)):
    values = gathered(value)
    return all(values[rank] == values[ranks[0]] for rank in ranks)


class Code:
    """Runs a collective in each group. On rank 1, the chosen calls raise `error`."""

    def __init__(self, *groups, fails=(), early=False, error=None, ms=0.1):
        self.groups, self.fails, self.early, self.ms = groups, fails, early, ms
        self.error, self.calls = error or (lambda: ValueError("planted")), 0

    def __call__(self, *args, **point):
        self.calls += 1
        fails = distributed.get_rank() == 1 and self.calls in self.fails
        if fails and self.early:
            raise self.error()
        for group in self.groups:
            distributed.all_reduce(total := torch.ones(3), group=group)
            assert total.tolist() == [distributed.get_world_size(group)] * 3
        cost(self.ms * (1 + distributed.get_rank()))
        if fails:
            raise self.error()


def raises_on_all(job, call, own=ValueError, others=RankError, text="Rank 1 raised ValueError: pl"):
    kind, text = (own, None) if job.rank == 1 else (others, text)
    with pytest.raises(kind, match=text) as raised:
        call()
    assert raised.type is kind
    return raised.value


class Job:
    def __init__(self, rank):
        self.rank, self.world = rank, distributed.group.WORLD
        mesh = init_device_mesh("cpu", (2, 2))
        self.column, self.row = mesh.get_group(0), mesh.get_group(1)
        self.chain = [distributed.new_group([i, i + 1]) for i in range(SIZE - 1)]


@case
def rows_and_columns(job):
    for tool in (nbtime.measure, lambda f, **k: nbtime.sweep({"a": f, "b": f}, **k)):
        result = tool(code := Code(job.row, job.column), **QUICK)
        assert alike(code.calls) and result.environment["ranks"] == 4


@case
def a_chain_of_groups(job):
    own = [group for i, group in enumerate(job.chain) if job.rank in (i, i + 1)]
    timing = nbtime.measure(code := Code(*own), budget=0.004 + job.rank / 1000)
    assert alike(code.calls) and timing.environment["ranks"] == 4


@case
def tensor_parallel_with_ddp(job):
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2), process_group=job.column)
    code = Code(job.row, ms=2)
    tree = nbtime.profile(lambda: (code(), model(torch.ones(2)).sum().backward()), **QUICK)
    assert alike(len(tree.traced_samples)) and tree.environment["ranks"] == 4


@case
def rows_on_their_own(job):
    code = Code(job.row)
    result = (
        nbtime.measure(code, **QUICK) if job.rank < 2 else nbtime.sweep(code, number=1, repeat=2)
    )
    assert alike(code.calls, (0, 1)) and alike(code.calls, (2, 3)) and not alike(code.calls)
    assert result.environment["ranks"] == 2


@case
def one_rank_alone(job):
    model = nn.parallel.DistributedDataParallel(zoo.Layer())
    if job.rank == 2:
        with torch.no_grad():
            timing = nbtime.measure(lambda: model(torch.ones(1)), **QUICK)
        assert "ranks" not in timing.environment
        with pytest.raises(ZeroDivisionError):
            nbtime.measure(lambda: 1 / 0)


@case
def communication_outside_the_timed_code(job):
    code, talk = Code(), Code(job.row, job.column, ms=0)
    assert "ranks" not in nbtime.measure(code, each=talk, **QUICK).environment
    assert alike(code.calls)
    sweep = nbtime.sweep(code := Code(ms=2), axes={"n": [1, 2, 3]}, setup=talk, max_call=0.007)
    assert [cell.skipped for cell in sweep.cells] == [False, True, True]
    assert alike(code.calls) and "ranks" not in sweep.environment


@case
def communication_in_a_later_call(job):
    for period, ms in (3, 2), (9, 0.1):
        quiet, talk = Code(ms=ms), Code(job.row, job.column, ms=0)

        def step(quiet=quiet, talk=talk, period=period):
            quiet()
            if quiet.calls % period == 0:
                talk()

        timing = nbtime.measure(step, budget=0.1 * ms)
        assert alike((quiet.calls, timing.number, len(timing.samples)))
        assert timing.environment["ranks"] == 4


@case
def accumulation_under_no_sync(job):
    model, code = nn.parallel.DistributedDataParallel(nn.Linear(2, 2)), Code()

    def step():
        code()
        with model.no_sync() if code.calls % 12 else torch.enable_grad():
            model(torch.ones(2)).sum().backward()

    assert nbtime.measure(step, **QUICK).environment["ranks"] == 4
    assert alike(code.calls) and code.calls > 12


def pass_on(job, last, source=lambda rank: rank - 1):
    if job.rank > 0:
        distributed.recv(torch.ones(1), source(job.rank))
    if job.rank < last:
        distributed.send(torch.ones(1), job.rank + 1)
    cost(0.1 * (1 + job.rank))


@case
def sends_and_receives(job):
    with pytest.MonkeyPatch.context() as patch:
        for source in (lambda rank: rank - 1, lambda rank: None):
            counts = None
            if job.rank < 3:  # They use the world's group, and the last rank takes no part.
                timing = nbtime.measure(lambda s=source: pass_on(job, 2, s), **QUICK)
                counts = timing.number, len(timing.samples), timing.environment["ranks"]
            assert alike(counts, (0, 1, 2)) and gathered(counts)[0][2] == 3
            # NCCL does not count them.
            patch.setattr(private, "collectives_so_far", lambda: {job.world: 0})


@case
def a_group_that_is_named(job):
    timing = nbtime.measure(code := Code(), group=job.row, **QUICK)
    assert alike(code.calls, (0, 1)) and alike(code.calls, (2, 3)) and not alike(code.calls)
    assert "ranks" not in timing.environment
    timing = nbtime.measure(code := Code(job.column), group=job.row, **QUICK)
    assert alike(code.calls) and timing.environment["ranks"] == 4
    if job.rank == 3:
        with pytest.raises(UsageError, match="Rank 3 is not in this group"):
            nbtime.measure(code, group=job.chain[0])
        with pytest.raises(UsageError, match="must be a process group.*not list"):
            nbtime.profile(code, group=[0, 1])


@case
def a_job_without_a_store(job):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rendezvous.job_store(), "has_store", False)
        nbtime.measure(code := Code(job.world, ms=1), **QUICK)
        assert alike(code.calls)
        raises_on_all(job, lambda: nbtime.measure(Code(job.world, fails=[2])))


@case
def an_error_in_any_call(job):
    for call, early in (1, False), (2, False), (4, False), (6, False), (8, True), (12, True):
        code = Code(job.row, job.column, fails=[call], early=early)
        raises_on_all(job, lambda code=code: nbtime.measure(code, number=5, repeat=3))
    code = Code(job.world, fails=range(3, 99))
    raises_on_all(job, lambda: nbtime.measure(code, number=5, repeat=3))
    for call in (1, 3):
        raises_on_all(job, lambda c=call: nbtime.measure(Code(fails=[c]), group=job.world))


@case
def an_error_around_the_calls(job):
    talk = Code(job.world)
    for call in (1, 3):
        each = Code(fails=[call])
        raises_on_all(job, lambda each=each: nbtime.measure(talk, each=each, group=job.world))
    raises_on_all(job, lambda: nbtime.measure(talk, each=Code(job.world, fails=[4]), number=2))
    raises_on_all(job, lambda: nbtime.sweep(talk, setup=Code(fails=[1]), group=job.world))
    raises_on_all(job, lambda: nbtime.sweep(talk, setup=Code(job.row, job.column, fails=[1])))
    code = Code(job.world, fails=[3])
    raises_on_all(job, lambda: nbtime.measure(code, number=1, repeat=1, lines=True))


@case
def state_is_restored(job):
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
    optimizer, before = torch.optim.SGD(model.parameters(), 0.1), model.module.weight.clone()
    for tool in (nbtime.measure, nbtime.profile):
        code = Code(fails=[4], ms=2)

        def step(code=code):
            model(torch.ones(2)).sum().backward()
            optimizer.step()
            code()

        raises_on_all(job, lambda tool=tool: tool(step))
        assert torch.equal(model.module.weight, before) and model.module.weight.grad is None


@case
def a_refusal_on_one_rank(job):
    def refused(call, text):
        raises_on_all(job, call, UsageError, UsageError, f"Rank 1 refused: {text}")

    talk, model, is_odd = Code(job.world), zoo.Layer(), job.rank == 1
    refused(lambda: nbtime.measure(talk, group=job.world, budget=-1 if is_odd else 1), "budget")
    refused(lambda: nbtime.measure(talk, group=job.world, items=-1 if is_odd else 1), "items")
    refused(
        lambda: nbtime.profile(lambda: (talk(), is_odd or model(torch.ones(1)))), "This code calls"
    )
    with pytest.raises(UsageError, match="rank 0 has 1 variant, repeat=2, rank 1 .*repeat=3"):
        nbtime.measure(talk, repeat=2 + is_odd)


@case
def an_interrupt_on_one_rank(job):
    def interrupted(code):
        raises_on_all(
            job, lambda: nbtime.measure(code, number=2, repeat=9),
            KeyboardInterrupt, KeyboardInterrupt, "Rank 1 was interrupted",
        )  # fmt: skip
        assert len(nbtime.last().samples) == 2
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler

    interrupted(Code(job.world, fails=[6], error=KeyboardInterrupt))
    talk = Code(job.world)

    def between_collectives():
        talk()
        if job.rank == 1 and talk.calls == 11:
            signal.raise_signal(signal.SIGINT)
        talk()

    interrupted(between_collectives)


@case
def a_sweep_goes_on_in_step(job):
    talk, calls = Code(job.row, job.column), itertools.count()

    def set_up(n):
        if (job.rank, n) == (3, 2):
            raise MemoryError("in the set-up")
        return n

    def flaky(n):
        talk()
        if (job.rank, n) == (2, 1) or (job.rank == 0 and n == 3 and next(calls) == 2):
            raise ValueError(f"at {n}")

    sweep = nbtime.sweep(
        {"flaky": flaky, "sound": talk}, axes={"n": [1, 2, 3, 4]}, setup=set_up, number=2, repeat=2
    )
    planted = [(2, "ValueError: at 1"), None, *[(3, "MemoryError: in the set-up")] * 2]
    planted += [(0, "ValueError: at 3"), None, None, None]
    assert [cell.error for cell in sweep.cells] == [
        one and (one[1] if one[0] == job.rank else "RankError: Rank {} raised {}".format(*one))
        for one in planted
    ]
    assert alike(talk.calls)


@case
def a_failure_from_before_the_ranks_knew_of_each_other(job):
    variants = {"quiet": Code(fails=[1]), "talk": Code(job.world)}
    with pytest.raises((ValueError, RankError), match="planted"):
        nbtime.sweep(variants, **QUICK)
    assert [bool(cell.error) for cell in nbtime.last().cells] == [True, False]
    with pytest.raises(UsageError, match="out of step.*Rank 1 raised ValueError: planted.*group="):
        nbtime.sweep(Code(job.world), axes={"n": [1, 2]}, setup=Code(fails=[1]))


@case
def a_collective_that_was_left_out(job):
    """The others are blocked in the user's collective, until the failed rank makes it by hand."""
    for first, second in (job.world, job.world), (job.row, job.column):

        def code(n, first=first, second=second):
            Code(first, fails=[1])()
            Code(second)()

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(rank_group, "FAILURE_TIMEOUT_S", 0.1)
            error = raises_on_all(job, lambda: nbtime.sweep(code, axes={"n": [1, 2]}, setup=Code()))
        if job.rank == 1:
            assert "The other ranks did not answer" in error.__notes__[0]
            Code(second)()
        distributed.barrier()
        assert (
            nbtime.measure(Code(second), number=1, repeat=1).environment["ranks"] == second.size()
        )


@case
def a_collective_that_was_left_out_and_does_not_block(job):
    started = []

    def set_up(n):
        Code(fails=[1])()
        started.append(distributed.all_reduce(torch.ones(1), async_op=True))

    error = raises_on_all(
        job, lambda: nbtime.sweep(Code(), axes={"n": [1, 2]}, setup=set_up, group=job.world)
    )
    assert "skipped collectives" in " ".join([str(error), *getattr(error, "__notes__", [])])
    (started[0] if started else distributed.all_reduce(torch.ones(1), async_op=True)).wait()


@case
def the_store_does_not_fill_up(job):
    def keys_after(repeat):
        nbtime.measure(Code(job.world), number=1, repeat=repeat)
        distributed.barrier()
        return gathered(job.store.num_keys())[0]

    assert keys_after(1) == keys_after(5)


@case
def a_group_gathers_its_own_ranks_and_a_bad_result_raises_on_all(job):
    timing = nbtime.measure(lambda: cost(1 + job.rank), repeat=3)
    pair = distributed.new_group([1, 3])
    if job.rank in (1, 3):
        records = nbtime.gather(timing, group=pair).to_records()
        assert [(r["dist_rank"], round(r["median_s"] * 1e3)) for r in records] == [(1, 2), (3, 4)]
    with pytest.raises(UsageError, match="rank 2 gave a NoneType"):
        nbtime.gather(None if job.rank == 2 else timing)


@case
def waiting_inside_a_sharded_model_is_not_its_work(job):
    if not hasattr(torch.cpu.Stream, "record_event"):  # This torch cannot run FSDP2 on the CPU.
        return
    model = nn.Sequential(zoo.Layer(2), zoo.Layer(7 if job.rank == 1 else 2))
    mesh, x = init_device_mesh("cpu", (SIZE,)), torch.ones(2)
    for layer in model:
        fsdp.fully_shard(layer, mesh=mesh)
    fsdp.fully_shard(model, mesh=mesh)
    sharding = sys.modules["torch.distributed.fsdp._fully_shard._fsdp_param_group"]
    copy_out, methods = sharding.foreach_all_gather_copy_out, dict(vars(sharding.FSDPParamGroup))

    def late(*args):  # A real wait takes no time on the fake clock.
        cost(0 if job.rank == 1 else 9)
        return copy_out(*args)

    def step():
        model(x).sum().backward()

    def named(tree):
        findings = nbtime.gather(tree).findings
        return [(f.where["dist_rank"], f.module, round(f.value * 1e3, 3)) for f in findings]

    with mock.patch.object(sharding, "foreach_all_gather_copy_out", late):
        assert named(nbtime.profile(step, repeat=1)) == [(1, "model.1", 5)]
        nbtime.decorate(model, every=2)
        for _ in range(5):
            step()
        assert named(nbtime.tree(model)) == [(1, "model.1", 25)]
    nbtime.undecorate(model)
    assert dict(vars(sharding.FSDPParamGroup)) == methods


@case
def a_slow_loader_is_named_and_not_those_who_wait_for_its_gradients(job):
    def wait_for_gradients(state, bucket):  # A real wait takes no time on the fake clock.
        private.after_backward_pass(lambda: cost(0 if job.rank == 3 else 6))
        return default_hooks.allreduce_hook(None, bucket)

    for decorates_wrapper in (True, False):
        model = nn.parallel.DistributedDataParallel(zoo.Layer(2, 2))
        model.register_comm_hook(None, wait_for_gradients)
        nbtime.decorate(model if decorates_wrapper else model.module)
        for _ in range(9):
            cost(7 if job.rank == 3 else 1)
            model(torch.ones(2)).sum().backward()
        tree = nbtime.tree(model)
        (slow,) = nbtime.gather(tree).findings
        nbtime.undecorate(model)
        assert (slow.where["dist_rank"], slow.module) == (3, "between calls")
        assert (slow.value, tree.between_s) == pytest.approx((0.048, 0.056))
        assert tree.between_wait_s == pytest.approx(0 if job.rank == 3 else 0.048, abs=1e-6)


@case
def waits_for_futures_barriers_and_functional_collectives_are_seen(job):
    def reduced(x):
        return _functional_collectives.all_reduce(x, "sum", distributed.group.WORLD)

    ways = {
        "future": lambda x: distributed.all_reduce(x, async_op=True).get_future().wait(),
        "barrier": lambda x: distributed.monitored_barrier(),
        "used": lambda x: reduced(x) + 1,
        "awaited": lambda x: reduced(x).wait(),
        "plain": lambda x: x + 1,
    }

    def forward(self, x):
        for name in ways:
            getattr(self, name)(x.detach().clone())
        return self.layer(x)

    waiters = {name: zoo.Calls(lambda _, x, way=way: way(x)) for name, way in ways.items()}
    model = nn.parallel.DistributedDataParallel(zoo.Calls(forward, layer=zoo.Layer(2), **waiters))

    def step():
        model(torch.ones(2)).sum().backward()

    traced = nbtime.profile(step, repeat=2)
    nbtime.decorate(model)
    for _ in range(4):
        step()
    accumulated = nbtime.tree(model)
    nbtime.undecorate(model)
    for tree in (traced, accumulated):
        rows = {row.path: row for row in tree.rows}
        waited = [name for name in ways if rows[f"module.{name}"].wait_samples]
        assert waited == ["future", "barrier", "used", "awaited"], waited


@case
def the_wait_of_a_compiled_wrapper_is_communication(job):
    model = torch.compile(nn.parallel.DistributedDataParallel(nn.Linear(2, 2)), backend="eager")
    tree = nbtime.profile(lambda: model(torch.ones(2)).sum().backward(), repeat=2)
    assert "communication" in [row.model for row in tree.rows]


def run_rank(rank, listener, cases):
    faulthandler.dump_traceback_later(TIMEOUT_S, exit=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    timeout = datetime.timedelta(seconds=TIMEOUT_S)
    host = {"is_master": True, "master_listen_fd": listener.fileno()} if rank == 0 else {}
    store = distributed.TCPStore(
        *listener.getsockname(), SIZE, timeout=timeout, use_libuv=False, **host
    )
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=SIZE, timeout=timeout)
    job = Job(rank)
    job.store = store
    session.clock = zoo.FakeClock()
    zoo.spend = session.clock.advance
    for one in cases:
        faulthandler.dump_traceback_later(TIMEOUT_S, exit=True)
        state = zoo.torch_state()
        one(job)
        assert zoo.torch_state() == state
        assert gathered(rank) == list(range(SIZE))  # All passed, and the job is still usable.
        if rank == 0:
            print(one.__name__, flush=True)


def main(names):
    torch.optim.SGD([nn.Parameter(torch.ones(1))])  # These load code, once for all ranks.
    nbtime.profile(lambda: nn.ReLU()(torch.ones(1)), repeat=1, lines=True)
    gc.freeze()  # Failed points and optimizers have every object searched.
    cases = [one for one in CASES if not names or one.__name__ in names]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        fork = multiprocessing.get_context("fork").Process
        ranks = [fork(target=run_rank, args=(rank, listener, cases)) for rank in range(SIZE)]
        for rank in ranks:
            rank.start()
        running = {rank.sentinel: rank for rank in ranks}
        while running and not any(rank.exitcode for rank in ranks):
            for ended in multiprocessing.connection.wait(running):
                running.pop(ended).join()
        for rank in running.values():
            rank.kill()
    return any(rank.exitcode != 0 for rank in ranks)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
