"""The same models, ported by hand to Keras 3."""

from __future__ import annotations

from typing import Any

import keras
from data import BERT, LSTM, WIDE
from keras import layers, ops


def mlp(features: Any) -> Any:
    return layers.Dense(10, "relu")(features)


def cnn(features: Any) -> Any:
    for filters in (16, 32):
        features = layers.Conv2D(filters, 3, padding="same", use_bias=False)(features)
        features = layers.MaxPooling2D()(layers.ReLU()(layers.BatchNormalization()(features)))
    return layers.Flatten()(features)


class _Positions(layers.Layer):
    """Adds BERT's position and segment embeddings. All tokens are of segment 0."""

    def build(self, shape: Any) -> None:
        self.positions = self.add_weight((512, shape[-1]))
        self.segments = self.add_weight((16, shape[-1]))

    def call(self, words: Any) -> Any:
        return words + self.positions[: words.shape[1]] + self.segments[0]


def bert(features: Any) -> Any:
    width, heads = BERT["width"], BERT["heads"]

    def joined(x: Any, branch: Any) -> Any:
        return layers.LayerNormalization(epsilon=1e-12)(x + layers.Dropout(0.1)(branch))

    x = _Positions()(layers.Embedding(BERT["vocabulary"], width)(features))
    x = layers.Dropout(0.1)(layers.LayerNormalization(epsilon=1e-12)(x))
    for _ in range(BERT["layers"]):
        x = joined(x, layers.MultiHeadAttention(heads, width // heads, dropout=0.1)(x, x))
        x = joined(x, layers.Dense(width)(ops.gelu(layers.Dense(4 * width)(x), approximate=True)))
    return layers.Dense(width, "tanh")(x[:, 0])


def lstm(features: Any) -> Any:
    return layers.LSTM(LSTM["width"])(layers.Embedding(LSTM["vocabulary"], LSTM["width"])(features))


def wide(features: Any) -> Any:
    rows = layers.Embedding(WIDE["rows"], WIDE["width"])(features)
    return layers.Dense(64, "relu")(layers.Flatten()(rows))


def build(workload: str, features: Any) -> tuple[Any, Any, Any]:
    """The model, its optimizer and its loss."""
    inputs = keras.Input(features.shape[1:], dtype=features.dtype.name)
    body = {model.__name__: model for model in (mlp, cnn, bert, lstm, wide)}[workload]
    if workload == "bert":
        optimizer = keras.optimizers.AdamW(1e-4, 0.01, epsilon=1e-6, global_clipnorm=1.0)
    elif workload == "wide":
        optimizer = keras.optimizers.Adagrad(0.01)
    else:
        optimizer = keras.optimizers.Adam()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return keras.Model(inputs, layers.Dense(2)(body(inputs))), optimizer, loss
