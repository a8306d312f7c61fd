"""`tpu-compat convert`."""

from __future__ import annotations

import argparse
import contextlib
import gc
import logging
import os
import sys
import tempfile

from tpu_compat.cli import quiet, script
from tpu_compat.errors import ConversionError, InputFileError
from tpu_compat.keeping import guard
from tpu_compat.scripts import PassedOver, Request


def main(arguments: argparse.Namespace) -> int:
    if not arguments.out.endswith(".keras"):
        raise InputFileError(f"--out must end in .keras, got {arguments.out!r}.")
    if not arguments.overwrite and _exists(arguments.out):
        raise InputFileError(f"{arguments.out} exists. Name a new file, or pass --overwrite.")
    logging.getLogger("tpu_compat").addFilter(_naming_flags)
    target = "" if arguments.module else arguments.script[0]
    with contextlib.redirect_stdout(sys.stderr):
        if target.endswith((".meta", ".pb", ".pbtxt")) or os.path.isdir(target):
            summary = _convert_stored(target, arguments)
        else:
            summary = _convert_script(arguments)
    print(summary)
    return 0


def _exists(path: str) -> bool:
    if "://" not in path:
        return os.path.lexists(path)
    quiet.load_tensorflow()
    import tensorflow as tf

    return tf.io.gfile.exists(path)


def _naming_flags(record: logging.LogRecord) -> bool:
    record.msg, record.args = script.with_flags(record.getMessage()), None
    return True


def _convert_script(arguments: argparse.Namespace) -> str:
    waiting: list[Request] = []

    def handle(request: Request) -> str:
        if waiting and request.mode == "infer":
            return _convert(waiting[0], arguments, request)
        if not waiting and (arguments.at or request.mode == "infer" or _predicts(request)):
            return _convert(request, arguments)
        waiting.append(request)
        raise PassedOver  # the script's own predict or export call has the right input

    return script.intercept(arguments, handle, lambda: _convert(waiting[0], arguments))


def _predicts(request: Request) -> bool:
    from tpu_compat import scopes
    from tpu_compat.capture.modes import ModelSource, capture_for_conversion

    try:
        with scopes.detached():
            capture_for_conversion(ModelSource(request.estimator, request.input_fn), "infer")
    except ConversionError:
        return False
    return True


def _convert_stored(path: str, arguments: argparse.Namespace) -> str:
    if arguments.script[1:] or arguments.at or arguments.params:
        raise InputFileError(
            f"{path} is no script, so it takes no arguments, --at or --params. Options come first."
        )
    quiet.load_tensorflow()
    from tpu_compat.internals import estimator_lib
    from tpu_compat.task.requests import made_up_input
    from tpu_compat.task.stored_graphs import StoredGraph

    wanted = arguments.outputs
    stored = StoredGraph.read(path, [wanted] if isinstance(wanted, str) else wanted or [])
    arguments.inference_only = True
    with tempfile.TemporaryDirectory() as empty:
        estimator = estimator_lib.estimator.Estimator(stored.model_fn, empty)
        given = {"checkpoint_path": stored.checkpoint, "exports": True}
        input_fn = made_up_input(stored.specs, lambda: stored.texts)
        return _convert(Request(estimator, "infer", input_fn, given), arguments)


def _convert(request: Request, arguments: argparse.Namespace, later: Request | None = None) -> str:
    import tensorflow as tf

    from tpu_compat import log, scopes, storage
    from tpu_compat.adapter.convert import from_graphs, load_model
    from tpu_compat.adapter.graphs import capture_graphs
    from tpu_compat.capture.modes import ModelSource
    from tpu_compat.parity.conversion import verify

    serving = later or request
    checkpoint = script.checkpoint_for(serving, arguments)
    if checkpoint is None:
        log.logger.warning("there is no checkpoint, so the model has its initial weights.")
    with scopes.detached(), scopes.tf2_behavior(), tempfile.TemporaryDirectory() as scratch:
        log.logger.info(f"converting the model, with the input of the {serving.call} call")
        source, outputs = ModelSource(request.estimator, request.input_fn), arguments.outputs
        own_input = later.input_fn if later else None
        graphs = capture_graphs(source, own_input, outputs is not None, arguments.inference_only)
        model = from_graphs(source, graphs, checkpoint, outputs, arguments.keras_version)
        draft = os.path.join(scratch, "model.keras")
        log.logger.info(f"writing its {len(model.weights)} weights")
        model.save(draft)
        count, mode, input_fn = len(model.weights), graphs.calls["infer"].mode, graphs.input_fn
        del model, graphs
        gc.collect()  # a large model is about to be loaded twice more
        log.logger.info("opening it again, and comparing it with the Estimator")
        largest = verify(load_model(draft), request.estimator, mode, input_fn, checkpoint)
        guard.put_back()
        with guard.paused():
            tf.io.gfile.makedirs(os.path.dirname(arguments.out) or ".")
            with storage.replacing(arguments.out) as copy:
                tf.io.gfile.copy(draft, copy)
    made_up = " on made-up input" * (serving.call == "export")
    return (
        f"Wrote {arguments.out}: {count} weights from {checkpoint or 'their initialisers'}. "
        f"Reloaded, it matches the Estimator's predictions{made_up} (largest difference {largest:.2g})."
    )
