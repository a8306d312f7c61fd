"""Lets pandas_input_fn and numpy_input_fn read the columns of current pandas.

Text used to be a NumPy array of objects. It now has a type of pandas's own, unknown to TensorFlow.
"""

from __future__ import annotations

import collections
import functools
from typing import Any

import numpy as np

from tpu_compat import patching
from tpu_compat.internals import estimator_lib


def attach() -> None:
    feeding = estimator_lib.feeding_functions
    enqueue = feeding._enqueue_data

    @functools.wraps(enqueue)
    def enqueue_as_numpy(data: object, *args: Any, **kwargs: Any) -> object:
        if feeding.HAS_PANDAS and isinstance(data, feeding.pd.DataFrame):
            data = data.astype({name: _numpy_type(column) for name, column in data.items()})
            data.index = data.index.astype(_numpy_type(data.index))
        elif isinstance(data, collections.OrderedDict):
            data = collections.OrderedDict(
                (name, np.asarray(column) if _has_own_type(column) else column)
                for name, column in data.items()
            )
        return enqueue(data, *args, **kwargs)

    patching.permanent(feeding, "_enqueue_data", enqueue_as_numpy)


def _has_own_type(column: Any) -> bool:
    return not isinstance(column.dtype, np.dtype)


def _numpy_type(column: Any) -> np.dtype:
    return np.asarray(column).dtype if _has_own_type(column) else column.dtype
