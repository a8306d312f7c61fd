"""Methods that Keras and TensorFlow have dropped."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tpu_compat import internals
from tpu_compat.types import KerasModel, Nest, Strategy


def apply(self: KerasModel, inputs: Nest, *args: Any, **kwargs: Any) -> Nest:
    return self(inputs, *args, **kwargs)


def predict_proba(self: KerasModel, x: Nest, batch_size: int = 32, verbose: int = 0) -> np.ndarray:
    return self.predict(x, batch_size, verbose)


def predict_classes(
    self: KerasModel, x: Nest, batch_size: int = 32, verbose: int = 0
) -> np.ndarray:
    scores = self.predict(x, batch_size, verbose)
    return scores.argmax(-1) if scores.shape[-1] > 1 else (scores > 0.5).astype("int32")


def experimental_run_v2(
    self: Strategy, fn: Callable[..., Nest], args: Nest = (), kwargs: Nest = None
) -> Nest:
    return self.run(fn, args, kwargs)


METHODS = {
    "distribute.Strategy.experimental_run_v2": experimental_run_v2,
    "keras.layers.Layer.apply": apply,
    f"{internals.old_keras.IN_GRAPH_MODE['keras.layers.Layer']}.apply": apply,
    "keras.Sequential.predict_proba": predict_proba,
    "keras.Sequential.predict_classes": predict_classes,
}
