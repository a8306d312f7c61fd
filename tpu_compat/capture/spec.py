"""From what a model_fn returned to what modern runs: the parts that a TPU and a CPU share."""

from __future__ import annotations

from collections.abc import Mapping

import tensorflow.compat.v1 as tf

from tpu_compat import internals
from tpu_compat.capture.model_fn import ModelFnCall
from tpu_compat.graph import walk
from tpu_compat.graph.captured import CapturedGraph, Inputs
from tpu_compat.internals import estimator_lib
from tpu_compat.types import Nest, Op, Session, Tensor


def to_captured_graph(call: ModelFnCall, inputs: Inputs) -> CapturedGraph:
    """With its loss or predictions, its train_op and its hooks. The caller adds the rest."""
    spec = call.spec
    captured = CapturedGraph(
        call.graph,
        call.mode,
        inputs,
        call.features,
        call.labels,
        gradient_calls=call.gradient_calls,
    )
    if call.mode == "train":
        captured.loss, captured.step_ops = spec.loss, walk.elements(spec.train_op)
        captured.hooks = [*spec.training_hooks]
    elif call.mode == "eval":
        captured.loss, captured.hooks = spec.loss, [*spec.evaluation_hooks]
    else:
        captured.predictions, captured.hooks = spec.predictions, [*spec.prediction_hooks]
    return captured


def add_metrics(captured: CapturedGraph, metric_ops: Mapping[str, Nest], loss: Tensor) -> list[Op]:
    """Note how to read the metrics, the mean loss among them. Returns their update ops."""
    metric_ops = estimator_lib.estimator._verify_and_create_loss_metric(dict(metric_ops), loss)
    update, captured.metrics = estimator_lib.estimator._extract_metric_update_ops(metric_ops)
    return [update]


class SummaryWriters(tf.train.SessionRunHook):
    """Opens and flushes the writers that a host_call creates."""

    def begin(self) -> None:
        summaries = internals.summary_ops_v2
        self._open = summaries.summary_writer_initializer_op()
        self._flush = [summaries.legacy_raw_flush(writer=op.inputs[0]) for op in self._open]

    def after_create_session(self, session: Session, coord: tf.train.Coordinator) -> None:
        session.run(self._open)

    def end(self, session: Session) -> None:
        session.run(self._flush)
