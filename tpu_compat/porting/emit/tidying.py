"""Shortens lines of Python that are already right."""

from __future__ import annotations

import ast
import re

_SIZE = re.compile(r"(?P<name>\w+) = ops\.shape\((?P<tensor>\w+)\)\[(?P<axis>\d+)\]")
_SIZES = re.compile(r"(?P<names>\w+(, \w+)*) = ops\.shape\((?P<tensor>\w+)\)\[(0|:\d+)\]")


def tidy(text: str) -> str:
    """Without the parentheses that it does not need."""
    [statement] = ast.parse(text).body
    for node in ast.walk(statement):
        if isinstance(node, ast.List):
            node.elts = _starred(node.elts)
    value, tidied = getattr(statement, "value", None), ast.unparse(statement)
    if isinstance(value, ast.Tuple) and value.elts[1:] and not isinstance(statement, ast.Expr):
        return tidied.removesuffix(ast.unparse(value)) + ast.unparse(value)[1:-1]
    return tidied


def _starred(items: list[ast.expr]) -> list[ast.expr]:
    """A tensor's first sizes are taken together."""
    first = items[0] if items else None
    if not isinstance(first, ast.Subscript):
        return items
    shape, count = ast.unparse(first.value), 0
    while count < len(items) and ast.unparse(items[count]) == f"{shape}[{count}]":
        count += 1
    if count < 2 or not re.fullmatch(r"ops\.shape\(\w+\)", shape):
        return items
    return [ast.Starred(ast.parse(f"{shape}[:{count}]", mode="eval").body), *items[count:]]


def unpacked(lines: list[str]) -> list[str]:
    """Reads a tensor's first sizes in one line."""
    found: list[str] = []
    for line in lines:
        size, earlier = _SIZE.fullmatch(line), _SIZES.fullmatch(found[-1]) if found else None
        names = earlier["names"].split(", ") if earlier else []
        if size and earlier and earlier["tensor"] == size["tensor"] not in names:
            if int(size["axis"]) == len(names) and size["name"] not in names:
                targets = ", ".join([*names, size["name"]])
                found[-1] = f"{targets} = ops.shape({size['tensor']})[:{len(names) + 1}]"
                continue
        found.append(line)
    return found
