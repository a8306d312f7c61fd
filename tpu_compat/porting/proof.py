"""Holds a port's steps against its original's, one by one."""

from __future__ import annotations

import contextlib

from tpu_compat.options import Options
from tpu_compat.parity import wiring
from tpu_compat.parity.api import comparison_with
from tpu_compat.parity.elsewhere import Elsewhere
from tpu_compat.parity.on_jax.remote import JaxPort
from tpu_compat.parity.reference.plan import Plan
from tpu_compat.parity.report import Report
from tpu_compat.porting.rehearsal.planning import Original
from tpu_compat.task.definition import Task


def compare(
    original: Original,
    task: Task | JaxPort,
    steps: int,
    options: Options,
    elsewhere: Elsewhere | None,
) -> Report:
    source, given = (
        original.source,
        original.request.arguments if original.leading.kind == "train" else {},
    )
    limits, hooks = (given.get("max_steps"), given.get("steps")), given.get("hooks", ())
    plan = Plan("train", steps, original.checkpoint, None, *limits, hooks, for_port=True)
    comparison = comparison_with(task, options, None, False, True, {})
    with contextlib.closing(comparison), original.as_at_its_calls():
        if elsewhere:
            elsewhere = elsewhere.at(original.leading.kind)
            with elsewhere.recording(steps=steps, checkpoint=original.checkpoint) as pipe:
                wiring.play(pipe, comparison, steps)
        else:
            wiring.record_on_legacy(source.estimator, source.input_fn, plan, options, comparison)
    report = comparison.report()
    report.checkpoint = original.checkpoint or ""
    return report
