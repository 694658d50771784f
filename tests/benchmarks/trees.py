import copy
import functools
import statistics
import time

import torch
from torch import nn

import nbtime
from nbtime import units
from nbtime.capture.torch_private import private
from tests.benchmarks import faults, tools
from tests.benchmarks.tools import Figure, at_most, must_miss, one_thread, ratios_to_first, seconds
from tests.zoo import cost, small_gpt2


def _add_hooks(model):
    """What people write by hand: forward times only."""
    starts, totals = {}, dict.fromkeys(model.modules(), 0.0)

    def before(module, args):
        starts[module] = time.perf_counter()

    def after(module, args, output):
        totals[module] += time.perf_counter() - starts[module]

    return [
        h
        for m in model.modules()
        for h in (m.register_forward_pre_hook(before), m.register_forward_hook(after))
    ]


def _warm_up_calls(calls):
    return max(calls // 2, 2)


def traced_seconds(run, calls):
    """The wall time of `calls` traced runs, with all that nbtime does in and between them.

    The timed function reads the clock itself. `profile` mixes in untraced runs: their own time is
    taken off, and the rest of the span is charged to the traced ones.
    """
    untraced_call, stamps = nn.Module.__call__.__code__, []

    def stamped():
        start = tools.clock()
        run()
        stamps.append((start, tools.clock(), nn.Module.__call__.__code__ is not untraced_call))

    nbtime.profile(stamped, repeat=_warm_up_calls(calls) + calls)
    traced = [number for number, (_, _, is_traced) in enumerate(stamps) if is_traced]
    first, last = traced[-calls - 1], traced[-1]
    untraced_s = sum(end - start for start, end, is_traced in stamps[first:last] if not is_traced)
    return stamps[last][0] - stamps[first][0] - untraced_s


def _overheads(title, model, run, target, calls):
    """All tools take turns on the same model, so that its weights sit in the same memory."""

    def block():
        [run() for _ in range(_warm_up_calls(calls))]
        return seconds(lambda: [run() for _ in range(calls)])

    def decorated():
        nbtime.decorate(model)
        try:
            return block()
        finally:
            nbtime.undecorate(model)

    def hooked():
        handles = _add_hooks(model)
        try:
            return block()
        finally:
            [handle.remove() for handle in handles]

    def profiled():
        with torch.profiler.profile():
            return block()

    def over_plain(timer, rounds):
        return ratios_to_first({"plain": block, "tool": timer}, rounds)["tool"]

    figure = at_most(f"{title}: decorate", over_plain(decorated, 60), target)
    yield figure
    with faults.costly_clock(ms=0.03):
        faulty = at_most(title, over_plain(decorated, 6), target)
    yield must_miss("30 µs in every reading of the clock", faulty, figure)
    traced = over_plain(lambda: traced_seconds(run, calls), 30)
    peers = {"plain": block, "forward hooks": hooked, "torch.profiler, before parsing": profiled}
    ratios = ratios_to_first(peers, 12)
    yield at_most("    %modeltree", traced, ratios["torch.profiler, before parsing"])
    for name, ratio in ratios.items():
        yield Figure(f"    {name}", f"{ratio:.3f}×")


def overhead():
    """wall time over the plain model's, one thread"""
    tiny = nn.Sequential(*[nn.Sequential(nn.Linear(32, 32), nn.ReLU()) for _ in range(100)])
    gpt2, x = small_gpt2(), torch.randn(4, 32)
    short, long = torch.randint(2000, (1, 16)), torch.randint(2000, (2, 64))

    def train_tiny():
        tiny(x).sum().backward()

    def train_gpt2():
        gpt2(long, labels=long).loss.backward()

    with one_thread():
        with torch.no_grad():
            yield from _overheads("100 tiny blocks", tiny, lambda: tiny(x).shape, 1.20, 16)
            gpt2.eval()
            yield from _overheads("GPT-2, 1×16", gpt2, lambda: gpt2(short).logits.shape, 1.03, 8)
        yield from _overheads("100 tiny blocks with backward", tiny, train_tiny, 1.30, 8)
        gpt2.train()
        yield from _overheads("GPT-2 with backward, 2×64", gpt2, train_gpt2, 1.05, 2)


def _floor(model, x, reads_clock, times_placing=False, walks=False):
    """The time of one training step with the least that tracing needs, on 100 tiny blocks.

    Each module gets a wrapper, and one node of each leaf a hook. A tree's total leaves out the
    placing of the hooks, and a decorated model's caller waits for it. With `walks`, every node's
    number is read, as it must be where the graph's shape is not known.
    """
    times, now, number = [0.0], time.perf_counter, private.next_node_number

    def wrapper(module, *args):
        if not reads_clock:
            return module.forward(*args)
        start, _ = now(), number()
        value = module.forward(*args)
        times[0], _ = times[0] + now() - start, number()
        return value

    def hook(gradient):
        if reads_clock:
            times[0] = now() - times[0]

    carrier = private.hook_carrier(hook)

    def step():
        start = now()
        loss = model(x).sum()
        placing_starts, node = now(), loss.grad_fn
        todo = [node] * walks
        for parent in todo:
            for child, _ in parent.next_functions:
                if child and getattr(child, private.NODE_NUMBER)() != private.LEAF_NUMBER:
                    todo.append(child)
        while node := (edges := node.next_functions)[len(edges) // 2][0]:
            getattr(node, private.SHARE_HOOKS)(carrier)
        left_out_s = 0.0 if times_placing else now() - placing_starts
        loss.backward()
        del loss, todo  # The plain step frees its graph too.
        return now() - start - left_out_s

    for module in model.modules():
        setattr(module, private.CALL_SLOT, functools.partial(wrapper, module))
    try:
        return statistics.median(step() for _ in range(30))
    finally:
        for module in model.modules():
            delattr(module, private.CALL_SLOT)


def tree_totals():
    """a tree's total over a plain clock's time for the same run, 100 tiny blocks, one thread"""
    tiny = nn.Sequential(*[nn.Sequential(nn.Linear(32, 32), nn.ReLU()) for _ in range(100)])
    x = torch.randn(4, 32)

    def figure(title, run, rounds):
        timers = {
            "plain": lambda: statistics.median(seconds(run) for _ in range(30)),
            "tree": lambda: nbtime.profile(run, repeat=30).total_s,
        }
        return at_most(title, ratios_to_first(timers, rounds)["tree"], 1.2)

    for title, run in [
        ("inference", torch.no_grad()(lambda: tiny(x))),
        ("training", lambda: tiny(x).sum().backward()),
    ]:
        with one_thread():
            yield (sound := figure(title, run, 15))
            with faults.costly_clock(ms=0.003):
                yield must_miss("3 µs in every reading of the clock", figure(title, run, 3), sound)
    with one_thread():
        timers = {
            "plain": lambda: statistics.median(seconds(run) for _ in range(30)),
            "empty wrappers and hooks": lambda: _floor(tiny, x, reads_clock=False),
            "ones that only read the clock and the node number": lambda: _floor(tiny, x, True),
            "the same with the placing of the hooks, as in decorate": lambda: _floor(
                tiny, x, True, times_placing=True
            ),
            "the same with a bare walk of the graph": lambda: _floor(tiny, x, True, True, True),
        }
        for name, ratio in ratios_to_first(timers, 9).items():
            yield Figure(f"    {name}", f"{ratio:.3f}×")


def many_modules():
    """tracing and drawing a large model"""
    sizes, x = {}, torch.ones(1, 4)
    for count in (1_000, 10_000):
        groups = [[nn.Linear(4, 4) for _ in range(99)] for _ in range(count // 100)]
        model, pages = nn.Sequential(*[nn.Sequential(*group) for group in groups]), []

        def trace(model=model, pages=pages):
            tree = nbtime.profile(lambda: model(x))
            pages += [tree._repr_html_(), repr(tree)]

        sizes[count] = seconds(trace), len(pages[0].encode())
    yield at_most("10,000 modules", sizes[10_000][0], 3, units.seconds)
    yield at_most("their output", sizes[10_000][1], 10**6, "{:,} bytes".format)
    for index, name in enumerate(("time", "size of the HTML")):
        yield at_most(
            f"{name}, 10,000 modules over 1,000",
            sizes[10_000][index] / sizes[1_000][index],
            10,
            "{:.1f}×".format,
        )


def comparisons():
    """trees of a small GPT-2, taken one after the other"""
    model, ids = small_gpt2().eval(), torch.randint(2000, (2, 64))
    leaves = {path for path, module in model.named_modules() if not list(module.children())}

    def tree(model):
        with torch.no_grad():
            return nbtime.profile(lambda: model(ids))

    def called(comparison):
        records = comparison.to_records()
        return [
            r["path"]
            for r in records
            if r["path"] in leaves and r["verdict"] in ("faster", "slower")
        ]

    slower, path = copy.deepcopy(model), "transformer.h.3.mlp.c_fc"
    slower.get_submodule(path).register_forward_hook(lambda *_: cost(2))
    change = nbtime.compare(tree(model), tree(slower))
    top = change.to_records()[0]
    is_right = (top["path"], top["verdict"], called(change)) == (path, "slower", [path])
    yield Figure(
        "2 ms added to one layer: top row, leaves called",
        f"{top['verdict']}, {len(called(change))}",
        "slower, 1",
        is_right,
    )
    alarms = sum(bool(called(nbtime.compare(tree(model), tree(model)))) for _ in range(20))
    yield at_most("same model, trials of 20 with a leaf called", alarms, 1, str)


ALL = [overhead, tree_totals, many_modules, comparisons]
