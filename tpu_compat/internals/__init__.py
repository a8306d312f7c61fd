"""All that we use of the private parts of TensorFlow and Keras, which move between releases.

`internals.ops` is a private module, imported on first use. `internals.graphs.is_stateful(op)` is an
accessor for a private attribute. The private names that old projects themselves import are in
tf1/names/table.py.
"""

from __future__ import annotations

import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tpu_compat.internals import columns as columns
    from tpu_compat.internals import datasets as datasets
    from tpu_compat.internals import eager as eager
    from tpu_compat.internals import exports as exports
    from tpu_compat.internals import graphs as graphs
    from tpu_compat.internals import keras as keras
    from tpu_compat.internals import old_keras as old_keras
    from tpu_compat.internals import optimizers as optimizers
    from tpu_compat.internals import sessions as sessions
    from tpu_compat.internals import strategies as strategies
    from tpu_compat.internals import variables as variables

_MODULES = {
    "all_util": "tensorflow.python.util.all_util",
    "atomic_function": "tensorflow.python.eager.polymorphic_function.atomic_function",
    "autograph": "tensorflow.python.autograph.impl.api",
    "autograph_context": "tensorflow.python.autograph.core.ag_ctx",
    "backprop_util": "tensorflow.python.eager.backprop_util",
    "batching": "tensorflow.python.data.experimental.ops.batching",
    "capture_container": "tensorflow.core.function.capture.capture_container",
    "checkpoint_management": "tensorflow.python.checkpoint.checkpoint_management",
    "checkpoint_state": "tensorflow.python.training.checkpoint_state_pb2",
    "collective_strategy": "tensorflow.python.distribute.collective_all_reduce_strategy",
    "c_api": "tensorflow.python.client.pywrap_tf_session",
    "c_api_util": "tensorflow.python.framework.c_api_util",
    "cond_v2": "tensorflow.python.ops.cond_v2",
    "context": "tensorflow.python.eager.context",
    "control_flow_util": "tensorflow.python.ops.control_flow_util",
    "custom_gradient": "tensorflow.python.ops.custom_gradient",
    "data_readers": "tensorflow.python.data.ops.readers",
    "data_seeds": "tensorflow.python.data.util.random_seed",
    "dataset_ops": "tensorflow.python.data.ops.dataset_ops",
    "deprecation": "tensorflow.python.util.deprecation",
    "evaluation": "tensorflow.python.training.evaluation",
    "execute": "tensorflow.python.eager.execute",
    "file_io": "tensorflow.python.lib.io.file_io",
    "func_graph": "tensorflow.python.framework.func_graph",
    "function_def_to_graph": "tensorflow.python.framework.function_def_to_graph",
    "function_pb2": "tensorflow.core.framework.function_pb2",
    "function_utils": "tensorflow.python.util.function_utils",
    "gen_array_ops": "tensorflow.python.ops.gen_array_ops",
    "gen_image_ops": "tensorflow.python.ops.gen_image_ops",
    "gen_resource_variable_ops": "tensorflow.python.ops.gen_resource_variable_ops",
    "gen_state_ops": "tensorflow.python.ops.gen_state_ops",
    "gen_tpu_ops": "tensorflow.python.ops.gen_tpu_ops",
    "gen_training_ops": "tensorflow.python.ops.gen_training_ops",
    "gradients_util": "tensorflow.python.ops.gradients_util",
    "graph_io": "tensorflow.python.framework.graph_io",
    "handle_data_util": "tensorflow.python.ops.handle_data_util",
    "importer": "tensorflow.python.framework.importer",
    "keras_3_state": "keras.src.backend.common.global_state",
    "keras_backend": "tf_keras.src.backend",
    "keras_loss_scaling": "tf_keras.src.mixed_precision.loss_scale_optimizer",
    "keras_versions": "tf_keras.src.utils.version_utils",
    "kernels": "tensorflow.python.framework.kernels",
    "lookup_ops": "tensorflow.python.ops.lookup_ops",
    "meta_graph": "tensorflow.python.framework.meta_graph",
    "moving_averages": "tensorflow.python.training.moving_averages",
    "multi_device_iterator": "tensorflow.python.data.ops.multi_device_iterator_ops",
    "saved_model_loader": "tensorflow.python.saved_model.loader_impl",
    "nest": "tensorflow.python.util.nest",
    "op_def_library": "tensorflow.python.framework.op_def_library",
    "op_def_registry": "tensorflow.python.framework.op_def_registry",
    "ops": "tensorflow.python.framework.ops",
    "optimizer": "tensorflow.python.training.optimizer",
    "pywrap_tfe": "tensorflow.python.pywrap_tfe",
    "queue_inputs": "tensorflow.python.training.input",
    "random_seed": "tensorflow.python.framework.random_seed",
    "record": "tensorflow.python.eager.record",
    "registry": "tensorflow.python.framework.registry",
    "resource_variable_ops": "tensorflow.python.ops.resource_variable_ops",
    "resource_variables_toggle": "tensorflow.python.ops.resource_variables_toggle",
    "save_context": "tensorflow.python.saved_model.save_context",
    "session": "tensorflow.python.client.session",
    "shuffle_ops": "tensorflow.python.data.experimental.ops.shuffle_ops",
    "structured_function": "tensorflow.python.data.ops.structured_function",
    "summary_ops_v2": "tensorflow.python.ops.summary_ops_v2",
    "summary_writer": "tensorflow.python.summary.writer.writer",
    "tensor_array_ops": "tensorflow.python.ops.tensor_array_ops",
    "tensor_shape": "tensorflow.python.framework.tensor_shape",
    "tensor_util": "tensorflow.python.framework.tensor_util",
    "tf2": "tensorflow.python.tf2",
    "tf_decorator": "tensorflow.python.util.tf_decorator",
    "tf_export": "tensorflow.python.util.tf_export",
    "tf_inspect": "tensorflow.python.util.tf_inspect",
    "tpu": "tensorflow.python.tpu.tpu",
    "tpu_function": "tensorflow.python.tpu.tpu_function",
    "tpu_ops": "tensorflow.python.tpu.ops.tpu_ops",
    "tpu_replication": "tensorflow.python.tpu.tpu_replication",
    "tpu_values": "tensorflow.python.distribute.tpu_values",
    "training_loop": "tensorflow.python.tpu.training_loop",
    "training_util": "tensorflow.python.training.training_util",
    "while_v2": "tensorflow.python.ops.while_v2",
    "xla_ops": "tensorflow.compiler.tf2xla.ops.gen_xla_ops",
}


def __getattr__(name: str) -> Any:
    path = _MODULES.get(name, f"{__name__}.{name}")
    if name not in _MODULES and not importlib.util.find_spec(path):
        raise AttributeError(name)
    module = globals()[name] = importlib.import_module(path)
    return module
