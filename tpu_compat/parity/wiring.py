"""Turns an estimator into the reference, or the candidate, of a comparison."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import Any

from tpu_compat import devices, malloc
from tpu_compat.capture.notes import EstimatorNotes
from tpu_compat.errors import InputFileError
from tpu_compat.graph.hooks import hooks_with_effects
from tpu_compat.options import Options
from tpu_compat.parity import arrays
from tpu_compat.parity.candidate.captured import GraphCandidate
from tpu_compat.parity.candidate.protocol import Candidate
from tpu_compat.parity.judge.comparison import Comparison
from tpu_compat.parity.progress import Progress
from tpu_compat.parity.reference import recorder, recording
from tpu_compat.parity.reference.input_survey import Starting
from tpu_compat.parity.reference.messages import Sink
from tpu_compat.parity.reference.plan import Plan
from tpu_compat.types import Estimator, Hook, InputFn


def record_on_legacy(
    estimator: Estimator, input_fn: InputFn, plan: Plan, options: Options, sink: Sink
) -> None:
    # RunConfig.replace copies its strategy, which then makes tensors on GPUs that may be absent.
    devices.place_softly()
    own = EstimatorNotes.of(estimator).options
    EstimatorNotes.update(estimator, options=Options("legacy", options.replicas, jit=False))
    try:
        with devices.full_float32(), malloc.reusing_memory(), arrays.reusing_files():
            progress = Progress(sink, plan.steps, compares=isinstance(sink, Comparison))
            recorder.record(estimator, input_fn, plan, progress)
    finally:
        EstimatorNotes.update(estimator, options=own)


def graph_candidates(
    estimator: Estimator,
    input_fn: InputFn,
    options: Options,
    hooks: Sequence[Hook] = (),
    hooked_mode: str = "",
) -> Callable[[str], Candidate]:
    """The other modes have the same input, which one of the hooks may have to start."""
    devices.place_softly()  # as for the reference
    starting = [*map(Starting, hooks_with_effects(hooks))]
    return lambda mode: GraphCandidate(
        estimator, input_fn, mode, options, hooks if mode == hooked_mode else starting
    )


def shares_streams(options: Options) -> bool:
    """Whether modern's seeded ops draw what a Session's would."""
    return (options.replicas or 1) == 1 and options.strategy is None and options.jit is not True


def play(source: Any, sink: Sink, steps: int | None = None) -> None:
    """Hand `sink` the messages of a recording, given by its path or as an open pipe."""
    sink = Progress(sink, steps)
    is_path = not hasattr(source, "read")
    if is_path and not os.path.isfile(source):
        raise InputFileError(f"There is no recording at {source}. Make one with `parity --record`.")
    with (
        open(source, "rb") if is_path else contextlib.nullcontext(source) as file,
        devices.full_float32(),
        malloc.reusing_memory(),
        arrays.reusing_files(),
    ):
        for message in recording.read(
            file, os.fspath(source) if is_path else "from the old interpreter"
        ):
            sink(message)
