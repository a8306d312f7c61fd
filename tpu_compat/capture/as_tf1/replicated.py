"""Builds a plain Estimator's model_fn as one of several replicas, and notes where they meet.

Under a strategy, TF 1.15 divides the loss in compute_gradients, sums the gradients in
apply_gradients, and combines what is written to a variable as its `aggregation` says.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow.compat.v1 as tf

from tpu_compat import internals, patching, scopes
from tpu_compat.graph import gradients, walk
from tpu_compat.graph.captured import Reduction, Replication
from tpu_compat.types import Gradient, Op, Tensor, Variable

_ASSIGNMENTS = ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp")
_COMBINED = (tf.VariableAggregation.MEAN, tf.VariableAggregation.SUM)


@contextlib.contextmanager
def as_one_of(replicas: int, notes: Replication) -> Iterator[None]:
    """An observer of the model_fn's call, which fills `notes`."""
    graph = tf.get_default_graph()
    applying: list[object] = []  # a wrapper, such as loss scaling, calls the optimizer inside it

    def mark(gradient: Gradient, mean: bool = False) -> Gradient:
        if gradient is None or tf.get_default_graph() is not graph:
            return gradient
        notes.reductions.append(Reduction(gradients.separate(gradient), mean))
        return notes.reductions[-1].value

    def apply_sum(
        apply: Callable[..., Op],
        optimizer: object,
        grads_and_vars: Iterable[tuple[Gradient, Variable]],
        *args: Any,
        **kwargs: Any,
    ) -> Op:
        summed = kwargs.get("experimental_aggregate_gradients", True)
        pairs = [(mark(g) if summed and not applying else g, x) for g, x in grads_and_vars]
        with scopes.pushed(applying, optimizer):
            return apply(optimizer, pairs, *args, **kwargs)

    def average(
        update: Callable[..., Tensor], variable: Variable, value: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        return update(variable, mark(tf.convert_to_tensor(value), True), *args, **kwargs)

    with contextlib.ExitStack() as stack:
        stack.enter_context(internals.strategies.seeming_replicated(replicas))
        for cls in internals.optimizers.classes_that_apply_gradients():
            stack.enter_context(patching.intercepted(cls, "apply_gradients", apply_sum))
        stack.enter_context(
            patching.intercepted(internals.moving_averages, "assign_moving_average", average)
        )
        yield
    notes.mean_loss = internals.graphs.is_loss_scaled(graph)
    for variable in (*tf.global_variables(), *tf.local_variables()):
        if variable.synchronization == tf.VariableSynchronization.ON_READ:
            notes.per_replica[variable.op] = variable.aggregation
        elif variable.aggregation in _COMBINED:
            for write in _assignments(variable):
                value = mark(write.inputs[1], variable.aggregation == tf.VariableAggregation.MEAN)
                internals.graphs.replace_input(write, 1, value)


def _assignments(variable: Variable) -> list[Op]:
    users = walk.handle_of(variable).consumers()
    return [op for op in users if op.type in _ASSIGNMENTS and op is not variable.initializer]
