"""Small awkward models with planted costs, shared by the tests and the benchmarks."""

import copy
import gc
import operator
import threading
import time

import torch
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode

from nbtime.capture.torch_private import private
from nbtime.capture.tracing import phase_calls

MS = 1e-3
DIVERTED = (
    nn.functional.mse_loss,
    nn.utils.clip_grad_norm_,
    torch.profiler.record_function.__exit__,
)


def spend(seconds):
    """A busy wait. The `clock` fixture replaces it with a move of the fake clock."""
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


def cost(ms):
    spend(ms * MS)


class FakeClock:
    def __init__(self):
        self.now = 0.0

    def __call__(self):
        self.now += 1e-10
        return self.now

    def advance(self, seconds):
        self.now += seconds


class Spin(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, backward_ms):
        ctx.backward_ms = backward_ms
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        cost(ctx.backward_ms)
        return grad, None


class Layer(nn.Module):
    def __init__(self, forward_ms=1, backward_ms=0):
        super().__init__()
        self.forward_ms, self.backward_ms = forward_ms, backward_ms
        self.weight = nn.Parameter(torch.ones(1))

    def forward(self, x):
        cost(self.forward_ms)
        return Spin.apply(x * self.weight, self.backward_ms)


class Branches(nn.Module):
    """Self times, forward and backward, are in `PLANTED`."""

    PLANTED = {"": (2, 3), "first": (1, 2), "left": (3, 4), "right": (5, 1)}

    def __init__(self):
        super().__init__()
        self.first, self.relu = Layer(1, 2), nn.ReLU(inplace=True)
        self.left, self.right, self.unused = Layer(3, 4), Layer(5, 1), Layer()

    def forward(self, x):
        x = self.relu(self.first(x))
        cost(2)
        return {"out": Spin.apply(self.left(x) + self.right(x), 3)}

    def generate(self, x, steps=3):
        """Call the model a few times."""
        cost(7)
        return [self(x) for _ in range(steps)]


class Calls(nn.Module):
    """Holds the given children, and runs `forward(self, x)`."""

    def __init__(self, forward, **children):
        super().__init__()
        self.run = forward
        for name, child in children.items():
            setattr(self, name, child)

    def forward(self, x):
        return self.run(self, x)


class Training:
    """A model with everything that a training step changes, already one step in."""

    def __init__(self):
        self.model = nn.Sequential(
            nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.BatchNorm1d(8), nn.Linear(8, 1)
        )
        self.model[3].eval()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.1)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.99)
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        self.x = torch.randn(6, 4)
        self.step()

    def step(self):
        cost(20)
        self.optimizer.zero_grad(set_to_none=False)
        self.scaler.scale(self.model(self.x).square().mean()).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.scheduler.step()

    def state(self):
        return copy.deepcopy(
            {
                "model": self.model.state_dict(),
                "grads": [p.grad for p in self.model.parameters()],
                "modes": [m.training for m in self.model.modules()],
                "optimizer": self.optimizer.state_dict()["state"],
                "rates": [group["lr"] for group in self.optimizer.param_groups],
                "scheduler": self.scheduler.last_epoch,
                "scaler": self.scaler.state_dict(),
                "rng": torch.get_rng_state(),
            }
        )


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def torch_state():
    """What nbtime changes in torch while it measures."""
    private.stance_place()  # This loads the compiler.
    return (
        nn.Module.__call__.__code__,
        nn.Module.__call__.__kwdefaults__,
        getattr(torch.autograd, private.RUN_BACKWARD),
        [dict(hooks) for hooks in private.step_hooks()],
        getattr(private.compiler_entry_module(), private.COMPILER_ENTRY),
        [list(callbacks) for callbacks in private.compile_callbacks()],
        (torch.Tensor.numpy, threading.Thread.start, torch._C._increment_version, gc.isenabled()),
        [(f.__code__, f.__kwdefaults__, list(vars(f))) for f in DIVERTED],
        [vars(cls).get(name) for cls, name in phase_calls.methods()],
        torch.get_num_threads(),
        torch.is_grad_enabled(),
        private.profiler_is_running(),
        _get_current_dispatch_mode(),
        # Whether modes and tensor subclasses are heeded, and which dispatch keys are switched off.
        torch._C._is_torch_function_enabled(),
        torch._C._len_torch_function_stack(),
        torch._C._autograd._saved_tensors_hooks_is_enabled(),
        str(torch._C._dispatch_tls_local_exclude_set()),
        torch.is_inference_mode_enabled(),
        operator.getitem(*private.profiler_flag_place()),
        operator.getitem(*private.stance_place()),
    )


def _in_ms(record):
    return {
        name: round(value / MS, 3) if name.endswith("_s") and value is not None else value
        for name, value in record.items()
    }


def rows(tree):
    """A tree's records by path, with the other rows by kind. Times are in milliseconds."""
    return {r["kind"] if r["path"] is None else r["path"]: _in_ms(r) for r in tree.to_records()}


def named_rows(tree):
    """Likewise by the names that a reader sees, such as `model.0` and `data`."""
    return {row.name: _in_ms(r) for row, r in zip(tree.rows, tree.to_records(), strict=True)}


def small_gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_layer": 6, "n_embd": 128, "n_head": 4, "vocab_size": 2000, "n_positions": 128}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


class ClockPerThread(FakeClock, threading.local):
    """What one thread spends does not pass for the others, so that their times stay exact."""
