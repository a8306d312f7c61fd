"""Finds a Task's model_fn and input_fn in the old environment, and starts training with them.

This module runs on Python 3.7 with TF 1.15, for the recorder.
"""

from __future__ import annotations

import ast
import functools
import importlib
import os
import sys
import tempfile
import tokenize
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from tpu_compat.task.signatures import call_with_named
from tpu_compat.types import EstimatorSpec, Nest, Params, RunConfig


def train(
    model_fn: Sequence[str], input_fn: Sequence[str], params: Mapping[str, Any], batch_size: int
) -> None:
    """Each function is given by its file, its module and its name. A Task runs as a TPUEstimator."""
    own_model, own_input = (_scope_of(*each[:2])[each[2]] for each in (model_fn, input_fn))

    def model(
        features: Nest, labels: Nest, mode: str, params: Params, config: RunConfig
    ) -> EstimatorSpec:
        given = dict(features=features, labels=labels, mode=mode, params=params, config=config)
        return call_with_named(own_model, **given)

    def batches(params: Params, mode: str, config: RunConfig) -> Nest:
        return call_with_named(own_input, params=params, mode=mode, config=config)

    sizes = {f"{mode}_batch_size": batch_size for mode in ("train", "eval", "predict")}
    with tempfile.TemporaryDirectory() as unused:
        config = tf.estimator.tpu.RunConfig(model_dir=unused)
        tf.estimator.tpu.TPUEstimator(
            model, config=config, params=dict(params), use_tpu=False, eval_on_tpu=False, **sizes
        ).train(batches, max_steps=1)


@functools.lru_cache(maxsize=None)  # noqa: UP033
def _scope_of(path: str, module: str) -> Mapping[str, Any]:
    """A file that uses tpu_compat itself is run without the statements that need it."""
    root = os.path.dirname(path)
    for _ in range(module.count(".") + path.endswith("__init__.py")):
        root = os.path.dirname(root)
    sys.path.insert(0, root)
    with tokenize.open(path) as file:
        tree = ast.parse(file.read(), path)
    if module != "__main__" and not any(map(_imports_us, tree.body)):
        return vars(importlib.import_module(module))
    scope = {
        "__name__": "task_functions",
        "__file__": path,
        "__package__": module.rpartition(".")[0],
    }
    for statement in (each for each in tree.body if not _imports_us(each)):
        tree.body = [statement]
        try:
            exec(compile(tree, path, "exec", dont_inherit=True), scope)
        except (ImportError, NameError) as error:
            print(f"tpu_compat: passing over {path}:{statement.lineno}: {error}", file=sys.stderr)
    return scope


def _imports_us(statement: ast.stmt) -> bool:
    imports = (n for n in ast.walk(statement) if isinstance(n, (ast.Import, ast.ImportFrom)))
    names = (getattr(n, "module", None) or alias.name for n in imports for alias in n.names)
    return any(name.partition(".")[0] == "tpu_compat" for name in names)
