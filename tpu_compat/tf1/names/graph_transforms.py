"""In place of tensorflow.tools.graph_transforms, whose compiled tool has left TensorFlow."""

from tpu_compat.tf1.names.refused import refused

ADVICE = (
    "The graph transform tool has left TensorFlow. To prune a frozen graph, use "
    "tf.graph_util.extract_sub_graph, or tensorflow.python.tools.optimize_for_inference_lib."
)
TransformGraph = refused("TransformGraph", ADVICE)
