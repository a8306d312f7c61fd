"""`tpu-compat convert`."""

from __future__ import annotations

import argparse
import contextlib
import gc
import os
import sys
import tempfile
from typing import TYPE_CHECKING

from tpu_compat.cli import script
from tpu_compat.errors import ConversionError, InputFileError
from tpu_compat.scripts import Request
from tpu_compat.types import KerasModel

if TYPE_CHECKING:
    from tpu_compat.parity.reference.messages import Message

_BATCHES = 2


def main(arguments: argparse.Namespace) -> int:
    if not arguments.out.endswith(".keras"):
        raise InputFileError(f"--out must end in .keras, got {arguments.out!r}.")
    with contextlib.redirect_stdout(sys.stderr):
        summary = script.intercept(arguments, lambda request: _convert(request, arguments))
    print(summary)
    return 0


def _convert(request: Request, arguments: argparse.Namespace) -> str:
    import tensorflow as tf

    from tpu_compat import log, scopes
    from tpu_compat.adapter.convert import load_model, to_keras
    from tpu_compat.checkpoints import state

    given = arguments.checkpoint or request.arguments.get("checkpoint_path")
    checkpoint = state.locate(given) if given else state.latest(request.estimator.model_dir)
    if checkpoint is None:
        log.logger.warning("there is no checkpoint, so the model has its initial weights.")
    with scopes.eager(), scopes.tf2_behavior(), tempfile.TemporaryDirectory() as scratch:
        log.logger.info("converting the model")
        model = to_keras(
            request.estimator,
            request.input_fn,
            checkpoint=checkpoint,
            outputs=arguments.outputs,
            keras_version=arguments.keras_version,
            inference_only=arguments.inference_only,
        )
        draft = os.path.join(scratch, "model.keras")
        log.logger.info(f"writing its {len(model.weights)} weights")
        model.save(draft)
        count = len(model.weights)
        del model
        gc.collect()  # a large model is about to be loaded twice more
        log.logger.info("opening it again, and comparing it with the Estimator")
        largest = _verify(load_model(draft), request, checkpoint)
        tf.io.gfile.makedirs(os.path.dirname(arguments.out) or ".")
        tf.io.gfile.copy(draft, arguments.out + ".part", overwrite=True)
        tf.io.gfile.rename(arguments.out + ".part", arguments.out, overwrite=True)
    return (
        f"Wrote {arguments.out}: {count} weights from {checkpoint or 'their initialisers'}. "
        f"Reloaded, it matches the Estimator's predictions (largest difference {largest:.2g})."
    )


def _verify(model: KerasModel, request: Request, checkpoint: str | None) -> float:
    """Hold the reloaded model against Google's Estimator, on the script's own input."""
    from tpu_compat import scopes
    from tpu_compat.capture.tpu_use import on_cpu
    from tpu_compat.checkpoints import keras_weights
    from tpu_compat.options import Options
    from tpu_compat.parity import wiring
    from tpu_compat.parity.judge import tolerance
    from tpu_compat.parity.reference import recorder

    gaps: dict[tuple[str, int], tolerance.Gap] = {}

    def take(message: Message) -> None:
        with scopes.eager():
            if message["kind"] == "phase" and checkpoint is None:
                for name, weight in keras_weights.named_weights(model).items():
                    if name in message["variables"]:
                        weight.assign(message["variables"][name])
            for replica in message.get("replicas", ()):
                for name, value in model.runner("predict", replica["inputs"]).items():
                    expected = {**replica["outputs"], **replica["tail"]}[name]
                    gaps[name, len(gaps)] = tolerance.measure(expected, value.numpy())

    names = tuple(model.runner.bundle.slices["predict"].outputs.items())
    plan = recorder.Plan("infer", _BATCHES, checkpoint, tensors=names)
    with on_cpu(request.estimator):
        wiring.record_on_legacy(request.estimator, request.input_fn, plan, Options(), take)
    if not gaps:
        raise ConversionError(
            "The input gave no batch to verify the model on, so nothing was written."
        )
    for (name, _), gap in gaps.items():
        if not gap.ok:
            raise ConversionError(
                f"The converted model's {name} differs from the Estimator's ({gap.detail}), so nothing "
                "was written. If PREDICT draws random numbers, choose other --outputs."
            )
    return max(gap.largest for gap in gaps.values())
