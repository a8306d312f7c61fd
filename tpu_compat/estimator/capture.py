"""Builds an estimator's graph for one mode, as Estimator does, and stops short of a Session."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import tensorflow.compat.v1 as tf

from tpu_compat import internals, scopes
from tpu_compat.estimator import building
from tpu_compat.estimator.tpu_use import runs_on_tpu
from tpu_compat.graph import walk
from tpu_compat.graph.captured import CapturedGraph, Inputs
from tpu_compat.graph.gradients import compilable_loops, noting_gradients


@dataclasses.dataclass(frozen=True)
class CalledInput:
    """Stands for an input_fn that was called already. A second call might give other data."""

    graph: Any
    first_op: int
    result: Any


def capture(
    estimator: Any, input_fn: Any, mode: str, warm_start: bool, input_context: Any = None
) -> CapturedGraph:
    begun = input_fn.graph if isinstance(input_fn, CalledInput) else None
    with new_graph(estimator, mode, begun) as graph, compilable_loops():
        if runs_on_tpu(estimator, mode):
            from tpu_compat.estimator.capture_tpu import capture_core

            captured = capture_core(estimator, input_fn, mode)
        else:
            captured = _capture_whole(estimator, input_fn, mode, input_context)
        if warm_start and estimator._warm_start_settings:
            tf.train.warm_start(*estimator._warm_start_settings)
        if mode == "eval":
            _finish_evaluation(captured, tf.train.get_global_step(graph))
    return captured


@contextlib.contextmanager
def new_graph(estimator: Any, mode: str, begun: Any = None, bare: bool = False) -> Iterator[Any]:
    """`begun` is a graph to go on with. A `bare` one gets its global step only then."""
    graph = begun or tf.Graph()
    control_flow = scopes.replaced(internals.control_flow_util, "ENABLE_CONTROL_FLOW_V2", True)
    with scopes.building(graph), control_flow, building.resource_variables():
        tf.set_random_seed(estimator._config.tf_random_seed)
        if not bare and not graph.get_collection(tf.GraphKeys.GLOBAL_STEP):
            estimator._create_and_assert_global_step(graph)
        if mode == "train":
            internals.training_util._get_or_create_global_step_read(graph)
        yield graph


def call_input_fn(
    estimator: Any, input_fn: Any, mode: str, input_context: Any = None
) -> CalledInput:
    graph, first_op = tf.get_default_graph(), tf.no_op("input_fn")._id
    return CalledInput(graph, first_op, estimator._call_input_fn(input_fn, mode, input_context))


def build_input(
    estimator: Any, input_fn: Any, mode: str, input_context: Any = None
) -> tuple[Inputs, Any, Any]:
    """Call input_fn in the current graph. Returns where batches come from, features and labels."""
    called = input_fn
    if not isinstance(called, CalledInput):
        called = call_input_fn(estimator, input_fn, mode, input_context)
    features, labels, input_hooks = internals.estimator_util.parse_input_fn_result(called.result)
    if mode == "infer":
        labels = None
        estimator._validate_features_in_predict_input(features)
    inputs = _inputs(input_hooks, [features, labels])
    inputs.first_op = called.first_op
    return inputs, features, labels


def _capture_whole(estimator: Any, input_fn: Any, mode: str, input_context: Any) -> CapturedGraph:
    inputs, features, labels = build_input(estimator, input_fn, mode, input_context)
    # The model_fn may take entries out of its dicts.
    seen_features, seen_labels = tf.nest.map_structure(lambda leaf: leaf, (features, labels))
    with noting_gradients() as calls:
        spec = estimator._call_model_fn(features, labels, mode, estimator.config)
    captured = CapturedGraph(
        tf.get_default_graph(),
        inputs,
        seen_features,
        seen_labels,
        spec.scaffold,
        gradient_calls=calls,
    )
    if mode == "train":
        captured.loss, captured.step_ops = spec.loss, walk.elements(spec.train_op)
        captured.hooks, captured.chief_hooks = [*spec.training_hooks], [*spec.training_chief_hooks]
    elif mode == "eval":
        captured.loss, captured.hooks = spec.loss, [*spec.evaluation_hooks]
        captured.step_ops = add_metrics(captured, spec.eval_metric_ops, spec.loss)
    else:
        captured.predictions, captured.hooks = spec.predictions, [*spec.prediction_hooks]
    _absorb_stock_hooks(captured)
    return captured


def add_metrics(captured: CapturedGraph, metric_ops: Any, loss: Any) -> list[Any]:
    """Note how to read the metrics, the mean loss among them. Returns their update ops."""
    metric_ops = internals.estimator._verify_and_create_loss_metric(dict(metric_ops), loss)
    update, captured.metrics = internals.estimator._extract_metric_update_ops(metric_ops)
    return [update]


def _inputs(input_hooks: list[Any], values: Any) -> Inputs:
    if input_hooks:
        iterator, variant = reversed(input_hooks[0]._iterator.initializer.inputs)
        [pull] = [op for op in iterator.consumers() if op.type.startswith("IteratorGetNext")]
        return Inputs(list(pull.outputs), datasets=[variant])
    order = walk.ancestors(walk.elements(values))
    pulls = [op for op in order if op.type.startswith(walk.INPUT_OPS)]
    # A batching queue has a reader or another queue behind it. Only the last one is the step's.
    behind = set(walk.ancestors(tensor for op in pulls for tensor in op.inputs))
    tensors = [tensor for op in pulls if op not in behind for tensor in op.outputs]
    return Inputs(tensors, pulled=[tensors])


def _absorb_stock_hooks(captured: CapturedGraph) -> None:
    """Take over the work of TPUEstimator's own hooks, which would hold calls to one step."""
    tpu = internals.tpu_estimator
    kept = []
    for hook in captured.hooks:
        if type(hook) is tpu._OutfeedHostCallHook:
            captured.step_ops += walk.elements(hook._tensors)
            kept.append(SummaryWriters())
        elif type(hook) is not tpu.ExamplesPerSecondHook:
            kept.append(hook)
    captured.hooks = kept


class SummaryWriters(tf.train.SessionRunHook):
    """Opens and flushes the writers that a host_call creates."""

    def begin(self) -> None:
        summaries = internals.summary_ops_v2
        self._open = summaries.summary_writer_initializer_op()
        self._flush = [summaries.legacy_raw_flush(writer=op.inputs[0]) for op in self._open]

    def after_create_session(self, session: Any, coord: Any) -> None:
        session.run(self._open)

    def end(self, session: Any) -> None:
        session.run(self._flush)


def _finish_evaluation(captured: CapturedGraph, global_step: Any) -> None:
    if "global_step" in captured.metrics:
        raise ValueError("A metric may not be named `global_step`: Estimator reports that itself.")
    captured.metrics["global_step"] = global_step
    counter = tf.assign_add(internals.evaluation._get_or_create_eval_step(), 1).op
    (captured.host.ops if captured.for_tpu else captured.step_ops).append(counter)
    if captured.scaffold.local_init_op is not None:
        both = tf.group(captured.scaffold.local_init_op, tf.train.Scaffold.default_local_init_op())
        captured.scaffold = tf.train.Scaffold(
            local_init_op=both, copy_from_scaffold=captured.scaffold
        )
