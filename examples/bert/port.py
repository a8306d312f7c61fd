"""train.py's BERT in Keras 3. Run it to go on from the checkpoint that TF 1.15 wrote."""

import pathlib

import keras
import tensorflow as tf
from keras import layers, ops

import tpu_compat

HERE = pathlib.Path(__file__).parent
WIDTH, HEADS, DROPOUT = 8, 2, 0.1


class Block(layers.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.attention = layers.MultiHeadAttention(HEADS, WIDTH // HEADS, dropout=DROPOUT)
        self.attention_norm = layers.LayerNormalization(epsilon=1e-12)
        self.intermediate = layers.Dense(16, lambda x: keras.activations.gelu(x, approximate=True))
        self.out = layers.Dense(WIDTH)
        self.output_norm = layers.LayerNormalization(epsilon=1e-12)
        self.dropout = layers.Dropout(DROPOUT)

    def call(self, x: tf.Tensor, visible: tf.Tensor) -> tf.Tensor:
        attended = self.attention(x, x, attention_mask=visible)
        x = self.attention_norm(x + self.dropout(attended))
        return self.output_norm(x + self.dropout(self.out(self.intermediate(x))))


class Bert(keras.Model):
    def __init__(self) -> None:
        super().__init__()
        self.words = layers.Embedding(30, WIDTH)
        self.segments = layers.Embedding(3, WIDTH)
        self.positions = self.add_weight((12, WIDTH), "zeros")
        self.embedding_norm = layers.LayerNormalization(epsilon=1e-12)
        self.blocks = [Block() for _ in range(2)]
        self.pooler = layers.Dense(WIDTH, "tanh")
        self.classifier = layers.Dense(2)
        self.dropout = layers.Dropout(DROPOUT)

    def call(self, features: dict[str, tf.Tensor]) -> tf.Tensor:
        ids = features["input_ids"]
        x = self.words(ids) + self.segments(features["segment_ids"])
        x = self.dropout(self.embedding_norm(x + self.positions[: ids.shape[1]]))
        visible = ops.cast(features["input_mask"][:, None, :], "bool")
        for block in self.blocks:
            x = block(x, visible)
        return self.classifier(self.dropout(self.pooler(x[:, 0])))


def loss(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    return keras.losses.sparse_categorical_crossentropy(labels, logits, from_logits=True)


def port(original: tpu_compat.Task) -> tpu_compat.Task:
    """For `tpu-compat parity --port port.py train.py ...`."""
    return original.replace(
        model=Bert,
        loss=loss,
        label_key="label_ids",
        optimizer=lambda model: tpu_compat.to_keras_optimizer(original, model),
    )


if __name__ == "__main__":
    original = tpu_compat.Task.from_script([HERE / "train.py", "--model_dir", HERE / "tf1"])
    batches, model = original.input_fn({"batch_size": 8}), Bert()
    model(next(iter(batches)))
    optimizer = tpu_compat.resume(original, model, HERE / "tf1")
    for features in batches.take(4):
        with tf.GradientTape() as tape:
            value = ops.mean(loss(features["label_ids"], model(features, training=True)))
        optimizer.apply(tape.gradient(value, model.trainable_weights), model.trainable_weights)
        print(f"step {int(optimizer.iterations)}: loss {float(value):.3f}")
