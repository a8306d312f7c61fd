"""Training on several machines, as TF_CONFIG describes them."""

from __future__ import annotations

import functools
import json
import os

import tensorflow as tf

from tpu_compat import internals, log, scopes
from tpu_compat.errors import DeviceError, UnsupportedError
from tpu_compat.options import Options
from tpu_compat.types import Strategy

_SERVED = {"chief", "master", "worker", "evaluator"}
_SECONDS_BETWEEN_HEALTH_CHECKS = 3


def from_environment(options: Options) -> Strategy | None:
    """A MultiWorkerMirroredStrategy, or None for a lone process or an evaluator."""
    try:
        config = json.loads(os.environ.get("TF_CONFIG") or "{}")
        jobs, task = dict(config.get("cluster", {})), config.get("task", {})
    except (ValueError, TypeError, AttributeError) as error:
        raise DeviceError(f"TF_CONFIG is not a valid JSON object: {error}") from None
    for role in {role for role, tasks in jobs.items() if tasks} - _SERVED:
        raise UnsupportedError(
            f"TF_CONFIG has {role!r} tasks, which the modern backend does not serve: workers hold "
            f"the variables themselves. Remove {role!r} from the cluster, or use the legacy backend."
        )
    trainers = {
        "chief" if k == "master" else k: v for k, v in jobs.items() if k != "evaluator" and v
    }
    if task.get("type") == "evaluator" or sum(map(len, trainers.values())) < 2:
        return None
    if (options.replicas or 1) > 1:
        raise UnsupportedError(
            "With TF_CONFIG, each task uses its GPUs or one CPU. Drop --replicas."
        )
    role = "chief" if task.get("type") == "master" else task.get("type")
    return _join(json.dumps(trainers), role, int(task.get("index", 0)))


@functools.cache
def _join(trainers: str, role: str, index: int) -> Strategy:
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec(json.loads(trainers)),
        task_type=role,
        task_id=index,
        num_accelerators={"GPU": len(tf.config.list_physical_devices("GPU"))},
    )
    log.logger.info(f"{role} {index} waits for the other tasks of TF_CONFIG")
    # Without health checks, a task whose peer has died would wait for it without end.
    internals.strategies.check_health_every(_SECONDS_BETWEEN_HEALTH_CHECKS)
    try:
        with scopes.eager():
            return tf.distribute.MultiWorkerMirroredStrategy(resolver)
    except RuntimeError as error:
        raise DeviceError(
            f"Cannot join the cluster: {error}. Start the script with `tpu-compat run`, which joins "
            "before any TensorFlow operation runs."
        ) from None
