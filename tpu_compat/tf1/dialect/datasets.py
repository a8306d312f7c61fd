"""Gives a Dataset the methods of TF1's, whichever module or library made it."""

from __future__ import annotations

import sys
from typing import Any

import tensorflow as tf

from tpu_compat import internals, patching
from tpu_compat.tf1.dialect import import_hook
from tpu_compat.types import Dataset

_ONLY_IN_TF1 = {
    "filter_with_legacy_function",
    "make_initializable_iterator",
    "make_one_shot_iterator",
    "map_with_legacy_function",
    "output_classes",
    "output_shapes",
    "output_types",
}


def attach() -> None:
    patching.permanent(internals.dataset_ops.DatasetV2, "__getattr__", _missing_attribute)


def _missing_attribute(dataset: Dataset, name: str) -> Any:
    # TF2 code tells the two kinds apart with hasattr, so it must not see these.
    if name in _ONLY_IN_TF1 and not isinstance(dataset, tf.compat.v1.data.Dataset):
        if not import_hook.is_tf2(sys._getframe(1).f_globals):
            return getattr(internals.dataset_ops.DatasetV1Adapter(dataset), name)
    return object.__getattribute__(dataset, name)  # raises the error that brought us here
