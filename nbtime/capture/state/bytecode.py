"""The names that a code object reads and writes."""

import dis
import functools
import types
from dataclasses import dataclass, field


@dataclass
class Names:
    """The names in some code, nested functions and comprehensions included."""

    reads: dict[str, None] = field(default_factory=dict)
    writes: set[str] = field(default_factory=set)
    #: Those that it assigns before it reads them.
    assigned_first: set[str] = field(default_factory=set)
    #: Every global name, attribute name and short string.
    words: set[str] = field(default_factory=set)


@functools.lru_cache(maxsize=512)
def names_in(code: types.CodeType) -> Names:
    names = Names(words=set(code.co_names))
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            names.reads[step.argval] = None
        elif step.opname in ("STORE_GLOBAL", "STORE_NAME", "DELETE_GLOBAL", "DELETE_NAME"):
            names.writes.add(step.argval)
            if step.argval not in names.reads:
                names.assigned_first.add(step.argval)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            inner = names_in(constant)
            names.reads.update(inner.reads)
            names.words |= inner.words
            stores = (s for s in dis.get_instructions(constant) if s.opname == "STORE_GLOBAL")
            names.writes.update(step.argval for step in stores)
        elif isinstance(constant, str) and len(constant) < 20:
            names.words.add(constant)
    return names
