"""Calls users' functions with the arguments that they name.

This module also runs on Python 3.7 with TF 1.15, for the parity recorder.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tpu_compat import internals


def call_with_named(function: Callable[..., Any], **available: object) -> Any:
    """Pass a model_fn or input_fn the arguments that it names, as Estimator does."""
    names = internals.function_utils.fn_args(function)
    return function(**{name: value for name, value in available.items() if name in names})
