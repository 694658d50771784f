"""The value that a section of a cell ends in, also inside `with`, `if`, `try` and `match`."""

import ast
from collections.abc import Iterator

from nbtime.capture.tracing.steps.loop_code import copied
from nbtime.notebook.parsing.sections import Statements


def _last_blocks(block: Statements) -> Iterator[Statements]:
    """The innermost blocks whose last statement may be the last of `block` to give a value."""
    last = block[-1]
    if isinstance(last, ast.With):
        inner = [last.body]
    elif isinstance(last, ast.If):
        inner = [last.body, last.orelse]
    elif isinstance(last, ast.Try):
        inner = [last.orelse or last.body, *(handler.body for handler in last.handlers)]
    elif isinstance(last, ast.Match):
        inner = [case.body for case in last.cases]
    else:
        yield block
        return
    for branch in filter(None, inner):
        yield from _last_blocks(branch)


def _assigned_name(statement: ast.stmt) -> str | None:
    if isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name):
        return statement.targets[0].id
    if isinstance(statement, ast.AugAssign) and isinstance(statement.target, ast.Name):
        return statement.target.id
    return None


def ends_in_expression(body: Statements) -> bool:
    """Whether the value that `returning` gives can only be an expression's."""
    endings = [block[-1] for block in _last_blocks(body)]
    has_expression = any(isinstance(ending, ast.Expr) for ending in endings)
    return has_expression and not any(map(_assigned_name, endings))


def returning(body: Statements) -> Statements:
    """A copy that returns its last expression, or the variable that it assigns last."""
    body = list(map(copied, body))
    for block in list(_last_blocks(body)):
        last = block[-1]
        if isinstance(last, ast.Expr):
            block[-1] = ast.copy_location(ast.Return(last.value), last)
        elif name := _assigned_name(last):
            variable = ast.copy_location(ast.Name(name, ast.Load()), last)
            block.append(ast.copy_location(ast.Return(variable), last))
    return body
