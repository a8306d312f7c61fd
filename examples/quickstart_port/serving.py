"""What the exports take and give."""

import tensorflow as tf

import loop


def signatures():
    """Each way to call the export, by its name."""

    def prepare(request):
        return request["points"]

    return loop.Serving(
        {
            "serving_default": loop.Signature(
                inputs={"points": tf.TensorSpec([None, 8], tf.float32)},
                prepare=prepare,
                outputs={"probabilities": "probabilities"},
            )
        }
    )
