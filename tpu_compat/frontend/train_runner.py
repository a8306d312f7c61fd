"""TrainRunner: the low-level driver that some GPT-2 projects use in place of TPUEstimator."""

from __future__ import annotations

import math
import os
import tempfile
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tpu_compat import devices, files, modern, scopes
from tpu_compat.capture.notes import EstimatorNotes
from tpu_compat.errors import UnsupportedError
from tpu_compat.frontend import dispatch
from tpu_compat.frontend.estimators import TPUEstimator
from tpu_compat.graph import walk
from tpu_compat.internals import estimator_lib
from tpu_compat.legacy.backend import refuse_modern_options
from tpu_compat.legacy.session_loop import SessionLoop
from tpu_compat.options import Options
from tpu_compat.task.computation import counting_steps
from tpu_compat.task.model_fns import as_input_fn, as_model_fn
from tpu_compat.types import (
    EstimatorSpec,
    InputFn,
    Jit,
    ModelFn,
    Nest,
    Params,
    RunConfig,
    Strategy,
    StrPath,
)


class TrainRunner:
    """Runs a model_fn's train_op, `iterations` steps a device call.

    Args:
      train_steps: how many steps each train() adds. It is rounded up to a multiple of `iterations`.
      model_dir: default: params["model_dir"] or params["model_path"], else a temporary folder.
      master: the gRPC target of a tf.distribute.Server or a TPU. Default: this process.
      tpu: as for tpu_compat.Trainer.
      isolate_session_state: on a master, whether this runner's variables are its own. Runners that
        pass False share theirs (legacy only).
      backend, replicas, jit: as for tpu_compat.Estimator.
    """

    def __init__(
        self,
        iterations: int,
        train_steps: int,
        backend: str | None = None,
        model_dir: StrPath | None = None,
        master: str | None = None,
        *,
        isolate_session_state: bool = True,
        replicas: int | None = None,
        tpu: str | None = None,
        jit: Jit | None = None,
    ) -> None:
        for name, value in (("iterations", iterations), ("train_steps", train_steps)):
            if not hasattr(value, "__index__") or value < 1:
                raise ValueError(f"{name} must be a positive integer, got {value!r}.")
        self.iterations = iterations
        self.train_steps = iterations * math.ceil(train_steps / iterations)
        self.model_dir = model_dir and os.fspath(model_dir)
        self._master = tf.compat.as_str(master or "")
        self._tpu = tpu
        self._isolated = isolate_session_state
        self._options = Options(backend, replicas, None, jit).resolved()
        self._driver: TPUEstimator | SessionLoop | None = None
        if not isolate_session_state and not (master and self._options.backend == "legacy"):
            raise UnsupportedError(
                "Variables are shared through a server's Sessions: isolate_session_state=False needs "
                "master= and backend='legacy'. On modern, share a model_dir instead."
            )
        if master and (self._options.replicas or tpu):
            raise UnsupportedError(
                "replicas are local devices, tpu= is a TPU, and master= is a server. Give one of them."
            )
        devices.reserve(self._options.replicas or 1)

    def initialize(
        self, input_fn: InputFn, model_fn: ModelFn, params: Mapping[str, Any] | StrPath
    ) -> None:
        """`params` is a dict or a JSON file's path. Its "batch_size" is the global batch."""
        params = dict(params) if isinstance(params, Mapping) else files.read_json_object(params)
        if type(batch_size := params.pop("batch_size", None)) is not int or batch_size < 1:
            raise ValueError(f'params needs "batch_size", a positive integer; got {batch_size!r}.')
        self.model_dir = (
            self.model_dir
            or params.get("model_dir")
            or params.get("model_path")
            or tempfile.mkdtemp()
        )
        self.shutdown()
        dispatch.announce(self._options)
        options = self._options
        if self._master:
            modern.tpu.require_answer(self._master, "Start the server first, or drop master=.")
            strategy = _remote_worker(self._master) if options.backend == "modern" else None
            on_tpu = strategy is not None and modern.strategies.is_tpu(strategy)
        else:
            strategy = modern.tpu.with_tpu(options, self._tpu).strategy
            on_tpu = bool(strategy or options.replicas)
        estimator = TPUEstimator(
            _every_step_counts(as_model_fn(model_fn)),
            config=estimator_lib.tpu_config.RunConfig(
                estimator_lib.tpu_config.TPUConfig(self.iterations), model_dir=self.model_dir
            ),
            params=params,
            use_tpu=on_tpu,
            eval_on_tpu=False,
            train_batch_size=batch_size,
            backend=options.backend,
            replicas=options.replicas,
            strategy=strategy,
            jit=options.jit,
        )
        EstimatorNotes.update(estimator, steps_per_call=self.iterations)
        self._input_fn, self._driver = as_input_fn(input_fn), estimator
        if options.backend == "legacy" and not options.replicas:
            refuse_modern_options(options)
            self._driver = SessionLoop(
                estimator, self._input_fn, self.iterations, self._master, self._isolated
            )

    def train(self) -> None:
        """When this returns, the last step's checkpoint is complete."""
        if self._driver is None:
            raise RuntimeError("Call initialize(input_fn, model_fn, params) before train().")
        self._driver.train(self._input_fn, steps=self.train_steps)

    def shutdown(self) -> None:
        driver, self._driver = self._driver, None
        if isinstance(driver, SessionLoop):
            driver.close()


def _every_step_counts(model_fn: ModelFn) -> ModelFn:
    """People time their input with a train_op that does nothing, so a step always takes a batch."""

    def counted(
        features: Nest, labels: Nest, mode: str, params: Params, config: RunConfig
    ) -> EstimatorSpec:
        batch = walk.elements([features, labels])
        spec = model_fn(features, labels, mode, params, config)
        return spec._replace(train_op=counting_steps([spec.train_op, *map(tf.identity, batch)]))

    return counted


def _remote_worker(master: str) -> Strategy:
    with scopes.eager():
        tf.config.experimental_connect_to_host(master.removeprefix("grpc://"), "worker")
        if any("/job:worker/" in core.name for core in tf.config.list_logical_devices("TPU")):
            return modern.tpu.connect(None, master)
        return tf.distribute.OneDeviceStrategy("/job:worker/replica:0/task:0/device:CPU:0")
