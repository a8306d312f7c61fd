"""Whether the stand-in is switched on, and with how many cores."""

from __future__ import annotations

import contextlib

from tpu_compat import log, scopes
from tpu_compat.errors import NO_TPU_ADVICE, DeviceError
from tpu_compat.options import Options

_switched_on: list[int] = []


def core_count() -> int | None:
    """How many cores the stand-in has, or None while it is off."""
    return _switched_on[-1] if _switched_on else Options().resolved().replicas


def require_cores() -> int:
    if not (cores := core_count()):
        raise DeviceError(f"This program drives a TPU from a Session. {NO_TPU_ADVICE}")
    log.once(f"a CPU stand-in with {cores} cores takes the place of the TPU")
    return cores


def switched_on(cores: int) -> contextlib.AbstractContextManager[None]:
    return scopes.pushed(_switched_on, cores)
