"""A TPUClusterResolver that, under --replicas, answers for any name without asking the network."""

from __future__ import annotations

import functools
import types
from typing import Any

import tensorflow as tf

from tpu_compat import patching
from tpu_compat.errors import NO_TPU_ADVICE, DeviceError
from tpu_compat.options import Options

_Resolver = tf.distribute.cluster_resolver.TPUClusterResolver


class OfflineResolver(_Resolver):  # type: ignore[valid-type, misc]
    """Its master is this process, which a Session opens under the empty name."""

    _tpu = "local"
    _cloud_tpu_client = types.SimpleNamespace(api_available=lambda: False)
    _environment = ""
    task_type, task_id = None, None

    def master(self, *args: Any, **kwargs: Any) -> str:
        return ""

    def get_job_name(self) -> None:
        return None

    def cluster_spec(self) -> tf.train.ClusterSpec:
        return tf.train.ClusterSpec({})

    def num_accelerators(self, *args: Any, **kwargs: Any) -> dict[str, int]:
        return {"TPU": self.cores}

    def get_tpu_system_metadata(self) -> tf.tpu.experimental.TPUSystemMetadata:
        return tf.tpu.experimental.TPUSystemMetadata(self.cores, 1, self.cores, None, [])


def attach() -> None:
    resolve = _Resolver.__init__

    @functools.wraps(resolve)
    def initialize(self: Any, *args: Any, **kwargs: Any) -> None:
        if cores := Options().resolved().replicas:
            self.__class__, self.cores = OfflineResolver, cores
            return
        try:
            resolve(self, *args, **kwargs)
        except (ImportError, OSError, RuntimeError, ValueError) as error:
            raise _NoTpu(f"The TPU cannot be found: {error} {NO_TPU_ADVICE}") from error

    patching.permanent(_Resolver, "__init__", initialize)


class _NoTpu(DeviceError, ValueError):
    """Scripts catch ValueError here, to fall back on the CPU."""
