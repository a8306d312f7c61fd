"""Puts a module together: its imports, its constants, the helpers that it uses, and its format."""

from __future__ import annotations

import ast
import functools
import re
import subprocess
import sys
from collections.abc import Collection, Iterable, Mapping
from importlib import resources

import jinja2

from tpu_compat.errors import ConversionError
from tpu_compat.porting import runtime
from tpu_compat.porting.ir import constants, naming
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.origins import Bound, Formula, Setting, Source, leaves

# The formatter drops those that a module does not use.
_IMPORTS = """
import argparse
import contextlib
import copy
import dataclasses
import functools
import glob
import itertools
import json
import math
import os
import re
import signal
import sys
import threading
import time
import types
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import ops
from tensorflow.core.protobuf import saved_model_pb2
"""
# The files of a port that hold its share of `runtime`: what each is, and the modules that go into it.
HELPER_FILES = {
    "layers": (
        "What the model needs of TF1's library, where Keras has nothing that computes the same.",
        ("functions", "layers", "recurrent", "columns", "crf", "decoding", "tables"),
    ),
    "helpers": (
        "What the training needs of TF1's library: losses, metrics, optimizers and the like.",
        ("losses", "metrics", "training", "replicas", "optimizers", "sessions"),
    ),
}
_LOOP = ("flags", "devices", "checkpoints", "stopping", "exporting", "run", "own_loop")
_RUFF = ("--isolated", "--quiet", "--line-length=100", "--stdin-filename=port.py")
_OWN_MODULES = (
    "--config=lint.isort.known-first-party="
    "['helpers', 'inputs', 'layers', 'loop', 'model', 'serving', 'tpu_compat', 'vocabularies']"
)
# Names that the fixed parts of the modules define.
_FIXED = (
    "inputs build_model compute_loss learning_rate training_loop plan main loop serving signatures "
    "train_input eval_input predict_input Trainer Evaluator Model FEATURES PREDICTIONS FLAGS Path "
    "argparse contextlib dataclasses functools glob itertools json os re sys time types Config vocabularies"
).split()


def _template(name: str) -> str:
    return resources.files(__package__).joinpath("templates", name).read_text("utf-8")


def render(name: str, **values: object) -> str:
    settings = jinja2.Environment(
        trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined
    )
    return settings.from_string(_template(f"{name}.jinja")).render(**values)


@functools.cache
def helpers() -> dict[str, str]:
    """The definitions of `runtime` by name, as a port gets them."""
    files = (each for _, own in HELPER_FILES.values() for each in own)
    return {"HERE": "HERE = Path(__file__).parent", **_definitions(("data", *files))}


@functools.cache
def _homes() -> dict[str, str]:
    return {name: file for file, (_, own) in HELPER_FILES.items() for name in _definitions(own)}


def helper_files(users: Iterable[str]) -> dict[str, str]:
    """The text of each of HELPER_FILES that these modules import from, with what they need of it."""
    nodes = [n for text in users for n in ast.parse(text).body if isinstance(n, ast.ImportFrom)]
    texts = {}
    for file, (summary, own) in HELPER_FILES.items():
        if wanted := [each.name for node in nodes if node.module == file for each in node.names]:
            texts[file] = module(summary, [], "", _definitions(own), wanted=wanted)
    return texts


def _definitions(files: Iterable[str]) -> dict[str, str]:
    found = {}
    for name in files:
        text = _without_types(resources.files(runtime).joinpath(f"{name}.py").read_text("utf-8"))
        lines = text.splitlines()
        for node in (
            n for n in ast.parse(text).body if isinstance(n, ast.FunctionDef | ast.ClassDef)
        ):
            first = min(each.lineno for each in (node, *node.decorator_list))
            found[node.name] = "\n".join(lines[first - 1 : node.end_lineno])
    return found


def loop_file(users: str) -> str:
    """loop.py, with what the text of the port's other files uses of it."""
    parts = _definitions(f"loop/{name}" for name in _LOOP)
    named = re.findall(r"\b(?:loop\.|from loop import )(\w+)", users)
    summary = (
        "What an Estimator did: the loops, the checkpoints and the exports. Any model can use it."
        if "training_loop" in named
        else "The devices, the checkpoints and the command line. Any model can use them."
    )
    return module(summary, [], "", parts, wanted=named)


def _without_types(text: str) -> str:
    """Ports have no annotations. Only the heads of functions are written anew, so comments stay."""
    lines, nodes = text.splitlines(), [*ast.walk(ast.parse(text))]
    for typed in (each for each in nodes if isinstance(each, ast.AnnAssign)):
        line, start = lines[typed.lineno - 1], typed.target.end_col_offset
        lines[typed.lineno - 1] = line[:start] + line[typed.annotation.end_col_offset :]
    functions = [each for each in nodes if isinstance(each, ast.FunctionDef)]
    for node in sorted(functions, key=lambda node: -node.lineno):
        assert node.returns
        for each in (arg for arg in ast.walk(node.args) if isinstance(arg, ast.arg)):
            each.annotation = None
        head = f"{' ' * node.col_offset}def {node.name}({ast.unparse(node.args)}):"
        lines[node.lineno - 1 : node.returns.end_lineno] = [head]
    return "\n".join(lines)


def reserved() -> frozenset[str]:
    """The names at a port's top level. A function's own variable may hide `inputs`."""
    return frozenset([*helpers(), *_FIXED]) - {"inputs"}


def _names_in(text: str) -> set[str]:
    return {node.id for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Name)}


def module(
    summary: str,
    first_lines: Iterable[str],
    body: str,
    extra: Mapping[str, str] | None = None,
    imports: str = "",
    wanted: Collection[str] = (),
    before_keras: str = "",
) -> str:
    """A module's text. It gets those of the `extra` definitions that it uses, and imports its helpers."""
    imported = {name: f"from {file} import {name}" for name, file in _homes().items()}
    known = {**helpers(), **imported, **(extra or {})}
    top = "\n".join(first_lines)
    used: set[str] = set()
    todo = [*(_names_in(body) | _names_in(top)), *wanted]
    while todo:
        if (name := todo.pop()) in known and name not in used:
            used.add(name)
            todo += _names_in(known[name])
    texts = [text for name, text in known.items() if name in used]
    lifted = [text for text in texts if text.startswith(("import ", "from "))]
    first = [known["HERE"]] * ("HERE" in used)
    rest = [text for text in texts if text not in (*lifted, *first)]
    parts = [
        f'"""{summary}"""',
        _IMPORTS.replace("\nimport keras", f"{before_keras}\nimport keras")
        + "\n".join([*lifted, imports]),
        "\n".join([*first, top]),
        *rest,
        body,
    ]
    return formatted("\n\n".join(parts))


def formatted(text: str) -> str:
    for command in (["check", "--select=F401,I", "--fix-only", _OWN_MODULES], ["format"]):
        words = [sys.executable, "-m", "ruff", *command, *_RUFF, "--no-cache", "-"]
        done = subprocess.run(words, input=text, capture_output=True, encoding="utf-8")
        if done.returncode:
            raise ConversionError(f"ruff could not format the port: {done.stderr.strip()}")
        text = done.stdout
    return text


class Constants:
    """The author's settings, as a module's constants."""

    def __init__(self, taken: Collection[str]) -> None:
        self._taken = taken
        self._names: dict[tuple[str, str], str] = {}

    def lines(self) -> list[str]:
        return [f"{name} = {value}" for (_, value), name in self._names.items()]

    def text(self, expr: ir.Expr) -> str | None:
        source = expr.source if isinstance(expr, ir.Lit) else None
        return self._text(source) if source and _has_name(source) else None

    def _text(self, source: Source) -> str:
        if isinstance(source, Bound) and _has_name(source.given):
            return self._text(source.given)
        if isinstance(source, Formula):
            parts = [f"({self._text(each)})" for each in source.parts]
            return source.operation.join(parts) if parts[1:] else source.operation + "".join(parts)
        value = constants.literal(source.value)
        if not isinstance(source, Bound | Setting):
            return value
        wish = naming.snake(source.name).upper()
        return self._names.setdefault(
            (wish, value), naming.fresh(wish, [*self._taken, *self._names.values()])
        )


def _has_name(source: Source) -> bool:
    if isinstance(source, Formula):
        return any(map(_has_name, source.parts))
    return isinstance(source, Bound) or any(isinstance(leaf, Setting) for leaf in leaves(source))
