"""Runs a script as `python` would, and can stop it at its first train, evaluate or predict call.

This module also runs on Python 3.7, for the parity recorder.
"""

from __future__ import annotations

import dataclasses
import os
import runpy
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tpu_compat.errors import InputFileError
from tpu_compat.types import Estimator, InputFn

_Result = TypeVar("_Result")


@dataclasses.dataclass(frozen=True)
class Request:
    """A script's call of train, evaluate or predict."""

    estimator: Estimator
    mode: str
    input_fn: InputFn
    arguments: dict[str, Any]  # the others, by name


@dataclasses.dataclass
class ScriptWatch:
    """How the command line learns what a script does with the backends."""

    # Called in place of the script's next request. It ends the script by raising.
    interceptor: Callable[[Request], None] | None = None
    used_a_backend: bool = False


watch = ScriptWatch()


class _Intercepted(BaseException):
    """Ends a script. It is no Exception, so that the script's own handlers let it pass."""


def prepare_process(target: str, words: Sequence[str], by_module: bool) -> None:
    """Set sys.argv and sys.path for a script's path, or for a module's name."""
    sys.path[0] = os.getcwd() if by_module else os.path.dirname(os.path.realpath(target))
    sys.argv = [target, *words]


def run_as_main(target: str, by_module: bool) -> None:
    if by_module:
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(target, run_name="__main__")


def first_request(
    run_script: Callable[[], object],
    arm: Callable[[Callable[[Request], None]], None],
    handle: Callable[[Request], _Result],
) -> _Result:
    """Return `handle(request)`. `arm` puts an interceptor in the way of the script's first call."""
    outcome: dict[str, Any] = {}

    def interceptor(request: Request) -> None:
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
