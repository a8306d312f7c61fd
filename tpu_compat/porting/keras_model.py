"""Tries on a written model what its owner expects of any Keras model."""

from __future__ import annotations

import contextlib
import io
import os
import tempfile

import keras
import numpy as np

from tpu_compat import scopes
from tpu_compat.errors import brief
from tpu_compat.keeping import guard
from tpu_compat.types import KerasModel


def why_not_kept(model: KerasModel) -> str:
    """How `summary`, `get_config`, `save` or `load_model` fails, or loses a weight."""
    with guard.paused(), tempfile.TemporaryDirectory() as scratch, scopes.eager():
        path = os.path.join(scratch, "model.keras")
        try:
            model.summary(print_fn=lambda *_, **__: None)
            model.save(path)
            loaded = keras.models.load_model(path)
        except Exception as error:
            return f"model.save and load_model fail with {brief(error)}"
        pairs = zip(model.weights, loaded.weights)
        kept = sum(np.asarray(old).tobytes() == np.asarray(new).tobytes() for old, new in pairs)
    lost = max(len(model.weights), len(loaded.weights)) - kept
    return f"model.save and load_model lose {lost} of its weights" * bool(lost)


def why_not_exported(model: KerasModel) -> str:
    """Keras's own export cannot take a sparse feature, nor a model that needs its labels."""
    with guard.paused(), tempfile.TemporaryDirectory() as scratch, scopes.eager():
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                model.export(scratch)
        except Exception as error:
            return f"model.export fails with {brief(error)}"
    return ""
