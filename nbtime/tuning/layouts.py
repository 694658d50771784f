"""The code that makes a fused optimizer safe beside channels-last weights.

On the CPU, a fused kernel walks a weight, its gradient and its state in memory order, and checks no
strides. A checkpoint carries `fused=True` to any optimizer that loads it, so the hook is global.
It reads no global name, since it outlives `%reset`.
"""

from nbtime.tuning.workload import Workload

GUARD = """\
# A fused optimizer silently misreads a gradient or state whose layout differs from its
# weight's. So match them before each step, and save the state in the default layout.
def {name}(optimizer, *_):
    def like(weight, value):
        fits = getattr(value, "shape", None) == weight.shape
        if fits and value.is_contiguous() != weight.is_contiguous():
            return weight.detach().to(value.dtype, copy=True).copy_(value)
        return value
    def saving(optimizer, saved):
        for index, state in saved["state"].items():
            copies = {{k: v.contiguous() for k, v in state.items() if hasattr(v, "dim")}}
            saved["state"][index] = state | copies
    fused = [group for group in optimizer.param_groups if group.get("fused")]
    for weight in (w for group in fused for w in group["params"] if w.dim() >= 4):
        weight.grad, state = like(weight, weight.grad), optimizer.state.get(weight, {{}})
        state.update({{key: like(weight, value) for key, value in state.items()}})
    if fused and not hasattr(optimizer, "saving_hook"):
        optimizer.saving_hook = optimizer.register_state_dict_post_hook(saving)

register_optimizer_step_pre_hook({name})"""


def has_fused_optimizer(workload: Workload) -> bool:
    return any(group.get("fused") for one in workload.optimizers for group in one.param_groups)


def has_channels_last_weights(workload: Workload) -> bool:
    groups = (group for one in workload.optimizers for group in one.param_groups)
    return any(w.dim() >= 4 and not w.is_contiguous() for group in groups for w in group["params"])
