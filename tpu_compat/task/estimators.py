"""A Task as a TPUEstimator: how it reaches the legacy backend, and how TF1 parts reach modern."""

from __future__ import annotations

import functools
from typing import Any

from tpu_compat import internals
from tpu_compat.estimator.front import TPUEstimator
from tpu_compat.options import Options
from tpu_compat.task import native
from tpu_compat.task.definition import Task


def as_estimator(
    task: Task,
    options: Options,
    checkpoint: str | None = None,
    iterations_per_loop: int = 100,
    **config: Any,
) -> Any:
    """`checkpoint` is the one that will be restored; a native model takes its names from it."""
    if task.model_fn is None:
        from tpu_compat.legacy.task_model_fn import model_fn_for

        model_fn = model_fn_for(task, checkpoint)
    elif all(map(task.keeps, ("model", "loss", "optimizer"))) and task.metrics is None:
        model_fn = as_model_fn(task.model_fn)
    else:
        from tpu_compat.task.splicing import SplicedModelFn

        model_fn = SplicedModelFn(task).model_fn
    resolved = options.resolved()
    on_tpu = resolved.strategy is not None or (resolved.replicas or 1) > 1
    tpu_config = internals.tpu_config.TPUConfig(iterations_per_loop)
    return TPUEstimator(
        model_fn,
        config=internals.tpu_config.RunConfig(tpu_config, **config),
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
    )


def as_model_fn(model_fn: Any) -> Any:
    """Any Estimator's model_fn, with the full signature that TPUEstimator insists on."""
    takes_params = "params" in internals.function_utils.fn_args(model_fn)
    internals.estimator_model_fn.verify_model_fn_args(model_fn, {} if takes_params else None)

    def full(features: Any, labels: Any, mode: str, params: Any, config: Any) -> Any:
        if labels is not None and "labels" not in internals.function_utils.fn_args(model_fn):
            raise ValueError("model_fn does not take labels, but input_fn returns labels.")
        given = dict(features=features, labels=labels, mode=mode, params=params, config=config)
        return native.call_with_named(model_fn, **given)

    return full


def as_input_fn(input_fn: Any) -> Any:
    call = functools.partial(native.call_with_named, input_fn)
    return lambda params, mode, config: call(params=params, mode=mode, config=config)
