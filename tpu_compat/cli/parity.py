"""`tpu-compat parity`."""

from __future__ import annotations

import argparse
import contextlib
import sys
from typing import Any

from tpu_compat.cli import script

SAME, DIFFERENT, NO_RESULT = 0, 1, 2


def main(arguments: argparse.Namespace) -> int:
    try:
        # The script's own output would get mixed into the report.
        with contextlib.redirect_stdout(sys.stderr):
            report = script.intercept(arguments, lambda request: _compare(request, arguments))
    except Exception as error:
        script.report(error)
        print("tpu_compat: could not compare.", file=sys.stderr)
        return NO_RESULT
    from rich.console import Console

    from tpu_compat.parity import terminal

    Console().print(terminal.renderable(report), soft_wrap=True)
    return SAME if report.ok else DIFFERENT


def _compare(request: Any, arguments: argparse.Namespace) -> Any:
    from tpu_compat.checkpoints import state
    from tpu_compat.estimator.switch import options_of
    from tpu_compat.parity import recorder, sides
    from tpu_compat.parity.comparison import Comparison

    estimator, input_fn, given = request.estimator, request.input_fn, request.arguments
    options = options_of(estimator)
    checkpoint = given.get("checkpoint_path")
    plan = recorder.Plan(
        mode=request.mode,
        steps=arguments.steps,
        checkpoint=state.locate(checkpoint) if checkpoint else state.latest(estimator.model_dir),
        planned_steps=given.get("max_steps"),
        added_steps=given.get("steps"),
        hooks=given["hooks"] or (),
    )
    candidates = sides.graph_candidates(estimator, input_fn, options, plan.hooks, plan.mode)
    comparison = Comparison(candidates, same_graph=sides.shares_streams(options))
    return sides.run(comparison, lambda sink: sides.record_on_legacy(estimator, input_fn, plan, options, sink))
