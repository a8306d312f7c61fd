"""The benchmark's inputs, which every contestant reads through the same tf.data pipeline."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import numpy as np
import tensorflow as tf

_ROWS = 1024


def table(model: SimpleNamespace) -> tuple[np.ndarray, np.ndarray]:
    """Features and class labels."""
    rng = np.random.RandomState(0)
    if hasattr(model, "vocabulary"):
        features = rng.randint(0, model.vocabulary, (_ROWS, model.length)).astype(np.int32)
    else:
        sizes = ("inputs", "side", "side", "channels", "length", "width")
        shape = [getattr(model, each) for each in sizes if hasattr(model, each)]
        features = rng.randn(_ROWS, *shape).astype(np.float32)
    return features, rng.randint(0, model.classes, _ROWS).astype(np.int32)


def batches(rows: Any, batch_size: int) -> Any:
    return tf.data.Dataset.from_tensor_slices(rows).repeat().batch(batch_size, drop_remainder=True)
