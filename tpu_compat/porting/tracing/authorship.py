"""Tells what the author wrote from what the script got from elsewhere: a file, or the environment."""

from __future__ import annotations

import ast
import functools
import linecache
import os
import re
import sys
import sysconfig

from tpu_compat import checkout, masking
from tpu_compat.porting.tracing import statements

_SHORTEST = 6  # a shorter value may lie in some text by chance


class EnvironmentVariable(str):
    """The name of one, in place of its value."""


def is_of_a_package(file: str) -> bool:
    """Packages may lie outside this environment: in the system's folder, or in the user's."""
    return not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))


def is_installed(file: str) -> bool:
    return is_of_a_package(file) or file.startswith(sysconfig.get_path("stdlib"))


class AuthorsSource:
    """The files and notebook cells of the project that this process has run."""

    @functools.cached_property
    def _nodes(self) -> list[ast.Constant | ast.Subscript]:
        modules = (
            getattr(each, "__dict__", {}).get("__file__") for each in [*sys.modules.values()]
        )
        files = {each for each in (*modules, *linecache.cache) if isinstance(each, str)}
        own = (f for f in files if not is_installed(f) and not f.startswith(checkout.FOLDERS))
        nodes = (node for file in own for node in ast.walk(statements.tree_of(file)))
        return [node for node in nodes if isinstance(node, ast.Constant | ast.Subscript)]

    @functools.cached_property
    def _literals(self) -> set[object]:
        return {node.value for node in self._nodes if isinstance(node, ast.Constant)}

    def has(self, value: object) -> bool:
        """Whether each number and text in it stands in the source, or names a file."""
        if isinstance(value, dict | list | tuple | set | frozenset):
            return all(map(self.has, value.items() if isinstance(value, dict) else value))
        if isinstance(value, str | bytes):
            return not {value, os.fsdecode(value)}.isdisjoint(self._literals) or os.path.exists(
                value
            )
        return not isinstance(value, int | float) or abs(value) in self._literals

    @functools.cached_property
    def _environment(self) -> dict[str, str]:
        """The variables that look like secrets, and those that the source names and does not set."""
        texts = [each for each in self._literals if isinstance(each, str)]
        named = {*texts, *re.findall(r"\$\{?(\w+)", " ".join(texts))} - {
            getattr(node.slice, "value", None)
            for node in self._nodes
            if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)
        }
        return {
            name: value
            for name, value in sorted(os.environ.items(), key=lambda item: -len(item[1]))
            if value and value not in self._literals
            if masking.is_secret(name) or (name in named and len(value) >= _SHORTEST)
        }

    def around_environment(self, text: str) -> list[str]:
        """The text in parts, with an EnvironmentVariable for each that came from one."""
        for name, value in self._environment.items():
            if value == text or (len(value) >= _SHORTEST and value in text):
                before, _, after = text.partition(value)
                rest = self.around_environment
                return [*rest(before), EnvironmentVariable(name), *rest(after)]
        return [text] if text else []
