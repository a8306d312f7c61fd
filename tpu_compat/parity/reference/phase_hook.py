"""Runs one phase of the reference on Google's Estimator, as a hook that reports its steps.

This module also runs on Python 3.7 with TF 1.15, for the recorder.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import tensorflow.compat.v1 as tf

from tpu_compat import patching
from tpu_compat.capture.model_fn import ModelFnCall, capture_model_fn
from tpu_compat.capture.tpu_use import runs_on_tpu
from tpu_compat.errors import ComparisonError
from tpu_compat.graph import model_boundary, walk
from tpu_compat.graph.hooks import hooks_with_effects
from tpu_compat.graph.ordering import order_accesses
from tpu_compat.internals import estimator_lib
from tpu_compat.parity import arrays
from tpu_compat.parity.reference import (
    determinism,
    input_conditions,
    input_survey,
    model_end,
    probes,
)
from tpu_compat.parity.reference.model_taps import ModelTaps
from tpu_compat.parity.reference.plan import Plan
from tpu_compat.types import Estimator, EstimatorSpec, Hook, InputFn, Nest, Session

if TYPE_CHECKING:
    from tpu_compat.legacy.stand_in.taps import Tap
    from tpu_compat.parity.reference.messages import Arrays, Facts, Message, ReplicaStep, Sink


class PhaseHook(tf.train.SessionRunHook):
    """Evaluation and prediction. TrainingHook adds what a training needs."""

    def __init__(
        self,
        estimator: Estimator,
        input_fn: InputFn,
        plan: Plan,
        send: Sink,
        mode: str,
        steps: int,
        boundary: Sequence[str] = (),
    ) -> None:
        self.estimator, self.input_fn, self.plan, self.send = estimator, input_fn, plan, send
        self.mode, self.left = mode, steps
        self.boundary = boundary  # where the model ends, as names in PREDICT's graph
        self.planned_batches = determinism.LONG_RUN

    def run(self) -> None:
        with self.probing() as hooks:
            if self.mode == "eval":
                metrics = self.estimator.evaluate(self.input_fn, steps=self.left, hooks=hooks)
                self.send({"kind": "result", "metrics": metrics})
                return
            batches = self.estimator.predict(self.input_fn, None, hooks, None, False)
            with contextlib.closing(batches):
                for _ in batches:
                    if self.tap:
                        self._report(self.tap.collect(1))
                        if not self.left:
                            break

    @contextlib.contextmanager
    def probing(self) -> Iterator[list[Hook]]:
        """For one call of the estimator, which is to get the hooks that this yields."""
        self.tap: Tap | None = None
        self.taps = ModelTaps(self.mode)
        # By replica. A MirroredStrategy calls the model_fn once for each.
        self._replicas: dict[int, probes.Probes | None] = {}
        self._input = input_conditions.InputConditions()
        self._built = self._started = False
        on_tpu = runs_on_tpu(self.estimator, self.mode)
        # On a TPU, the model_fn's call is seen inside the replicated code.
        owner = estimator_lib.tpu_estimator._ModelFnWrapper if on_tpu else type(self.estimator)
        call_model_fn = owner._call_model_fn

        def probed(
            caller: Any, features: Nest, labels: Nest, *args: Any, **kwargs: Any
        ) -> EstimatorSpec:
            replica = None if self._built else 0 if on_tpu else probes.replica_id()
            # The candidate's turn, or a model_fn that calls another.
            if replica is None or replica in self._replicas:
                return call_model_fn(caller, features, labels, *args, **kwargs)
            self._replicas[replica] = None
            call = capture_model_fn(
                lambda *given: self.taps.call(call_model_fn, caller, *given, *args, **kwargs),
                features,
                labels,
                self.mode,
            )
            spec = call.spec
            if on_tpu and self.mode == "train":
                # As the stand-in will. An old TensorFlow is the judge, and keeps its own order.
                order_accesses(walk.elements([spec.loss, spec.train_op]))
            found = self._replicas[replica] = self.find_probes(call, first=not replica)
            found.facts["random_input"] = input_conditions.is_unruly(call.inputs, python_is=False)
            if on_tpu:
                # An old environment has no stand-in, and never comes here.
                from tpu_compat.legacy.stand_in import taps

                self.tap = taps.Tap(found.fetches)
                spec = self.tap.attach(spec)
            return self.finished(determinism.without_side_effects(spec))

        own = hooks_with_effects(self.plan.hooks)
        if self.mode != self.plan.mode:  # it has the leading call's input, which a hook may start
            own = [*map(input_survey.Starting, own)]
        with patching.scoped(owner, "_call_model_fn", probed), self._input.building():
            yield [*own, self]

    @property
    def all_probes(self) -> list[probes.Probes]:
        return [each for _, each in sorted(self._replicas.items()) if each]

    def finished(self, spec: EstimatorSpec) -> EstimatorSpec:
        return spec

    def find_probes(self, call: ModelFnCall, first: bool) -> probes.Probes:
        spec, inputs = call.spec, call.inputs
        if self.mode == "eval":
            metrics = getattr(spec, "eval_metric_ops", None) or getattr(spec, "eval_metrics", None)
            found = probes.find(inputs, walk.elements([spec.loss, metrics]))
            found.fetches["loss"] = spec.loss
            named = self.plan.tensors if self.plan.mode == "eval" else ()
            if named:
                tensors = {key: call.graph.get_tensor_by_name(name) for key, name in named}
                found.fetches.update(outputs=tensors, tail={})
            return found
        predictions = model_end.named_predictions(spec.predictions)
        found = probes.find(inputs, list(predictions.values()))
        order = walk.ancestors(predictions.values(), {tensor.name for tensor in inputs.values()})
        inner = {t.name: t for op in order if model_boundary.is_visible(op) for t in op.outputs}
        ends = {name[:-2]: inner[name] for name in self.boundary if name in inner}
        ends.update({key: inner[name] for key, name in self.plan.tensors if name in inner})
        found.fetches.update(tail=predictions, outputs=ends)
        return found

    def begin(self) -> None:
        graph = tf.get_default_graph()
        self._built = True
        self.variables = probes.variables_of(graph)
        # A strategy builds ops to read a variable whose copies differ, so that cannot wait.
        self._reads = {
            name: tf.convert_to_tensor(variable) if hasattr(variable, "values") else variable
            for name, variable in self.variables.items()
        }
        self._described = probes.describe_variables(graph)

    def after_create_session(self, session: Session, coord: tf.train.Coordinator) -> None:
        self.require_first_session()
        self.announce(session, {})
        self.key_draws(0)

    def require_first_session(self) -> None:
        if self._started:
            raise ComparisonError("The reference restarted after a transient error. Run again.")
        self._started = True

    def announce(self, session: Session, more: Facts) -> None:
        facts: Facts = {
            **self.all_probes[0].facts,
            "shuffles": self._input.shuffles,
            "input_draws": len(self._input.draws.built),
            "variables": self._described,
            "first_step": int(session.run(tf.train.get_global_step(session.graph))),
            **more,
        }
        values = self.values(session)
        self.send({"kind": "phase", "mode": self.mode, "facts": facts, "variables": values})

    def key_draws(self, step: int) -> None:
        """For the next step."""
        self.taps.gradients.clear()
        if not self.plan.tensors:
            self.taps.draws.key_by_step(step)

    def before_run(self, run_context: tf.train.SessionRunContext) -> tf.train.SessionRunArgs | None:
        return None if self.tap else tf.train.SessionRunArgs([p.fetches for p in self.all_probes])

    def after_run(
        self, run_context: tf.train.SessionRunContext, run_values: tf.train.SessionRunValues
    ) -> None:
        if self.tap and self.mode == "infer":
            return  # whether this batch is real or the closing signal shows once it is yielded
        self._report(self.tap.collect(self.left) if self.tap else [run_values.results])
        if not self.left:
            run_context.request_stop()

    def step_message(self, kind: str, replicas: list[ReplicaStep], values: Arrays) -> Message:
        self.taps.gradients.add_to(replicas[0])
        drawn = self.taps.draws.drawn()
        return {"kind": kind, "replicas": replicas, "variables": values, "drawn": drawn}

    def values(self, session: Session) -> Arrays:
        """The variables, fetched a group at a time as the sink reads them."""
        return arrays.in_groups(
            self._reads, lambda names: session.run({name: self._reads[name] for name in names})
        )

    def _report(self, steps: Sequence[list[ReplicaStep]]) -> None:
        for replicas in steps:
            self.send(self.step_message("step", replicas, {}))
        self.left -= len(steps)
        self.key_draws(0)  # a TPU takes many of these steps at once, so all have one key
