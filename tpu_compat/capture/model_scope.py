"""How a model_fn's graph is built. Both backends build the same one.

This module also runs on Python 3.7 with TF 1.15, for the parity recorder.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import random
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow.compat.v1 as tf

from tpu_compat import internals, log, patching, scopes
from tpu_compat.capture.as_tf1 import control_flow, variable_kinds
from tpu_compat.capture.tpu_use import runs_on_tpu
from tpu_compat.graph import walk
from tpu_compat.graph.ordering import order_accesses
from tpu_compat.graph.variable_uses import VariableNotes
from tpu_compat.internals import estimator_lib
from tpu_compat.notes import Notes
from tpu_compat.types import Estimator, EstimatorSpec, Graph, ModelFn, Nest, RunConfig, Variable


@dataclasses.dataclass(frozen=True)
class _ScopeNotes(Notes):
    """Kept with a graph."""

    inside_model_fn: bool = False


def attach() -> None:
    base = estimator_lib.estimator.Estimator
    create_global_step = base._create_global_step

    def create_resource_step(self: Estimator, graph: Graph) -> Variable:
        """TPUEstimator has a method of its own, whose step was a resource in TF 1.15 too."""
        mirrored = tf.distribute.has_strategy()
        noting = contextlib.nullcontext() if mirrored else variable_kinds.noting_references()
        with resource_variables(), noting:
            return create_global_step(self, graph)

    patching.permanent(base, "_create_global_step", create_resource_step)
    patching.permanent(base, "_call_model_fn", _repeatable(base._call_model_fn))


def _repeatable(call_model_fn: ModelFn) -> ModelFn:
    @functools.wraps(call_model_fn)
    def call(
        self: Estimator, features: Nest, labels: Nest, mode: str, config: RunConfig
    ) -> EstimatorSpec:
        # A model_fn may call another estimator's. Only the outermost graph is complete.
        if _ScopeNotes.of(tf.get_default_graph()).inside_model_fn:
            return call_model_fn(self, features, labels, mode, config)
        batch = walk.elements([features, labels])  # the model_fn may take them out of their dicts
        with model_fn_scope(), _as_in_tf1(self, mode):
            spec = call_model_fn(self, features, labels, mode, config)
        order_accesses(walk.elements(_step_of(spec)), batch)
        return spec

    return call


def _step_of(spec: EstimatorSpec) -> Nest:
    if spec.mode == "eval":
        metrics = spec.eval_metric_ops.values()
        return [spec.loss, [each[1] for each in metrics if isinstance(each, (tuple, list))]]
    return [spec.train_op, spec.loss] if spec.mode == "train" else spec.predictions


@contextlib.contextmanager
def _as_in_tf1(estimator: Estimator, mode: str) -> Iterator[None]:
    """A TPU has no tensors that grow, and neither it nor a strategy has reference variables."""
    with contextlib.ExitStack() as stack:
        if not runs_on_tpu(estimator, mode):
            stack.enter_context(control_flow.sparse_loop_gradients())
            stack.enter_context(control_flow.all_rows_after_two_gathers())
            if not _is_distributed(estimator, mode):
                stack.enter_context(variable_kinds.noting_references())
        yield


def _is_distributed(estimator: Estimator, mode: str) -> bool:
    return mode == "train" and bool(estimator._config.train_distribute)


@contextlib.contextmanager
def model_fn_scope() -> Iterator[None]:
    """Resource variables, and Keras initialisers and dropout that follow the graph's seed."""
    from tpu_compat.capture import imports  # which Python 3.7 cannot load

    graph = tf.get_default_graph()
    seeds = internals.keras.layer_seeds() if graph.seed is None else random.Random(graph.seed)
    with contextlib.ExitStack() as stack:
        stack.enter_context(internals.keras.seeding_layers_from(seeds))
        stack.enter_context(resource_variables())
        stack.enter_context(control_flow.bodies_as_outside())
        stack.enter_context(imports.fitted())
        stack.enter_context(internals.keras.classes_restored())
        _ScopeNotes.update(graph, inside_model_fn=True)
        stack.callback(_ScopeNotes.update, graph, inside_model_fn=False)
        yield


def resource_variables() -> contextlib.AbstractContextManager[None]:
    """A tf.function holds no others. order_accesses gives them a reference variable's reads."""
    return tf.variable_creator_scope(lambda create, **kw: create(**{**kw, "use_resource": True}))


def unpartitioned() -> contextlib.AbstractContextManager[object]:
    """TPU code ignores partitioners, as TensorFlow's own does."""

    def whole(getter: Callable[..., Variable], name: str, *args: Any, **kwargs: Any) -> Variable:
        if kwargs.pop("partitioner", None) is not None:
            log.once(f"{name} is not partitioned: a TPU holds each variable whole.")
        return getter(name, *args, **kwargs)

    scope = tf.get_variable_scope()
    return tf.variable_scope(scope, custom_getter=whole, auxiliary_name_scope=False)


@contextlib.contextmanager
def estimator_graph(
    estimator: Estimator, graph: Graph | None = None, *, for_session: bool = False
) -> Iterator[Graph]:
    """Build in a new graph, or go on with one, under the estimator's seed.

    Args:
      for_session: leave the kinds of loops and variables as the process has them, as Estimator
        does. Otherwise they are the kinds that a tf.function can hold.
    """
    graph = graph or tf.Graph()
    with contextlib.ExitStack() as stack:
        stack.enter_context(scopes.building(graph))
        if not for_session:
            stack.enter_context(scopes.control_flow_v2())
            stack.enter_context(resource_variables())
        tf.set_random_seed(estimator._config.tf_random_seed)
        yield graph


def add_global_step(estimator: Estimator, mode: str) -> None:
    graph = tf.get_default_graph()
    if not graph.get_collection(tf.GraphKeys.GLOBAL_STEP):
        step = estimator._create_and_assert_global_step(graph)
        if step is not None and _is_distributed(estimator, mode):
            # Estimator would have made it in the strategy's scope.
            VariableNotes.update(step.op, stands_for_reference=False)
    if mode == "train":
        internals.graphs.add_global_step_read(graph)
