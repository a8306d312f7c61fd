"""In place of keras.backend.tensorflow_backend, by which the separate Keras 2.2 shared a Session."""

from tpu_compat.tf1.names.refused import refused

ADVICE = (
    "The separate Keras 2.2 shared a Session with TensorFlow, and the installed Keras 3 has none. Import "
    "from tensorflow.keras in place of keras, and call tf.keras.backend.set_session or get_session."
)
set_session, get_session = (refused(name, ADVICE) for name in ("set_session", "get_session"))
