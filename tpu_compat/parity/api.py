"""compare() and assert_parity()."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

from tpu_compat import devices
from tpu_compat.checkpoints import mappings, state
from tpu_compat.options import Options
from tpu_compat.parity import elsewhere, wiring
from tpu_compat.parity.candidate.native import NativeCandidate
from tpu_compat.parity.candidate.protocol import Candidate
from tpu_compat.parity.judge.comparison import Comparison
from tpu_compat.parity.on_jax.remote import JaxPort, RemoteComparison
from tpu_compat.parity.reference.plan import Plan
from tpu_compat.parity.report import Report
from tpu_compat.task import custom_loop
from tpu_compat.task.definition import Task
from tpu_compat.task.model_fns import as_input_fn
from tpu_compat.types import Estimator, Jit, NameMapping, StrPath

_DEFAULT_STEPS = 20


def compare(
    reference: Task | StrPath,
    candidate: Task | JaxPort | None = None,
    steps: int | None = None,
    *,
    checkpoint: StrPath | None = None,
    start_step: int | None = None,
    planned_steps: int | None = None,
    mapping: NameMapping | None = None,
    replicas: int | None = None,
    jit: Jit | None = None,
    seed: int | None = None,
    tf1: bool = False,
) -> Report:
    """Train `reference` on legacy and `candidate` on modern, and find the first difference.

    Args:
      reference: a Task, or the path of a recording.
      candidate: a Task, or what the parity.py of a port for JAX gives. Default: the reference itself.
      steps: how many steps to compare. Default: 20.
      checkpoint: the reference's state to start from. Default: its initial values.
      start_step: the global step to start from, to try a later part of the schedule.
      planned_steps: how far to compare the learning rates. Default: a million steps.
      mapping: as for load_tf1_weights, where the variables do not pair by themselves.
      replicas, jit: as for Trainer.
      seed: for the reference's initial values.
      tf1: run the reference on real TF 1.15, which `tpu-compat setup --tf1` installs. It must come
        from Task.from_script, or from functions at the top level of a file.

    Raises:
      ComparisonError: if nothing could be compared. A difference is no error, and nor is a stage
        that was left out; see the report's `ok`.
    """
    recorded = isinstance(reference, str | os.PathLike)
    if not recorded:
        _require_task(reference, "reference")
    if not isinstance(candidate, JaxPort):
        candidate = _require_task(reference if candidate is None else candidate, "candidate")
    elif mapping or jit is not None:
        raise ValueError(
            "A port for JAX has its own mapping, and always compiles. Drop mapping and jit."
        )
    fixed = dict(
        steps=steps,
        checkpoint=checkpoint,
        start_step=start_step,
        planned_steps=planned_steps,
        seed=seed,
        tf1=tf1 or None,
    )
    if recorded and (given := [name for name, value in fixed.items() if value is not None]):
        raise ValueError(f"{given[0]} was fixed when the recording was made. Drop it.")
    if steps is not None and steps < 1:
        raise ValueError(f"steps must be at least 1, got {steps}.")
    options = Options("modern", replicas, None, jit).resolved()
    devices.reserve(options.replicas or 1)
    prefix = state.locate(checkpoint) if checkpoint else None
    is_port = candidate is not reference
    same_graph = (
        isinstance(reference, Task)
        and isinstance(candidate, Task)
        and candidate.keeps("model")
        and reference.keeps("model")
        and candidate.model_fn is reference.model_fn
    )
    one_input_fn = isinstance(reference, Task) and all(
        getattr(reference, part) == getattr(candidate, part, None)
        for part in ("input_fn", "batch_size")
    )
    old = (
        elsewhere.on_tf1(reference, options.replicas)
        if isinstance(reference, Task) and tf1
        else None
    )
    count = steps or _DEFAULT_STEPS
    with tempfile.TemporaryDirectory() as unused:
        config = dict(model_dir=unused, tf_random_seed=seed)
        comparison = comparison_with(
            candidate, options, mapping, same_graph, is_port, config, one_input_fn
        )
        with contextlib.closing(comparison):
            if not isinstance(reference, Task):
                wiring.play(reference, comparison)
            elif old:
                flags = {**fixed, "steps": count, "checkpoint": prefix, "tf1": None}
                with old.recording(**flags) as pipe:
                    wiring.play(pipe, comparison, count)
            else:
                plan = Plan("train", count, prefix, start_step, planned_steps, for_port=is_port)
                plan = dataclasses.replace(plan, is_native=reference.model_fn is None)
                estimator = _as_estimator(reference, options, prefix, **config)
                input_fn = as_input_fn(reference.input_fn)
                wiring.record_on_legacy(estimator, input_fn, plan, options, comparison)
    report = comparison.report()
    report.checkpoint = prefix or ""
    return report


def comparison_with(
    candidate: Task | JaxPort,
    options: Options,
    mapping: NameMapping | None,
    same_graph: bool,
    is_port: bool,
    config: Mapping[str, Any],
    one_input_fn: bool = False,
) -> Comparison | RemoteComparison:
    """`config` is for the RunConfig of a candidate that still has a model_fn."""
    if isinstance(candidate, JaxPort):
        return RemoteComparison(candidate, options.replicas)
    candidates: Callable[[str], Candidate]
    if candidate.model_fn is None:
        candidates = functools.partial(NativeCandidate, candidate, options=options)
        mapping = mapping or (
            custom_loop.unnamed(candidate) if candidate.loop else candidate.mapping
        )
    else:
        if mapping and not candidate.keeps("model"):
            candidate, mapping = dataclasses.replace(candidate, mapping=mapping), None
        estimator = _as_estimator(candidate, options, compared=True, **config)
        candidates = wiring.graph_candidates(estimator, as_input_fn(candidate.input_fn), options)
    same_streams = same_graph and wiring.shares_streams(options)
    return Comparison(candidates, mappings.read(mapping), same_streams, is_port, one_input_fn)


def _as_estimator(*args: Any, **kwargs: Any) -> Estimator:
    # Importing it loads Estimator, which only a comparison that is going to run should do.
    from tpu_compat.frontend.task_estimator import as_estimator

    return as_estimator(*args, **kwargs)


def assert_parity(
    reference: Task | StrPath,
    candidate: Task | JaxPort | None = None,
    steps: int | None = None,
    **options: Any,
) -> Report:
    """compare(), for pytest and absltest: raises AssertionError with the summary unless it is ok."""
    __tracebackhide__ = True
    report = compare(reference, candidate, steps, **options)
    if not report.ok:
        raise AssertionError(report.summary())
    return report


def _require_task(task: object, name: str) -> Task:
    if not isinstance(task, Task):
        raise TypeError(f"The {name} must be a Task, got {task!r}. See Task.from_model_fn.")
    return task
