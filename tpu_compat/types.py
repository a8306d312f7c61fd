"""Names for the types of other libraries, so that a signature says what it takes.

An editor follows them. At run time they import nothing, since Estimator may not be importable yet.

This module also runs on Python 3.7 with TF 1.15, for the parity recorder.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import os
    from collections.abc import Callable, Mapping
    from typing import Literal, Protocol, TypeAlias

    import keras
    import tensorflow as tf
    import tf_keras
    from tensorflow.core.framework import function_pb2
    from tensorflow_estimator.python.estimator import estimator, model_fn, run_config
    from tensorflow_estimator.python.estimator.tpu import tpu_context, tpu_estimator

    Graph: TypeAlias = tf.Graph
    Op: TypeAlias = tf.Operation
    Tensor: TypeAlias = tf.Tensor
    Element: TypeAlias = tf.Tensor | tf.Operation  # what a Session can fetch
    Gradient: TypeAlias = tf.Tensor | tf.IndexedSlices
    Variable: TypeAlias = tf.Variable
    NodeDef: TypeAlias = tf.compat.v1.NodeDef
    FunctionDef: TypeAlias = function_pb2.FunctionDef
    ConcreteFunction: TypeAlias = tf.types.experimental.ConcreteFunction
    Dataset: TypeAlias = tf.data.Dataset
    Strategy: TypeAlias = tf.distribute.Strategy
    # A tensor, array or TensorSpec, or any dicts, tuples and lists of them: what tf.nest takes.
    Nest: TypeAlias = Any

    Session: TypeAlias = tf.compat.v1.Session
    Hook: TypeAlias = tf.compat.v1.train.SessionRunHook
    Listener: TypeAlias = tf.compat.v1.train.CheckpointSaverListener
    Scaffold: TypeAlias = tf.compat.v1.train.Scaffold
    Tf1Optimizer: TypeAlias = tf.compat.v1.train.Optimizer

    Estimator: TypeAlias = estimator.Estimator
    EstimatorSpec: TypeAlias = model_fn.EstimatorSpec | tpu_estimator.TPUEstimatorSpec
    RunConfig: TypeAlias = run_config.RunConfig
    TpuContext: TypeAlias = tpu_context._InternalTPUContext
    # Estimator passes each of these the arguments that it names.
    InputFn: TypeAlias = Callable[..., Dataset | Nest]
    ModelFn: TypeAlias = Callable[..., EstimatorSpec]
    Params: TypeAlias = Any  # a dict, or an object such as HParams

    KerasModel: TypeAlias = tf_keras.layers.Layer | keras.layers.Layer
    KerasOptimizer: TypeAlias = tf_keras.optimizers.Optimizer | keras.optimizers.Optimizer
    Weight: TypeAlias = tf.Variable | keras.Variable

    Jit: TypeAlias = bool | Literal["auto"]
    StrPath: TypeAlias = str | os.PathLike[str]

    class ReportsMapping(Protocol):
        """The `mapping` of load_tf1_weights's report."""

        def save(self, path: StrPath) -> None: ...

    NameMapping: TypeAlias = Mapping[str, Any] | ReportsMapping | StrPath  # the last: a JSON file
else:

    def __getattr__(name: str) -> object:
        if not name[0].isupper():
            raise AttributeError(name)
        return Any
