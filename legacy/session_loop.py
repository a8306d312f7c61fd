"""TrainRunner's legacy side: a Session, and a graph loop that takes several steps in one run."""

from __future__ import annotations

import os
import time

import tensorflow.compat.v1 as tf

from tpu_compat import log, patching, scopes
from tpu_compat.checkpoints import state
from tpu_compat.errors import UnsupportedError
from tpu_compat.internals import estimator_lib
from tpu_compat.legacy.stand_in import replication
from tpu_compat.types import Estimator, InputFn, Tensor

_SECONDS_BETWEEN_SAVES = 600


class SessionLoop:
    """Written here, and not Google's: Estimator has no loop of several steps off the TPU."""

    def __init__(
        self, estimator: Estimator, input_fn: InputFn, iterations: int, master: str, isolated: bool
    ) -> None:
        self._estimator, self._iterations = estimator, iterations
        self._graph = tf.Graph()
        with scopes.building(self._graph):
            self._step = estimator._create_and_assert_global_step(self._graph)
            dataset = estimator._call_input_fn(input_fn, "train")
            if not isinstance(dataset, tf.compat.v2.data.Dataset):
                raise TypeError("TrainRunner's input_fn must return a tf.data.Dataset.")
            self._iterator = tf.data.make_initializable_iterator(dataset)
            self._loss = self._build_loop()
            self._saver = tf.train.Saver(save_relative_paths=True)
            self._session = tf.Session(
                master, config=tf.ConfigProto(isolate_session_state=isolated)
            )
            self._start()

    def train(self, input_fn: InputFn, steps: int) -> None:
        kinds = sorted({device.device_type for device in self._session.list_devices()})
        log.once(f"training on a Session's {' and '.join(kinds)} devices")
        saved_at = time.monotonic()
        with scopes.building(self._graph):
            self._session.run(self._iterator.initializer)
            for _ in range(steps // self._iterations):
                began = time.monotonic()
                try:
                    loss = self._session.run(self._loss)
                except tf.errors.OutOfRangeError:
                    break
                if loss != loss:
                    raise tf.train.NanLossDuringTrainingError
                examples = self._iterations * self._estimator._ctx._train_batch_size
                rate, step = examples / (time.monotonic() - began), self._session.run(self._step)
                log.logger.info(f"step {step}, loss {loss:.6g}, {rate:.1f} examples/sec")
                if time.monotonic() > saved_at + _SECONDS_BETWEEN_SAVES:
                    saved_at = self._save()
            self._save()

    def close(self) -> None:
        self._session.close()

    def _build_loop(self) -> Tensor:
        estimator = self._estimator

        def step(index: Tensor, unused_loss: Tensor) -> tuple[Tensor, Tensor]:
            features, labels = estimator_lib.util.parse_iterator_result(self._iterator.get_next())
            spec = estimator._call_model_fn(features, labels, "train", estimator.config)
            if (
                spec.training_hooks
                or spec.training_chief_hooks
                or spec.scaffold.saver
                or spec.scaffold.init_fn
            ):
                raise UnsupportedError(
                    "On legacy, TrainRunner runs no hooks, host_call or Scaffold. Use backend='modern' "
                    "or TPUEstimator."
                )
            with tf.control_dependencies([spec.train_op]):
                return index + 1, tf.reshape(tf.cast(spec.loss, tf.float32), [])

        with (
            scopes.control_flow_v2(),
            replication.device_code(),
            patching.scoped(estimator, "_log_every_n_steps", None),
        ):
            body = replication.loop_body(step)
            return tf.while_loop(
                lambda index, _: index < self._iterations, body, (0, 0.0), parallel_iterations=1
            )[1]

    def _start(self) -> None:
        """Variables that another runner shares with this one keep their values."""
        session, folder = self._session, self._estimator.model_dir
        variables = tf.global_variables()
        ready = session.run([tf.is_variable_initialized(variable) for variable in variables])
        checkpoint = state.latest(folder)
        if checkpoint and not any(ready):
            self._saver.restore(session, checkpoint)
            self._saver.recover_last_checkpoints(
                state.read_state(folder).all_model_checkpoint_paths
            )
        else:
            session.run(
                [variable.initializer for variable, done in zip(variables, ready) if not done]
            )
        session.run(tf.train.Scaffold.default_local_init_op())

    def _save(self) -> float:
        folder = self._estimator.model_dir
        tf.io.gfile.makedirs(folder)
        self._saver.save(
            self._session, os.path.join(folder, "model.ckpt"), self._step, write_meta_graph=False
        )
        return time.monotonic()
