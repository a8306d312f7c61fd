"""From an estimator's call to an answer: compiles and fits, too large, or these ops stand in the way."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Iterator

import tensorflow as tf

from tpu_compat import scopes
from tpu_compat.capture.for_modern import capture
from tpu_compat.capture.tpu_use import runs_on_tpu
from tpu_compat.errors import InputFileError
from tpu_compat.frontend import placement
from tpu_compat.graph import blame
from tpu_compat.modern import GraphRun
from tpu_compat.options import Options
from tpu_compat.tpu_check import compiler, tracing
from tpu_compat.tpu_check.topologies import Topology
from tpu_compat.types import Estimator, Graph, InputFn


@dataclasses.dataclass(frozen=True)
class TpuVerdict:
    """Whether a step compiles and fits; if not, the ops that stand in the way."""

    ok: bool
    summary: str
    peak_bytes: int | None = None
    ops: list[str] = dataclasses.field(default_factory=list)


@contextlib.contextmanager
def traced(
    estimator: Estimator, input_fn: InputFn, mode: str, cores: int
) -> Iterator[tuple[GraphRun, tracing.TracedStep]]:
    if not runs_on_tpu(estimator, mode):
        raise InputFileError(
            "The script's first call does not use a TPU. Pass the flag that sets use_tpu=True."
        )
    with scopes.eager(), tracing.noting_variables() as variables:
        strategy = placement.strategy_for(
            estimator, mode, Options(strategy=tracing.made_up_strategy(cores))
        )
        run = GraphRun(capture(estimator, input_fn, mode, warm_start=False), strategy, False)
        with contextlib.closing(run):
            run.open()
            predictions = tf.nest.flatten(run.captured.predictions or [])
            step = (
                (lambda batch: run.step(batch, extras=predictions))
                if predictions
                else run.replicated.program.step
            )
            yield run, tracing.TracedStep(run.loop, step, variables)


def judge(step: tracing.TracedStep, topology: Topology, source: Graph | None = None) -> TpuVerdict:
    """`source` is the TF1 graph that the step was replayed from, which knows the user's lines."""

    def located(name: str) -> str:
        op = (source and blame.find_op(source, name)) or blame.find_op(step.graph, name)
        return f"{blame.origin(op)}: {op.type} ({op.name})" if op else name

    if missing := step.without_kernel():
        summary = (
            f"Does not compile for {topology.name}. Move these ops into the input_fn, a host_call "
            "or tf.tpu.outside_compilation:"
        )
        return TpuVerdict(False, summary, ops=[located(op.name) for op in missing])
    try:
        answer = compiler.submit(step.lower(), topology.name, topology.cores)
    except (ValueError, tf.errors.OpError) as error:
        answer = {"error": str(error)}
    limit = f"{topology.memory / 2**30:g} GiB"
    if "error" not in answer:
        share = f"{answer['peak'] / 2**30:.3g} GiB of {limit} on each of {topology.cores} cores"
        return TpuVerdict(True, f"Compiles for {topology.name} and fits: {share}.", answer["peak"])
    message = " ".join(answer["error"].split())
    if "RESOURCE_EXHAUSTED" in message:
        advice = "Lower the batch size, or choose more cores."
        return TpuVerdict(
            False,
            f"Does not fit on {topology.name} ({limit} a core). {advice} The compiler says: {message[:300]}",
        )
    names = re.findall(r"""(?:op_name="|\{\{node |at node )([^"}\s]+)""", message)
    return TpuVerdict(
        False,
        f"Does not compile for {topology.name}: {message[:400]}",
        ops=[*map(located, names[:1])],
    )
