"""A captured graph, made ready to step: initialised or restored, distributed, and fed."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tpu_compat import log, scopes
from tpu_compat.checkpoints import state
from tpu_compat.errors import UnsupportedError
from tpu_compat.graph import walk
from tpu_compat.graph.blame import blaming, origin
from tpu_compat.graph.captured import CapturedGraph
from tpu_compat.graph.walk import Tensor
from tpu_compat.modern import feeding, predicting, stacking, strategies
from tpu_compat.modern.compiling.choice import PLAIN
from tpu_compat.modern.controller import Call
from tpu_compat.modern.graph_step import GraphStep
from tpu_compat.modern.loop import Loop
from tpu_compat.modern.randomness import hidden_streams
from tpu_compat.modern.runtime import GraphRuntime
from tpu_compat.modern.session import GraphSession
from tpu_compat.modern.stacked_loop import make_loop

_V1_CONTROL_FLOW = ("Switch", "Enter", "RefSwitch", "RefEnter")


class GraphRun:
    def __init__(
        self,
        captured: CapturedGraph,
        strategy: Any,
        jit: bool | str,
        training: bool = False,
        most_steps: int | None = None,
    ) -> None:
        _refuse_tf1_only_ops(captured.graph)
        self.captured = captured
        self.strategy = strategy
        self.runtime = GraphRuntime(captured.graph, strategy)
        self.session = GraphSession(captured.graph, self._compute)
        self.step = GraphStep(captured, self.runtime)
        self.coordinator = tf.train.Coordinator()
        self._jit = jit
        self.training = training
        self._most_steps = most_steps
        self._spec = tuple(tf.TensorSpec(t.shape, t.dtype) for t in captured.inputs.tensors)
        self._global_step = tf.compat.v1.train.get_global_step(captured.graph)
        self._input_names = {tensor.name for tensor in captured.inputs.tensors}
        self._single_steps: dict[Any, Any] = {}
        self._plans: dict[Any, Any] = {}
        self._one_trace = hidden_streams(self.step.order)
        self._kept: dict[str, Any] = {}
        self._fetch_sets: set[tuple[str, ...]] = set()

    def open(self, checkpoint: str | None) -> None:
        """Restore or initialise in the order of TF1's SessionManager, and start the input."""
        with scopes.building(self.captured.graph):
            scaffold = self.captured.scaffold.finalize()
            self.load(checkpoint)
            self.session.run(scaffold.local_init_op, scaffold.local_init_feed_dict)
            self._require_initialized(scaffold)
            self.runtime.distribute(self.step.order)
            for runner in self.captured.graph.get_collection("queue_runners"):
                runner.create_threads(self.session, self.coordinator, daemon=True, start=True)

    def load(self, checkpoint: str | None) -> None:
        scaffold = self.captured.scaffold
        with scopes.building(self.captured.graph):
            if checkpoint is None:
                self.session.run(scaffold.init_op, scaffold.init_feed_dict)
                if scaffold.init_fn:
                    scaffold.init_fn(self.session)
                return
            try:
                scaffold.saver.restore(self.session, checkpoint)
            except tf.errors.OpError:
                if problem := state.damage(checkpoint):
                    raise state.damaged(checkpoint, problem) from None
                raise
            self.session.run(self.captured.graph.get_collection("saved_model_initializers"))

    def restart(self, checkpoint: str | None) -> None:
        """Go back to a checkpoint and to the start of the input."""
        self.load(checkpoint)
        self._forget_traces()

    def close(self) -> None:
        self.coordinator.request_stop()
        try:
            self.coordinator.join(ignore_live_threads=True, stop_grace_period_secs=10)
        finally:
            self._forget_traces()
            self.runtime.close()

    def _forget_traces(self) -> None:
        for cached in ("feed", "loop", "predictor", "_next_batch"):
            vars(self).pop(cached, None)
        self._single_steps.clear()

    def global_step(self) -> int:
        with scopes.eager():
            return int(self.runtime.read(self._global_step.op))

    def write_checkpoint(self, prefix: str, with_graph: bool) -> None:
        with scopes.building(self.captured.graph):
            saver = self.captured.scaffold.saver
            saver.save(self.session, prefix, write_meta_graph=with_graph, write_state=False)

    def trainable_values(self) -> Mapping[str, Tensor]:
        variables = self.captured.graph.get_collection("trainable_variables")
        return {variable.op.name: self.runtime.read(variable.op) for variable in variables}

    def advance(self, call: Call) -> None:
        """Take the call's steps. What it fetches is fetched in the last of them."""

        def compute(extras: Sequence[Any], feeds: Mapping[str, Any]) -> list[Tensor]:
            early, late = self._plan(extras, feeds)
            values = self._named(early, self.runtime.run(early, feeds) if early else [])
            if self._one_trace:
                late = self._with_earlier_fetches(late)
                if late:
                    call.single()
            alone = bool(late or feeds)
            if call.count > alone:
                outcome = self.loop.run(call.count - alone, call.stop_at)
                call.steps, call.loss = outcome.steps, outcome.loss
            if alone:
                loss, _, found = self.step_once(late, [feeds], index=call.steps)[0]
                call.steps, call.loss = call.steps + 1, float(tf.reshape(loss, []))
                values.update(self._named(late, found))
            self.loop.settle()
            return [values[extra.name] for extra in extras if extra.name in values]

        self.coordinator.raise_requested_exception()
        with scopes.eager(), blaming(self.captured.graph):
            if call.fetches or call.feeds:
                call.results = self.session.run_with(compute, call.fetches, call.feeds)
            else:
                compute([], {})

    def step_once(
        self,
        extras: Sequence[Any],
        feeds: Sequence[Mapping[str, Any]] = ({},),
        batch: Any = None,
        index: int = 0,
        way: str = PLAIN,
    ) -> list[Any]:
        """One step, on `batch` or else on the feed's next.

        `feeds` has one entry for all replicas, or one for each. Returns, for each local replica,
        the loss, the host's tensors and the values of `extras`. `way` is as Loop.way returns it.
        """
        fed = [self.captured.graph.get_tensor_by_name(name) for name in feeds[0]]
        if batch is None and isinstance(self.feed, stacking.Stacks):
            batch = self.feed.next() if self._pulls(extras, feeds[0]) else ()
        with scopes.eager(), blaming(self.captured.graph):
            values = [tuple(tf.convert_to_tensor(f[t.name], t.dtype) for t in fed) for f in feeds]
            arguments = (batch, values, tf.constant(index, tf.int64))
            key = (tuple(extra.name for extra in extras), tuple(feeds[0]), batch is None, way)
            if key not in self._single_steps:
                self._single_steps[key] = self._trace_single_step(extras, fed, arguments, way)
            return self._single_steps[key](*arguments)

    def way(self, batch: Any) -> str:
        """How much of the step on `batch` jit="auto" gives to XLA."""
        if self.captured.predictions is not None:
            return predicting.way_for(self.strategy, self._jit, self._spec)
        return self.loop.way(batch)

    @functools.cached_property
    def predictor(self) -> tuple[predicting.Predictor, Callable[[Any], Any]]:
        """For one replica and no hooks. The function gives its results the predictions' form."""
        tensors, assemble = self.session.prepared(self.captured.predictions)

        def predict(batch: Any) -> list[Tensor]:
            return self.loop.on_replicas(lambda batch: self.step(batch, {}, tensors)[2], batch)[0]

        return predicting.Predictor(predict, self._spec, self.strategy, self._jit), assemble

    @functools.cached_property
    def loop(self) -> Loop:
        counted = self.training and not self.captured.for_tpu
        activity = (
            "train" if self.training else "predict" if self.captured.loss is None else "evaluate"
        )
        program = self.step.program(activity, self._global_step if counted else None)
        if not self._pulls([], ()):
            return Loop(self.strategy, program, feeding.NoInput(), self._jit)
        return make_loop(self.strategy, program, self.feed, self._jit, self._spec)

    @functools.cached_property
    def feed(self) -> feeding.Feed:
        inputs, strategy = self.captured.inputs, self.strategy
        if not inputs.datasets:
            return stacking.feed_for(strategy, self._spec, feeding.PulledFeed(strategy, self._pull))
        if strategy.num_replicas_in_sync > 1:
            return feeding.DatasetFeed.consecutive(strategy, self.dataset)
        dataset = functools.partial(self.dataset, 0)
        single, nodes = (
            feeding.DatasetFeed.split(strategy, dataset),
            stacking.nodes_behind(inputs.datasets[0]),
        )
        return stacking.feed_for(strategy, self._spec, single, dataset, nodes, self._most_steps)

    def dataset(self, host: int) -> Any:
        inputs = self.captured.inputs
        with tf.init_scope(), scopes.eager():
            [variant] = self.runtime.run([inputs.datasets[host % len(inputs.datasets)]])
            return feeding.dataset_from_variant(variant, inputs.tensors)

    def _pull(self) -> list[tuple[Tensor, ...]]:
        pulled = self.captured.inputs.pulled
        if self.captured.for_tpu:
            replay = self.runtime.replay({})
            return [tuple(replay(tensors)) for tensors in pulled]
        local = self.strategy.extended.worker_devices
        return [tuple(self.runtime.replay({})(pulled[0])) for _ in local]

    def _pulls(self, extras: Sequence[Any], fed: Any) -> bool:
        return self.captured.for_tpu or self._needs_input([*self.step.roots, *extras], fed)

    def _trace_single_step(
        self, extras: Sequence[Any], fed: Sequence[Tensor], arguments: Any, way: str
    ) -> Any:
        pulls = self._pulls(extras, [t.name for t in fed])

        def step(batch: Any, values: Sequence[Tensor]) -> Any:
            return self.step(batch, {t.name: value for t, value in zip(fed, values)}, extras)

        def single_step(batch: Any, values: Sequence[Any], index: Tensor) -> list[Any]:
            if batch is None:
                batch = self.feed.next() if pulls else ()
            per_replica = feeding.PulledFeed(self.strategy, lambda: values).next()
            return self.loop.take_step(step, batch, index, per_replica)

        if way != PLAIN:
            return self.loop.probe(single_step, way)
        if arguments[0] and not fed and self.strategy.num_replicas_in_sync == 1:
            # One trace for batches of every size.
            function = tf.function(single_step, autograph=False)
            return function.get_concrete_function(self._spec, [()], tf.TensorSpec([], tf.int64))
        return tf.function(single_step, autograph=False, reduce_retracing=True)

    def _with_earlier_fetches(self, late: list[Any]) -> list[Any]:
        """Keep fetching what was fetched once, so that the step is not traced a second time.

        A seeded op inside a loop keeps its stream in its kernel, and each trace has its own.
        """
        in_step = set(self.step.order)
        for extra in late:
            if extra.name not in self._kept:
                order = walk.ancestors([extra], self._input_names, in_step)
                if not any(map(_has_effect, order)):
                    self._kept[extra.name] = extra
        wanted = [*self._kept.values(), *(e for e in late if e.name not in self._kept)]
        self._fetch_sets.add(tuple(extra.name for extra in wanted))
        if len(self._fetch_sets) > 1:
            log.once(
                f"a hook fetches something new in mid-run, so the seeded draws of {self._one_trace[0].name} "
                "start again, and from here on differ from the legacy backend's.",
                logging.WARNING,
            )
        return wanted

    def _plan(self, extras: Sequence[Any], feeds: Mapping[str, Any]) -> tuple[list[Any], list[Any]]:
        """Split fetches into those that only read variables, and those that need the step."""
        key = (tuple(extra.name for extra in extras), tuple(feeds))
        if key not in self._plans:
            early: list[Any] = []
            late: list[Any] = []
            for extra in extras:
                order = walk.ancestors([extra], {*feeds, *self._input_names})
                needs_step = walk.uses(order, [extra], self.captured.inputs.tensors)
                (late if needs_step or any(map(_has_effect, order)) else early).append(extra)
            self._plans[key] = early, late
        return self._plans[key]

    def _needs_input(self, elements: Sequence[Any], fed: Any) -> bool:
        key = ("input", tuple(element.name for element in elements), tuple(fed))
        if key not in self._plans:
            order = walk.ancestors(elements, {*fed, *self._input_names})
            unfed = [t for t in self.captured.inputs.tensors if t.name not in fed]
            self._plans[key] = walk.uses(order, elements, unfed)
        return self._plans[key]

    def _compute(self, elements: Sequence[Any], feeds: Mapping[str, Any]) -> Sequence[Tensor]:
        """What a hook's own session.run does. Like a Session, it may use up a batch."""
        if not elements:
            return []
        if self._needs_input(elements, feeds):
            if self.strategy.num_replicas_in_sync > 1 or strategies.is_tpu(self.strategy):
                raise UnsupportedError(
                    f"A hook runs {elements[0].name} by itself, which needs a batch. That works on "
                    "one replica only: fetch it from before_run instead, or train on one replica."
                )
            feeds = {**self._named(self.captured.inputs.tensors, self.next_batch()), **feeds}
        return self.runtime.run(elements, feeds)

    def next_batch(self) -> Any:
        with scopes.eager():
            return (
                self.feed.next() if isinstance(self.feed, stacking.Stacks) else self._next_batch()
            )

    @functools.cached_property
    def _next_batch(self) -> Any:
        return tf.function(lambda: self.feed.next(), autograph=False).get_concrete_function()

    def _require_initialized(self, scaffold: Any) -> None:
        missing = self.session.run(scaffold.ready_op)
        if missing is not None and len(missing):
            names = ", ".join(map(tf.compat.as_str, missing))
            raise RuntimeError(
                f"These variables are not initialized: {names}. The Scaffold's saver or init_op "
                "must cover every variable."
            )

    @staticmethod
    def _named(elements: Sequence[Any], values: Sequence[Any]) -> dict[str, Any]:
        tensors = (e.name for e in elements if not isinstance(e, tf.Operation))
        return dict(zip(tensors, values))


def _has_effect(op: walk.Op) -> bool:
    """Whether running `op` outside the step could change anything, or draw another number."""
    if not op._is_stateful or op.type in ("VarHandleOp", "ReadVariableOp", "VarIsInitializedOp"):
        return False
    inner = {node.op for node in walk.inner_nodes(op)}
    return not inner or not inner <= {"ReadVariableOp", "Identity", "Const"}


def _refuse_tf1_only_ops(graph: Any) -> None:
    for op in graph.get_operations():
        if op.type in _V1_CONTROL_FLOW or op.type in ("VariableV2", "Variable"):
            raise UnsupportedError(
                f"{op.name} (built at {origin(op)}) is a {op.type} op, which only a Session can "
                "run. It usually comes from an imported GraphDef or a hand-built switch. Rebuild "
                "it with tf.get_variable, tf.cond or tf.while_loop, or use the legacy backend."
            )
