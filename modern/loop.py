"""The inner loop: several steps of any program in one tf.function call."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tpu_compat import log, scopes
from tpu_compat.graph.walk import Tensor
from tpu_compat.modern import strategies
from tpu_compat.modern.compiling.choice import PLAIN, Choice
from tpu_compat.modern.feeding import Feed

NEVER = 2**62


@dataclasses.dataclass
class Program:
    """What the loop runs. A captured model_fn and a native Task each make one."""

    activity: str  # for the log: "train", "evaluate" or "predict"
    # One replica's step: from its batch to its loss and the tensors that the host wants.
    step: Callable[[Any], tuple[Tensor, Any]]
    # Runs after each step, outside the replicas: (each replica's tensors, index in the call).
    # The step counts as done once the tensor that this returns is.
    host_step: Callable[[Sequence[Any], Tensor], Tensor | None] | None = None
    # Reads the global step. If given, the loop stops by its value, and at a NaN loss.
    global_step: Callable[[], Tensor] | None = None
    # Variables whose copies drift apart, and of which replica 0's is kept.
    diverging: list[Any] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class Outcome:
    steps: int
    loss: float  # of the last step, on replica 0


class Loop:
    def __init__(self, strategy: Any, program: Program, feed: Feed, jit: bool | str) -> None:
        self.strategy = strategy
        self.program = program
        self.feed = feed
        self.jit = jit
        self._announced = False
        self._probed_types: set[str] = set()

    def run(self, count: int, stop_at: int = NEVER) -> Outcome:
        """Take up to `count` steps. At the end of input, raises OutOfRangeError between steps."""
        with scopes.eager():
            traced = self.traced
            self.prepare()
            steps, loss = traced(tf.constant(count, tf.int64), tf.constant(stop_at, tf.int64))
            return Outcome(int(steps), float(loss))

    def way(self, batch: Any) -> str:
        """How much of the step on `batch` jit="auto" gives to XLA."""
        return PLAIN

    def probe(self, step: Callable[..., Any], way: str) -> Any:
        """`step`, which has more outputs than the loop's, as a tf.function compiled in `way`."""

        def probed_step(*arguments: Any) -> Any:
            choice = Choice(step, tf.nest.map_structure(tf.type_spec_from_value, arguments), way)
            self._probed_types |= choice.compiled_types
            return choice(*arguments)

        return tf.function(probed_step, autograph=False)

    def unprobed_types(self) -> set[str]:
        """The ops that XLA compiles in the loop, and has in no probe."""
        return set()

    def describe(self) -> str:
        return describe_untuned(self.strategy, self.jit)

    def prepare(self) -> None:
        """Before each call."""
        if not self._announced:
            self._announced = True
            log.once(f"{self.program.activity} with jit={self.jit}: {self.describe()}")

    def one_step(self, index: Tensor) -> Tensor:
        """While tracing: the step on the feed's next batch. Returns the loss."""
        return self.take_step(self.program.step, self.feed.next(), index)[0][0]

    def take_step(self, step: Callable[..., Any], batch: Any, index: Any, *more: Any) -> list[Any]:
        """While tracing: one step on all replicas, then the host's part.

        Returns what `step` returned on each local replica.
        """
        results = self.on_replicas(step, batch, *more)
        if self.program.host_step:
            token = self.program.host_step([result[1] for result in results], index)
            with tf.control_dependencies([] if token is None else [token]):
                results[0] = (tf.identity(results[0][0]), *results[0][1:])
        return results

    def on_replicas(self, step: Callable[..., Any], batch: Any, *more: Any) -> list[Any]:
        if self.jit is True:
            step = tf.function(step, jit_compile=True, autograph=False)

        # Without this, ops that ignore the batch would run even though the input has ended.
        def after(batch: Any) -> Any:
            return tf.control_dependencies(tf.nest.flatten(batch, expand_composites=True))

        def on_own_thread(batch: Any, *more: Any) -> Any:
            with after(batch):  # a replica's thread does not inherit the caller's
                return step(batch, *more)

        threaded = self.strategy.num_replicas_in_sync > 1 and not strategies.is_tpu(self.strategy)
        with after(batch):
            results = self.strategy.run(on_own_thread if threaded else step, args=(batch, *more))
        return list(self.strategy.experimental_local_results(results))

    def settle(self) -> None:
        """End a TPU loop: from here on, all replicas hold replica 0's variables."""
        if self.program.diverging and self.strategy.num_replicas_in_sync > 1:
            with scopes.eager():
                self._keep_first_replica()

    @functools.cached_property
    def traced(self) -> Any:
        def steps_in_a_loop(count: Tensor, stop_at: Tensor) -> tuple[Tensor, Tensor]:
            global_step = self.program.global_step
            return repeat(lambda i: (self.one_step(i), None), count, stop_at, global_step)[:2]

        scalar = tf.TensorSpec([], tf.int64)
        return tf.function(steps_in_a_loop, autograph=False).get_concrete_function(scalar, scalar)

    @functools.cached_property
    def _keep_first_replica(self) -> Any:
        def keep_first_replica() -> None:
            strategies.keep_first_replica(self.strategy, self.program.diverging)

        return tf.function(keep_first_replica, autograph=False)


def describe_untuned(strategy: Any, jit: bool | str) -> str:
    return "XLA compiles the whole step" if jit is True or strategies.is_tpu(strategy) else "no XLA"


def repeat(
    one_step: Callable[[Tensor], tuple[Tensor, Tensor | None]],
    count: Tensor,
    stop_at: Tensor,
    global_step: Callable[[], Tensor] | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Call `one_step(index)` in a graph loop.

    It gives the loss, and None or two integers that report a fault unless the first is 0.
    Returns the number of steps, the last loss, whether more steps may follow, and the fault.
    """

    def body(index: Tensor, loss: Tensor, more: Tensor, fault: Tensor) -> tuple[Tensor, ...]:
        loss, found = one_step(index)
        loss = tf.reshape(tf.cast(loss, tf.float64), [])
        if global_step:
            more = (tf.cast(global_step(), tf.int64) < stop_at) & ~tf.math.is_nan(loss)
        if found is not None:
            more, fault = more & tf.equal(found[0], 0), found
        return index + 1, loss, more, fault

    start = (tf.zeros([], tf.int64), tf.zeros([], tf.float64), True, tf.zeros([2], tf.int64))
    # With overlapping iterations, the end of input would cancel a step in mid-flight.
    return tf.while_loop(
        lambda index, loss, more, fault: more & (index < count), body, start, parallel_iterations=1
    )
