"""What still differs from TF 1.15. `tpu-compat check` reports each row, and the docs list them."""

from __future__ import annotations

import fnmatch
import re
from typing import NamedTuple

from tpu_compat.tf1.names.table import NO_EMBEDDINGS


class Known(NamedTuple):
    """One difference."""

    names: str  # below `tf.`, with * for anything
    advice: str
    severity: str = "error"  # or "warning", or "note" for what few projects depend on

    def covers(self, name: str) -> bool:
        return any(fnmatch.fnmatchcase(name, pattern) for pattern in self.names.split())

    def covers_method(self, method: str) -> bool:
        return any(re.search(rf"[A-Z*]\w*\.{method}$", each) for each in self.names.split())


DIFFERENCES = [
    Known("config.experimental_list_devices", "Gone. Use tf.config.list_logical_devices."),
    Known(
        "data.experimental.CheckpointInputPipelineHook",
        "Gone. Save the iterator with tf.data.experimental.make_saveable_from_iterator.",
    ),
    Known(
        "data.experimental.MapVectorizationOptions data.experimental.Stats* data.experimental.*_stats",
        "Gone, and no element depended on it. Leave it out.",
    ),
    Known("data.experimental.Optional.none_from_structure", "Gone. Use Optional.empty."),
    Known(
        "distribute.*.reduce_implementation distribute.*.batch_reduce_implementation",
        "Takes a further argument, `options`.",
    ),
    Known("estimator.BoostedTrees*", "Gone. Use the TensorFlow Decision Forests package."),
    Known(
        "estimator.DNNLinearCombinedEstimator",
        "`batch_norm` now comes before `linear_sparse_combiner`. Pass that one by keyword.",
        "warning",
    ),
    Known(
        "keras.experimental.*LinearCosineDecay",
        "Gone. Use tf.train.linear_cosine_decay or noisy_linear_cosine_decay.",
    ),
    Known(
        "keras.experimental.PeepholeLSTMCell",
        "Gone. Use tf.nn.rnn_cell.LSTMCell(use_peepholes=True).",
    ),
    Known(
        "keras.experimental.export_saved_model keras.experimental.load_from_saved_model",
        "Gone. Use model.save and tf.keras.models.load_model.",
    ),
    Known(
        "keras.experimental.terminate_keras_multiprocessing_pools keras.utils.convert_all_kernels_in_model",
        "Gone, with no successor. Leave it out.",
    ),
    Known(
        "keras.layers.Layer.get_losses_for keras.layers.Layer.get_updates_for",
        "A Keras layer has this in graph mode only. Elsewhere, read `losses` or `updates`.",
        "note",
    ),
    Known(
        "keras.mixed_precision.experimental.*",
        "Gone. Use tf.compat.v2.keras.mixed_precision, or cast by hand.",
    ),
    Known(
        "keras.preprocessing.image.*Iterator.set_processing_attrs",
        "Takes a further argument, `keep_aspect_ratio`.",
    ),
    Known("keras.utils.HDF5Matrix", "Gone. Slice the h5py dataset itself."),
    Known("keras.utils.multi_gpu_model", "Gone. Build the model under a MirroredStrategy."),
    Known("keras.wrappers.scikit_learn.*", "Gone. Use the scikeras package."),
    Known(
        "lite.experimental.nn.* lite.experimental.get_potentially_supported_ops",
        "Gone. The converter takes Keras's recurrent layers.",
    ),
    Known("raw_ops.CompareAndBitpack", "Gone. Compare, and pack the bits with tf.bitwise."),
    Known("raw_ops.*GradAccumDebug tpu.experimental.*Parameters", NO_EMBEDDINGS),
    Known(
        "autograph.experimental.set_loop_options",
        "Has lost `back_prop`. Leave it out, and pass the others by keyword.",
        "warning",
    ),
    Known(
        "test.TestCase.assertProtoEqualsVersion",
        "Expects the installed release's graph version.",
        "warning",
    ),
    Known(
        "keras.experimental.LinearModel",
        "Its kernel is `linear_model/kernel`, and was `linear_model/dense/kernel`. Load a 1.15 "
        "checkpoint with an assignment map.",
        "warning",
    ),
    Known(
        "keras.constraints.RadialConstraint keras.constraints.radial_constraint",
        "Its helper variable has lost the scope `map/while/cond`. Leave it out when you load a 1.15 "
        "checkpoint.",
        "warning",
    ),
    Known(
        "maximum minimum sign reduce_max reduce_min math.maximum math.minimum math.sign "
        "math.reduce_max math.reduce_min",
        "Passes a NaN on, where 1.15's CPU kernel could drop it. Remove NaNs first, with tf.where "
        "and tf.is_nan.",
        "note",
    ),
    Known(
        "keras.layers.TimeDistributed",
        "1.15 built a custom layer twice if its `build` did not set `built`, and trained the second "
        "set of weights. Load those from a 1.15 checkpoint with an assignment map.",
        "note",
    ),
    Known("cumprod math.cumprod", "Its gradient at a zero is finite, and was NaN.", "note"),
    Known(
        "data.Dataset.shuffle",
        "A seed gives another order than on 1.15. To compare runs, leave the shuffle out.",
        "note",
    ),
    Known(
        "enable_control_flow_v2 enable_v2_behavior",
        "A TF1 module still gets 1.15's default Keras and tf.cond. Pass --api tf2 for today's.",
        "warning",
    ),
    Known(
        "enable_eager_execution",
        "In eager mode a Keras model is compiled, fitted and saved as in TF 2, so `acc` is "
        "`accuracy` in its logs.",
        "note",
    ),
]


def about(name: str) -> Known | None:
    return next((row for row in DIFFERENCES if row.covers(name)), None)


def about_method(method: str) -> Known | None:
    """For a call on an object whose class is not known."""
    return next((row for row in DIFFERENCES if row.covers_method(method)), None)
