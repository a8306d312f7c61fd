"""A model_fn and its input, built once in a TF1 graph: all that modern needs to know of them."""

from __future__ import annotations

import dataclasses

import tensorflow as tf

from tpu_compat.graph.gradients import GradientCall
from tpu_compat.types import Element, Gradient, Graph, Hook, Nest, Op, Scaffold, Tensor


@dataclasses.dataclass
class Inputs:
    """Where each step's batch comes from. One of `datasets` and `pulled` is filled."""

    # The tensors that a batch stands in for.
    tensors: list[Tensor]
    # For each host, a dataset variant. Consecutive elements go to consecutive replicas.
    datasets: list[Tensor] = dataclasses.field(default_factory=list)
    # For each replica, tensors that yield its next batch when they are computed.
    pulled: list[list[Tensor]] = dataclasses.field(default_factory=list)
    # In padded prediction: how many rows of this replica's batch are real.
    real_rows: Tensor | None = None
    # The id of the first op that input_fn built.
    first_op: int = 0


@dataclasses.dataclass
class HostWork:
    """Ops that run outside the replicated step, on tensors joined from all replicas."""

    sent: list[Tensor] = dataclasses.field(default_factory=list)
    received: list[Tensor] = dataclasses.field(default_factory=list)
    ops: list[Element] = dataclasses.field(default_factory=list)
    first_replica_only: bool = False
    every_n_steps: int = 1


@dataclasses.dataclass
class Reduction:
    """A value that stands for its sum, or its mean, over all replicas."""

    value: Gradient
    mean: bool


@dataclasses.dataclass
class Replication:
    """Where the replicas of a plain Estimator meet."""

    reductions: list[Reduction] = dataclasses.field(default_factory=list)
    # Variables of which each replica keeps its own copy, with the aggregation that is saved.
    per_replica: dict[Op, tf.VariableAggregation] = dataclasses.field(default_factory=dict)
    mean_loss: bool = False  # else the replicas' losses are summed


@dataclasses.dataclass
class CapturedGraph:
    """One mode of an estimator, built and ready to be replayed."""

    graph: Graph
    mode: str
    inputs: Inputs
    features: Nest
    labels: Nest
    scaffold: Scaffold = None
    loss: Tensor | None = None
    # What each step runs: the train_op, or the metric updates.
    step_ops: list[Element] = dataclasses.field(default_factory=list)
    predictions: Nest = None
    # What an evaluation reads once its steps are done.
    metrics: dict[str, Nest] = dataclasses.field(default_factory=dict)
    gradient_calls: list[GradientCall] = dataclasses.field(default_factory=list)
    host: HostWork = dataclasses.field(default_factory=HostWork)
    hooks: list[Hook] = dataclasses.field(default_factory=list)
    chief_hooks: list[Hook] = dataclasses.field(default_factory=list)
    # Built for one TPU core: TPUEstimator's rules apply, and the graph holds its own sums.
    for_tpu: bool = False
    # Built as one replica of several. Without either, replicas average their gradients.
    replication: Replication | None = None
