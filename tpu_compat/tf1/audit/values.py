"""The little that can be known of a name's value without running the program. None is unknown."""

from __future__ import annotations

import ast
import dataclasses
from collections import ChainMap
from collections.abc import Iterator
from pathlib import Path
from typing import Union

from tpu_compat.tf1.audit.sources import Source


@dataclasses.dataclass(frozen=True)
class Constant:
    """A literal."""

    value: object


@dataclasses.dataclass(frozen=True)
class Foreign:
    """Something from a library, by its dotted name. A call's result ends in `()`."""

    path: str


@dataclasses.dataclass(eq=False)
class Scope:
    """The names that one module, class body or function call sees."""

    source: Source
    names: ChainMap[str, Value]


@dataclasses.dataclass(eq=False)
class Module:
    """One of the project's. A package has folders, and need not have a file."""

    names: dict[str, Value] = dataclasses.field(default_factory=dict)
    folders: list[Path] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class Function:
    """One of the project's, with the object that it is bound to."""

    node: ast.FunctionDef | ast.Lambda
    scope: Scope
    owner: Instance | None = None


@dataclasses.dataclass(eq=False)
class Class:
    """One of the project's, with the plain methods that it has or inherits."""

    methods: dict[str, Function]


@dataclasses.dataclass(frozen=True)
class Instance:
    """An instance of a project's class. Its attributes are unknown, but for its methods."""

    of: Class


Value = Union[Constant, Foreign, Module, Function, Class, Instance, None]  # noqa: UP007


def attribute(value: Value, name: str) -> Value:
    if isinstance(value, Foreign):
        return Foreign(f"{value.path}.{name}")
    if isinstance(value, Module):
        return value.names.get(name)
    if isinstance(value, Instance) and (method := value.of.methods.get(name)):
        return dataclasses.replace(method, owner=value)
    return None


def truth(value: Value) -> bool | None:
    if isinstance(value, Constant):
        return bool(value.value)
    return {Foreign("six.PY2"): False, Foreign("six.PY3"): True}.get(value)  # type: ignore[arg-type]


def own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """`node` and what lies below it, outside the functions and classes that it defines."""
    yield node
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.ClassDef):
        for child in ast.iter_child_nodes(node):
            yield from own_nodes(child)


def bound_by(node: ast.AST) -> Iterator[str]:
    for each in own_nodes(node):
        if isinstance(each, ast.Name) and not isinstance(each.ctx, ast.Load):
            yield each.id
        elif isinstance(each, ast.alias):
            yield each.asname or each.name.partition(".")[0]
        elif isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield each.name
