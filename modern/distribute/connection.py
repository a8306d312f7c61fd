"""Notices that a remote worker or TPU has gone, and connects to it again."""

from __future__ import annotations

import os
import time

import tensorflow as tf

from tpu_compat import internals, log, scopes
from tpu_compat.errors import DeviceError, InterruptedRunError
from tpu_compat.modern.distribute import strategies, tpu
from tpu_compat.types import Strategy

WAIT_VARIABLE = "TPU_COMPAT_RECONNECT_SECONDS"
_DEFAULT_WAIT = 600


def remote_tasks(strategy: Strategy) -> list[tuple[str, int]]:
    """The job and index of each other process that holds some of its devices."""
    if strategies.is_multi_worker(strategy) or internals.context.get_server_def() is None:
        return []
    specs = map(tf.DeviceSpec.from_string, strategy.extended.worker_devices)
    server = internals.context.get_server_def()
    own = (server.job_name, server.task_index)
    return sorted({(s.job, s.task or 0) for s in specs if s.job not in (None, "localhost")} - {own})


def is_intact(strategy: Strategy) -> bool:
    """Whether every worker is still the same process. A new one has none of our variables."""
    for job, index in remote_tasks(strategy):
        task = f"/job:{job}/replica:0/task:{index}"
        try:
            internals.context.context().clear_executor_errors()
            if not internals.context.check_alive(task):
                return False
            with scopes.eager(), tf.device(f"{task}/device:CPU:0"):
                tf.raw_ops.Timestamp().numpy()
        except tf.errors.OpError:
            return False
    return True


def ensure(strategy: Strategy) -> Strategy:
    """For the start of a call: a worker may have gone since the last one."""
    if not is_intact(strategy):
        reconnect(strategy)
    return strategy


def reconnect(strategy: Strategy) -> None:
    if tasks := remote_tasks(strategy):
        server = internals.context.get_server_def()
        cluster, deadline = tf.train.ClusterSpec(server.cluster), time.monotonic() + _patience()
        for task in tasks:
            _wait_for(cluster.task_address(*task), deadline)
        with scopes.eager():
            internals.context.context().clear_executor_errors()
            internals.context.update_server_def(server)
    if strategies.is_tpu(strategy):
        with scopes.eager():
            tf.tpu.experimental.initialize_tpu_system(strategy.cluster_resolver)


def _patience() -> float:
    given = os.environ.get(WAIT_VARIABLE) or str(_DEFAULT_WAIT)
    if not given.isdecimal():
        raise DeviceError(f"{WAIT_VARIABLE} must be a whole number of seconds, got {given!r}.")
    return int(given)


def _wait_for(address: str, deadline: float) -> None:
    said = False
    while problem := tpu.silence(address):
        left = deadline - time.monotonic()
        if left <= 0:
            raise InterruptedRunError(
                f"The worker at {address} did not come back ({problem}). Start it and run again: "
                f"training resumes from the last checkpoint. {WAIT_VARIABLE} sets how long to wait."
            )
        if not said:
            said = True
            log.logger.warning(f"waiting up to {left:.0f} s for the worker at {address}.")
        time.sleep(min(0.5, left))
