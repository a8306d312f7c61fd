"""The statement that each line of a source file belongs to."""

from __future__ import annotations

import ast
import dataclasses
import functools
import linecache


@dataclasses.dataclass(eq=False)
class Statement:
    """A simple statement, or the head of a compound one."""

    node: ast.stmt
    expressions: list[ast.expr]
    loops: tuple[Statement, ...]  # the `for` loops of its function that it lies in

    @functools.cached_property
    def targets(self) -> list[ast.expr]:
        """The names and attributes that it assigns."""
        node = self.node
        whole = node.targets if isinstance(node, ast.Assign) else [getattr(node, "target", None)]
        parts = (part for each in whole if each for part in ast.walk(each))
        named = (part for part in parts if isinstance(part, ast.Name | ast.Attribute))
        return [part for part in named if isinstance(part.ctx, ast.Store)]

    @functools.cached_property
    def carried(self) -> list[str]:
        """For a loop: the names that its body reads before it assigns them."""
        first: dict[str, tuple[int, bool]] = {}
        for statement in (n for n in ast.walk(self.node) if isinstance(n, ast.stmt)):
            for name in (n for e in own_expressions(statement) for n in ast.walk(e)):
                if isinstance(name, ast.Name):
                    stores = isinstance(name.ctx, ast.Store)
                    seen = statement.lineno, stores and not isinstance(statement, ast.AugAssign)
                    first[name.id] = min(seen, first.get(name.id, seen))
        return [name for name, (_, stores) in first.items() if not stores]


def tree_of(file: str) -> ast.Module:
    """Always the same tree for the same text, since callers tell statements apart by identity."""
    return _parsed("".join(linecache.getlines(file)))


@functools.cache
def _parsed(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError):
        return ast.Module([], [])  # the port only has fewer of the author's names


def by_line(file: str) -> dict[int, Statement]:
    lines: dict[int, Statement] = {}

    def visit(node: ast.AST, loops: tuple[Statement, ...]) -> None:
        inner = () if isinstance(node, ast.FunctionDef) else loops
        if isinstance(node, ast.stmt):
            own = own_expressions(node)
            read = [e for e in own if not isinstance(getattr(e, "ctx", None), ast.Store)]
            statement = Statement(node, read, loops)
            ends = [each.end_lineno or 0 for each in own] if hasattr(node, "body") else []
            last = max(ends, default=node.lineno) if hasattr(node, "body") else node.end_lineno
            lines.update(dict.fromkeys(range(node.lineno, (last or 0) + 1), statement))
            inner = (*loops, statement) if isinstance(node, ast.For) else inner
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, ast.expr):
                visit(child, inner)

    visit(tree_of(file), ())
    return lines


def own_expressions(node: ast.stmt) -> list[ast.expr]:
    if isinstance(node, ast.With):
        return [item.context_expr for item in node.items]
    return [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
