"""Tells a TPUEstimator what its TPU looks like, so that it never asks the network."""

from __future__ import annotations

import logging

import numpy as np
import tensorflow as tf

from tpu_compat import log
from tpu_compat.errors import NO_EMBEDDINGS, UnsupportedError
from tpu_compat.options import Options
from tpu_compat.types import Estimator


def describe(estimator: Estimator, replicas: int, hosts: int = 1) -> None:
    context, config = estimator._ctx, estimator._config
    tpu_config = config.tpu_config
    if context._embedding_config_spec:
        raise UnsupportedError(NO_EMBEDDINGS)
    if (tpu_config.num_cores_per_replica or 1) > 1 or tpu_config.input_partition_dims:
        raise UnsupportedError(
            "Model parallelism (num_cores_per_replica above 1, input_partition_dims) is not "
            "supported. Drop those options, and use one core for each replica."
        )
    if tpu_config.num_shards not in (None, replicas):
        raise ValueError(
            f"TPUConfig.num_shards is not set correctly: it is {tpu_config.num_shards}, and there "
            f"are {replicas} replicas. "
            f"Use --replicas {tpu_config.num_shards}, or change num_shards (in BERT, --num_tpu_cores)."
        )
    topology = cores_in_a_row(replicas, hosts).serialized()
    metadata = tf.tpu.experimental.TPUSystemMetadata(
        replicas, hosts, replicas // hosts, topology, []
    )
    for master in (config.master, config.evaluation_master):
        context._lazy_tpu_system_metadata_dict[master] = metadata
    context._lazy_validation_dict.clear()
    context._lazy_device_assignment_dict.clear()


def cores_in_a_row(cores: int, hosts: int = 1) -> tf.tpu.experimental.Topology:
    """From it, a device assignment gives replica i the core i."""
    places = np.zeros([cores, 4], np.int32)
    places[:, 0] = range(cores)
    return tf.tpu.experimental.Topology(
        mesh_shape=[cores, 1, 1, 1], device_coordinates=places.reshape([hosts, -1, 4])
    )


def warn_if_replicas_unused(options: Options) -> None:
    if (options.replicas or 1) > 1:
        log.once(
            f"replicas={options.replicas} stands in for TPU cores, and this estimator does not have "
            "use_tpu=True, so it runs on one device.",
            logging.WARNING,
        )
