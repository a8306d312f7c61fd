"""compare() and assert_parity()."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Callable
from typing import Any

from tpu_compat import devices, files
from tpu_compat.checkpoints import state
from tpu_compat.options import Options
from tpu_compat.parity.candidate import Candidate
from tpu_compat.parity.report import Report
from tpu_compat.task.definition import Task

_DEFAULT_STEPS = 20


def compare(
    reference: Any,
    candidate: Task | None = None,
    steps: int | None = None,
    *,
    checkpoint: Any = None,
    start_step: int | None = None,
    planned_steps: int | None = None,
    mapping: Any = None,
    replicas: int | None = None,
    jit: bool | str | None = None,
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
    candidate = reference if candidate is None else candidate
    for name, task in (("reference", reference), ("candidate", candidate))[recorded:]:
        if not isinstance(task, Task):
            raise TypeError(f"The {name} must be a Task, got {task!r}. See Task.from_model_fn.")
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
    mapping = files.read_mapping(mapping)

    from tpu_compat.task.estimators import as_estimator, as_input_fn  # isort: skip
    from tpu_compat.parity import recorder, sides
    from tpu_compat.parity.comparison import Comparison

    with tempfile.TemporaryDirectory() as unused:

        def estimator_for(task: Task, checkpoint: str | None = None) -> Any:
            return as_estimator(task, options, checkpoint, model_dir=unused, tf_random_seed=seed)

        if candidate.model_fn is None:
            candidates = _native_candidates(candidate, options)
        else:
            if mapping and not candidate.keeps("model"):
                candidate, mapping = dataclasses.replace(candidate, mapping=mapping), {}
            candidates = sides.graph_candidates(
                estimator_for(candidate), as_input_fn(candidate.input_fn), options
            )
        same_graph = not recorded and candidate.keeps("model") and reference.keeps("model")
        same_graph = same_graph and candidate.model_fn is reference.model_fn
        comparison = Comparison(candidates, mapping, same_graph and sides.shares_streams(options))
        with contextlib.closing(comparison):
            if recorded:
                sides.play(reference, comparison)
            else:
                prefix = checkpoint and state.locate(checkpoint)
                plan = recorder.Plan(
                    "train", steps or _DEFAULT_STEPS, prefix, start_step, planned_steps
                )
                source = estimator_for(reference, prefix), as_input_fn(reference.input_fn)
                sides.record_on_legacy(*source, plan, options, comparison)
    report = comparison.report()
    if candidate is not reference:
        report.reference, report.candidate = (
            f"the original on {report.reference}",
            f"the port on {report.candidate}",
        )
    return report


def assert_parity(
    reference: Any, candidate: Task | None = None, steps: int | None = None, **options: Any
) -> Report:
    """compare(), for pytest and absltest: raises AssertionError with the summary if they differ."""
    __tracebackhide__ = True
    report = compare(reference, candidate, steps, **options)
    if not report.ok:
        raise AssertionError(report.summary())
    return report


def _native_candidates(task: Task, options: Options) -> Callable[[str], Candidate]:
    from tpu_compat.parity.native_candidate import NativeCandidate

    return lambda mode: NativeCandidate(task, mode, options)
