"""Runs the reference on Google's Estimator and reports each step to a sink.

The sink is a recording's Writer, or the comparison itself. It is handed these messages:

    start         the TensorFlow version
    phase         train, eval or infer begins: facts about the graph, and its variables' values
    initialisers  what they give from fixed draws, and where each variable's start came from
    step          what each replica saw and computed, and in training the variables afterwards
    late          the ordinary steps are over. All further steps start from their end
    late step     a step at a later global step
    restart       the input has ended, and training was called again for the other late steps
    late failure  one that the reference could not take, and why
    large step    for a port: a step whose gradients are scaled up
    survey        for a port: the input, read far ahead with its shuffles on
    result        an evaluation's metrics
    skipped       a phase that the model does not accept, and why
    end

This module also runs on Python 3.7 with TF 1.15, and needs only TensorFlow and NumPy there.
"""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Sequence
from typing import TYPE_CHECKING

import tensorflow.compat.v1 as tf

from tpu_compat.parity.draws import sites
from tpu_compat.parity.reference import determinism, input_survey, model_end
from tpu_compat.parity.reference.phase_hook import PhaseHook
from tpu_compat.parity.reference.plan import Plan
from tpu_compat.parity.reference.training_hook import TrainingHook
from tpu_compat.types import Estimator, Hook, InputFn

if TYPE_CHECKING:
    from tpu_compat.parity.reference.late import Turn
    from tpu_compat.parity.reference.messages import Message, Sink

MODES = ("train", "eval", "infer")
_CLOSING_BATCHES = 2


class _SinkFailed(BaseException):
    """Carries the sink's error past Estimator's handlers, which would retry or swallow it."""


def record(estimator: Estimator, input_fn: InputFn, plan: Plan, sink: Sink) -> None:
    def send(message: Message) -> list[Turn] | None:
        try:
            with sites.suspended():
                return sink(message)
        except Exception as error:
            raise _SinkFailed from error

    try:
        with tempfile.TemporaryDirectory() as scratch, determinism.redirected(estimator, scratch):
            _record_phases(estimator, input_fn, plan, send)
    except _SinkFailed as failure:
        raise failure.__cause__ or failure from None


def _record_phases(estimator: Estimator, input_fn: InputFn, plan: Plan, send: Sink) -> None:
    send({"kind": "start", "tensorflow": tf.__version__})
    if plan.checkpoint:
        with open(os.path.join(estimator.model_dir, "checkpoint"), "w") as file:
            prefix = (
                plan.checkpoint if "://" in plan.checkpoint else os.path.abspath(plan.checkpoint)
            )
            quoted = json.dumps(prefix, ensure_ascii=False)
            file.buffer.write(f"model_checkpoint_path: {quoted}\n".encode())
    kind = TrainingHook if plan.mode == "train" else PhaseHook
    leading = kind(estimator, input_fn, plan, send, plan.mode, plan.steps)
    leading.run()
    if plan.for_port:
        send(survey(estimator, input_fn, plan.mode, leading.planned_batches, plan.hooks))
    for mode in MODES[MODES.index(plan.mode) + 1 :]:
        try:
            PhaseHook(
                estimator, input_fn, plan, send, mode, _CLOSING_BATCHES, leading.boundary
            ).run()
        except Exception as error:
            send({"kind": "skipped", "mode": mode, "why": model_end.located(error)})
    send({"kind": "end"})


def survey(
    estimator: Estimator, input_fn: InputFn, mode: str, planned: int, hooks: Sequence[Hook] = ()
) -> Message:
    opener = input_survey.of_estimator(estimator, input_fn, mode, hooks)
    try:
        found = input_survey.survey(opener, min(planned, input_survey.MOST_BATCHES))
    except Exception as error:
        unfed = (tf.errors.FailedPreconditionError, tf.errors.InvalidArgumentError)
        why = model_end.located(error)
        return {"kind": "survey", "why": why, "needs_hook": isinstance(error, unfed)}
    return {"kind": "survey", "survey": found, "planned": planned}
