"""Builds a TPUEstimator's graph for one core, with its input pipelines and its host-side work."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import tensorflow.compat.v1 as tf

from tpu_compat import internals, patching
from tpu_compat.capture import model_scope
from tpu_compat.capture.model_fn import capture_model_fn
from tpu_compat.capture.notes import EstimatorNotes
from tpu_compat.capture.spec import SummaryWriters, add_metrics, to_captured_graph
from tpu_compat.capture.tpu_inputs import build_inputs
from tpu_compat.graph import walk
from tpu_compat.graph.captured import CapturedGraph, HostWork
from tpu_compat.graph.ordering import order_accesses
from tpu_compat.internals import estimator_lib
from tpu_compat.types import Estimator, InputFn, Nest, Scaffold, Tensor


def capture_core(estimator: Estimator, input_fn: InputFn, mode: str) -> CapturedGraph:
    tpu = estimator_lib.tpu_estimator
    with estimator._ctx.with_mode(mode) as context:
        context._validate_tpu_configuration()
        inputs, features, labels = build_inputs(estimator, input_fn, context)
        # Google's wrapper knows which arguments and params a model_fn gets on a TPU.
        model_fn = EstimatorNotes.of(estimator).model_fn
        caller = tpu._ModelFnWrapper(model_fn, estimator.config, estimator.params, context)
        with (
            internals.tpu_function.tpu_shard_context(context.num_replicas),
            model_scope.model_fn_scope(),
            _marking_outside_compilation(),
            model_scope.unpartitioned(),
        ):
            call = capture_model_fn(caller._call_model_fn, features, labels, mode)
    spec = call.spec
    if mode == "train":
        caller._verify_estimator_spec(spec)
    elif not isinstance(spec, estimator_lib.model_fn._TPUEstimatorSpec):
        raise RuntimeError(
            f"estimator_spec used by TPU {'evaluation' if mode == 'eval' else 'prediction'} must "
            f"have type `TPUEstimatorSpec`, got {type(spec).__name__}."
        )

    config = estimator._config.tpu_config
    broadcast = (
        config.per_host_input_for_training is estimator_lib.tpu_config.InputPipelineConfig.BROADCAST
    )
    captured = to_captured_graph(call, inputs)
    captured.for_tpu = True
    captured.host = host = HostWork(first_replica_only=broadcast)

    def on_host(host_call: tuple[Callable[..., Nest], Nest]) -> Nest:
        function, tensors = host_call
        flat = [tf.convert_to_tensor(tensor) for tensor in tf.nest.flatten(tensors)]
        joined = tf.nest.pack_sequence_as(tensors, _receive(host, flat, context.num_replicas))
        return function(**joined) if isinstance(joined, dict) else function(*joined)

    if mode == "train":
        host.every_n_steps = config.experimental_host_call_every_n_steps
        order_accesses([spec.loss, *captured.step_ops])
    elif mode == "eval":
        metric_ops = on_host(spec.eval_metrics) if spec.eval_metrics else {}
        [losses] = _receive(host, [tf.reshape(spec.loss, [1])], context.num_replicas)
        host.ops += add_metrics(captured, metric_ops, losses[0])
    else:
        captured.predictions = caller._verify_tpu_spec_predictions(spec.predictions)
    host_call = getattr(spec, "host_call", None)
    if host_call and (host_call[1] or mode != "train"):
        host.ops += walk.elements(on_host(host_call))
        captured.hooks.append(SummaryWriters())
    captured.scaffold = _scaffold(getattr(spec, "scaffold_fn", None))
    return captured


def _marking_outside_compilation() -> AbstractContextManager[None]:
    """TensorFlow marks such ops only inside tpu.replicate, which comes later, when they are copied."""
    clusters = itertools.count()

    def marked(
        unused: object, is_map: bool, computation: Callable[..., Nest], /, *args: Any, **kwargs: Any
    ) -> Nest:
        marks = {walk.OUTSIDE_COMPILED: tf.AttrValue(s=b"model_fn_%d" % next(clusters))}
        if is_map:
            marks["_xla_map_outside_compilation"] = tf.AttrValue(b=True)
        with internals.graphs.adding_attributes(tf.get_default_graph(), marks):
            return computation(*args, **kwargs)

    return patching.intercepted(internals.tpu_replication, "outside_compilation_impl", marked)


def _receive(host: HostWork, tensors: Sequence[Tensor], replicas: int) -> list[Tensor]:
    """Placeholders for `tensors`, joined over the replicas on their first axis."""
    received = []
    for tensor in tensors:
        shape = tensor.shape
        if not host.first_replica_only and shape.rank is not None:
            if shape.rank == 0:
                raise RuntimeError(
                    "All tensors outfed from TPU should preserve batch size dimension, and "
                    f"{tensor.name} is a scalar. Reshape it to [1]."
                )
            shape = shape.as_list()
            shape[0] = shape[0] and shape[0] * replicas
        received.append(tf.placeholder(tensor.dtype, shape, "from_replicas"))
    host.sent += tensors
    host.received += received
    return received


def _scaffold(scaffold_fn: Callable[[], Scaffold] | None) -> Scaffold:
    scaffold = scaffold_fn() if scaffold_fn else tf.train.Scaffold()
    if scaffold is None:
        raise ValueError(
            "TPUEstimatorSpec.scaffold_fn returns None. It must return a tf.train.Scaffold."
        )
    return scaffold
