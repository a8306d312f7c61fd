"""Puts a module together: its imports, its constants, the helpers that it uses, and its format."""

from __future__ import annotations

import ast
import functools
import re
import subprocess
from collections.abc import Collection, Iterable, Mapping
from importlib import resources

import jinja2
from ruff.__main__ import find_ruff_bin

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
import ctypes
import dataclasses
import functools
import glob
import itertools
import json
import math
import os
import platform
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
_LOOP = (
    "flags",
    "devices",
    "checkpoints",
    "stopping",
    "exporting",
    "speed",
    "calls",
    "run",
    "own_loop",
)
# For JAX, the definitions of these modules of runtime.on_jax come on top, and replace any of their names.
_ON_JAX = {
    "layers": ("layers",),
    "helpers": ("helpers",),
    "loop": ("hosts", "checkpoints", "devices", "run"),
    "extra_ops": ("scopes", "arrays", "flow", "neural", "images", "gradients", "updates"),
    "inputs": ("preparing",),
}
_JAX_IMPORTS = """
import datetime
import importlib
import operator
import subprocess
import tempfile

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from jax.experimental import checkify, multihost_utils
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.sharding import NamedSharding, PartitionSpec
"""
_EXTRA_OPS = "TensorFlow's functions that keras.ops lacks, or computes otherwise, written for JAX."
_RUFF = ("--isolated", "--quiet", "--line-length=100", "--stdin-filename=port.py")
_OWN_MODULES = (
    "--config=lint.isort.known-first-party="
    "['extra_ops', 'helpers', 'inputs', 'layers', 'loop', 'model', 'serving', 'tpu_compat', 'vocabularies']"
)
# Names that the fixed parts of the modules define.
_FIXED = (
    "inputs build_model compute_loss learning_rate training_loop plan main loop serving signatures "
    "train_input eval_input predict_input Trainer Evaluator Model FEATURES PREDICTIONS FLAGS Path "
    "argparse contextlib dataclasses functools glob itertools json os re sys time types Config vocabularies "
    "extra_ops"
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


def definitions_of(file: str, for_jax: bool) -> dict[str, str]:
    """All that this file of a port can get of `runtime`."""
    if file == "loop":
        shared = _definitions(tuple(f"loop/{name}" for name in _LOOP))
    else:
        shared = _definitions(HELPER_FILES[file][1] if file in HELPER_FILES else ())
    return shared | _definitions(tuple(f"on_jax/{name}" for name in _ON_JAX[file] if for_jax))


def helper_files(users: Iterable[str], for_jax: bool = False) -> dict[str, str]:
    """The text of each file of helpers that these modules use, with what they need of it."""
    summaries = {file: summary for file, (summary, _) in HELPER_FILES.items()}
    users, texts = [*users], dict[str, str]()
    for file, summary in (summaries | ({"extra_ops": _EXTRA_OPS} if for_jax else {})).items():
        named = (text for text in (*users, *texts.values()) if file in text)
        nodes = [node for text in named for node in ast.walk(ast.parse(text))]
        wanted = [
            *(e.name for n in nodes if getattr(n, "module", "") == file for e in n.names),  # type: ignore[attr-defined]
            *(n.attr for n in nodes if _is_of_extra_ops(n) and file == "extra_ops"),  # type: ignore[attr-defined]
        ]
        if wanted:
            texts[file] = _runtime_file(file, summary, wanted, for_jax)
    return texts


def _is_of_extra_ops(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "extra_ops"


def _runtime_file(file: str, summary: str, wanted: Collection[str], for_jax: bool) -> str:
    others = definitions_of("extra_ops", for_jax and file != "extra_ops")
    own = definitions_of(file, for_jax)
    imported = {name: f"from extra_ops import {name}" for name in others if name not in own}
    return module(summary, [], "", imported | own, _JAX_IMPORTS * for_jax, wanted)


@functools.cache
def _definitions(files: tuple[str, ...]) -> dict[str, str]:
    """Functions, classes and constants, each with the comment above it."""
    found = {}
    for name in files:
        text = _without_types(resources.files(runtime).joinpath(f"{name}.py").read_text("utf-8"))
        lines = text.splitlines()
        for node in ast.parse(text).body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                key, first = node.name, min(each.lineno for each in (node, *node.decorator_list))
            elif isinstance(node, ast.Assign) and name != "data":
                key = ast.unparse(node.targets[0])
                first = node.lineno - lines[node.lineno - 2].startswith("#")
            else:
                continue
            found[key] = "\n".join(lines[first - 1 : node.end_lineno])
    return found


def loop_file(users: str, for_jax: bool = False) -> str:
    """loop.py, with what the text of the port's other files uses of it."""
    named = re.findall(r"\b(?:loop\.|from loop import )(\w+)", users)
    named += ["export_here", "write_ported"] * for_jax  # other processes call these
    summary = (
        "What an Estimator did: the loops, the checkpoints and the exports. Any model can use it."
        if "Run" in named
        else "The devices, the checkpoints and the command line. Any model can use them."
    )
    return _runtime_file("loop", summary, named, for_jax)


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


@functools.lru_cache(maxsize=512)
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
    # Those of `extra` keep their own order, since one may be the base of another.
    shared = {
        name: text for name, text in (helpers() | imported).items() if name not in (extra or ())
    }
    known = {**shared, **(extra or {})}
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
        words = [find_ruff_bin(), *command, *_RUFF, "--no-cache", "-"]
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
