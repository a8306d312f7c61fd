"""The variables of a captured graph: initialised, restored and read."""

from __future__ import annotations

import atexit
import threading
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from tpu_compat import scopes, storage
from tpu_compat.checkpoints import state
from tpu_compat.errors import UnsupportedError
from tpu_compat.graph.captured import CapturedGraph
from tpu_compat.modern.captured.fetches import by_name
from tpu_compat.modern.captured.input import GraphInput
from tpu_compat.modern.captured.session import GraphSession
from tpu_compat.modern.distribute import strategies
from tpu_compat.modern.replay.runtime import GraphRuntime
from tpu_compat.types import Element, Op, Scaffold, Tensor


class GraphState:
    """Does what TF1's SessionManager did, and holds the `session` that hooks are handed."""

    def __init__(self, captured: CapturedGraph, runtime: GraphRuntime, source: GraphInput) -> None:
        self.captured, self.runtime, self._input = captured, runtime, source
        self.session = GraphSession(captured.graph, self._compute)
        self.coordinator = tf.train.Coordinator()
        self._threads: list[threading.Thread] = []
        self._global_step = tf.compat.v1.train.get_global_step(captured.graph).op

    def open(self, checkpoint: str | None, step: Sequence[Op]) -> None:
        """Restore or initialise, move the step's variables to the strategy, and start the queues."""
        if self.coordinator.should_stop():
            self.coordinator = tf.train.Coordinator()
        with scopes.building(self.captured.graph):
            scaffold = self.captured.scaffold.finalize()
            self._load(checkpoint)
            self.session.run(scaffold.local_init_op, scaffold.local_init_feed_dict)
            self._require_initialized(scaffold)
            self.runtime.distribute(step)
            for runner in self.captured.graph.get_collection("queue_runners"):
                self._threads += runner.create_threads(self.session, self.coordinator, True, True)
        if self._threads:
            atexit.register(self.close)  # for a predict that is never read to its end

    def _load(self, checkpoint: str | None) -> None:
        scaffold = self.captured.scaffold
        with scopes.building(self.captured.graph):
            if checkpoint is None:
                self.session.run(scaffold.init_op, scaffold.init_feed_dict)
                if scaffold.init_fn:
                    scaffold.init_fn(self.session)
                return
            try:
                with self.runtime.bookkeeping():
                    scaffold.saver.restore(self.session, checkpoint)
            except storage.TRANSIENT:
                raise
            except tf.errors.OpError:
                if problem := state.damage(checkpoint):
                    raise state.damaged(checkpoint, problem) from None
                raise
            self.session.run(self.captured.graph.get_collection("saved_model_initializers"))

    def close(self) -> None:
        """A thread that comes back from TensorFlow while Python exits would abort the process."""
        threads, self._threads = self._threads, []
        atexit.unregister(self.close)
        self.coordinator.request_stop()
        try:
            self.coordinator.join(threads, ignore_live_threads=True, stop_grace_period_secs=10)
        finally:
            self.runtime.close()

    def read_global_step(self) -> Tensor:
        return self.runtime.read(self._global_step)

    def _compute(
        self, elements: Sequence[Element], feeds: Mapping[str, np.ndarray]
    ) -> Sequence[Tensor]:
        """What a hook's own session.run does. Like a Session, it may use up a batch."""
        if not elements:
            return []
        if self._input.is_needed_by(elements, feeds):
            strategy = self.runtime.strategy
            if strategy.num_replicas_in_sync > 1 or strategies.is_tpu(strategy):
                raise UnsupportedError(
                    f"A hook runs {elements[0].name} by itself, which needs a batch. That works on "
                    "one replica only: fetch it from before_run instead, or train on one replica."
                )
            feeds = {**by_name(self.captured.inputs.tensors, self._input.next_batch()), **feeds}
        return self.runtime.run(elements, feeds)

    def _require_initialized(self, scaffold: Scaffold) -> None:
        with self.runtime.bookkeeping():
            missing = self.session.run(scaffold.ready_op)
        if missing is not None and len(missing):
            names = ", ".join(map(tf.compat.as_str, missing))
            raise RuntimeError(
                f"Init operations did not make model ready. Variables not initialized: {names}. "
                "The Scaffold's saver or init_op must cover every variable."
            )
