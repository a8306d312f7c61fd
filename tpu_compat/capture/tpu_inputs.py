"""TPUEstimator's ways of feeding cores, each turned into one batch after another for each core."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow.compat.v1 as tf
import tensorflow.compat.v2 as tf2

from tpu_compat import internals
from tpu_compat.capture.notes import EstimatorNotes
from tpu_compat.errors import UnsupportedError
from tpu_compat.graph import pipelines
from tpu_compat.graph.captured import Inputs
from tpu_compat.internals import estimator_lib
from tpu_compat.types import Dataset, Element, Estimator, InputFn, Nest, Tensor, TpuContext


def build_inputs(
    estimator: Estimator, input_fn: InputFn, context: TpuContext
) -> tuple[Inputs, Nest, Nest]:
    """Returns the inputs, and placeholders for one core's features and labels."""
    layout = _Layout(context, EstimatorNotes.of(estimator).batch_axis)
    call = estimator._call_input_fn(input_fn, context.mode)
    estimator._is_input_fn_invoked = None
    results = []
    for index in range(layout.calls):
        host = index // layout.local if layout.per_core else index
        device = context.tpu_host_placement_function(host_id=host)
        results.append(
            call(estimator_lib.tpu_context.TPUContext(context, device, index, host_id=host))
        )
    inputs = Inputs([])
    if isinstance(results[0], tf2.data.Dataset):
        if layout.per_core:
            raise TypeError(
                "`input_fn` returning `Dataset` is not yet supported in per-Core input pipeline "
                "deployment. With PER_SHARD_V1, return tensors."
            )
        structure = layout.unpack(results[0].element_spec)
        datasets = [layout.for_cores(dataset, structure) for dataset in results]
        inputs.datasets = [internals.datasets.variant_of(pipelines.untuned(d)) for d in datasets]
        specs = datasets[0].element_spec
    else:
        if layout.consecutive or layout.padded:
            raise TypeError(
                "For mode PREDICT, `input_fn` must return `Dataset`."
                if layout.padded
                else "`input_fn` must return a `Dataset` for the PER_HOST_V2 input pipeline."
            )
        structure = layout.unpack(results[0])
        for result in results:
            inputs.pulled += layout.shards(
                tf.nest.flatten(_present(layout.unpack(result))), structure
            )
        specs = inputs.pulled[0]
    for spec in specs:
        if not spec.shape.is_fully_defined():
            raise (TypeError if layout.consecutive else ValueError)(
                "On a TPU, the features and labels returned by input_fn must have static shape, and "
                f"one has {spec.shape}. Batch with drop_remainder=True, and pad sequences to a fixed length."
            )
    inputs.tensors = [tf.placeholder(spec.dtype, spec.shape, "infeed") for spec in specs]
    leaves = list(inputs.tensors)
    if layout.padded:
        inputs.real_rows = leaves.pop()
    packed = tf.nest.pack_sequence_as(_present(structure), leaves)
    return inputs, packed[0], packed[1] if len(packed) > 1 else None


class _Layout:
    """How one InputPipelineConfig calls input_fn, and deals its batches out to the cores."""

    def __init__(self, context: TpuContext, batch_axis: Nest) -> None:
        self.per_core = context.is_input_sharded_per_core()
        shared = context.is_input_broadcast_with_iterators()
        self.consecutive = context.is_input_per_host_with_iterators() and not shared
        self.local = context.num_of_replicas_per_host
        self.calls = context.num_replicas if self.per_core else context.num_hosts
        self.padded = context.mode == "infer"
        self._repeated = shared and not context.is_input_slice_broadcast_to_all_cores()
        self._size = context.batch_size_for_input_fn
        self._axes = batch_axis
        if shared and context.num_hosts > 1:
            raise UnsupportedError(
                "BROADCAST and SLICED input are served on one host only. Use PER_HOST_V2."
            )

    def unpack(self, element: Element) -> tuple[Nest, Nest]:
        features, labels = estimator_lib.util.parse_iterator_result(element)
        for leaf in tf.nest.flatten(_present((features, labels))):
            if not isinstance(leaf, tf.Tensor | tf.TensorSpec):
                raise TypeError(f"A TPU takes dense tensors only, and input_fn gives {leaf!r}.")
        return features, None if self.padded else labels

    def shards(self, tensors: Sequence[Tensor], structure: Nest) -> list[list[Tensor]]:
        """One input_fn batch, as the batches of the cores that it feeds."""
        if self.per_core or self.consecutive:
            return [list(tensors)]
        if self._repeated:
            return [list(tensors)] * self.local
        axes = [0] * len(tensors) if self._axes is None else self._flat_axes(structure)
        pieces = [tf.split(tensor, self.local, axis) for tensor, axis in zip(tensors, axes)]
        return [list(shard) for shard in zip(*pieces)]

    def for_cores(self, dataset: Dataset, structure: Nest) -> Dataset:
        def cut(*element: Any) -> tuple[Tensor, ...]:
            tensors = tf.nest.flatten(
                _present(self.unpack(element if len(element) > 1 else element[0]))
            )
            if not self.padded:
                return tuple(map(tf.stack, zip(*self.shards(tensors, structure))))
            rows = tf.shape(tensors[0])[0]
            shards = self.shards([_pad(tensor, self._size) for tensor in tensors], structure)
            first_tensor, *_ = shards[0]
            size = tf.shape(first_tensor)[0]
            starts = [0 if self._repeated else index * size for index in range(len(shards))]
            real = [tf.clip_by_value(rows - start, 0, size) for start in starts]
            return (*map(tf.stack, zip(*shards)), tf.stack(real))

        batches = tf2.data.Dataset.map(dataset, cut).unbatch()
        if not (self.padded and self.consecutive):
            return batches
        # Empty batches fill up the last round of cores.
        empty = tuple(tf.zeros(spec.shape, spec.dtype) for spec in batches.element_spec)
        return batches.concatenate(tf2.data.Dataset.from_tensors(empty).repeat(self.local - 1))

    def _flat_axes(self, structure: Nest) -> list[int]:
        """batch_axis has one entry for the features and one for the labels, or one for each leaf."""
        axes: list[int] = []
        for axis, part in zip(self._axes, _present(structure)):
            nested = tf.nest.is_nested(axis)
            axes += tf.nest.flatten(axis) if nested else [axis] * len(tf.nest.flatten(part))
        return axes


def _present(structure: tuple[Nest, Nest]) -> tuple[Nest, ...]:
    return structure[:1] if structure[1] is None else structure


def _pad(tensor: Tensor, size: int) -> Tensor:
    missing = [[0, size - tf.shape(tensor)[0]]] + [[0, 0]] * (tensor.shape.rank - 1)
    padded = tf.pad(tensor, missing, constant_values=tf.zeros([], tensor.dtype))
    return tf.ensure_shape(padded, [size, *tensor.shape.as_list()[1:]])
