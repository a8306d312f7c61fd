"""Builds an estimator's graph for one mode, as Estimator does, and stops short of a Session."""

from __future__ import annotations

import tensorflow.compat.v1 as tf

from tpu_compat import internals
from tpu_compat.capture import model_scope
from tpu_compat.capture.as_tf1 import replicated
from tpu_compat.capture.inputs import CalledInput, build_input
from tpu_compat.capture.model_fn import bound_model_fn, capture_model_fn
from tpu_compat.capture.spec import SummaryWriters, add_metrics, to_captured_graph
from tpu_compat.capture.tpu_core import capture_core
from tpu_compat.capture.tpu_use import runs_on_tpu
from tpu_compat.graph import walk
from tpu_compat.graph.captured import CapturedGraph, Inputs, Replication
from tpu_compat.internals import estimator_lib
from tpu_compat.types import Estimator, InputFn, Nest, Variable


def capture(
    estimator: Estimator,
    input_fn: InputFn | CalledInput,
    mode: str,
    warm_start: bool,
    input_context: tf.distribute.InputContext | None = None,
    replicas: int = 1,
) -> CapturedGraph:
    """Off a TPU, `replicas` above 1 builds it with the arithmetic of Estimator under a strategy."""
    begun = input_fn.graph if isinstance(input_fn, CalledInput) else None
    with (
        model_scope.estimator_graph(estimator, begun) as graph,
        internals.graphs.compilable_loops(),
    ):
        model_scope.add_global_step(estimator, mode)
        if runs_on_tpu(estimator, mode):
            assert not isinstance(input_fn, CalledInput)  # a TPU's model is never kept loaded
            captured = capture_core(estimator, input_fn, mode)
        else:
            captured = _capture_whole(
                estimator, mode, replicas, *build_input(estimator, input_fn, mode, input_context)
            )
        if warm_start and estimator._warm_start_settings:
            tf.train.warm_start(*estimator._warm_start_settings)
        if mode == "eval":
            _finish_evaluation(captured, tf.train.get_global_step(graph))
    return captured


def _capture_whole(
    estimator: Estimator, mode: str, replicas: int, inputs: Inputs, features: Nest, labels: Nest
) -> CapturedGraph:
    replication = Replication() if replicas > 1 else None
    observers = [replicated.as_one_of(replicas, replication)] if replication else []
    call = capture_model_fn(bound_model_fn(estimator, mode), features, labels, mode, observers)
    captured, spec = to_captured_graph(call, inputs), call.spec
    captured.replication = replication
    captured.scaffold = spec.scaffold
    if mode == "train":
        captured.chief_hooks = [*spec.training_chief_hooks]
    elif mode == "eval":
        captured.step_ops = add_metrics(captured, spec.eval_metric_ops, spec.loss)
    _absorb_stock_hooks(captured)
    return captured


def _absorb_stock_hooks(captured: CapturedGraph) -> None:
    """Take over the work of TPUEstimator's own hooks, which would hold calls to one step."""
    tpu = estimator_lib.tpu_estimator
    kept = []
    for hook in captured.hooks:
        if type(hook) is tpu._OutfeedHostCallHook:
            captured.step_ops += walk.elements(hook._tensors)
            kept.append(SummaryWriters())
        elif type(hook) is not tpu.ExamplesPerSecondHook:
            kept.append(hook)
    captured.hooks = kept


def _finish_evaluation(captured: CapturedGraph, global_step: Variable) -> None:
    if "global_step" in captured.metrics:
        raise ValueError("Metric with name `global_step` is not allowed: Estimator reports it.")
    captured.metrics["global_step"] = global_step
    counter = tf.assign_add(internals.graphs.eval_step(), 1).op
    (captured.host.ops if captured.for_tpu else captured.step_ops).append(counter)
    if captured.scaffold.local_init_op is not None:
        both = tf.group(captured.scaffold.local_init_op, tf.train.Scaffold.default_local_init_op())
        captured.scaffold = tf.train.Scaffold(
            local_init_op=both, copy_from_scaffold=captured.scaffold
        )
