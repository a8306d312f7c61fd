"""Turns an estimator into the reference, or the candidate, of a comparison."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any

from tpu_compat import scopes
from tpu_compat.errors import InputFileError
from tpu_compat.options import Options
from tpu_compat.parity import recorder, recording
from tpu_compat.parity.candidate import Candidate
from tpu_compat.parity.graph_candidate import GraphCandidate


def record_on_legacy(
    estimator: Any, input_fn: Any, plan: recorder.Plan, options: Options, sink: recorder.Sink
) -> None:
    own = vars(estimator).setdefault("_tpu_compat_options", Options())
    legacy = dataclasses.replace(
        own, backend="legacy", replicas=options.replicas, strategy=None, jit=False
    )
    with scopes.replaced(estimator, "_tpu_compat_options", legacy):
        recorder.record(estimator, input_fn, plan, sink)


def graph_candidates(
    estimator: Any,
    input_fn: Any,
    options: Options,
    hooks: Sequence[Any] = (),
    hooked_mode: str = "",
) -> Callable[[str], Candidate]:
    return lambda mode: GraphCandidate(
        estimator, input_fn, mode, options, hooks if mode == hooked_mode else ()
    )


def shares_streams(options: Options) -> bool:
    """Whether modern's seeded ops draw what a Session's would."""
    return (options.replicas or 1) == 1 and options.strategy is None and options.jit is not True


def play(source: Any, sink: recorder.Sink) -> None:
    """Hand `sink` the messages of a recording, given by its path or as an open pipe."""
    is_path = not hasattr(source, "read")
    if is_path and not os.path.isfile(source):
        raise InputFileError(f"There is no recording at {source}. Make one with `parity --record`.")
    with open(source, "rb") if is_path else contextlib.nullcontext(source) as file:
        for message in recording.read(
            file, os.fspath(source) if is_path else "from the old interpreter"
        ):
            sink(message)
