"""The model."""

import keras
from keras import ops

# What the model takes, and which of its outputs are the original's predictions.
FEATURES = keras.KerasTensor((None, 8), "float32")
PREDICTIONS = ("probabilities",)


class Model(keras.Model):
    """From quickstart.py: model_fn."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.hidden = keras.layers.Dense(32, name="hidden")
        self.batch_norm = keras.layers.BatchNormalization(
            momentum=0.9, epsilon=0.001, name="batch_norm"
        )
        self.dropout = keras.layers.Dropout(0.1, name="dropout")
        self.logits = keras.layers.Dense(3, name="logits")

    def call(self, features, training=False):
        hidden = self.hidden(features)
        hidden = ops.relu(self.batch_norm(hidden, training=training))
        hidden = self.dropout(hidden, training=training)
        logits = self.logits(hidden)
        return {"probabilities": ops.softmax(logits), "logits": logits}


def build_model():
    """The model, with its weights made."""
    model = Model(name="model")
    model(FEATURES, training=True)
    return model
