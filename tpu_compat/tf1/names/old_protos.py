"""Imports `_pb2` modules that protoc wrote before 3.19, which current protobuf refuses to run."""

from __future__ import annotations

import ast
import importlib
import importlib.abc
import importlib.machinery
import types
from collections.abc import Sequence
from pathlib import Path

from google.protobuf import descriptor_pool
from google.protobuf.internal import builder


def find_spec(name: str, path: Sequence[str] | None) -> importlib.machinery.ModuleSpec | None:
    spec = importlib.machinery.PathFinder.find_spec(name, path)
    if spec is None or not str(spec.origin).endswith(".py"):
        return None
    spec.loader = loader_for(Path(str(spec.origin)))
    return spec if spec.loader else None


def loader_for(file: Path) -> importlib.abc.Loader | None:
    """A loader for old generated code, or None if Python can run the file as it is."""
    source = file.read_bytes()
    if b"_descriptor.FileDescriptor(" not in source or b"serialized_pb" not in source:
        return None
    return _Loader(ast.parse(source))


class _Loader(importlib.abc.Loader):
    """Builds the module from the serialised descriptor in its source, as newer protoc output does."""

    def __init__(self, tree: ast.Module) -> None:
        self._tree = tree

    def exec_module(self, module: types.ModuleType) -> None:
        for node in self._tree.body:
            if isinstance(node, ast.ImportFrom | ast.Import):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for name in (alias.name for alias in node.names if alias.name.endswith("_pb2")):
                    importlib.import_module(prefix + name)
        keywords = (node for node in ast.walk(self._tree) if isinstance(node, ast.keyword))
        value = next(keyword.value for keyword in keywords if keyword.arg == "serialized_pb")
        text = ast.literal_eval(value.args[0] if isinstance(value, ast.Call) else value)
        data = text.encode("latin-1") if isinstance(text, str) else text
        scope = vars(module)
        scope["DESCRIPTOR"] = descriptor = descriptor_pool.Default().AddSerializedFile(data)
        builder.BuildMessageAndEnumDescriptors(descriptor, scope)
        builder.BuildTopDescriptorsAndMessages(descriptor, module.__name__, scope)
