"""Puts every mend in place. None acts until a TF1 module calls."""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf

from tpu_compat import internals, patching
from tpu_compat.checkpoints import respelling
from tpu_compat.tf1.behaviour import (
    binding,
    data_options,
    functions,
    keras_layers,
    keras_training,
    lost_methods,
    masks,
    mending,
    weight_names,
)
from tpu_compat.types import Session, StrPath


def apply() -> None:
    groups = (functions, keras_layers, keras_training, masks, weight_names)
    mending.apply([*(mend for group in groups for mend in group.MENDS), *_READERS])
    mending.apply(binding.mends())
    for name, method in lost_methods.METHODS.items():
        patching.permanent(*mending.place(name), method)
    data_options.attach()


def _restore(
    restore: Callable[..., None], saver: object, /, sess: Session, save_path: StrPath | None
) -> None:
    if hasattr(sess, "graph") and save_path is not None:
        save_path = respelling.fitted(tf.compat.path_to_str(save_path), sess.graph)
    restore(saver, sess, save_path)


def _checkpoint_file(find: Callable[[StrPath], str | None], path: StrPath) -> str | None:
    """Behind warm starts, init_from_checkpoint and list_variables."""
    prefix = find(path)
    return prefix and respelling.fitted(prefix, tf.compat.v1.get_default_graph())


_READERS = [
    mending.Mend("train.Saver.restore", _restore, lambda: True),
    mending.Mend(internals.old_keras.CHECKPOINT_FILE, _checkpoint_file, lambda: True),
]
