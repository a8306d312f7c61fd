"""The checkpoint readers of tf.contrib.framework, whose first argument is `checkpoint_dir`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from tpu_compat.types import StrPath

__all__ = ["init_from_checkpoint", "list_variables", "load_variable"]


def list_variables(checkpoint_dir: StrPath) -> list[tuple[str, list[int]]]:
    return tf.train.list_variables(checkpoint_dir)


def load_variable(checkpoint_dir: StrPath, name: str) -> np.ndarray:
    return tf.train.load_variable(checkpoint_dir, name)


def init_from_checkpoint(checkpoint_dir: StrPath, assignment_map: Mapping[str, Any]) -> None:
    tf.train.init_from_checkpoint(checkpoint_dir, assignment_map)
