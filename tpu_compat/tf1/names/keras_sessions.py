"""In place of keras.backend.tensorflow_backend, by which the separate Keras 2.2 shared a Session."""

import contextlib
import re
from collections.abc import Iterator

from tpu_compat.errors import UnsupportedError
from tpu_compat.tf1.names.refused import refused

ADVICE = (
    "The separate Keras 2.2 shared a Session with TensorFlow, and the installed Keras 3 has none. Import "
    "from tensorflow.keras in place of keras, and call tf.keras.backend.set_session or get_session."
)
set_session, get_session = (refused(name, ADVICE) for name in ("set_session", "get_session"))


@contextlib.contextmanager
def advising() -> Iterator[None]:
    """Keras 2.2 had both names in keras.backend too."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        if "'keras.backend'" in str(error) and re.search("'[gs]et_session'", str(error)):
            raise UnsupportedError(ADVICE).with_traceback(error.__traceback__) from None
        raise
