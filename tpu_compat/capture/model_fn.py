"""The one place where a model_fn is called in order to be looked at.

This module also runs on Python 3.7 with TF 1.15, for the parity recorder.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager

import tensorflow.compat.v1 as tf

from tpu_compat.graph import walk
from tpu_compat.graph.gradients import GradientCall, noting_gradients
from tpu_compat.graph.lineage import Lineage, input_leaves
from tpu_compat.types import Estimator, EstimatorSpec, Graph, Nest, Tensor, Variable


@dataclasses.dataclass
class ModelFnCall:
    """What one call of a model_fn was given, and what it built."""

    graph: Graph
    mode: str
    features: Nest
    labels: Nest
    spec: EstimatorSpec
    gradient_calls: list[GradientCall]

    @property
    def inputs(self) -> dict[str, Tensor]:
        """By paths such as "features/ids"."""
        return input_leaves(self.features, self.labels)

    @property
    def variables(self) -> dict[str, Variable]:
        keys = (tf.GraphKeys.GLOBAL_VARIABLES, tf.GraphKeys.LOCAL_VARIABLES)
        return {v.op.name: v for key in keys for v in self.graph.get_collection(key)}

    @property
    def ends(self) -> list[Tensor]:
        """The predictions, or the loss."""
        return walk.elements(self.spec.predictions if self.mode == "infer" else self.spec.loss)

    def lineage(self) -> Lineage:
        return Lineage.trace(self.ends, self.inputs)


def capture_model_fn(
    model_fn: Callable[[Nest, Nest], EstimatorSpec],
    features: Nest,
    labels: Nest,
    mode: str,
    observers: Iterable[AbstractContextManager[object]] = (),
) -> ModelFnCall:
    """Call `model_fn(features, labels)` in the current graph.

    Each observer is entered just before the call and left just after it, so it sees the model_fn
    and nothing of the input_fn or of Estimator's own set-up.
    """
    # The model_fn may take entries out of its dicts.
    given = tf.nest.map_structure(lambda leaf: leaf, (features, labels))
    with contextlib.ExitStack() as stack:
        gradient_calls = stack.enter_context(noting_gradients())
        for observer in observers:
            stack.enter_context(observer)
        spec = model_fn(features, labels)
    return ModelFnCall(tf.get_default_graph(), mode, given[0], given[1], spec, gradient_calls)


def bound_model_fn(estimator: Estimator, mode: str) -> Callable[[Nest, Nest], EstimatorSpec]:
    """An estimator's model_fn, with the params and config that Estimator hands it."""
    return lambda features, labels: estimator._call_model_fn(
        features, labels, mode, estimator.config
    )
