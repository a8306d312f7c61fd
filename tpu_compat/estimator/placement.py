"""Decides on which devices an estimator's call runs under the modern backend."""

from __future__ import annotations

from typing import Any

from tpu_compat.errors import UnsupportedError
from tpu_compat.modern import strategies
from tpu_compat.options import Options


def strategy_for(estimator: Any, mode: str, options: Options) -> Any:
    if getattr(getattr(estimator, "_ctx", None), "_use_tpu", False):
        raise UnsupportedError("use_tpu=True is not supported yet. Pass use_tpu=False.")
    return strategies.local()
