"""Runs a Bundle's slices on a Keras model's variables, differentiably."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tpu_compat import internals
from tpu_compat.adapter import serialization
from tpu_compat.adapter.bundle import Bundle, Slice
from tpu_compat.errors import ConversionError
from tpu_compat.graph import gradients, random_ops, walk
from tpu_compat.graph.lineage import named_leaves
from tpu_compat.graph.replay import Replay
from tpu_compat.internals.keras import tf_variable
from tpu_compat.types import Gradient, Nest, Op, Tensor, Variable, Weight


def build_tables(bundle: Bundle) -> dict[str, tf.lookup.StaticHashTable]:
    tables = {}
    for name, packed in bundle.tables.items():
        keys, values = map(serialization.unpack_tensor, packed)
        initializer = tf.lookup.KeyValueTensorInitializer(keys, values)
        tables[name] = tf.lookup.StaticHashTable(initializer, tf.zeros([], values.dtype))
    return tables


class SliceRunner:
    """Replays a slice forward, and its stored gradient graph backward."""

    def __init__(
        self,
        bundle: Bundle,
        weights: Mapping[str, Weight],
        tables: Mapping[str, tf.lookup.StaticHashTable],
    ) -> None:
        self.bundle = bundle
        self._weights = dict(weights)
        self._tables = dict(tables)
        self._graphs = bundle.loaded
        self._traced = {
            name: tf.function(
                functools.partial(self._run, each), autograph=False, reduce_retracing=True
            )
            for name, each in bundle.slices.items()
        }

    def predict(self, features: Nest, training: bool) -> Nest:
        given = named_leaves({"features": features})
        if not training:
            outputs = self("predict", given)
        elif "train" in self.bundle.slices:
            outputs = self("tail", given, self("train", given))
        else:
            raise ConversionError(
                f"This model is for inference only: {self.bundle.why_not_trainable}."
            )
        return next(iter(outputs.values())) if self.bundle.single_output else outputs

    def own_loss(self, features: Nest, labels: Nest, training: bool) -> Tensor:
        name = "train_loss" if training else "eval_loss"
        if name not in self.bundle.slices:
            why = self.bundle.why_not_trainable
            if not training:
                why = self.bundle.why_no_eval or why or "its EVAL mode failed when it was converted"
            raise ConversionError(
                f"The model_fn's own loss is not available ({why}). Compile with a loss."
            )
        return self(name, named_leaves({"features": features, "labels": labels}))["loss"]

    def penalties(self) -> list[Tensor]:
        return list(self("penalties", {}).values()) if "penalties" in self.bundle.slices else []

    def constrain(self, weight: str, value: Tensor) -> Tensor:
        return self(f"constraint/{weight}", {}, {"boundary/0": tf.convert_to_tensor(value)})[
            "value"
        ]

    def random_tensors(self) -> list[str]:
        """The random tensors that a prediction draws, outside its loops."""
        piece = self.bundle.slices["predict"]
        ends = map(self._graphs[piece.graph].get_tensor_by_name, piece.outputs.values())
        order = walk.ancestors(ends, [*piece.inputs.values()])
        return [op.outputs[0].name for op in order if random_ops.has_stream(op.node_def)]

    def predict_with(
        self, given: Mapping[str, Tensor], draws: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """With these values for its random tensors."""
        piece, specs = self.bundle.slices["predict"], self.input_specs()
        inputs = [*(_take(given, path, specs) for path in specs), *map(tf.constant, draws.values())]
        piece = dataclasses.replace(
            piece, inputs={**piece.inputs, **{n: n for n in draws}}, seeds={}
        )
        handles = [_handle(tf_variable(self._weights[weight])) for weight in piece.weights]
        run = tf.function(functools.partial(self._run, piece), autograph=False)
        return dict(zip(piece.outputs, run(inputs, handles)))

    def input_specs(self, name: str = "predict") -> dict[str, tf.TensorSpec]:
        """By the path of each input that a slice uses."""
        piece = self.bundle.slices[name]
        tensors = map(self._graphs[piece.graph].get_tensor_by_name, piece.inputs.values())
        return {path: tf.TensorSpec(t.shape, t.dtype) for path, t in zip(piece.inputs, tensors)}

    def __call__(
        self, name: str, given: Mapping[str, Tensor], boundary: Mapping[str, Tensor] | None = None
    ) -> dict[str, Tensor]:
        piece = self.bundle.slices[name]
        specs = self.input_specs(name)
        inputs = [
            (boundary or {})[path] if path.startswith("boundary/") else _take(given, path, specs)
            for path in specs
        ]
        handles = [_handle(tf_variable(self._weights[weight])) for weight in piece.weights]
        run = self._traced[name] if tf.executing_eagerly() else functools.partial(self._run, piece)
        return dict(zip(piece.outputs, run(inputs, handles)))

    def _run(
        self, piece: Slice, inputs: Sequence[Tensor], handles: Sequence[Tensor]
    ) -> list[Tensor]:
        graph = self._graphs[piece.graph]
        find = graph.as_graph_element
        keys = [*piece.inputs.values(), *(f"{name}:0" for name in piece.weights)]
        results: dict[str, Tensor] = {}

        def forward(*arguments: Tensor) -> tuple[list[Tensor], Callable[..., list[Gradient]]]:
            replay = Replay(dict(zip(keys, arguments)), functools.partial(self._rewrite, piece))
            values = replay(map(find, piece.outputs.values()))
            with tf.control_dependencies(replay.ops(map(find, piece.updates))):
                for (key, name), value in zip(piece.outputs.items(), values):
                    results[key] = tf.identity(value)
                    results[key].set_shape(find(name).shape)

            def backward(*upstream: Any) -> list[Gradient]:
                later = replay.fork()
                later.values.update(zip(piece.seeds.values(), map(tf.convert_to_tensor, upstream)))
                wanted = [
                    *map(piece.input_gradients.get, piece.inputs),
                    *map(piece.weight_gradients.get, piece.weights),
                ]
                return [names and gradients.from_parts(later(map(find, names))) for names in wanted]

            return [results[key] for key in piece.seeds], backward

        # A SavedModel cannot hold our backward function, and differentiates the plain ops itself.
        if piece.seeds and not internals.save_context.in_save_context():
            results.update(zip(piece.seeds, tf.custom_gradient(forward)(*inputs, *handles)))
        else:
            forward(*inputs, *handles)
        return [results[key] for key in piece.outputs]

    def _rewrite(self, piece: Slice, op: Op, inputs: list[Tensor]) -> Sequence[Tensor] | None:
        if op.type == "HashTableV2":
            return [self._tables[f"{piece.graph}/{op.name}"].resource_handle]
        if op.type == "CrossReplicaSum":
            return [tf.distribute.get_replica_context().all_reduce("SUM", inputs[0])]
        if random_ops.stateless_twin(op.type):
            # Through the public op, so that tf.random.set_seed and parity runs see the draw.
            seeds = [op.get_attr("seed"), op.get_attr("seed2")]
            seed, seed2 = seeds if any(seeds) else tf.compat.v1.random.get_seed(None)
            arguments = dict(zip((each.name for each in op.op_def.input_arg), inputs))
            if "dtype" in op.node_def.attr:
                arguments["dtype"] = op.outputs[0].dtype
            return [getattr(tf.raw_ops, op.type)(**arguments, seed=seed, seed2=seed2)]
        return None


def _take(given: Mapping[str, Tensor], path: str, specs: Mapping[str, tf.TensorSpec]) -> Tensor:
    """The value for one input. A lone tensor may stand for a lone feature."""
    group = path.partition("/")[0]
    offered, wanted = ([p for p in each if p.partition("/")[0] == group] for each in (given, specs))
    key = group if offered == [group] and len(wanted) == 1 else path
    if key not in given:
        raise ValueError(
            f"The model needs {', '.join(wanted)}, and was given {', '.join(offered) or 'none'}."
        )
    value, spec = given[key], specs[path]
    value = tf.convert_to_tensor(value, dtype_hint=spec.dtype)
    if not spec.shape.is_compatible_with(value.shape):
        raise ValueError(f"{path} must have shape {spec.shape}, and has {value.shape}.")
    return value if value.dtype == spec.dtype else tf.cast(value, spec.dtype)


def _handle(variable: Variable) -> Tensor:
    internals.resource_variable_ops.variable_accessed(variable)
    if (
        isinstance(variable, tf.distribute.DistributedValues)
        and tf.distribute.in_cross_replica_context()
    ):
        variable = variable.values[0]
    return variable.handle
