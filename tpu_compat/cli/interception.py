"""Stops a script at its first train, evaluate or predict call.

This module also runs on Python 3.7, for the parity recorder.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tpu_compat.errors import InputFileError


class _Intercepted(BaseException):
    """Ends a script. It is no Exception, so that the script's own handlers let it pass."""


def first_request(
    run_script: Callable[[], Any], arm: Callable[[Any], None], handle: Callable[[Any], Any]
) -> Any:
    """Return `handle(request)`. `arm` puts an interceptor in the way of the script's first call."""
    outcome: dict[str, Any] = {}

    def interceptor(request: Any) -> None:
        try:
            outcome["value"] = handle(request)
        except Exception as error:
            outcome["error"] = error
        raise _Intercepted

    arm(interceptor)
    try:
        run_script()
    except _Intercepted:
        pass
    except SystemExit as stop:
        if stop.code and not outcome:
            raise InputFileError(f"The script ended early, with status {stop.code!r}.") from None
    if "error" in outcome:
        raise outcome["error"]
    if "value" not in outcome:
        raise InputFileError(
            "The script ended without calling an Estimator's train, evaluate or predict. Pass the "
            "flags that make it do so (such as --do_train), and iterate over what predict returns."
        )
    return outcome["value"]
