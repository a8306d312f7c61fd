"""Runs the reference's training: its start, its ordinary steps, its late ones and a large one.

This module also runs on Python 3.7 with TF 1.15, for the recorder.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import tensorflow.compat.v1 as tf

from tpu_compat.capture.model_fn import ModelFnCall
from tpu_compat.capture.notes import GraphNotes
from tpu_compat.graph import walk
from tpu_compat.options import whole_steps
from tpu_compat.parity.reference import curves, determinism, initialisers, late, model_end, probes
from tpu_compat.parity.reference.phase_hook import PhaseHook
from tpu_compat.types import EstimatorSpec, Session

if TYPE_CHECKING:
    from tpu_compat.parity.reference.messages import Curve, Facts, ReplicaStep

_LARGE_NORM = 1e5


class _Opening(tf.train.SessionRunHook):
    """Comes after the model_fn's own hooks, which may load weights."""

    def __init__(self, opened: Callable[[Session], None]) -> None:
        self._opened = opened

    def after_create_session(self, session: Session, coord: tf.train.Coordinator) -> None:
        self._opened(session)


class TrainingHook(PhaseHook):
    """All steps go through Estimator's own loop, so that hooks feed them and replicas take them."""

    def run(self) -> None:
        self._guide = model_end.capture_guide(self.estimator, self.input_fn, for_session=True)
        self._guide.is_for_port = self.plan.for_port
        self._final = os.path.join(self.estimator.model_dir, "final")
        self._late: list[int] | None = None  # still to be taken, once the ordinary steps are over
        self._last: ReplicaStep | None = None
        self._taken, self._wants_large_step = 0, self.plan.for_port
        self._train()
        while self._late:  # the input has ended, or a step has failed
            waiting = len(self._late)
            self._train()
            if len(self._late) == waiting:
                self._give_up_late_step("the training stops before it")

    def _train(self) -> None:
        try:
            with self.probing() as hooks:
                # A step limit is required on a TPU. This hook is what ends the run.
                self.estimator.train(self.input_fn, hooks=hooks, max_steps=2**62)
        except Exception as error:
            if not self._late:
                raise
            self._give_up_late_step(model_end.located(error))

    def find_probes(self, call: ModelFnCall, first: bool) -> probes.Probes:
        spec = call.spec
        determinism.report_loss_first(spec.loss, call.gradient_calls)
        # Further replicas' ops and variables have names that the guide does not know.
        guide = self._guide if first else None
        roots = walk.elements([spec.loss, spec.train_op])
        if not tf.distribute.has_strategy() and not call.graph.building_function:
            determinism.read_step_first(roots, call.inputs)
        found = probes.find(call.inputs, roots, spec.loss, call.gradient_calls, guide)
        taken = [parts[0] for parts in found.fetches["gradients"].values()]
        found.facts["overtaken"] = determinism.overtaken(walk.ancestors(roots), taken, spec.loss)
        self._train_op = spec.train_op
        if guide and not guide.errors:
            self.boundary = found.boundary
        return found

    def finished(self, spec: EstimatorSpec) -> EstimatorSpec:
        self._opens_later = bool(spec.training_hooks)
        opening = [_Opening(self._open)] * self._opens_later
        return spec._replace(training_hooks=(*spec.training_hooks, *opening))

    def begin(self) -> None:
        super().begin()
        notes = GraphNotes.of(tf.get_default_graph())
        self._rate = notes.learning_rate
        # Not the user's Saver, which would prune the user's checkpoints.
        self._saver = tf.train.Saver(notes.saved_variables, name="parity_save")

    def after_create_session(self, session: Session, coord: tf.train.Coordinator) -> None:
        self.require_first_session()
        if not self._opens_later:
            self._open(session)

    def _open(self, session: Session) -> None:
        if self._late:
            self.send({"kind": "restart"})
            return self._go_to_late_step(session)
        plan = self.plan
        self._counters = determinism.counters_of(session, self.variables)
        restored = int(self._counters[determinism.STEP])
        with initialisers.of(session.graph, self.variables) as starts:
            # From a checkpoint, they matter only to a port that can also start without it.
            is_judged = not plan.checkpoint or (plan.for_port and not plan.is_native)
            twin = self._guide.call and self._guide.call.graph
            first = None if plan.checkpoint else self.values(session)
            origins = starts.origins(first, twin) if is_judged else {}
            if plan.is_native and first is not None:
                origins = dict.fromkeys(first, initialisers.SAMPLED)
            self._first = restored if plan.start_step is None else plan.start_step
            if plan.start_step is not None:
                determinism.jump_to(session, self.variables, self._counters, self._first)
            self.announce(session, self._facts(session, restored))
            keyed = self.values(session) if plan.is_native else starts.values(keyed=True)
            self.send(
                {"kind": "initialisers", "origins": origins, "variables": keyed if origins else {}}
            )
        self.key_draws(0)

    def _facts(self, session: Session, restored: int) -> Facts:
        plan = self.plan
        planned, added = whole_steps(plan.planned_steps), whole_steps(plan.added_steps)
        end = planned or self._first + (added or determinism.LONG_RUN)
        self._last_step, self.planned_batches = end - 1, max(end - self._first, 1)
        return {
            "restored_step": restored if plan.checkpoint else None,
            "last_step": self._last_step,
            "end_is_planned": bool(planned or added),
            "inner_gradients": self.taps.gradients.variables,
            "rate": self._rate_curve(session),
        }

    def after_run(
        self, run_context: tf.train.SessionRunContext, run_values: tf.train.SessionRunValues
    ) -> None:
        session = run_context.session
        replicas = self.tap.collect(1)[0] if self.tap else run_values.results
        if self._late:
            if not all(np.isfinite(np.float32(each["loss"])).all() for each in replicas):
                raise FloatingPointError("the loss is not finite")
            message = self.step_message("late step", replicas, self.values(session))
            self.send({**message, "counters": self._jumped})
            del self._late[0]
        else:
            self._last = {"inputs": replicas[0]["inputs"], "norms": replicas[0].get("norms", [])}
            self.send(self.step_message("step", replicas, self.values(session)))
            self._taken += 1
            self.key_draws(self._taken)
            if self._taken < self.left:
                return
            self._end_ordinary_steps(session)
        if self._late:
            self._go_to_late_step(session)
        else:
            run_context.request_stop()

    def end(self, session: Session) -> None:
        if self._late is None:
            self._end_ordinary_steps(session)
        is_alone = not self.tap and len(self.all_probes) == 1
        if self._wants_large_step and is_alone and self._last and self._last["norms"]:
            self._wants_large_step = False
            self._take_large_step(session, self._last)

    def _end_ordinary_steps(self, session: Session) -> None:
        self._saver.save(session, self._final, write_meta_graph=False)
        turns = [*self.all_probes[0].facts["turns"], *(self.send({"kind": "late"}) or ())]
        now = int(session.run(tf.train.get_global_step(session.graph)))
        moves = now > self._first  # a global step that stands still never gets any further
        self._late = (
            late.steps_for(turns, range(self._first, now), self._last_step) if moves else []
        )

    def _go_to_late_step(self, session: Session) -> None:
        assert self._late
        self._saver.restore(session, self._final)
        determinism.jump_to(session, self.variables, self._counters, self._late[0])
        self._jumped = determinism.counters_of(session, self.variables)
        self._taken += 1
        self.key_draws(self._taken)

    def _give_up_late_step(self, why: str) -> None:
        assert self._late
        self.send({"kind": "late failure", "step": self._late.pop(0), "why": why})

    def _take_large_step(self, session: Session, last: ReplicaStep) -> None:
        """On the last batch again, since the input may have ended."""
        [found] = self.all_probes
        scale = max(1.0, _LARGE_NORM / (last["norms"][0] or 1))
        seeds = [seed for seed in found.seeds if seed.shape.is_fully_defined()]
        feeds = {seed: np.full(seed.shape.as_list(), scale) for seed in seeds}
        feeds.update({found.fetches["inputs"][path]: v for path, v in last["inputs"].items()})
        self._saver.restore(session, self._final)
        self.key_draws(self._taken + 1)
        try:
            replica, _ = session.run([found.fetches, self._train_op], feeds)
        except (tf.errors.OpError, ValueError):
            return  # the step needs a hook's feeds. The report says that clipping was not tried.
        if _LARGE_NORM / 1e3 < replica["norms"][0] < np.inf:
            self.send(self.step_message("large step", [replica], self.values(session)))

    def _rate_curve(self, session: Session) -> Curve | None:
        rate = self.all_probes[0].rate if self._rate is None else self._rate
        if rate is None or rate.graph is not session.graph:
            return None
        step = tf.train.get_global_step(session.graph)

        def rate_at(value: int) -> float:
            determinism.assign(session, step, value)
            return float(session.run(rate))

        curve = curves.sample(rate_at, self._first, max(self._last_step, self._first + self.left))
        determinism.assign(session, step, self._first)
        return curve
