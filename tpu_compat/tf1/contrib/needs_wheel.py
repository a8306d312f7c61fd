"""What the parts written here say about the uses that only Google's own code covers."""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn

from tpu_compat.errors import UnsupportedError
from tpu_compat.tf1.names.wheel_files import HOW_TO_FETCH


def refuse(what: str) -> NoReturn:
    raise UnsupportedError(f"{what} needs Google's own tf.contrib. {HOW_TO_FETCH}")


def refusing(what: str) -> Callable[..., NoReturn]:
    """A method that refuses, in the name of its object's class."""
    return lambda self, *args, **kwargs: refuse(f"{type(self).__name__} {what}")
