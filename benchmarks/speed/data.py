"""The benchmark's inputs, which every contestant reads through the same tf.data pipeline."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

BATCH_SIZES = {"mlp": 16, "cnn": 32, "bert": 16, "lstm": 32, "wide": 256}
BATCH_SIZES.update(conv1d=32, attention=16, softmax=64, depthwise=16)
SHAPES = {"mlp": (5,), "cnn": (28, 28, 1), "conv1d": (128, 32), "attention": (64, 64)}
SHAPES.update(softmax=(128,), depthwise=(32, 32, 3))
CLASSES = 10_000  # of the large softmax
BERT = dict(vocabulary=30522, width=128, layers=2, heads=2, length=64)
LSTM = dict(vocabulary=1000, width=64, length=32)
WIDE = dict(rows=1_000_000, width=16, fields=20)
_ROWS = 1024


def table(workload: str) -> tuple[np.ndarray, np.ndarray]:
    """Features and class labels."""
    rng = np.random.RandomState(0)
    if workload in SHAPES:
        features = rng.randn(_ROWS, *SHAPES[workload]).astype(np.float32)
    else:
        top, length = {
            "bert": (BERT["vocabulary"], BERT["length"]),
            "lstm": (LSTM["vocabulary"], LSTM["length"]),
            "wide": (WIDE["rows"], WIDE["fields"]),
        }[workload]
        features = rng.randint(0, top, (_ROWS, length)).astype(np.int32)
    return features, rng.randint(0, CLASSES if workload == "softmax" else 2, _ROWS).astype(np.int32)


def batches(rows: Any, batch_size: int) -> Any:
    return tf.data.Dataset.from_tensor_slices(rows).repeat().batch(batch_size, drop_remainder=True)
