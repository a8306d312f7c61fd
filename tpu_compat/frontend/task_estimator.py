"""A Task as a TPUEstimator: how it reaches the legacy backend, and how TF1 parts reach modern."""

from __future__ import annotations

from typing import Any

from tpu_compat.errors import UnsupportedError
from tpu_compat.frontend.estimators import TPUEstimator
from tpu_compat.internals import estimator_lib
from tpu_compat.legacy.task_model_fn import model_fn_for
from tpu_compat.options import Options
from tpu_compat.task.definition import Task
from tpu_compat.task.model_fns import as_model_fn
from tpu_compat.task.splice import SplicedModelFn


def as_estimator(
    task: Task,
    options: Options,
    checkpoint: str | None = None,
    iterations_per_loop: int = 100,
    compared: bool = False,
    **config: Any,
) -> TPUEstimator:
    """`checkpoint` is the one that will be restored; a native model takes its names from it."""
    if task.loop:
        raise UnsupportedError("A Task with a loop of its own runs on the modern backend only.")
    if task.model_fn is None:
        model_fn = model_fn_for(task, checkpoint)
    elif all(map(task.keeps, ("model", "loss", "optimizer"))) and task.metrics is None:
        model_fn = as_model_fn(task.model_fn)
    else:
        model_fn = SplicedModelFn(task, compared).model_fn
    resolved = options.resolved()
    on_tpu = resolved.strategy is not None or (resolved.replicas or 1) > 1
    tpu_config = estimator_lib.tpu_config.TPUConfig(iterations_per_loop)
    return TPUEstimator(
        model_fn,
        config=estimator_lib.tpu_config.RunConfig(tpu_config, **config),
        params=task.user_params(),
        use_tpu=on_tpu,
        train_batch_size=task.batch_size,
        eval_batch_size=task.batch_size,
        predict_batch_size=task.batch_size,
        eval_on_tpu=on_tpu,
        backend=options.backend,
        replicas=options.replicas,
        strategy=options.strategy,
        jit=options.jit,
        reuse_model=options.reuse_model,
    )
