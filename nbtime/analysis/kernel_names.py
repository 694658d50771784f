"""Short names for operators, and for kernels, which C++ gives names of hundreds of characters."""

import functools
import re

_OPERATOR = re.compile(r"\w+::\w+")
_NAMESPACES = re.compile(r"(?:\b\w+|\(anonymous namespace\))::")
_FUNCTION = re.compile(r"(?:(?:void|enable_if<.*?>type) )?(\w+)(?:<(.*)>)?")


@functools.lru_cache(maxsize=1024)
def _parts(name: str) -> tuple[str, str]:
    if _OPERATOR.fullmatch(name):
        return name.removeprefix("aten::"), ""
    plain = _NAMESPACES.sub("", name)
    if found := _FUNCTION.fullmatch(_without_parameters(plain)):
        return found[1], (found[2] or "").strip()
    return name, ""


def _without_parameters(name: str) -> str:
    """Cut the brackets that close the name; there are others among the template's arguments."""
    depth = 0
    for position in reversed(range(len(name)) if name.endswith(")") else ()):
        depth += {")": 1, "(": -1}.get(name[position], 0)
        if depth == 0:
            return name[:position]
    return name


def short(name: str) -> str:
    """The name without a kernel's return type, namespaces, template arguments and parameters."""
    return _parts(name)[0]


def template_arguments(name: str) -> str:
    """What tells kernels of one short name apart."""
    return _parts(name)[1]
