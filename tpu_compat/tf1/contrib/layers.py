"""The part of tf.contrib.layers that tf-slim left out and projects still use."""

from __future__ import annotations

from typing import Any

import tensorflow.compat.v1 as tf
import tf_slim

from tpu_compat.types import Tensor

__all__ = ["embed_sequence"]


def embed_sequence(
    ids: Tensor,
    vocab_size: int | None = None,
    embed_dim: int | None = None,
    unique: bool = False,
    initializer: Any = None,
    regularizer: Any = None,
    trainable: bool = True,
    scope: str | None = None,
    reuse: bool | None = None,
) -> Tensor:
    """`unique` only saved traffic to parameter servers; the result is the same either way."""
    if not (reuse or (vocab_size and embed_dim)):
        raise ValueError("Give vocab_size and embed_dim, or reuse an existing embedding.")
    with tf.variable_scope(scope, "EmbedSequence", [ids], reuse=reuse):
        shape = [vocab_size, embed_dim] if vocab_size and embed_dim else None
        table = tf_slim.model_variable(
            "embeddings",
            shape,
            initializer=initializer,
            regularizer=regularizer,
            trainable=trainable,
        )
        return tf.nn.embedding_lookup(table, ids)
