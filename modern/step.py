"""One step of any model, on all replicas and then on the host."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, TypeVar

import tensorflow as tf

from tpu_compat import scopes
from tpu_compat.modern.distribute import strategies
from tpu_compat.modern.kept_loops import StepIdentity
from tpu_compat.types import Jit, Nest, Strategy, Tensor, Variable

_Result = TypeVar("_Result")


class StepOutput(NamedTuple):
    """What one replica's step gives."""

    loss: Tensor
    host_tensors: Nest = ()
    fetched: Sequence[Tensor] = ()  # what was asked for besides, by a hook or by parity


@dataclasses.dataclass
class Program:
    """What the loop runs. A captured model_fn and a native Task each make one."""

    mode: str
    step: Callable[[Nest], StepOutput]  # on one replica's batch
    # Runs after each step, outside the replicas: (each replica's host_tensors, index in the call).
    # The step counts as done once the tensor that this returns is.
    host_step: Callable[[Sequence[Nest], Tensor], Tensor | None] | None = None
    # Reads the global step. If given, the loop stops by its value, and at a NaN loss.
    global_step: Callable[[], Tensor] | None = None
    # Variables whose copies drift apart, and of which replica 0's is kept.
    diverging: list[Variable] = dataclasses.field(default_factory=list)
    # Variables of which each replica keeps its own, with the aggregation that a checkpoint holds.
    per_replica: list[tuple[Variable, tf.VariableAggregation]] = dataclasses.field(
        default_factory=list
    )
    # With an identity, the step's trace may serve a later run.
    identify: Callable[[], StepIdentity | None] = lambda: None


class ReplicatedStep:
    """A program under a strategy. Call its steps while a function is being traced."""

    def __init__(self, strategy: Strategy, program: Program, jit: Jit) -> None:
        self.strategy = strategy
        self.program = program
        self.jit = jit
        if program.per_replica:
            spread = functools.partial(strategies.aggregate, strategy, program.per_replica, True)
            with scopes.eager():
                tf.function(lambda: spread(), autograph=False)()

    def loss_of_step(self, batch: Nest, index: Tensor) -> Tensor:
        """Take the program's own step. Returns the first replica's loss."""
        first_replica, *_ = self.take_step(self.program.step, batch, index)
        return first_replica.loss

    def take_step(
        self, step: Callable[..., StepOutput], batch: Nest, index: Tensor, *more: Nest
    ) -> list[StepOutput]:
        """`step` on all replicas, then the host's part. Returns each local replica's output."""
        outputs = self.on_replicas(step, batch, *more)
        if self.program.host_step:
            token = self.program.host_step([output.host_tensors for output in outputs], index)
            with tf.control_dependencies([] if token is None else [token]):
                outputs[0] = outputs[0]._replace(loss=tf.identity(outputs[0].loss))
        return outputs

    def on_replicas(self, step: Callable[..., _Result], batch: Nest, *more: Nest) -> list[_Result]:
        if self.jit is True:
            step = tf.function(step, jit_compile=True, autograph=False)

        if strategies.is_tpu(self.strategy):
            # The cores' program is one op, which waits for its batch. A dependency that entered it
            # would become a copy of each core's batch, for each op without inputs.
            results = self.strategy.run(step, args=(batch, *more))
            return list(self.strategy.experimental_local_results(results))

        # Without this, ops that ignore the batch would run even though the input has ended.
        def after(batch: Nest) -> AbstractContextManager[None]:
            return tf.control_dependencies(tf.nest.flatten(batch, expand_composites=True))

        def on_own_thread(batch: Nest, *more: Nest) -> _Result:
            with after(batch):  # a replica's thread does not inherit the caller's
                return step(batch, *more)

        threaded = self.strategy.num_replicas_in_sync > 1
        with after(batch):
            results = self.strategy.run(on_own_thread if threaded else step, args=(batch, *more))
        return list(self.strategy.experimental_local_results(results))

    def broadcast_replica_0(self) -> None:
        """End a call: from here on, replica 0 holds what is saved, and the others agree with it."""
        if (
            self.program.diverging or self.program.per_replica
        ) and self.strategy.num_replicas_in_sync > 1:
            with scopes.eager():
                self._keep_first_replica()

    @functools.cached_property
    def _keep_first_replica(self) -> Callable[[], None]:
        def keep_first_replica() -> None:
            strategies.keep_first_replica(self.strategy, self.program.diverging)
            strategies.aggregate(self.strategy, self.program.per_replica)

        return tf.function(keep_first_replica, autograph=False)
