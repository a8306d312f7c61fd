"""Tells a Session program from an Estimator script, by what it does first.

This module also runs on Python 3.7 with TF 1.15, for the recorder.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from tpu_compat.errors import NoEstimatorError
from tpu_compat.internals.sessions import Request
from tpu_compat.parity.sessions.runs import Run, Runs


class SessionProgram(BaseException):
    """Ends a script that has shown itself to be one. Its own handlers let this pass."""


@contextlib.contextmanager
def stopping_session_programs() -> Iterator[None]:
    """One trains in a Session of its own, or ends after running a model in one and no Estimator."""
    has_run = False

    def look(run: Run, request: Request) -> list[Any]:
        nonlocal has_run
        has_run |= run.is_the_scripts
        if run.is_the_scripts and (run.trains or run.takes_gradients):
            raise SessionProgram
        return request.execute()

    try:
        with Runs().handled_by(look, only_users=True):
            yield
    except NoEstimatorError:
        if has_run:
            raise SessionProgram from None
        raise
