"""train.py's tagger in Keras 3. Run it to go on from the checkpoint that TF 1.15 wrote."""

import pathlib

import keras
import tensorflow as tf
from keras import layers, ops

import tpu_compat

HERE = pathlib.Path(__file__).parent
WORDS = ["the", "cat", "sat", "on", "a", "mat", "and", "dog", "ran", "off"]


class Tagger(keras.Model):
    def __init__(self) -> None:
        super().__init__()
        self.ids = layers.StringLookup(vocabulary=WORDS)
        self.embed = layers.Embedding(len(WORDS) + 1, 5)
        self.dropout = layers.Dropout(0.2)
        self.lstm = layers.Bidirectional(layers.LSTM(6, return_sequences=True))
        self.tags = layers.Dense(3)

    def call(self, features: dict[str, tf.Tensor]) -> tf.Tensor:
        # Keras numbers the unknown word first, and TF1 last.
        ids = (self.ids(features["words"]) - 1) % (len(WORDS) + 1)
        return self.tags(self.lstm(self.dropout(self.embed(ids)), mask=present(features)))


def present(features: dict[str, tf.Tensor]) -> tf.Tensor:
    return tf.not_equal(features["words"], "")


def loss(labels: tf.Tensor, logits: tf.Tensor, features: dict[str, tf.Tensor]) -> tf.Tensor:
    mask = ops.cast(present(features), "float32")
    each = keras.losses.sparse_categorical_crossentropy(labels, logits, from_logits=True)
    return ops.sum(each * mask) / ops.sum(mask)


def port(original: tpu_compat.Task) -> tpu_compat.Task:
    """For `tpu-compat parity --port port.py train.py ...`."""
    return original.replace(
        model=Tagger,
        loss=loss,
        optimizer=lambda model: tpu_compat.to_keras_optimizer(original, model),
    )


if __name__ == "__main__":
    original = tpu_compat.Task.from_script([HERE / "train.py", "--model_dir", HERE / "tf1"])
    batches, model = original.input_fn({}), Tagger()
    model(next(iter(batches))[0])
    optimizer = tpu_compat.resume(original, model, HERE / "tf1")
    for features, labels in batches.take(4):
        with tf.GradientTape() as tape:
            value = loss(labels, model(features, training=True), features)
        optimizer.apply(tape.gradient(value, model.trainable_weights), model.trainable_weights)
        print(f"step {int(optimizer.iterations)}: loss {float(value):.3f}")
    with optimizer.averaged_weights():
        print(f"served loss {float(loss(labels, model(features), features)):.3f}")
