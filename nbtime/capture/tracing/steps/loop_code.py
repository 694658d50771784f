"""Recompiling a function so that its loops read their items through nbtime.

No hook sees a loop advance an iterator, short of tracing every line.
"""

import ast
import dis
import functools
import linecache
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from nbtime.errors import without_warnings

#: Returns what a loop is to read, given its place, its iterable, and whether it is a `for`
#: statement and not a comprehension.
Reader = Callable[[object, Any, bool], Any]
#: The id of a code object, and the offset at which a `for` loop starts in it.
LoopId = tuple[int, int]
_Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
_PLACEHOLDER = "<nbtime's reader of loops>"
#: The syntax trees of code that no file holds, such as a timed cell's.
trees: weakref.WeakKeyDictionary[types.CodeType, ast.Module] = weakref.WeakKeyDictionary()


def copied(value: Any) -> Any:
    """A deep copy of syntax trees.

    `deepcopy` will not do: after a traceback, the nodes that all trees share have a parent in a
    library's tree, which it would copy too.
    """
    if isinstance(value, list):
        return list(map(copied, value))
    if not isinstance(value, ast.AST):
        return value
    fields = {name: copied(field) for name, field in ast.iter_fields(value)}
    return ast.copy_location(type(value)(**fields), value)


@functools.lru_cache(maxsize=1024)
def for_loops(code: types.CodeType) -> list[range]:
    """The offsets that each `for` loop spans, outer ones first."""
    steps = (step for step in dis.get_instructions(code) if step.opname == "FOR_ITER")
    return [range(step.offset, step.argval) for step in steps]


def next_loop(frame: types.FrameType) -> LoopId | None:
    """The loop that a frame is about to start."""
    starts = (loop.start for loop in for_loops(frame.f_code) if loop.start > frame.f_lasti)
    return next(((id(frame.f_code), start) for start in starts), None)


class _Rewriter(ast.NodeTransformer):
    """Rewrites the loops of the function that starts on a line, and not those of inner scopes."""

    def __init__(self, first_line: int) -> None:
        self._first_line, self._is_inside = first_line, False

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.Lambda) -> ast.AST:
        if self._is_inside:
            return node
        decorators = getattr(node, "decorator_list", ())
        if min(part.lineno for part in (node, *decorators)) != self._first_line:
            return self.generic_visit(node)
        self._is_inside = True
        for part in node.body if isinstance(node.body, list) else [node.body]:
            self.visit(part)
        self._is_inside = False
        return node

    def visit_ClassDef(self, node: ast.ClassDef | ast.AsyncFunctionDef) -> ast.AST:
        return node if self._is_inside else self.generic_visit(node)

    def visit_For(self, node: ast.For) -> ast.AST:
        self.generic_visit(node)
        if self._is_inside:
            node.iter = self._read(node.iter, is_statement=True)
        return node

    def visit_ListComp(self, node: _Comprehension) -> ast.AST:
        """Rewrite only the first iterable, which alone is evaluated in the function's scope."""
        if not self._is_inside:
            return self.generic_visit(node)
        if not (first := node.generators[0]).is_async:
            first.iter = self._read(self.visit(first.iter), is_statement=False)
        return node

    visit_Lambda, visit_AsyncFunctionDef = visit_FunctionDef, visit_ClassDef
    visit_SetComp = visit_DictComp = visit_GeneratorExp = visit_ListComp

    def _read(self, iterable: ast.expr, is_statement: bool) -> ast.expr:
        reader = ast.Attribute(ast.Constant(_PLACEHOLDER), "__call__", ast.Load())
        numbers = (self._first_line, iterable.lineno, iterable.col_offset)
        place = ast.Tuple([ast.Constant(number) for number in numbers], ast.Load())
        call = ast.Call(reader, [place, iterable, ast.Constant(is_statement)], [])
        return ast.copy_location(call, iterable)


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def _fingerprint(code: types.CodeType) -> object:
    consts = [_fingerprint(c) if isinstance(c, types.CodeType) else repr(c) for c in code.co_consts]
    return code.co_code, code.co_names, code.co_varnames, code.co_freevars, consts


@without_warnings  # The user has seen these.
def _compiled(tree: ast.Module, like: types.CodeType) -> list[types.CodeType]:
    whole = compile(ast.fix_missing_locations(tree), like.co_filename, "exec", dont_inherit=True)
    return [code for code in list(_codes(whole))[1:] if code.co_firstlineno == like.co_firstlineno]


def _sources(code: types.CodeType) -> Iterator[ast.Module]:
    """Candidate sources. Python compiles a file whole, and IPython each statement by itself."""
    if code in trees:
        yield trees[code]
        return
    tree = ast.parse("".join(linecache.getlines(code.co_filename)))
    yield ast.Module([s for s in tree.body if (s.end_lineno or 0) >= code.co_firstlineno][:1], [])
    yield tree


@functools.lru_cache(maxsize=256)
def _with_placeholder(code: types.CodeType, filename: str) -> types.CodeType | None:
    try:
        for tree in _sources(code):
            # The file may have been edited since.
            known = [_fingerprint(one) for one in _compiled(tree, code)]
            if _fingerprint(code) in known:
                rewritten = _compiled(_Rewriter(code.co_firstlineno).visit(copied(tree)), code)
                return rewritten[known.index(_fingerprint(code))]
    except (SyntaxError, ValueError, RecursionError):
        pass
    return None


def reading_through(reader: Reader, code: types.CodeType) -> types.CodeType | None:
    """The rewritten code; None if it has no loop, or its source is not available."""
    has_loop = any(map(for_loops, _codes(code)))
    if not has_loop or (new := _with_placeholder(code, code.co_filename)) is None:
        return None
    constants = (reader if type(c) is str and c == _PLACEHOLDER else c for c in new.co_consts)
    names = {n: getattr(code, n) for n in ("co_name", "co_qualname") if hasattr(code, n)}
    return new.replace(co_consts=tuple(constants), **names)
