"""A captured model_fn, made ready to step in the modern loop."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from tpu_compat import internals, scopes
from tpu_compat.graph import pipelines
from tpu_compat.graph.blame import blaming
from tpu_compat.graph.captured import CapturedGraph
from tpu_compat.modern import predictor, read_ahead
from tpu_compat.modern.captured import training
from tpu_compat.modern.captured.fetches import FetchPlanner, by_name
from tpu_compat.modern.captured.hooks import HookCallback
from tpu_compat.modern.captured.input import GraphInput
from tpu_compat.modern.captured.single_steps import SingleSteps
from tpu_compat.modern.captured.state import GraphState
from tpu_compat.modern.captured.step import GraphStep
from tpu_compat.modern.config import TrainConfig
from tpu_compat.modern.controller import LoopCall
from tpu_compat.modern.distribute import strategies
from tpu_compat.modern.input import feeds
from tpu_compat.modern.loop import Loop
from tpu_compat.modern.replay.runtime import GraphRuntime
from tpu_compat.modern.run import TrainingPlan, UserHooks
from tpu_compat.modern.step import ReplicatedStep
from tpu_compat.modern.xla.compiled_step import XlaMode
from tpu_compat.types import Element, Hook, Jit, Listener, Nest, Strategy, Tensor

# TF1's loops keep their tensors in these, which are freed only when a call ends.
_KEPT_FOR_A_CALL = ("TensorArrayV3", "StackV2")
_FEW_OPS = 300


class GraphRun:
    """Puts a captured graph's state, input and step together, as the engine's Run."""

    def __init__(
        self,
        captured: CapturedGraph,
        strategy: Strategy,
        jit: Jit,
        checkpoint: str | None = None,
        *,
        hooks: Sequence[Hook] = (),
        listeners: Sequence[Listener] = (),
        most_steps: int | None = None,
    ) -> None:
        self.captured, self.strategy, self.for_tpu = captured, strategy, captured.for_tpu
        self._jit, self.checkpoint = jit, checkpoint
        self._given_hooks, self._listeners = hooks, listeners
        runtime = GraphRuntime(captured.graph, strategy, pinning=jit is not True)
        runtime.tunes = jit == "auto" and strategies.is_one_cpu(strategy)
        self.input = GraphInput(captured, runtime, most_steps)
        self.state = GraphState(captured, runtime, self.input)
        self.step = GraphStep(captured, runtime)
        if runtime.pins.review(self.step.order):
            self._jit = False  # XLA compiles for one device
        self._fetches = FetchPlanner(captured, self.step.order)
        self._hoards = any(op.type in _KEPT_FOR_A_CALL for op in self.step.order)
        groups = (captured.chief_hooks, hooks, captured.hooks)
        self.hooks = UserHooks(
            *([HookCallback(hook, self.state) for hook in group] for group in groups)
        )

    def plan_training(self, config: TrainConfig) -> TrainingPlan:
        return training.plan(self.state, config, self._given_hooks, self._listeners)

    def open(self) -> None:
        self.state.open(self.checkpoint, self.step.order)

    def restart(self, checkpoint: str | None) -> None:
        with contextlib.suppress(tf.errors.OpError):  # a queue's thread met the same failure
            self.close()
        self.state.open(checkpoint, self.step.order)

    def close(self) -> None:
        try:
            if "loop" in vars(self):
                self.loop.keep_trace()
        finally:
            self._forget_traces()
            self.state.close()

    def global_step(self) -> int:
        with scopes.eager():
            return int(internals.eager.numpy_view(self.state.read_global_step()))

    def advance(self, call: LoopCall) -> None:
        """What the call fetches is fetched in the last of its steps."""

        def compute(extras: Sequence[Element], feeds: Mapping[str, np.ndarray]) -> list[Tensor]:
            before_step, in_step = self._fetches.plan(extras, feeds)
            values = by_name(
                before_step, self.state.runtime.run(before_step, feeds) if before_step else []
            )
            if self._hoards or (in_step and self._fetches.needs_one_trace):
                call.single()
            last_alone = bool(in_step or feeds)
            if call.count > last_alone:
                call.steps, call.loss = self.loop.run(call.count - last_alone, call.stop_at)
            if last_alone:
                first_replica, *_ = self.single_steps.take(in_step, [feeds], index=call.steps)
                call.steps, call.loss = call.steps + 1, float(tf.reshape(first_replica.loss, []))
                values.update(by_name(in_step, first_replica.fetched))
            self.replicated.broadcast_replica_0()
            return [values[extra.name] for extra in extras if extra.name in values]

        self.state.coordinator.raise_requested_exception()
        with scopes.eager(), blaming(self.captured.graph):
            if call.fetches or call.feeds:
                call.results = self.state.session.run_with(compute, call.fetches, call.feeds)
            else:
                compute([], {})

    def predict_batch(self, call: LoopCall) -> None:
        wanted = {"predictions": self.captured.predictions, "hooks": call.fetches}
        values = self.state.session.run_with(self.single_steps.predict, wanted, call.feeds)
        call.predictions, call.results = values["predictions"], values["hooks"]

    def predictions(self, batches: Iterator[Nest] | None, may_read_ahead: bool) -> Iterator[Nest]:
        """As predict_batch, but faster, on these batches or its own. For one replica and no hooks."""
        tuned, assemble = self._predictor
        if batches is None:
            may_read_ahead = pipelines.may_read_ahead(self.captured.inputs.datasets)
        ahead = may_read_ahead and self._can_read_ahead
        if batches is None and ahead:
            results = tuned.ahead_in(self.input.dataset(0))
        else:
            own = batches or internals.datasets.flat_batches(self.input.dataset(0))
            results = tuned.on_each(own, ahead)
        with blaming(self.captured.graph), contextlib.suppress(tf.errors.OutOfRangeError):
            yield from map(assemble, results)

    @functools.cached_property
    def _can_read_ahead(self) -> bool:
        return self.state.runtime.tunes and read_ahead.is_unobservable(self.step.order)

    def metrics(self) -> dict[str, Nest]:
        return self.state.session.run(self.captured.metrics)

    def write_checkpoint(self, prefix: str, with_graph: bool) -> None:
        with scopes.building(self.captured.graph), self.state.runtime.bookkeeping():
            saver = self.captured.scaffold.saver
            saver.save(self.state.session, prefix, write_meta_graph=with_graph, write_state=False)

    def trainable_values(self) -> Mapping[str, Tensor]:
        variables = self.captured.graph.get_collection("trainable_variables")
        return {variable.op.name: self.state.runtime.read(variable.op) for variable in variables}

    def xla_mode(self, batch: Nest) -> XlaMode:
        """How much of the step on `batch` jit="auto" gives to XLA."""
        if self.captured.mode == "infer":
            return predictor.xla_mode(self.strategy, self._jit, self.input.spec)
        return self.loop.xla_mode(batch)

    @functools.cached_property
    def replicated(self) -> ReplicatedStep:
        counted = self.captured.mode == "train" and not self.for_tpu
        program = self.step.program(self.state.read_global_step if counted else None)
        return ReplicatedStep(self.strategy, program, self._jit)

    @functools.cached_property
    def loop(self) -> Loop:
        if self.for_tpu or self.input.is_needed_by(self.step.roots):
            return Loop(self.replicated, self.input.feed, self.input.spec)
        return Loop(self.replicated, feeds.NoInput())

    @functools.cached_property
    def single_steps(self) -> SingleSteps:
        return SingleSteps(self.captured, self.step, self.replicated, self.input)

    @functools.cached_property
    def _predictor(self) -> tuple[predictor.Predictor, Callable[[Sequence[np.ndarray]], Nest]]:
        """The function gives the predictor's results the form of the predictions."""
        tensors, assemble = self.state.session.prepared(self.captured.predictions)

        def predict(batch: Nest) -> Sequence[Tensor]:
            [only] = self.replicated.on_replicas(
                lambda batch: self.step(batch, {}, tensors).fetched, batch
            )
            return only

        is_short = len(self.step.order) < _FEW_OPS
        return predictor.Predictor(
            predict, self.input.spec, self.strategy, self._jit, is_short
        ), assemble

    def _forget_traces(self) -> None:
        self.input.restart()
        if "single_steps" in vars(self):
            self.single_steps.close()
        for cached in ("replicated", "loop", "single_steps", "_predictor"):
            vars(self).pop(cached, None)
