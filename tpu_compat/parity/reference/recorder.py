"""Runs the reference on Google's Estimator and reports each step to a sink.

The sink is a recording's Writer, or the comparison itself. It is handed these messages:

    start     the TensorFlow version
    phase     train, eval or infer begins: facts about the graph, and its variables' values
    step      what each replica saw and computed, and in training the variables afterwards
    large step  after the training, for a port: a step whose gradients are scaled up
    result    an evaluation's metrics
    skipped   a phase that the model does not accept, and why
    end

This module also runs on Python 3.7 with TF 1.15, and needs only TensorFlow and NumPy there.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow.compat.v1 as tf

from tpu_compat import patching
from tpu_compat.capture.model_fn import ModelFnCall, capture_model_fn
from tpu_compat.capture.notes import GraphNotes
from tpu_compat.capture.tpu_use import runs_on_tpu
from tpu_compat.errors import ComparisonError
from tpu_compat.graph import model_boundary, walk
from tpu_compat.graph.ordering import order_accesses
from tpu_compat.internals import estimator_lib
from tpu_compat.parity import arrays
from tpu_compat.parity.reference import curves, determinism, model_end, probes
from tpu_compat.scripts import Request
from tpu_compat.types import Estimator, EstimatorSpec, Hook, InputFn, Nest, Session, Variable

MODES = ("train", "eval", "infer")
_CLOSING_BATCHES = 2
_LARGE_NORM = 1e5
if TYPE_CHECKING:
    from tpu_compat.legacy.stand_in.taps import Tap
    from tpu_compat.parity.reference.messages import Curve, Facts, Message, Sink


@dataclasses.dataclass(frozen=True)
class Plan:
    """What to record."""

    mode: str = "train"  # the first phase; those after it follow
    steps: int = 20
    checkpoint: str | None = None
    start_step: int | None = None
    planned_steps: int | None = None  # where the whole run would end
    added_steps: int | None = None  # or how many steps it would add
    hooks: Sequence[Hook] = ()
    tensors: Sequence[tuple[str, str]] = ()  # (key, name) of further tensors to report
    large_step: bool = False

    @classmethod
    def for_request(
        cls,
        request: Request,
        steps: int,
        checkpoint: str | None,
        start_step: int | None,
        large_step: bool = False,
    ) -> Plan:
        mode, given = request.mode, request.arguments
        if start_step is not None and mode != "train":
            raise ComparisonError(
                "--start-step is for training, and the script's first call is not."
            )
        limits = given.get("max_steps"), given.get("steps")
        hooks = given.get("hooks") or ()
        return cls(mode, steps, checkpoint, start_step, *limits, hooks, large_step=large_step)


class _SinkFailed(BaseException):
    """Carries the sink's error past Estimator's handlers, which would retry or swallow it."""


def record(estimator: Estimator, input_fn: InputFn, plan: Plan, sink: Sink) -> None:
    def send(message: Message) -> None:
        try:
            sink(message)
        except Exception as error:
            raise _SinkFailed from error

    try:
        with tempfile.TemporaryDirectory() as scratch, determinism.redirected(estimator, scratch):
            with determinism.unshuffled() as shuffles:
                _record_phases(_Reference(estimator, input_fn, plan, send, shuffles))
    except _SinkFailed as failure:
        raise failure.__cause__ or failure from None


def _record_phases(reference: _Reference) -> None:
    plan = reference.plan
    reference.send({"kind": "start", "tensorflow": tf.__version__})
    if plan.checkpoint:
        with open(os.path.join(reference.estimator.model_dir, "checkpoint"), "w") as file:
            prefix = (
                plan.checkpoint if "://" in plan.checkpoint else os.path.abspath(plan.checkpoint)
            )
            quoted = json.dumps(prefix, ensure_ascii=False)
            file.buffer.write(f"model_checkpoint_path: {quoted}\n".encode())
    for mode in MODES[MODES.index(plan.mode) :]:
        try:
            reference.run(mode, plan.steps if mode == plan.mode else _CLOSING_BATCHES)
        except Exception as error:
            if mode == plan.mode:
                raise
            reference.send({"kind": "skipped", "mode": mode, "why": model_end.located(error)})
    reference.send({"kind": "end"})


class _Reference(tf.train.SessionRunHook):
    """Runs each phase on Google's Estimator, and is the hook that reports its steps."""

    def __init__(
        self,
        estimator: Estimator,
        input_fn: InputFn,
        plan: Plan,
        send: Sink,
        shuffles: list[object],
    ) -> None:
        self.estimator, self.input_fn, self.plan, self.send = estimator, input_fn, plan, send
        self._shuffles = shuffles
        if plan.mode == "train":
            self._guide = model_end.capture_guide(estimator, input_fn, for_session=True)
        self._boundary: list[str] = []

    def run(self, mode: str, steps: int) -> None:
        self._mode, self._left = mode, steps
        self._tap: Tap | None = None
        # By replica. A MirroredStrategy calls the model_fn once for each.
        self._replicas: dict[int, probes.Probes | None] = {}
        self._built, self._norms = False, None
        self._shuffles.clear()
        hooks = [
            *determinism.hooks_with_effects(self.plan.hooks if mode == self.plan.mode else ()),
            self,
        ]
        with self._probing():
            if mode == "train":
                # A step limit is required on a TPU. This hook is what ends the run.
                self.estimator.train(self.input_fn, hooks=hooks, max_steps=2**62)
            elif mode == "eval":
                metrics = self.estimator.evaluate(self.input_fn, steps=steps, hooks=hooks)
                self.send({"kind": "result", "metrics": metrics})
            else:
                batches = self.estimator.predict(self.input_fn, None, hooks, None, False)
                with contextlib.closing(batches):
                    for _ in batches:
                        if self._tap:
                            [replicas] = self._tap.collect(1)
                            self.send({"kind": "step", "replicas": replicas, "variables": {}})
                            self._left -= 1
                            if not self._left:
                                break

    @contextlib.contextmanager
    def _probing(self) -> Iterator[None]:
        """See the model_fn's call: on a TPU, inside the replicated code."""
        on_tpu = runs_on_tpu(self.estimator, self._mode)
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
                lambda *given: call_model_fn(caller, *given, *args, **kwargs),
                features,
                labels,
                self._mode,
            )
            spec = call.spec
            if on_tpu and self._mode == "train":
                # As the stand-in will. An old TensorFlow is the judge, and keeps its own order.
                order_accesses(walk.elements([spec.loss, spec.train_op]))
            self._replicas[replica] = self._find_probes(call, first=not replica)
            if on_tpu:
                # An old environment has no stand-in, and never comes here.
                from tpu_compat.legacy.stand_in import taps

                self._tap = taps.Tap(self._probes.fetches)
                spec = self._tap.attach(spec)
            return determinism.without_side_effects(spec)

        with patching.scoped(owner, "_call_model_fn", probed):
            yield

    @property
    def _probes(self) -> probes.Probes:
        return self._all_probes()[0]

    def _all_probes(self) -> list[probes.Probes]:
        return [each for _, each in sorted(self._replicas.items()) if each]

    def _find_probes(self, call: ModelFnCall, first: bool) -> probes.Probes:
        spec, inputs = call.spec, call.inputs
        if self._mode == "train":
            roots = walk.elements([spec.loss, spec.train_op])
            determinism.report_loss_first(spec.loss, call.gradient_calls)
            # Further replicas' ops and variables have names that the guide does not know.
            guide = self._guide if first else None
            found = probes.find(inputs, roots, spec.loss, call.gradient_calls, guide)
            self._train_op = spec.train_op
            if guide and not guide.errors:
                self._boundary = found.boundary
        elif self._mode == "eval":
            metrics = getattr(spec, "eval_metric_ops", None) or getattr(spec, "eval_metrics", None)
            found = probes.find(inputs, walk.elements([spec.loss, metrics]))
            named = self.plan.tensors if self.plan.mode == "eval" else ()
            if named:
                tensors = {key: call.graph.get_tensor_by_name(name) for key, name in named}
                found.fetches.update(outputs=tensors, tail={})
        else:
            predictions = model_end.named_predictions(spec.predictions)
            found = probes.find(inputs, list(predictions.values()))
            order = walk.ancestors(
                predictions.values(), {tensor.name for tensor in inputs.values()}
            )
            inner = {t.name: t for op in order if model_boundary.is_visible(op) for t in op.outputs}
            ends = {name[:-2]: inner[name] for name in self._boundary if name in inner}
            ends.update({key: inner[name] for key, name in self.plan.tensors if name in inner})
            found.fetches.update(tail=predictions, outputs=ends)
        found.facts["random_input"] = determinism.input_is_random(inputs)
        return found

    def begin(self) -> None:
        graph = tf.get_default_graph()
        self._built = True
        self._variables = probes.variables_of(graph)
        # A strategy builds ops to read a variable whose copies differ, so that cannot wait.
        self._reads = {
            name: tf.convert_to_tensor(variable) if hasattr(variable, "values") else variable
            for name, variable in self._variables.items()
        }
        self._described = probes.describe_variables(graph)
        self._rate = GraphNotes.of(graph).learning_rate
        self._started = False
        if self._mode == "train":
            # Not the user's Saver, which would prune the user's checkpoints.
            named = GraphNotes.of(graph).saved_variables
            self._saver = tf.train.Saver(named, name="parity_save")

    def after_create_session(self, session: Session, coord: tf.train.Coordinator) -> None:
        if self._started:
            raise ComparisonError("The reference restarted after a transient error. Run again.")
        self._started = True
        step = tf.train.get_global_step()
        facts: Facts = {
            **self._probes.facts,
            "shuffles": len(self._shuffles),
            "variables": self._described,
        }
        if self._mode == "train":
            if self.plan.start_step is not None:
                determinism.jump_to(session, self._variables, self.plan.start_step)
            facts["rate"] = self._rate_curve(session, step)
        facts["first_step"] = int(session.run(step))
        values = self._values(session)
        self.send({"kind": "phase", "mode": self._mode, "facts": facts, "variables": values})

    def before_run(self, run_context: tf.train.SessionRunContext) -> tf.train.SessionRunArgs | None:
        fetches = [each.fetches for each in self._all_probes()]
        return None if self._tap else tf.train.SessionRunArgs(fetches)

    def after_run(
        self, run_context: tf.train.SessionRunContext, run_values: tf.train.SessionRunValues
    ) -> None:
        if self._tap is None:
            steps = [run_values.results]
        elif self._mode == "infer":
            return  # whether this batch is real or the closing signal shows once it is yielded
        else:
            steps = self._tap.collect(self._left if self._mode == "eval" else 1)
        for replicas in steps:
            values = self._values(run_context.session) if self._mode == "train" else {}
            self.send({"kind": "step", "replicas": replicas, "variables": values})
            self._norms = replicas[0].get("norms")
        self._left -= len(steps)
        if not self._left:
            run_context.request_stop()

    def end(self, session: Session) -> None:
        if self._mode == "train":
            path = os.path.join(self.estimator.model_dir, "final")
            self._saver.save(session, path, write_meta_graph=False)
            if self.plan.large_step and self._norms and not self._tap and len(self._replicas) == 1:
                self._take_large_step(session, max(1.0, _LARGE_NORM / (self._norms[0] or 1)))

    def _take_large_step(self, session: Session, scale: float) -> None:
        seeds = [seed for seed in self._probes.seeds if seed.shape.is_fully_defined()]
        feeds = {seed: np.full(seed.shape.as_list(), scale) for seed in seeds}
        try:
            replica, _ = session.run([self._probes.fetches, self._train_op], feeds)
        except (tf.errors.OpError, ValueError):
            return  # the input has ended, or the step needs a hook's feeds. The report says so.
        if _LARGE_NORM / 1e3 < replica["norms"][0] < np.inf:
            values = self._values(session)
            self.send({"kind": "large step", "replicas": [replica], "variables": values})

    def _values(self, session: Session) -> Mapping[str, Any]:
        """The variables, fetched a group at a time as the sink reads them."""
        groups: dict[str, int] = {}
        total = 0
        for name, read in self._reads.items():
            total += (read.shape.num_elements() or 0) * 4
            groups[name] = total // arrays.ROOM

        @functools.lru_cache(maxsize=1)
        def fetch(group: int) -> Mapping[str, Any]:
            return session.run({n: read for n, read in self._reads.items() if groups[n] == group})

        if total < arrays.ROOM:
            return fetch(0)
        return arrays.Computed(groups, lambda name: fetch(groups[name])[name])

    def _rate_curve(self, session: Session, step: Variable) -> Curve | None:
        rate = self._probes.rate if self._rate is None else self._rate
        if rate is None or rate.graph is not session.graph:
            return None
        first = int(session.run(step))
        last = self.plan.planned_steps or first + (self.plan.added_steps or determinism.LONG_RUN)

        def rate_at(value: int) -> float:
            determinism.assign(session, step, value)
            return float(session.run(rate))

        curve = curves.sample(rate_at, first, max(last - 1, first + self.plan.steps))
        determinism.assign(session, step, first)
        return curve
