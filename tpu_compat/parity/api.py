"""compare() and assert_parity()."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import tempfile
from collections.abc import Callable
from typing import Any

from tpu_compat import devices, files
from tpu_compat.checkpoints import state
from tpu_compat.options import Options
from tpu_compat.parity import wiring
from tpu_compat.parity.candidate.native import NativeCandidate
from tpu_compat.parity.candidate.protocol import Candidate
from tpu_compat.parity.judge.comparison import Comparison
from tpu_compat.parity.reference import recorder
from tpu_compat.parity.report import Report
from tpu_compat.task.definition import Task
from tpu_compat.task.model_fns import as_input_fn
from tpu_compat.types import Estimator, Jit, NameMapping, StrPath

_DEFAULT_STEPS = 20


def compare(
    reference: Task | StrPath,
    candidate: Task | None = None,
    steps: int | None = None,
    *,
    checkpoint: StrPath | None = None,
    start_step: int | None = None,
    planned_steps: int | None = None,
    mapping: NameMapping | None = None,
    replicas: int | None = None,
    jit: Jit | None = None,
    seed: int | None = None,
) -> Report:
    """Train `reference` on legacy and `candidate` on modern, and find the first difference.

    Args:
      reference: a Task, or the path of a recording.
      candidate: a Task. Default: the reference itself.
      steps: how many steps to compare. Default: 20.
      checkpoint: the reference's state to start from. Default: its initial values.
      start_step: the global step to start from, to try a later part of the schedule.
      planned_steps: how far to compare the learning rates. Default: a million steps.
      mapping: {reference variable: candidate weight}, where they do not pair by themselves.
      replicas, jit: as for Trainer.
      seed: for the reference's initial values and random draws.

    Raises:
      ComparisonError: if nothing could be compared. A difference is no error; see the report.
    """
    recorded = isinstance(reference, str | os.PathLike)
    if not recorded:
        _require_task(reference, "reference")
    candidate = _require_task(reference if candidate is None else candidate, "candidate")
    fixed = dict(
        steps=steps,
        checkpoint=checkpoint,
        start_step=start_step,
        planned_steps=planned_steps,
        seed=seed,
    )
    if recorded and (given := [name for name, value in fixed.items() if value is not None]):
        raise ValueError(f"{given[0]} was fixed when the recording was made. Drop it.")
    if steps is not None and steps < 1:
        raise ValueError(f"steps must be at least 1, got {steps}.")
    options = Options("modern", replicas, None, jit).resolved()
    devices.reserve(options.replicas or 1)
    names = files.read_mapping(mapping)

    # Importing it loads Estimator, which only a comparison that is going to run should do.
    from tpu_compat.frontend.task_estimator import as_estimator

    with tempfile.TemporaryDirectory() as unused:

        def estimator_for(task: Task, checkpoint: str | None = None) -> Estimator:
            return as_estimator(task, options, checkpoint, model_dir=unused, tf_random_seed=seed)

        candidates: Callable[[str], Candidate]
        if candidate.model_fn is None:
            candidates = functools.partial(NativeCandidate, candidate, options=options)
        else:
            if names and not candidate.keeps("model"):
                candidate, names = dataclasses.replace(candidate, mapping=names), {}
            candidates = wiring.graph_candidates(
                estimator_for(candidate), as_input_fn(candidate.input_fn), options
            )
        same_graph = (
            isinstance(reference, Task)
            and candidate.keeps("model")
            and reference.keeps("model")
            and candidate.model_fn is reference.model_fn
        )
        comparison = Comparison(candidates, names, same_graph and wiring.shares_streams(options))
        with contextlib.closing(comparison):
            if not isinstance(reference, Task):
                wiring.play(reference, comparison)
            else:
                prefix = state.locate(checkpoint) if checkpoint else None
                plan = recorder.Plan(
                    "train", steps or _DEFAULT_STEPS, prefix, start_step, planned_steps
                )
                source = estimator_for(reference, prefix), as_input_fn(reference.input_fn)
                wiring.record_on_legacy(*source, plan, options, comparison)
    report = comparison.report()
    if candidate is not reference:
        report.reference, report.candidate = (
            f"the original on {report.reference}",
            f"the port on {report.candidate}",
        )
    return report


def assert_parity(
    reference: Task | StrPath,
    candidate: Task | None = None,
    steps: int | None = None,
    **options: Any,
) -> Report:
    """compare(), for pytest and absltest: raises AssertionError with the summary if they differ."""
    __tracebackhide__ = True
    report = compare(reference, candidate, steps, **options)
    if not report.ok:
        raise AssertionError(report.summary())
    return report


def _require_task(task: object, name: str) -> Task:
    if not isinstance(task, Task):
        raise TypeError(f"The {name} must be a Task, got {task!r}. See Task.from_model_fn.")
    return task
