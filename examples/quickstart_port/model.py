"""The model."""

import keras
from keras import ops

keras.config.set_floatx("float32")  # whatever keras.json says

# What the model takes, and which of its outputs are the original's predictions.
FEATURES = keras.KerasTensor((None, 8), "float32")
PREDICTIONS = ("probabilities",)


@keras.saving.register_keras_serializable("port")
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

    def build_from_config(self, config=None):
        """Make the weights. load_model calls this too."""
        self(FEATURES, training=True)

    def export(self, filepath, **kwargs):
        super().export(filepath, **{"input_signature": [FEATURES], **kwargs})


def build_model():
    """The model, with its weights made."""
    model = Model(name="model")
    model.build_from_config()
    return model
