"""tf.contrib.distribute.TPUStrategy for programs that run their own Session, on the stand-in."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import tensorflow.compat.v1 as tf

from tpu_compat.errors import UnsupportedError
from tpu_compat.legacy.stand_in.cores import require_cores
from tpu_compat.optimizers.tf1_optimizers import summing_gradients
from tpu_compat.types import Dataset, Element, InputFn, Nest, Op, Tensor

__all__ = ["TPUStrategy", "initialize_tpu_system"]


def initialize_tpu_system(cluster_resolver: object = None) -> None:
    """The stand-in needs no start-up. This only checks that it is switched on."""
    require_cores()


@dataclasses.dataclass(frozen=True)
class PerReplica:
    """One value for each replica."""

    values: tuple[Element, ...]

    @property
    def primary(self) -> Tensor:
        return self.values[0]


class _Iterator:
    """Gives a PerReplica batch at each get_next()."""

    def __init__(
        self, dataset: Dataset, share: Callable[[tf.data.Iterator], Sequence[Nest]]
    ) -> None:
        self._iterator = tf.data.make_initializable_iterator(dataset)
        self._share = share
        self.initializer = [self._iterator.initializer]

    def initialize(self) -> list[Op]:
        return self.initializer

    def get_next(self) -> Nest:
        return _regroup(self._share(self._iterator))


class TPUStrategy:
    """contrib's TPUStrategy. As in TF 1.15, a TF1 optimizer in a step sums over the replicas."""

    def __init__(
        self,
        tpu_cluster_resolver: object = None,
        steps_per_run: int | None = None,
        device_assignment: object = None,
    ) -> None:
        if steps_per_run not in (None, 1) or device_assignment is not None:
            raise UnsupportedError(
                "The stand-in's TPUStrategy has no steps_per_run or device_assignment. Drop them."
            )
        self.num_replicas_in_sync = require_cores()

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"The stand-in's TPUStrategy has no {name}. Port the step with Task.from_computation."
        )

    def scope(self) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        stack.enter_context(
            tf.variable_scope(
                tf.get_variable_scope(), use_resource=True, auxiliary_name_scope=False
            )
        )
        return stack

    def make_input_fn_iterator(self, input_fn: InputFn) -> _Iterator:
        """Consecutive batches go to consecutive replicas."""

        def share(iterator: tf.data.Iterator) -> list[Nest]:
            batches: list[Nest] = []
            for _ in range(self.num_replicas_in_sync):
                with tf.control_dependencies(tf.nest.flatten(batches[-1:])):
                    batches.append(iterator.get_next())
            return batches

        return _Iterator(
            input_fn(tf.distribute.InputContext(1, 0, self.num_replicas_in_sync)), share
        )

    def make_dataset_iterator(self, dataset: Dataset) -> _Iterator:
        """Each batch is cut into one slice for each replica."""

        def share(iterator: tf.data.Iterator) -> list[Nest]:
            batch = iterator.get_next()
            pieces = [
                tf.split(tensor, self.num_replicas_in_sync) for tensor in tf.nest.flatten(batch)
            ]
            return [tf.nest.pack_sequence_as(batch, shard) for shard in zip(*pieces)]

        return _Iterator(dataset, share)

    def experimental_run(
        self, fn: Callable[..., Nest], input_iterator: _Iterator | None = None
    ) -> Nest:
        return self.run(fn, () if input_iterator is None else (input_iterator.get_next(),))

    def run(
        self,
        fn: Callable[..., Nest],
        args: Sequence[Nest] = (),
        kwargs: Mapping[str, Nest] | None = None,
    ) -> Nest:
        given = (list(args), kwargs or {})
        flat = tf.nest.flatten(given)
        shared = [leaf for leaf in flat if isinstance(leaf, PerReplica)]
        returned = []

        def step(*tensors: Any) -> list[Element]:
            own = iter(tensors)
            args, kwargs = tf.nest.pack_sequence_as(
                given, [next(own) if isinstance(x, PerReplica) else x for x in flat]
            )
            with summing_gradients():
                returned.append(fn(*args, **kwargs))
            leaves = [leaf for leaf in tf.nest.flatten(returned[0]) if leaf is not None]
            ops = [leaf for leaf in leaves if isinstance(leaf, tf.Operation)]
            return [
                *(leaf for leaf in leaves if not isinstance(leaf, tf.Operation)),
                tf.constant(0),
                *ops,
            ]

        inputs = [
            [leaf.values[index] for leaf in shared] for index in range(self.num_replicas_in_sync)
        ]
        replicas = [
            _in_place_of(returned[0], outputs) for outputs in tf.tpu.replicate(step, inputs)
        ]
        return None if returned[0] is None else _regroup(replicas)

    experimental_run_v2 = run

    def experimental_local_results(self, value: PerReplica | Tensor) -> tuple[Tensor, ...]:
        return value.values if isinstance(value, PerReplica) else (value,)

    unwrap = experimental_local_results

    def reduce(
        self,
        reduce_op: tf.distribute.ReduceOp | str,
        value: PerReplica | Tensor,
        axis: int | None = None,
    ) -> Tensor:
        reduce = (
            tf.reduce_mean
            if str(getattr(reduce_op, "name", reduce_op)).upper() == "MEAN"
            else tf.reduce_sum
        )
        values = self.experimental_local_results(value)
        return (
            reduce(tf.stack(values), 0) if axis is None else reduce(tf.concat(values, axis), axis)
        )


def _in_place_of(structure: Nest, outputs: list[Tensor]) -> Nest:
    tensors = iter(outputs)
    return tf.nest.map_structure(
        lambda leaf: (
            outputs[-1].op if leaf is None or isinstance(leaf, tf.Operation) else next(tensors)
        ),
        structure,
    )


def _regroup(replicas: Sequence[Nest]) -> Nest:
    return tf.nest.map_structure(lambda *values: PerReplica(values), *replicas)
