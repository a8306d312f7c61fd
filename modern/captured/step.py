"""One step of a captured model_fn: forward under the tape, gradients, then the user's update."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Mapping, Sequence

import tensorflow as tf

from tpu_compat import internals, log
from tpu_compat.errors import UnsupportedError
from tpu_compat.graph import gradients, walk
from tpu_compat.graph.captured import CapturedGraph, Reduction, Replication
from tpu_compat.graph.gradients import GradientCall
from tpu_compat.graph.replay import Replay
from tpu_compat.modern.captured import identity
from tpu_compat.modern.distribute import collectives, strategies
from tpu_compat.modern.replay.runtime import GraphRuntime, refuse_reference
from tpu_compat.modern.step import Program, StepOutput
from tpu_compat.types import Element, Gradient, Nest, Op, Tensor, Variable


class GraphStep:
    """Replays the graph's step on one replica, inside the function that is being traced."""

    def __init__(self, captured: CapturedGraph, runtime: GraphRuntime) -> None:
        self._captured = captured
        self._runtime = runtime
        self._replicas = runtime.strategy.num_replicas_in_sync
        # A graph that was built as one replica says where to sum. Any other is averaged at the cut.
        self._averaged = self._replicas > 1 and not (captured.for_tpu or captured.replication)
        self.roots = walk.elements(
            [captured.loss, captured.step_ops, captured.host.sent, captured.predictions]
        )
        self.order = walk.ancestors(self.roots, {t.name for t in captured.inputs.tensors})
        self.calls = gradients.used_by(captured.gradient_calls, self.order)
        cut = [
            part for call in self.calls for g in call.gradients for part in gradients.parts(g)[:2]
        ]
        self._cut = {part.name: part for part in cut}
        self._replication = captured.replication or Replication()
        present = set(self.order)
        reductions = [
            each for each in self._replication.reductions if _source(each.value) in present
        ]
        self._reduced = [part for each in reductions for part in gradients.parts(each.value)]
        self._stages = _in_turn(self.calls, reductions, self.order)
        self._writes = {op for op in self.order if walk.written_by([op])}
        collectives.refuse_unsupported(self.order, runtime.strategy)
        for op in self.order:
            refuse_reference(op)

    def program(self, global_step: Callable[[], Tensor] | None) -> Program:
        """Call this once the runtime's variables are distributed, and the hooks have started."""
        if (empty := self._runtime.adopt(self.order)) and self._replicas > 1:
            raise UnsupportedError(
                f"{empty[0].name} has no value before the first step, so the replicas cannot each "
                "get a copy. Run its initializer, in the Scaffold or in a hook."
            )
        return Program(
            self._captured.mode,
            step=lambda batch: self(batch),
            host_step=self.host_step if self._captured.host.ops else None,
            global_step=global_step,
            diverging=self._diverging() if self._replicas > 1 else [],
            per_replica=[
                (self._runtime.variables[op], aggregation)
                for op, aggregation in self._replication.per_replica.items()
                if op in self._runtime.variables
            ],
            identify=functools.cache(
                lambda: identity.of_step(self._captured, self.order, self._runtime)
            ),
        )

    def __call__(
        self, batch: Nest, feeds: Mapping[str, Tensor] | None = None, extras: Sequence[Element] = ()
    ) -> StepOutput:
        captured = self._captured
        given = {tensor.name: value for tensor, value in zip(captured.inputs.tensors, batch)}
        # A fed gradient replaces the tape's in the update, while a fetch still shows the tape's.
        fed = {name: value for name, value in (feeds or {}).items() if name not in self._cut}
        imposed = {name: value for name, value in (feeds or {}).items() if name in self._cut}
        replay = self._runtime.replay({**given, **fed}, on_replica=True)
        replay.expect([*self.roots, *extras])
        from_tape: dict[str, Tensor] = {}
        for stage in self._stages:
            if isinstance(stage, GradientCall):
                self._differentiate(stage, replay)
                for name in (p.name for g in stage.gradients for p in gradients.parts(g)):
                    if name in imposed:
                        from_tape[name] = replay.values[name]
                        # The update must still wait: an edge from a cond misses the reads in it.
                        with tf.control_dependencies([from_tape[name]]):
                            replay.values[name] = tf.identity(imposed[name])
            else:
                own = gradients.from_parts(replay(gradients.parts(stage.value)))
                total = self._reduce(own, stage.mean)
                replay.values.update(gradients.substitutions(stage.value, total))
        # What a hook fetches shows the state before the update, unless it depends on the update.
        replay(e for e in extras if self._writes.isdisjoint(walk.ancestors([e], replay.values)))
        replay(self.roots)
        loss = tf.zeros([]) if captured.loss is None else replay([captured.loss])[0]
        if self._averaged:
            loss = self._combine(loss)
        elif captured.replication:
            loss = self._reduce(loss, captured.replication.mean_loss)
        sent = replay(captured.host.sent)
        replay(extras)
        effects = [e for e in extras if isinstance(e, tf.Operation)]
        # A tf.function would drop an op that only reads, such as a summary under a cond.
        with tf.control_dependencies(replay.ops([*map(walk.op_of, captured.step_ops), *effects])):
            loss = tf.identity(loss)
        replay.values.update(from_tape)
        return StepOutput(loss, sent, replay(extras))

    def host_step(self, sent: Sequence[Sequence[Tensor]], index: Tensor) -> Tensor:
        host = self._captured.host
        joined = sent[0] if host.first_replica_only else [tf.concat(x, 0) for x in zip(*sent)]

        def call_host() -> Tensor:
            given = {tensor.name: value for tensor, value in zip(host.received, joined)}
            return self._runtime.run_on_host([*map(walk.op_of, host.ops)], given)[-1]

        if host.every_n_steps == 1:
            return call_host()
        return tf.cond(
            tf.equal(index % host.every_n_steps, 0), call_host, lambda: tf.constant(True)
        )

    def _differentiate(self, call: GradientCall, replay: Replay) -> None:
        """Have the tape compute the gradients that the rest of the graph then consumes.

        The tape differentiates nothing itself. It records the forward pass as one opaque op, whose
        backward function is the graph's own gradient subgraph. So custom gradients and overrides
        mean what they meant, and sparse gradients stay sparse.
        """

        def backward(*upstream: Tensor) -> list[Gradient]:
            replay.values.update((seed.name, value) for seed, value in zip(call.seeds, upstream))
            return [
                gradients.from_parts(replay(gradients.parts(gradient)))
                for gradient in call.gradients
            ]

        handles = replay(variable.handle for variable in call.variables)
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(handles)
            with tape.stop_recording():
                objectives = [tf.identity(value) for value in replay(call.objectives)]
            internals.record.record_operation("model_fn", objectives, handles, backward)
        for source, gradient in zip(call.gradients, tape.gradient(objectives, handles)):
            if self._averaged:
                gradient = self._combine(gradient)
            replay.values.update(gradients.substitutions(source, gradient))

    def _combine(self, value: Gradient) -> Gradient:
        """The mean, unless tf.losses was told to sum."""
        reduction = internals.graphs.last_loss_reduction(self._captured.graph)
        return self._reduce(value, mean=reduction not in ("weighted_sum", "sum"))

    def _reduce(self, value: Gradient, mean: bool) -> Gradient:
        total = strategies.sum_over_replicas(value)
        if not mean:
            return total
        if isinstance(total, tf.IndexedSlices):
            return tf.IndexedSlices(total.values / self._replicas, total.indices, total.dense_shape)
        return total / self._replicas if total.dtype.is_floating else total // self._replicas

    def _diverging(self) -> list[Variable]:
        summed = self._cut.values() if self._averaged else self._reduced
        variables = collectives.diverging(self.order, self._captured.inputs.tensors, summed)
        variables = [op for op in variables if op not in self._replication.per_replica]
        trainable = {v.op for v in self._captured.graph.get_collection("trainable_variables")}
        if unsummed := [op.name for op in variables if op in trainable]:
            log.once(
                f"{self._replicas} replicas train {unsummed[0]} and {len(unsummed) - 1} other "
                "variables with no gradient sum, so only replica 0's share of the data counts. "
                "Wrap the optimizer in tf.tpu.CrossShardOptimizer.",
                logging.WARNING,
            )
        return [self._runtime.variables[op] for op in variables if op in self._runtime.variables]


def _in_turn(
    calls: Sequence[GradientCall], reductions: Sequence[Reduction], order: Sequence[Op]
) -> list[GradientCall | Reduction]:
    """Each reduction comes after the gradient calls that feed it, and before those that it feeds."""
    turns = {op: turn for turn, op in enumerate(order)}
    waiting = {_source(each.value): each for each in reductions}
    stages: list[GradientCall | Reduction] = []
    for call in calls:
        if waiting:
            needed = walk.ancestors([*call.objectives, *map(_source, call.gradients)])
            stages += [waiting.pop(op) for op in needed if op in waiting]
        stages.append(call)
    return [*stages, *(waiting[op] for op in sorted(waiting, key=turns.__getitem__))]


def _source(gradient: Gradient) -> Op:
    return gradients.parts(gradient)[0].op
