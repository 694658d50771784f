import copy
import time

import torch
from torch import nn

import nbtime
from nbtime import units
from tests.benchmarks.tools import Figure, at_most, one_thread, ratios_to_first, seconds
from tests.zoo import cost, rows, small_gpt2

_backward_ends = []


class _SlowBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, backward_ms):
        ctx.backward_ms = backward_ms
        return x

    @staticmethod
    def backward(ctx, grad):
        # Counted from the end of the node before, so that autograd's own cost lies inside it too.
        deadline = (_backward_ends or [time.perf_counter()])[-1] + ctx.backward_ms / 1e3
        while time.perf_counter() < deadline:
            pass
        _backward_ends.append(time.perf_counter())
        return grad, None


class _Planted(nn.Module):
    def __init__(self, forward_ms, backward_ms, *children):
        super().__init__()
        self.costs, self.inner = (forward_ms, backward_ms), nn.ModuleList(children)
        self.order = children

    def forward(self, x):
        for child in self.order:
            x = child(x)
        # A deadline, so that torch's own cost for the call lies inside the planted time.
        deadline = time.perf_counter() + self.costs[0] / 1e3
        x = _SlowBackward.apply(x, self.costs[1])
        while time.perf_counter() < deadline:
            pass
        return x


def planted_tree():
    """worst error over the rows, with 1 to 5 ms planted forward and backward"""
    model = _Planted(2, 3, _Planted(1, 2), _Planted(3, 4, _Planted(5, 1)), _Planted(4, 5))
    planted = {p: m.costs for p, m in model.named_modules() if isinstance(m, _Planted)}
    x = torch.ones(2, requires_grad=True)

    def step():
        _backward_ends.clear()
        model(x.clone()).sum().backward()

    traced = nbtime.profile(step)
    nbtime.decorate(model)
    for _ in range(50):
        step()
    for name, tree, runs in (("%modeltree", traced, 1), ("decorate", nbtime.tree(model), 50)):
        errors = [
            abs(rows(tree)[path][column] / runs / ms - 1)
            for path, costs in planted.items()
            for column, ms in zip(("forward_self_s", "backward_self_s"), costs, strict=True)
        ]
        yield at_most(name, max(errors), 0.05, "{:.1%}".format)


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


def _overheads(title, model, run, target, calls):
    """All tools take turns on the same model, so that its weights sit in the same memory."""

    def block():
        [run() for _ in range(max(calls // 2, 2))]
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

    yield at_most(
        f"{title}: decorate", ratios_to_first({"plain": block, "it": decorated}, 60)["it"], target
    )
    tree = nbtime.profile(run, repeat=60)
    yield Figure("    %modeltree, traced over untraced", f"{tree.total_s / tree.untraced_s:.3f}×")
    peers = {"plain": block, "forward hooks": hooked, "torch.profiler, before parsing": profiled}
    for name, ratio in ratios_to_first(peers, 12).items():
        yield Figure(f"    {name}", f"{ratio:.3f}×")


def overhead():
    """wall time over the plain model's, one thread"""
    tiny = nn.Sequential(*[nn.Sequential(nn.Linear(32, 32), nn.ReLU()) for _ in range(100)])
    gpt2, x = small_gpt2(), torch.randn(4, 32)
    short, long = torch.randint(2000, (1, 16)), torch.randint(2000, (2, 64))

    def train():
        gpt2(long, labels=long).loss.backward()

    with one_thread():
        with torch.no_grad():
            yield from _overheads("100 tiny blocks", tiny, lambda: tiny(x).shape, 1.20, 16)
            gpt2.eval()
            yield from _overheads("GPT-2, 1×16", gpt2, lambda: gpt2(short).logits.shape, 1.03, 8)
        gpt2.train()
        yield from _overheads("GPT-2 with backward, 2×64", gpt2, train, 1.10, 2)


def many_modules():
    """tracing and drawing a large model"""
    sizes, x = {}, torch.ones(1, 4)
    for count in (1_000, 10_000):
        groups = [[nn.Linear(4, 4) for _ in range(99)] for _ in range(count // 100)]
        model, pages = nn.Sequential(*[nn.Sequential(*group) for group in groups]), []

        def trace(model=model, pages=pages):
            tree = nbtime.profile(lambda: model(x))
            pages += [tree._repr_html_(), repr(tree)]

        sizes[count] = seconds(trace), len(pages[0])
    yield at_most("10,000 modules", sizes[10_000][0], 5, units.seconds)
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


ALL = [planted_tree, overhead, many_modules, comparisons]
