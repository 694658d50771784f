"""What one piece of compiled Python names and does."""

import dis
import functools
import itertools
import types
from dataclasses import dataclass, field

_WEIGHTS = frozenset({"weight", "bias", "data"})
_ALL_WEIGHTS = frozenset({"parameters", "named_parameters", "state_dict"})
_REWRITERS = frozenset({"load_state_dict", "reset_parameters", "update_parameters"})


@dataclass
class Names:
    """The names in some code, nested functions and comprehensions included."""

    reads: dict[str, None] = field(default_factory=dict)
    writes: set[str] = field(default_factory=set)
    #: Every global name, attribute name and short string.
    words: set[str] = field(default_factory=set)
    #: Whether it looks as if it changes a model's weights, as a moving average or an init does.
    may_write_weights: bool = False


def _is_in_place(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__")


def _writes_a_weight(steps: list[dis.Instruction]) -> bool:
    """Patterns such as `.weight.mul_`, `init.zeros_`, `.data = …` and `.weight[i] = …`."""
    for position, (step, following) in enumerate(itertools.pairwise(steps)):
        name = step.argval if step.opname.startswith(("LOAD_", "STORE_ATTR")) else None
        if not (isinstance(name, str) and name in _WEIGHTS | {"init"}):
            continue
        calls = following.opname in ("LOAD_ATTR", "LOAD_METHOD") and _is_in_place(following.argval)
        assigns_item = [s.opname for s in steps[position + 2 : position + 3]] == ["STORE_SUBSCR"]
        if calls or assigns_item or step.opname == "STORE_ATTR":
            return True
    return False


@functools.lru_cache(maxsize=512)
def names_in(code: types.CodeType) -> Names:
    names, steps = Names(words=set(code.co_names)), list(dis.get_instructions(code))
    augments = False
    for step in steps:
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            names.reads[step.argval] = None
        elif step.opname in ("STORE_GLOBAL", "STORE_NAME", "DELETE_GLOBAL", "DELETE_NAME"):
            names.writes.add(step.argval)
        elif step.opname.startswith(("INPLACE_", "BINARY_OP")):
            augments |= step.opname != "BINARY_OP" or "=" in step.argrepr
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            inner = names_in(constant)
            names.reads.update(inner.reads)
            names.words |= inner.words
            names.may_write_weights |= inner.may_write_weights
            stores = (s for s in dis.get_instructions(constant) if s.opname == "STORE_GLOBAL")
            names.writes.update(step.argval for step in stores)
        elif isinstance(constant, str) and len(constant) < 20:
            names.words.add(constant)
    # `next(model.parameters())` only looks for the device.
    loops_over_weights = bool(names.words & _ALL_WEIGHTS) and "next" not in names.reads
    names.may_write_weights |= (
        bool(names.words & _REWRITERS)
        or _writes_a_weight(steps)
        or (loops_over_weights and (augments or any(map(_is_in_place, names.words))))
    )
    return names
