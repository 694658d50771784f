"""Edits: the source code that makes a change. What is measured is what the user gets to paste."""

import inspect
import re
import textwrap
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass

from nbtime.tuning import layouts
from nbtime.tuning.names import Names, identifiers
from nbtime.tuning.workload import Entry

WIDTH = 88
_STEP_HOOK = "register_optimizer_step_pre_hook"
_TORCHAO = ("Int8DynamicActivationInt8WeightConfig", "Int8WeightOnlyConfig", "quantize_")
#: Each is added where the code uses its name.
_IMPORTS = {
    "inspect": "import inspect",
    "CDLL": "from ctypes import CDLL",
    "wraps": "from functools import wraps",
    "libc_ver": "from platform import libc_ver",
    "MethodType": "from types import MethodType",
    "torch": "import torch",
    _STEP_HOOK: f"from torch.optim.optimizer import {_STEP_HOOK}",
    "tree_leaves": "from torch.utils._pytree import tree_leaves",
    "tree_map_only": "from torch.utils._pytree import tree_map_only",
    **{name: f"from torchao.quantization import {name}" for name in _TORCHAO},
}


@dataclass(frozen=True)
class Edit:
    """One way to make a change. Its code alters objects in place, and assigns no user's name."""

    #: Such as "4 loader workers".
    title: str
    comment: str
    code: str
    #: It is tried only if the change's previous edit ended with one of these statuses.
    after: Container[str] | None = None
    compiles: bool = False
    #: Whether its first call may be far slower than later ones.
    starts_slowly: bool = False
    #: What holds once it is made. Together these two need the code in `layouts.py`.
    has_fused_optimizer: bool = False
    has_channels_last_weights: bool = False


def source(edits: Iterable[Edit], names: Names | None) -> str:
    """The edits as one script. With `names`, it also defines the variables that the user lacks."""
    # Compiling goes first. The other wrappers then stay outside the compiled code.
    ordered = sorted(edits, key=lambda edit: not edit.compiles)
    parts = [f"{_comment(edit.comment)}\n{edit.code.strip()}" for edit in ordered]
    is_fused = any(edit.has_fused_optimizer for edit in ordered)
    if is_fused and any(edit.has_channels_last_weights for edit in ordered):
        name = names.unused("match_layouts") if names else "match_layouts"
        parts.append(layouts.GUARD.format(name=name))
    if names and (definitions := names.definitions("\n".join(parts))):
        parts.insert(0, "\n".join(["# These are held only by your function.", *definitions]))
    code, imports = "\n\n".join(parts), []
    used = identifiers(code)
    for name, statement in _IMPORTS.items():
        if name not in used:
            continue
        if names and _would_overwrite(name, names):
            alias = names.unused(name)
            statement += f" as {alias}"
            code = re.sub(rf"(?<![\w.'\"]){name}(?=[.(])", alias, code)
        imports.append(statement)
    return "\n\n".join(filter(None, ["\n".join(imports), code])) + "\n" if parts else ""


def _would_overwrite(name: str, names: Names) -> bool:
    """Whether the user's variable of this name is something other than what its import gives."""
    if name not in names.variables:
        return False
    exec(_IMPORTS[name], imported := dict[str, object]())
    return imported[name] is not names.variables[name]


def _comment(text: str) -> str:
    return textwrap.fill(text, WIDTH, initial_indent="# ", subsequent_indent="# ")


def for_each(names: Names, variable: str, targets: Sequence[str], template: str) -> str:
    """The template for one target, or a loop over several. `{0}` in it stands for the target."""
    if len(targets) == 1:
        return template.format(targets[0])
    listed = ", ".join(targets)
    if len(listed) > WIDTH - 20:
        listed = "".join(f"\n    {target}," for target in targets) + "\n"
    return loop(names, variable, f"({listed})", template)


def loop(names: Names, variable: str, iterable: str, template: str) -> str:
    variable = names.unused(variable)
    return f"for {variable} in {iterable}:\n{textwrap.indent(template.format(variable), '    ')}"


def is_method(entry: Entry) -> bool:
    return inspect.ismethod(getattr(entry.module, entry.method))


def wrapping(decorator: str, method: str = "forward", is_bound: bool = True) -> str:
    """A template that wraps a method of one object. `{1}` in `decorator` stands for the function.

    A bound method follows its object through `copy.deepcopy`, where a plain closure would go on
    calling the original model. It can also be pickled.
    """
    if not is_bound:
        return f"{{0}}.{method} = " + decorator.replace("{1}", f"{{0}}.{method}")
    wrapped = decorator.replace("{1}", f"{{0}}.{method}.__func__")
    if len(wrapped) > WIDTH // 2:
        return f"{{0}}.{method} = MethodType(\n    {wrapped}, {{0}}\n)"
    return f"{{0}}.{method} = MethodType({wrapped}, {{0}})"


def wrap_entries(names: Names, entries: Sequence[Entry], decorator: str) -> str:
    groups: dict[str, list[str]] = {}
    for entry in entries:
        template = wrapping(decorator, entry.method, is_method(entry))
        groups.setdefault(template, []).append(entry.name)
    return "\n".join(for_each(names, "module", found, form) for form, found in groups.items())


def decorator(name: str, body: str, method: str = "forward", first: str = "") -> str:
    """The definition of a decorator. In `body`, `{call}` stands for a call of what it wraps."""
    body = body.replace("{call}", f"{method}({first}*args, **kwargs)")
    return (
        f"def {name}({method}):\n"
        f"    @wraps({method})\n"
        f"    def wrapper({first}*args, **kwargs):\n"
        f"{textwrap.indent(body, ' ' * 8)}\n"
        "    return wrapper\n"
    )
