"""Which lost TensorFlow names come back, from where, and what to say about the rest."""

from __future__ import annotations

_C = "tensorflow.contrib"
_V1 = "tensorflow.compat.v1"
_PY = "tensorflow.python"
_OURS = "tpu_compat.tf1.contrib"
_ESTIMATOR = "tensorflow_estimator.python.estimator"

# Modules that we put together. A member comes from the first source that has it.
NAMESPACES: dict[str, tuple[str, ...]] = {
    _C: (),
    f"{_C}.cluster_resolver": (f"{_V1}.distribute.cluster_resolver",),
    f"{_C}.data": (f"{_OURS}.data", f"{_V1}.data.experimental"),
    f"{_C}.distribute": ("tpu_compat.legacy.stand_in.strategy",),
    f"{_C}.framework": ("tf_slim.ops.arg_scope", "tf_slim.ops.variables"),
    f"{_C}.framework.python": (),
    f"{_C}.framework.python.ops": ("tf_slim.ops.arg_scope", "tf_slim.ops.variables"),
    f"{_C}.eager": (),
    f"{_C}.eager.python": (),
    f"{_C}.eager.python.tfe": (),
    f"{_C}.estimator": (f"{_V1}.estimator.experimental",),
    f"{_C}.image": (f"{_OURS}.image",),
    f"{_C}.layers": ("tf_slim.layers", f"{_OURS}.layers"),
    f"{_C}.layers.python": (),
    f"{_C}.lookup": (f"{_OURS}.lookup", f"{_PY}.ops.lookup_ops"),
    f"{_C}.losses": ("tf_slim.losses",),
    f"{_C}.metrics": ("tf_slim.metrics",),
    f"{_C}.nn": (),
    f"{_C}.opt": (f"{_OURS}.opt",),
    f"{_C}.predictor": (f"{_OURS}.predictor",),
    f"{_C}.rnn": (f"{_OURS}.rnn", f"{_V1}.nn.rnn_cell"),
    f"{_C}.slim": ("tf_slim",),
    f"{_C}.slim.nets": ("tf_slim.nets",),
    f"{_C}.slim.python": (),
    f"{_C}.stateless": (),
    f"{_C}.summary": (f"{_OURS}.summary",),
    f"{_C}.tpu": (f"{_V1}.tpu", f"{_V1}.estimator.tpu"),
    f"{_C}.tpu.python": (),
    f"{_C}.tpu.python.ops": (f"{_PY}.tpu.ops",),
    f"{_C}.tpu.python.tpu": (f"{_PY}.tpu",),
    f"{_C}.training": (
        f"{_OURS}.hparams",
        "tf_slim.training.training",
        "tf_slim.training.evaluation",
    ),
    f"{_C}.training.python": (),
    f"{_C}.training.python.training": (),
    f"{_C}.util": (),
}

# One name for another. Whatever lies below a key follows it.
MOVED: dict[str, str] = {
    "tensorflow.estimator": f"{_ESTIMATOR}.api._v2.estimator",
    "tensorflow.compat.v2.estimator": f"{_ESTIMATOR}.api._v2.estimator",
    f"{_V1}.estimator": f"{_ESTIMATOR}.api._v1.estimator",
    f"{_PY}.estimator": _ESTIMATOR,
    f"{_PY}.training.training_ops": f"{_PY}.ops.gen_training_ops",
    f"{_C}.layers.python.layers": "tf_slim.layers",
    f"{_C}.slim.python.slim": "tf_slim",
    f"{_C}.training.python.training.evaluation": "tf_slim.training.evaluation",
    f"{_C}.training.python.training.training": "tf_slim.training.training",
    f"{_C}.framework.python.ops.variables": "tf_slim.ops.variables",
    f"{_C}.training.python.training.hparam": f"{_OURS}.hparams",
    f"{_C}.estimator.clip_gradients_by_norm": f"{_OURS}.opt.clip_gradients_by_norm",
    f"{_C}.eager.defun": f"{_V1}.function",
    f"{_C}.eager.python.tfe.defun": f"{_V1}.function",
    f"{_C}.keras": f"{_V1}.keras",
    f"{_C}.signal": f"{_V1}.signal",
    f"{_C}.nn.nth_element": f"{_PY}.ops.nn_ops.nth_element",
    f"{_C}.rnn.LayerRNNCell": "tf_keras.src.layers.rnn.legacy_cells.LayerRNNCell",
    f"{_C}.util.constant_value": f"{_V1}.get_static_value",
    f"{_C}.stateless.stateless_random_normal": f"{_V1}.random.stateless_normal",
    f"{_C}.stateless.stateless_random_uniform": f"{_V1}.random.stateless_uniform",
    f"{_C}.framework.nest": f"{_PY}.util.nest",
    f"{_C}.framework.get_name_scope": f"{_PY}.framework.ops.get_name_scope",
    f"{_C}.framework.smart_cond": f"{_PY}.framework.smart_cond.smart_cond",
    f"{_C}.framework.smart_constant_value": f"{_PY}.framework.smart_cond.smart_constant_value",
    f"{_C}.tpu.DeviceAssignment": f"{_V1}.tpu.experimental.DeviceAssignment",
    f"{_C}.tpu.Topology": f"{_V1}.tpu.experimental.Topology",
    f"{_C}.tpu.InfeedQueue": f"{_PY}.tpu.tpu_feed.InfeedQueue",
}


def _move(namespace: str, source: str, members: str) -> None:
    MOVED.update({f"{namespace}.{name}": f"{source}.{name}" for name in members.split()})


_move(f"{_PY}.tpu", f"{_ESTIMATOR}.tpu", "tpu_estimator tpu_config tpu_context error_handling")
_move(f"{_C}.distribute", f"{_V1}.distribute", "MirroredStrategy OneDeviceStrategy ReplicaContext")
_move(f"{_C}.distribute", f"{_V1}.distribute", "get_replica_context get_strategy has_strategy")
_move(f"{_C}.framework", _V1, "TensorSpec argsort assert_same_float_dtype assert_scalar")
_move(f"{_C}.framework", _V1, "convert_to_tensor_or_sparse_tensor is_tensor sort")
_move(f"{_C}.framework", f"{_V1}.train", "init_from_checkpoint list_variables")
_move(f"{_C}.framework", f"{_V1}.train", "load_checkpoint load_variable")
_move(f"{_C}.framework", f"{_PY}.util.deprecation", "deprecated deprecated_args")
_move(f"{_C}.estimator", f"{_V1}.estimator", "add_metrics")
_move(f"{_C}.rnn", f"{_V1}.nn", "static_bidirectional_rnn static_rnn static_state_saving_rnn")
_move(f"{_C}.summary", f"{_PY}.ops.summary_ops_v2", "initialize summary_writer_initializer_op")
_move(f"{_C}.util", _V1, "make_ndarray make_tensor_proto")
_move(f"{_C}.tpu", f"{_PY}.tpu.training_loop", "repeat while_loop")
_move(f"{_C}.tpu", f"{_PY}.tpu.ops.tpu_ops", "infeed_dequeue infeed_dequeue_tuple")
_move(f"{_C}.tpu", f"{_PY}.tpu.ops.tpu_ops", "infeed_enqueue infeed_enqueue_tuple")
_move(f"{_C}.tpu", f"{_PY}.tpu.ops.tpu_ops", "outfeed_dequeue outfeed_dequeue_tuple")
_move(f"{_C}.tpu", f"{_PY}.tpu.ops.tpu_ops", "outfeed_enqueue outfeed_enqueue_tuple")

# Members that private modules have lost, and that tf-slim and TF1 projects still import.
RESTORED: dict[str, str] = {
    f"{_PY}.feature_column.feature_column_lib.DenseFeatures": f"{_V1}.keras.layers.DenseFeatures",
    f"{_PY}.framework.ops.IndexedSlices": f"{_V1}.IndexedSlices",
    f"{_PY}.framework.ops.Tensor": f"{_V1}.Tensor",
    f"{_PY}.ops.control_flow_ops.cond": f"{_V1}.cond",
    f"{_PY}.ops.control_flow_ops.case": f"{_V1}.case",
    f"{_PY}.ops.control_flow_ops.while_loop": f"{_V1}.while_loop",
    f"{_PY}.ops.control_flow_ops.Assert": f"{_V1}.Assert",
    f"{_PY}.framework.ops.register_tensor_conversion_function": f"{_V1}.register_tensor_conversion_function",
    f"{_PY}.framework.ops.convert_to_tensor_or_indexed_slices": f"{_V1}.convert_to_tensor_or_indexed_slices",
    f"{_PY}.ops.variable_scope.variable": f"{_V1}.Variable",
    f"{_PY}.ops.variables.VariableV1": f"{_V1}.Variable",
    f"{_PY}.util.nest.is_sequence": f"{_V1}.nest.is_nested",
    f"{_PY}.ops.array_ops.stack": f"{_V1}.stack",
    f"{_PY}.ops.array_ops.unstack": f"{_V1}.unstack",
}

# What to use in place of a name that we lack. The longest matching key speaks.
ADVICE: dict[str, str] = {
    _C: "tf.contrib ended with TensorFlow 1.15: look for a successor in tf.compat.v1, tf_slim or "
    "tf.keras, or copy that function into your project. docs/support.md lists what is provided.",
    f"{_C}.rnn": "Use a cell of tf.compat.v1.nn.rnn_cell or tf.keras.layers, or copy this one.",
    f"{_C}.opt": "Use an optimizer of tf.compat.v1.train, or copy this one into your project.",
    f"{_C}.tpu.python.tpu.async_checkpoint": "Drop the hook: the RunConfig's cadence saves too.",
    f"{_C}.cloud": "Read the data with tf.data or the tensorflow-io package.",
    f"{_C}.crf": "Use the tfa.text.crf_* functions of tensorflow-addons, or copy them.",
    f"{_C}.cudnn_rnn": "Use tf.keras.layers.LSTM or GRU, which pick cuDNN by themselves.",
    f"{_C}.distributions": "Use tensorflow_probability.distributions.",
    f"{_C}.eager": "Eager execution is TensorFlow's default: use tf.GradientTape and tf.function.",
    f"{_C}.gan": "Use the tensorflow-gan package.",
    f"{_C}.learn": "Use tf.estimator.",
    f"{_C}.legacy_seq2seq": "Write the decoder loop with tf.while_loop over the cell.",
    f"{_C}.mixed_precision": "Use tf.compat.v1.mixed_precision.",
    f"{_C}.quantize": "Use the tensorflow-model-optimization package on a converted Keras model.",
    f"{_C}.seq2seq": "Use tfa.seq2seq of tensorflow-addons, or write the loop with tf.while_loop.",
    f"{_C}.tensorrt": "Export a SavedModel and convert it with TensorRT's own tools.",
    f"{_C}.tfprof": "Use tf.compat.v1.profiler.",
    f"{_C}.tpu.keras_to_tpu_model": "Build the Keras model under tf.distribute.TPUStrategy.",
}

# Names and keywords that exist, and are refused when used: (severity for `check`, what to do).
_MODEL_PARALLEL = "Model parallelism is not supported. Use one core for each replica."
LIMITED: dict[str, tuple[str, str]] = {
    "EmbeddingConfigSpec": (
        "error",
        "TPU embeddings are not supported. Use tf.nn.embedding_lookup.",
    ),
    "embedding_config_spec": (
        "error",
        "TPU embeddings are not supported. Use tf.nn.embedding_lookup.",
    ),
    "num_cores_per_replica": ("error", f"Only 1 will do. {_MODEL_PARALLEL}"),
    "input_partition_dims": ("error", _MODEL_PARALLEL),
    "experimental_distribute": (
        "error",
        "The coordinator is gone. Start one process for each task of TF_CONFIG.",
    ),
    "ParameterServerStrategy": ("error", "Use MirroredStrategy, or TF_CONFIG with workers."),
    "ProfilerHook": ("warning", "Legacy only. On modern, use tf.profiler.experimental."),
    "device_fn": ("warning", "Legacy only. On modern, the strategy places the ops."),
    "experimental_feed_hook": ("warning", "Legacy only: it needs a Session."),
}
