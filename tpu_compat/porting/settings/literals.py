"""The literals of a written port, so that two ports of one script can be held against each other."""

from __future__ import annotations

import ast
import dataclasses
from pathlib import Path
from typing import Any

from tpu_compat.porting import data_files

MODULES = ("model", "inputs", "serving", "train")
_DATA = ("data", "arrays.npz", "data.json")


@dataclasses.dataclass
class Module:
    """One file. A use of a module's constant counts as a literal of that value."""

    text: str
    tree: ast.Module
    constants: dict[str, ast.Assign]
    literals: list[tuple[ast.expr, Any]]
    form: list[object]  # all else

    @classmethod
    def read(cls, path: Path) -> Module:
        text = path.read_text("utf-8") if path.exists() else ""
        tree = ast.parse(text)
        stores = [
            e.id for e in ast.walk(tree) if isinstance(e, ast.Name) and isinstance(e.ctx, ast.Store)
        ]
        stores += [each.arg for each in ast.walk(tree) if isinstance(each, ast.arg)]
        constants = {
            name: each
            for each in tree.body
            if isinstance(each, ast.Assign) and isinstance(each.value, ast.Constant)
            if stores.count(name := getattr(each.targets[0], "id", "")) == 1
        }
        module = cls(text, tree, constants, [], [])
        for each in tree.body:
            if each not in constants.values():
                module.visit(each)
        return module

    def visit(self, node: Any) -> None:
        if isinstance(node, ast.Name) and node.id in self.constants:
            self.literals.append((node, ast.literal_eval(self.constants[node.id].value)))
        elif isinstance(node, ast.Constant):
            self.literals.append((node, node.value))
        elif isinstance(node, ast.AST):
            self.form.append((type(node), len(self.literals)))
            for _, each in ast.iter_fields(node):
                self.visit(each)
        elif isinstance(node, list):
            self.form.append(len(node))
            for each in node:
                self.visit(each)
        else:
            self.form.append(node)


class Draft:
    """A port's source."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.modules = {name: Module.read(folder / f"{name}.py") for name in MODULES}

    @property
    def values(self) -> list[Any]:
        return [value for each in self.modules.values() for _, value in each.literals]

    def is_like(self, other: Draft) -> bool:
        """Whether they differ in nothing but literals."""
        same_form = all(self.modules[name].form == other.modules[name].form for name in MODULES)
        return same_form and all(
            data_files.is_same(self.folder / name, other.folder / name) for name in _DATA
        )
