"""Warns of a statement that names a function and does not call it, as in `%optime step`."""

import ast
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from nbtime import units
from nbtime.capture.core import objects
from nbtime.notebook.parsing.sections import Statements
from nbtime.notes import Code, Note


def _look_up(node: ast.expr, variables: Mapping[str, Any]) -> Any:
    """What a dotted name stands for, found without running any code. None if it is unknown."""
    if isinstance(node, ast.Name):
        return variables.get(node.id)
    if not isinstance(node, ast.Attribute) or (owner := _look_up(node.value, variables)) is None:
        return None
    children = dict(owner.named_children()) if objects.is_a(owner, torch.nn.Module) else {}
    return inspect.getattr_static(owner, node.attr, children.get(node.attr))


def _is_function(node: ast.expr, variables: Mapping[str, Any], is_last: bool) -> bool:
    found = _look_up(node, variables)
    if found is None and isinstance(node, ast.Attribute) and not is_last:
        found = getattr(torch.Tensor, node.attr, None)  # `loss.backward`, before there is a loss
    return callable(found) or type(found) in (classmethod, staticmethod)


def of(statements: Statements, variables: Mapping[str, Any]) -> Iterator[Note]:
    for statement in statements:
        if not isinstance(statement, ast.Expr):
            continue
        if isinstance(node := statement.value, ast.Lambda):
            call = units.clip(ast.unparse(node.body), 60)
            text = f"The lambda is never called, so its work is not timed. Write just {call}."
            yield Note(Code.NOT_CALLED, text)
        elif _is_function(node, variables, is_last=statement is statements[-1]):
            name = ast.unparse(node)
            text = f"{name} is never called, so its work is not timed. Add brackets: {name}(...)."
            yield Note(Code.NOT_CALLED, text)
