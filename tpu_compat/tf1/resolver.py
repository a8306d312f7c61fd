"""TPUClusterResolver without the network: for any name under --replicas, and for the empty name."""

from __future__ import annotations

import functools
import os
import types
from typing import Any

import tensorflow as tf

from tpu_compat import patching
from tpu_compat.errors import NO_TPU_ADVICE, DeviceError
from tpu_compat.options import Options
from tpu_compat.tf1.dialect import callers

_Resolver = tf.distribute.cluster_resolver.TPUClusterResolver
_CLIENT_LIBRARY = "A named TPU needs `pip install google-api-python-client oauth2client`. "


class OfflineResolver(_Resolver):  # type: ignore[valid-type, misc]
    """A resolver whose master is this process, which a Session opens under the empty name."""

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
    def initialize(self: Any, tpu: object = None, *args: Any, **kwargs: Any) -> None:
        if cores := Options().resolved().replicas:
            self.__class__, self.cores = OfflineResolver, cores
            return
        # To TF2 code the empty name means "look for one", and it expects an error if there is none.
        if tpu in ("", [""]) and not _is_named_in_environment():
            if not tf.executing_eagerly() or callers.on_behalf_of_tf1():
                tpu = "local"
        try:
            resolve(self, tpu, *args, **kwargs)
        except (ImportError, OSError, RuntimeError, ValueError) as error:
            library = _CLIENT_LIBRARY if "googleapiclient" in str(error) else ""
            raise _NoTpu(f"The TPU cannot be found: {error} {library}{NO_TPU_ADVICE}") from error

    patching.permanent(_Resolver, "__init__", initialize)


def _is_named_in_environment() -> bool:
    return any(map(os.environ.get, ("TPU_NAME", "KUBE_GOOGLE_CLOUD_TPU_ENDPOINTS")))


class _NoTpu(DeviceError, ValueError):
    """Scripts catch ValueError here, to fall back on the CPU."""
