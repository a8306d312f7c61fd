"""The private parts of tf-keras at which its behaviour has left that of TF 1.15."""

from __future__ import annotations

from tpu_compat.types import KerasModel, Nest, Tensor

# tf-keras asks this public alias. TensorFlow itself asks the function behind it.
TF2_SWITCH = "tensorflow.compat.v2.__internal__.tf2.enabled"
# Those who ask it while a layer is made.
LAYER_MAKERS = {
    "tf_keras.src.engine.base_layer_utils",
    "tf_keras.src.initializers",
    "tf_keras.src.layers.serialization",
}
APPLY_VALID_MASK = "tf_keras.src.utils.losses_utils.apply_valid_mask"
GET_LOGITS = "tf_keras.src.backend._get_logits"
LOSS_CALL = "tf_keras.src.losses.LossFunctionWrapper.call"
LOSS_BY_NAME = "tf_keras.src.losses.deserialize"
METRIC_NAME = "tf_keras.src.engine.training_utils_v1.get_metric_name"
SNAKE_CASE = "tf_keras.src.utils.generic_utils.to_snake_case"
MAYBE_BUILD = "tf_keras.src.engine.base_layer_v1.Layer._maybe_build"
CONNECT_MODEL = "tf_keras.src.engine.functional.Functional._init_graph_network"
LAYER_STATE, LOCK = "tf_keras.src.engine.base_layer_v1.Layer.__getstate__", "_metrics_lock"
OPTIMIZER = "tf_keras.src.optimizers.legacy.optimizer_v2.OptimizerV2"
COMPUTE_GRADIENTS = f"{OPTIMIZER}._compute_gradients"
TRANSFORM_GRADIENTS = f"{OPTIMIZER}._transform_gradients"
CHECKPOINT_FILE = "tensorflow.python.training.checkpoint_utils._get_checkpoint_filename"
# In a TF1 graph, tf-keras puts these in place of its public classes.
IN_GRAPH_MODE = {
    "keras.Model": "tf_keras.src.engine.training_v1.Model",
    "keras.layers.Layer": "tf_keras.src.engine.base_layer_v1.Layer",
}


def mask_of(tensor: Tensor) -> Tensor | None:
    return getattr(tensor, "_keras_mask", None)


def always_reshapes(time_distributed: KerasModel) -> bool:
    return time_distributed._always_use_reshape


def loss_keywords(loss: KerasModel) -> dict[str, Nest]:
    return loss._fn_kwargs
