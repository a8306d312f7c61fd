"""A model_fn on the modern backend, as the candidate of a comparison."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tpu_compat import internals, modern, patching, scopes
from tpu_compat.capture.for_modern import capture
from tpu_compat.capture.notes import GraphNotes
from tpu_compat.checkpoints.pairing.keras_layers import Structure
from tpu_compat.frontend import placement, predict_cache
from tpu_compat.frontend.on_modern import capture_training
from tpu_compat.graph import gradients, walk
from tpu_compat.graph.hooks import hooks_with_effects
from tpu_compat.graph.lineage import input_leaves
from tpu_compat.internals import estimator_lib
from tpu_compat.modern import Callback, GraphRun, HookCallback, LoopCall
from tpu_compat.options import Options
from tpu_compat.parity import arrays
from tpu_compat.parity.candidate import compiled_draws
from tpu_compat.parity.candidate.production import Production, attach
from tpu_compat.parity.candidate.protocol import Given, as_rows, dense
from tpu_compat.parity.candidate.switches import ReferenceSwitches
from tpu_compat.parity.candidate.xla_probe import Step, Trace, XlaProbe
from tpu_compat.parity.draws import sites
from tpu_compat.parity.draws.drawn import Drawn
from tpu_compat.parity.reference import determinism, initialisers, input_survey, model_end, probes
from tpu_compat.parity.reference.input_conditions import InputConditions
from tpu_compat.parity.reference.messages import Arrays, Facts, ReplicaStep
from tpu_compat.parity.reference.model_taps import ModelTaps
from tpu_compat.types import (
    Element,
    Estimator,
    EstimatorSpec,
    Hook,
    InputFn,
    ModelFn,
    Nest,
    Op,
    Tensor,
    Variable,
)


class GraphCandidate:
    """The Candidate for a model_fn: a GraphRun, stepped with feeds and further fetches."""

    is_graph, is_whole, stores_start = True, True, False
    structure: Structure | None = None

    def __init__(
        self,
        estimator: Estimator,
        input_fn: InputFn,
        mode: str,
        options: Options,
        hooks: Sequence[Hook] = (),
    ) -> None:
        self._estimator, self._input_fn, self._mode = estimator, input_fn, mode
        self._options = options
        self._given_hooks = hooks_with_effects(hooks)
        self.open_input = input_survey.of_estimator(estimator, input_fn, mode, hooks)
        self._taps = ModelTaps(mode)
        self.draws = self._taps.draws
        guide = None
        if mode == "train":  # first, since a hook that feeds the input knows only the last build
            with self._seeded():
                guide = model_end.capture_guide(estimator, input_fn, for_session=False)
        self._run, conditions = self._fresh_run(1, self._taps)
        captured = self._run.captured
        self._state, self.xla = self._run.state, XlaProbe(self._run)
        self.with_switches_of = ReferenceSwitches().of
        self._inputs = input_leaves(captured.features, captured.labels)
        with scopes.building(captured.graph):
            self._probes = self._find_probes(mode, guide)
        self._wanted = {
            key: value for key, value in self._probes.fetches.items() if key != "layers"
        }
        self._variables = probes.variables_of(captured.graph)
        self.facts: Facts = {
            **self._probes.facts,
            "variables": probes.describe_variables(captured.graph),
            "shuffles": conditions.shuffles,
            "inner_gradients": self._taps.gradients.variables,
        }
        self._compiled_draws: list[Op] = []
        if options.jit is True:
            self._hand_draws_over()
        self._hooks = self._start([*hooks, *captured.chief_hooks, *captured.hooks])

    def start(self, step: int) -> tuple[Arrays, bool]:
        return arrays.stored(arrays.Computed(self._variables, self.read)), False

    def initial_values(self) -> Arrays:
        with initialisers.of(self._run.captured.graph, self._variables) as starts:
            return arrays.stored(starts.values(keyed=True))

    def restart_hooks(self) -> None:
        given = self._hooks[: len(self._given_hooks)]
        for hook in given:
            hook.before(LoopCall(first_step=0, count=1))
        self._hooks = [*given, *(HookCallback(copy.copy(e), self._state) for e in self._unused)]

    def drawn(self) -> list[Drawn]:
        return self._drawn if self._compiled_draws else self.draws.drawn()

    def read(self, name: str) -> np.ndarray:
        return _read(self._run, self._variables[name])

    def load(self, values: Mapping[str, np.ndarray]) -> None:
        for name, value in values.items():
            self._state.runtime.write(self._variables[name].op, value)

    def copies(self, name: str) -> Sequence[Variable]:
        variable = self._state.runtime.variables.get(self._variables[name].op)
        return () if variable is None else modern.strategies.copies(variable)

    def next_inputs(self) -> list[Arrays]:
        run = self._run
        self._call = LoopCall(first_step=0, count=1)
        for hook in self._hooks:
            hook.before(self._call)  # some hooks take batches of their own
        self._batch = run.input.next_batch()
        batches: list[Arrays] = []
        with scopes.eager():
            self.xla.follow(self._batch)
            for batch in run.strategy.experimental_local_results(self._batch):
                feeds = {t.name: value for t, value in zip(run.captured.inputs.tensors, batch)}
                values = run.state.runtime.run(
                    list(self._inputs.values()), {**feeds, **self._call.feeds}
                )
                batches.append({path: value.numpy() for path, value in zip(self._inputs, values)})
        return batches

    def step(self, given: Sequence[Given]) -> list[ReplicaStep]:
        call = self._call
        trace: Trace | None = self.xla.tracers.get(self.xla.mode)
        if trace and self.facts["hidden_draws"]:
            trace = self._for_all_shapes
        results = self._whole_step(given, call, trace)
        for hook in self._hooks:
            hook.after(call)
        return results

    def step_again(self, given: Sequence[Given], trace: Trace | None = None) -> list[ReplicaStep]:
        return self._whole_step(given, LoopCall(0, 1, feeds=self._call.feeds), trace)

    def predictions(self, replicas: Sequence[ReplicaStep]) -> Arrays:
        if not self._run.for_tpu:
            return replicas[0]["tail"]
        replicas = replicas[:1] if self._run.captured.host.first_replica_only else replicas
        return {
            name: np.concatenate([each["tail"][name][: each["real_rows"]] for each in replicas])
            for name in replicas[0]["tail"]
        }

    def production(self, most_steps: int) -> Production:
        taps = ModelTaps(self._mode, gradients=False)
        run, _ = self._fresh_run(most_steps, taps)
        captured = run.captured
        variables = probes.variables_of(captured.graph)
        # What a hook asks for decides how the steps are run, so only those with effects stay.
        captured.hooks = hooks_with_effects([*captured.chief_hooks, *captured.hooks])
        captured.chief_hooks = []
        hooks = [*map(copy.copy, self._given_hooks), *captured.hooks]
        given = [_NeverStopping(hook, run.state) for hook in hooks]
        run.hooks = dataclasses.replace(run.hooks, chief=(), given=given, from_spec=())

        def load(values: Mapping[str, np.ndarray]) -> None:
            for name, value in values.items():
                run.state.runtime.write(variables[name].op, value)

        return Production(
            run,
            load,
            lambda: {name: _read(run, variable) for name, variable in variables.items()},
            lambda watch: _predictions(run, watch),
            taps.draws,
        )

    def fingerprints(self, given: Given) -> list[np.ndarray]:
        order = walk.ancestors([self._run.captured.loss], {t.name for t in self._inputs.values()})
        from_data = walk.reached(order, self._inputs.values())
        tensors = [*self._inputs.values(), *(t for op in order for t in op.outputs[:1])]
        tensors = [t for t in tensors if t.dtype.is_floating and t.name in from_data]
        replicas = self._run.strategy.num_replicas_in_sync
        values = self._step(tensors, [given] * replicas, LoopCall(0, 1))[0]
        with scopes.eager():
            return [probes.fingerprint(value).numpy() for value in values]

    def rate(self, step: int) -> float | None:
        graph = self._run.captured.graph
        rate = GraphNotes.of(graph).learning_rate
        rate = self._probes.rate if rate is None else rate
        if rate is None:
            return None
        counter, now = tf.compat.v1.train.get_global_step(graph).op, self._run.global_step()
        self._state.runtime.write(counter, step)
        value = float(self._state.session.run(rate))
        self._state.runtime.write(counter, now)
        return value

    def metrics(self) -> Arrays:
        return self._run.metrics()

    def close(self) -> None:
        self._run.close()

    def _seeded(self) -> contextlib.AbstractContextManager[None]:
        estimator = self._estimator
        config = estimator._config.replace(tf_random_seed=determinism.seed_of(estimator))
        return patching.scoped(estimator, "_config", config)

    def _fresh_run(self, most_steps: int, taps: ModelTaps) -> tuple[GraphRun, InputConditions]:
        estimator, conditions = self._estimator, InputConditions()
        strategy = placement.strategy_for(estimator, self._mode, self._options)
        with contextlib.ExitStack() as stack:
            for context in (self._seeded(), determinism.without_host_call(), conditions.building()):
                stack.enter_context(context)
            for owner in (type(estimator), estimator_lib.tpu_estimator._ModelFnWrapper):
                call = _untapped if self._options.jit is True else taps.call
                stack.enter_context(patching.intercepted(owner, "_call_model_fn", call))
            if self._mode == "train":
                captured = capture_training(estimator, self._input_fn, strategy, warm_start=True)
            else:
                captured = capture(estimator, self._input_fn, self._mode, warm_start=False)
        jit = self._options.jit or False
        return GraphRun(captured, strategy, jit, most_steps=most_steps), conditions

    def _find_probes(self, mode: str, guide: model_end.Guide | None) -> probes.Probes:
        captured, roots = self._run.captured, self._run.step.roots
        if mode == "train":
            return probes.find(self._inputs, roots, captured.loss, captured.gradient_calls, guide)
        chosen = probes.find(self._inputs, roots)
        if mode == "infer":
            chosen.fetches["tail"] = model_end.named_predictions(captured.predictions)
            if captured.for_tpu:
                chosen.fetches["real_rows"] = captured.inputs.real_rows
        return chosen

    def _start(self, hooks: Sequence[Hook]) -> list[HookCallback]:
        """The reference runs the same hook objects, so keep copies that are tied to this graph."""
        hooks = hooks_with_effects(hooks)
        reference_state = [dict(vars(hook)) for hook in hooks]
        for hook in hooks:
            HookCallback(hook, self._state).begin()
        self._run.open()
        for hook in hooks:
            HookCallback(hook, self._state).start(0)
        callbacks = [HookCallback(copy.copy(hook), self._state) for hook in hooks]
        self._unused = [*map(copy.copy, hooks[len(self._given_hooks) :])]  # the model_fn's own
        for hook, state in zip(hooks, reference_state):
            vars(hook).update(state)
        return callbacks

    def _hand_draws_over(self) -> None:
        order = sorted(self._run.step.order, key=internals.graphs.position)
        pipeline = set(walk.ancestors(self._inputs.values()))
        ops = [op for op in order if op not in pipeline]
        self._compiled_draws = [*filter(compiled_draws.can_be_handed, ops)]
        self._wanted["draws"] = [op.outputs[0] for op in self._compiled_draws]
        self.facts["hidden_draws"] = compiled_draws.out_of_reach(ops)
        self.facts["compiles_draws"] = True

    def _whole_step(
        self, given: Sequence[Given], call: LoopCall, trace: Trace | None
    ) -> list[ReplicaStep]:
        self._taps.gradients.clear()
        results = self._step(self._wanted, given, call, trace)
        self._taps.gradients.add_to(results[0])
        self._run.replicated.broadcast_replica_0()
        if self._compiled_draws:
            self._drawn = compiled_draws.described(self._compiled_draws, results)
        return results

    def _step(
        self, wanted: Nest, given: Sequence[Given], call: LoopCall, trace: Trace | None = None
    ) -> list[Nest]:
        feeds = [{**call.feeds, **self._feeds(each)} for each in given]
        self._fed = [*feeds[0]]
        flat = tf.nest.flatten(wanted)
        results = []

        def compute(extras: Sequence[Element], unused: object) -> Sequence[Tensor]:
            replicas = self._run.single_steps.take(
                [*flat, *extras], feeds, self._batch, trace=trace
            )
            for replica in replicas:
                arrays = [
                    internals.eager.numpy_view(value) for value in replica.fetched[: len(flat)]
                ]
                results.append(tf.nest.pack_sequence_as(wanted, arrays))
            return replicas[0].fetched[len(flat) :]

        call.results = self._state.session.run_with(compute, call.fetches)
        return results

    def _for_all_shapes(self, step: Step) -> Step:
        """One trace, as in training: a second would start the kernels' random streams again."""
        tensors = map(self._run.captured.graph.get_tensor_by_name, self._fed)
        fed = tuple(tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in tensors)
        function: Any = self.xla.tracers[self.xla.mode](step)
        return function.get_concrete_function(
            self._run.input.spec, [fed], tf.TensorSpec([], tf.int64)
        )

    def _feeds(self, given: Given) -> dict[str, Tensor]:
        """As tensors, so that no gradient is held as an array too."""
        with scopes.eager():
            return {
                tensor.name: tf.constant(
                    np.asarray(value, tensor.dtype.as_numpy_dtype), tensor.dtype
                )
                for tensor, value in self._to_feed(given)
                if tensor.shape.is_compatible_with(np.shape(value))
            }

    def _to_feed(self, given: Given) -> Iterator[tuple[Tensor, np.ndarray]]:
        fetches = self._probes.fetches
        yield from ((self._inputs[path], value) for path, value in given.inputs.items())
        yield from ((self._compiled_draws[at].outputs[0], v) for at, v in given.draws.items())
        for name, parts in given.gradients.items():
            own = fetches["gradients"].get(name, [])
            if len(own) == 1:
                parts = [dense(parts, self._variables[gradients.variable_of(name)].shape.as_list())]
            yield from zip(own, as_rows(parts) if len(own) == 2 else parts)


class _NeverStopping(HookCallback):
    """The reference has decided how many steps are compared."""

    def after(self, call: LoopCall) -> None:
        requested = call.stop_requested
        super().after(call)
        call.stop_requested = requested


def _untapped(model_fn: ModelFn, *args: Any, **kwargs: Any) -> EstimatorSpec:
    with sites.suspended():
        return model_fn(*args, **kwargs)


def _read(run: GraphRun, variable: Variable) -> np.ndarray:
    with scopes.eager():
        return np.asarray(internals.eager.numpy_view(run.state.runtime.read(variable.op)))


def _predictions(run: GraphRun, watch: Callback) -> Generator[Arrays, None, None]:
    """By the way that an estimator's predict() takes for this graph."""
    with contextlib.ExitStack() as stack:
        batches: Iterator[Nest]
        if run.hooks.given or not predict_cache.can_keep(run.captured):
            attach(run, watch)
            batches = modern.predict(run)
        else:
            stack.callback(run.close)
            run.open()
            watch.start(0)
            batches = modern.predict_from(run)
        for batch in batches:
            yield model_end.by_prediction_name(batch)
