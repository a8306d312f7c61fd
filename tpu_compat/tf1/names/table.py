"""Which lost TensorFlow names come back, from where, and what to say about the rest."""

from __future__ import annotations

_C = "tensorflow.contrib"
_V1 = "tensorflow.compat.v1"
_PY = "tensorflow.python"
_OURS = "tpu_compat.tf1.contrib"
_LOST = "tpu_compat.tf1.names.lost_functions"
_CELLS = "tf_keras.src.layers.rnn.legacy_cells"
_ESTIMATOR = "tensorflow_estimator.python.estimator"

# Modules that we put together. A member comes from the first source that has it.
NAMESPACES: dict[str, tuple[str, ...]] = {
    _C: (),
    f"{_C}.distribute": (
        "tpu_compat.legacy.stand_in.strategy",
        f"{_OURS}.distribute",
        f"{_V1}.distribute",
        f"{_PY}.distribute.cross_device_ops",
    ),
    f"{_C}.estimator": (f"{_OURS}.estimator", f"{_V1}.estimator.experimental"),
    f"{_C}.summary": (f"{_OURS}.summary",),
    f"{_C}.tpu": (f"{_V1}.tpu", f"{_V1}.estimator.tpu"),
    f"{_C}.tpu.python": (),
    f"{_C}.tpu.python.ops": (f"{_PY}.tpu.ops",),
    f"{_C}.tpu.python.tpu": (f"{_PY}.tpu",),
}

# One name for another. Whatever lies below a key follows it.
MOVED: dict[str, str] = {
    "tensorflow.estimator": f"{_ESTIMATOR}.api._v2.estimator",
    "tensorflow.compat.v2.estimator": f"{_ESTIMATOR}.api._v2.estimator",
    f"{_V1}.estimator": f"{_ESTIMATOR}.api._v1.estimator",
    f"{_PY}.estimator": _ESTIMATOR,
    f"{_PY}.training.checkpoint_management": f"{_PY}.checkpoint.checkpoint_management",
    f"{_PY}.training.training_ops": f"{_PY}.ops.gen_training_ops",
    f"{_C}.summary.create_summary_file_writer": f"{_PY}.ops.summary_ops_v2.create_file_writer",
    f"{_C}.keras": f"{_V1}.keras",
    f"{_C}.tpu.DeviceAssignment": f"{_V1}.tpu.experimental.DeviceAssignment",
    f"{_C}.tpu.Topology": f"{_V1}.tpu.experimental.Topology",
    f"{_C}.tpu.InfeedQueue": f"{_PY}.tpu.tpu_feed.InfeedQueue",
}


def _move(namespace: str, source: str, members: str) -> None:
    MOVED.update({f"{namespace}.{name}": f"{source}.{name}" for name in members.split()})


_move(f"{_PY}.tpu", f"{_ESTIMATOR}.tpu", "tpu_estimator tpu_config tpu_context error_handling")
_move(f"{_C}.summary", f"{_PY}.ops.summary_ops_v2", "SummaryWriter eval_dir graph import_event")
_move(f"{_C}.estimator", f"{_V1}.estimator", "BestExporter add_metrics")
_move(f"{_C}.estimator", f"{_ESTIMATOR}.early_stopping", "read_eval_metrics")
_move(f"{_C}.estimator", f"{_ESTIMATOR}.canned.saved_model_estimator", "SavedModelEstimator")
_move(
    f"{_C}.estimator",
    f"{_ESTIMATOR}.export.export",
    "build_supervised_input_receiver_fn_from_input_fn",
)
_move(f"{_C}.autograph", f"{_V1}.autograph", "to_code to_graph")
_move(f"{_C}.autograph", f"{_V1}.autograph.experimental", "Feature do_not_convert set_loop_options")
_move(f"{_C}.autograph", f"{_PY}.autograph.impl.api", "AutoGraphError convert")
_move(f"{_C}.autograph", f"{_PY}.autograph.lang.directives", "set_element_type")
_move(f"{_C}.autograph", f"{_PY}.autograph.lang.special_functions", "stack")
_move(f"{_C}.summary", f"{_PY}.ops.summary_ops_v2", "initialize summary_writer_initializer_op")
_move(f"{_C}.tpu", f"{_PY}.tpu.training_loop", "repeat while_loop")
_move(f"{_C}.tpu", f"{_PY}.tpu.ops.tpu_ops", "infeed_dequeue infeed_dequeue_tuple")
_move(f"{_C}.tpu", f"{_PY}.tpu.ops.tpu_ops", "infeed_enqueue infeed_enqueue_tuple")
_move(f"{_C}.tpu", f"{_PY}.tpu.ops.tpu_ops", "outfeed_dequeue outfeed_dequeue_tuple")
_move(f"{_C}.tpu", f"{_PY}.tpu.ops.tpu_ops", "outfeed_enqueue outfeed_enqueue_tuple")

# These can be imported, and their functions are refused with the module's ADVICE.
REFUSED_MODULES = {
    "tensorflow.tools.graph_transforms": "tpu_compat.tf1.names.graph_transforms",
    "keras.backend.tensorflow_backend": "tpu_compat.tf1.names.keras_sessions",
}
MOVED.update(REFUSED_MODULES)

# Members that private modules have lost, beyond those that private.py's listing traces.
RESTORED: dict[str, str] = {
    f"{_PY}.util.nest.is_sequence": f"{_V1}.nest.is_nested",
    f"{_PY}.data.ops.iterator_ops.IteratorV2": f"{_PY}.data.ops.iterator_ops.OwnedIterator",
    f"{_PY}.eager.context.list_devices": f"{_LOST}.list_devices",
    f"{_PY}.eager.function.defun": f"{_V1}.function",
    f"{_PY}.framework.common_shapes.call_cpp_shape_fn": f"{_PY}.framework.tensor_shape.unknown_shape",
    f"{_PY}.framework.op_def_registry.get_registered_ops": f"{_LOST}.get_registered_ops",
    f"{_PY}.framework.ops.RegisterShape": f"{_LOST}.register_shape",
    f"{_PY}.framework.tensor_shape.matrix": f"{_LOST}.matrix",
    f"{_PY}.framework.tensor_shape.scalar": f"{_LOST}.scalar",
    f"{_PY}.framework.tensor_shape.vector": f"{_LOST}.vector",
    f"{_PY}.ops.rnn_cell.LayerRNNCell": f"{_CELLS}.LayerRNNCell",
    f"{_PY}.ops.rnn_cell_impl.LayerRNNCell": f"{_CELLS}.LayerRNNCell",
    f"{_PY}.pywrap_tensorflow.DeleteProfiler": f"{_PY}.util._pywrap_tfprof.DeleteProfiler",
    # It writes the same checkpoints, and training waits for it.
    f"{_PY}.tpu.async_checkpoint.AsyncCheckpointSaverHook": f"{_V1}.train.CheckpointSaverHook",
    f"{_PY}.training.tracking.tracking.TrackableResource": f"{_PY}.trackable.resource.TrackableResource",
}

# What Google's wheel serves, once it is fetched: contrib, and modules that left no successor.
IN_WHEEL = (
    _C,
    "tensorflow.examples",
    f"{_PY}.ops.distributions.transformed_distribution",
    f"{_PY}.profiler.profile_context",
    f"{_PY}.training.tensorboard_logging",
)
CONTRIB_PACKAGES = frozenset(
    """all_reduce autograph batching bayesflow bigtable boosted_trees checkpoint cloud
    cluster_resolver cmake compiler constrained_optimization copy_graph crf cudnn_rnn data
    decision_trees deprecated distribute distributions eager estimator factorization feature_column
    ffmpeg framework fused_conv graph_editor grid_rnn hadoop hooks ignite image input_pipeline
    integrate kafka keras kernel_methods kinesis labeled_tensor layers learn legacy_seq2seq libsvm
    linear_optimizer lookup losses memory_stats meta_graph_transform metrics mixed_precision
    model_pruning nearest_neighbor nn opt optimizer_v2 periodic_resample predictor proto
    quantization quantize receptive_field recurrent reduce_slice_ops remote_fused_graph resampler
    rnn rpc saved_model seq2seq session_bundle signal slim solvers sparsemax specs staging
    stat_summarizer stateless summary tensor_forest tensorboard tensorrt testing text tfprof
    timeseries tpu training util""".split()
)
# What `from tensorflow.contrib import *` gives. Loading every package would define flags.
STARRED = """cluster_resolver data eager framework image layers lookup losses metrics nn opt predictor
    rnn signal slim stateless training util""".split()
# Google's files for these only point at parts of TensorFlow that have changed since. The wheel
# serves just what the tables above lack.
TABLE_FIRST = tuple(f"{_C}.{name}" for name in "distribute estimator keras summary tpu".split())
# Packages that `tf.contrib.NAME` showed through one of their modules.
FRONTS = {
    f"{_C}.{package}": f"{_C}.{package}.{module}"
    for package, module in dict(
        eager="python.tfe",
        optimizer_v2="optimizer_v2_symbols",
        receptive_field="receptive_field_api",
        recurrent="python.recurrent_api",
        remote_fused_graph="pylib",
        specs="python",
        summary="summary",
    ).items()
}
KERNEL_GONE = "It needs a compiled kernel of TF 1.15."
# Modules that are refused whole, since importing them would load a library of 1.15.
NEVER_LOADED = (f"{_C}.ignite.python.ops.igfs_ops", f"{_C}.tensorrt.python.trt_convert")
# All that these modules offer ends in such a kernel. `check` says so beforehand.
NO_KERNELS = tuple(
    f"{_C}.{name}"
    for name in """bigtable boosted_trees cloud factorization.python.ops.factorization_ops
    factorization.python.ops.wals ffmpeg fused_conv hadoop ignite
    image.python.ops.single_image_random_dot_stereograms input_pipeline kafka kinesis libsvm
    memory_stats nearest_neighbor periodic_resample reduce_slice_ops rpc tensor_forest text""".split()
)
NOT_LISTED = (f"{_PY}.estimator", f"{_PY}.keras")

_READ_FILES = "Export the data to TFRecord files, and read them with tf.data.TFRecordDataset."
# What to use in place of a name that cannot work. The longest matching key speaks.
ADVICE: dict[str, str] = {
    _C: "Run that part on a real TF 1.15, which `tpu-compat setup --tf1` makes.",
    f"{_C}.cloud": _READ_FILES,
    f"{_C}.bigtable": _READ_FILES,
    f"{_C}.ffmpeg": "Convert the audio to WAV beforehand, and read it with tf.audio.decode_wav.",
    f"{_C}.memory_stats": "On a GPU, call tf.compat.v2.config.experimental.get_memory_info.",
    f"{_C}.reduce_slice_ops": "Gather each slice's rows, and use tf.math.segment_sum or its kin.",
    f"{_C}.tpu.keras_to_tpu_model": "Build the Keras model under tf.distribute.TPUStrategy.",
}

NO_EMBEDDINGS = "TPU embeddings are not supported. Use tf.nn.embedding_lookup."
# Names and keywords that exist, and are refused when used: (severity for `check`, what to do).
_MODEL_PARALLEL = "Model parallelism is not supported. Use one core for each replica."
LIMITED: dict[str, tuple[str, str]] = {
    "EmbeddingConfigSpec": ("error", NO_EMBEDDINGS),
    "embedding_config_spec": ("error", NO_EMBEDDINGS),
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
