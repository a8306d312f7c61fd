"""TensorFlow's functions that make, cut and join tensors, where keras.ops has none just so."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax.experimental import checkify
from keras import ops

from tpu_compat.porting.runtime.on_jax.scopes import arrays_of, like, on_jax
from tpu_compat.types import Tensor

# Among ids, it stands for no row. Shapes are fixed, so a list of the used rows is filled up with it.
NO_ROW = -(2**31) + 1


def sizes_of(shape: Any) -> tuple[int, ...]:
    return tuple(int(each) for each in np.ravel(shape))


def checked_ids(ids: Any, size: int, least: int = 0) -> Tensor:
    """JAX would pass over one that is out of range. The loop stops at it, as TF1 did on a CPU."""
    if not on_jax():
        return ops.where(ids < least, ops.full_like(ids, 2**31 - 1), ids)
    ids = jnp.asarray(arrays_of(ids))
    ids = jnp.where(ids == NO_ROW, 0, ids)
    is_wrong = (ids < least) | (ids >= size)
    if ids.size:
        message = f"the id {{}} is out of range, for a size of {size}"
        checkify.debug_check(~is_wrong.any(), message, ids.ravel()[is_wrong.argmax()])
    return jnp.where(is_wrong, 2**31 - 1, ids).astype("int32")


def checked_index(index: Any, x: Tensor, axis: int) -> Tensor:
    """For a subscript, which may count from the end."""
    return checked_ids(index, x.shape[axis], -x.shape[axis]) if on_jax() else index


def quotient(x: Any, y: Any) -> Any:
    """x / y. XLA would multiply by 1 / y, and 82 / 41 would then be less than 2."""
    return x / (jax.lax.optimization_barrier(y) if isinstance(x, jax.core.Tracer) else y)


class Embedding(keras.layers.Embedding):
    """Keras's, for ids that are checked."""

    def call(self, inputs: Tensor) -> Tensor:
        ids = inputs if "int" in ops.dtype(inputs) else ops.cast(inputs, "int32")
        return super().call(checked_ids(ids, self.input_dim))


@like("constant")
def constant(value: Any, dtype: str | None = None, shape: Any = None) -> Tensor:
    value = jnp.asarray(value, dtype or getattr(value, "dtype", None))
    return value if shape is None else jnp.broadcast_to(value, shape)


@like("shape")
def shape_of(input: Tensor, out_type: str = "int32") -> np.ndarray:
    return np.array(np.shape(input), out_type)


@like("size")
def size_of(input: Tensor, out_type: str = "int32") -> Any:
    return np.array(math.prod(np.shape(input)), out_type)[()]


@like("rank")
def rank_of(input: Tensor) -> int:
    return np.ndim(input)


@like("ensure_shape")
def ensure_shape(x: Tensor, shape: Any) -> Tensor:
    if any(size not in (None, own) for size, own in zip(shape, np.shape(x), strict=True)):
        raise ValueError(f"A tensor has the shape {np.shape(x)}, and not {shape}.")
    return x


@like("fill")
def fill(dims: Any, value: Any) -> Tensor:
    return jnp.full(sizes_of(dims), value)


@like("zeros")
def zeros(shape: Any, dtype: str = "float32") -> Tensor:
    return jnp.zeros(sizes_of(shape), dtype)


@like("ones")
def ones(shape: Any, dtype: str = "float32") -> Tensor:
    return jnp.ones(sizes_of(shape), dtype)


@like("eye")
def eye(
    num_rows: int, num_columns: Any = None, batch_shape: Any = (), dtype: str = "float32"
) -> Any:
    one = jnp.eye(num_rows, num_columns, dtype=dtype)
    return jnp.broadcast_to(one, sizes_of(batch_shape) + one.shape)


@like("range")
def arange(start: Any, limit: Any = None, delta: Any = 1, dtype: str | None = None) -> Tensor:
    given = [each for each in (start, limit, delta) if each is not None]
    own = next((each.dtype for each in given if hasattr(each, "dtype")), None)
    bounds = [np.asarray(each).item() for each in given]
    return jnp.asarray(np.arange(*[0] * (limit is None), *bounds), dtype or own)


@like("reshape")
def reshape(tensor: Tensor, shape: Any) -> Tensor:
    return jnp.reshape(jnp.asarray(tensor), sizes_of(shape))


@like("broadcast_to")
def broadcast_to(input: Tensor, shape: Any) -> Tensor:
    return jnp.broadcast_to(input, sizes_of(shape))


@like("transpose")
def transpose(a: Tensor, perm: Any = None) -> Tensor:
    return jnp.transpose(a, None if perm is None else sizes_of(perm))


@like("tile")
def tile(input: Tensor, multiples: Any) -> Tensor:
    return jnp.tile(input, sizes_of(multiples))


@like("pad")
def pad(tensor: Tensor, paddings: Any, mode: str = "CONSTANT", constant_values: Any = 0) -> Tensor:
    filling = {"constant_values": constant_values} if mode.upper() == "CONSTANT" else {}
    return jnp.pad(tensor, np.asarray(paddings), mode.lower(), **filling)


@like("concat")
def concat(values: Sequence[Any], axis: int) -> Tensor:
    return jnp.concatenate([jnp.asarray(each) for each in values], int(axis))


@like("stack")
def stack(values: Sequence[Any], axis: int = 0) -> Tensor:
    return jnp.stack([jnp.asarray(each) for each in values], axis)


@like("split")
def split(value: Tensor, num_or_size_splits: Any, axis: int = 0, num: Any = None) -> list[Tensor]:
    if not np.ndim(num_or_size_splits):
        return jnp.split(value, int(num_or_size_splits), axis)
    sizes = np.array(num_or_size_splits)
    sizes[sizes < 0] = value.shape[axis] - sizes[sizes >= 0].sum()
    return jnp.split(value, np.cumsum(sizes)[:-1], axis)


@like("slice")
def slice_of(input_: Tensor, begin: Any, size: Any) -> Tensor:
    whole = np.shape(input_)
    sizes = [n if n >= 0 else whole[at] - int(begin[at]) for at, n in enumerate(sizes_of(size))]
    starts = [checked_ids(at, n - own + 1) for at, n, own in zip(jnp.asarray(begin), whole, sizes)]
    return jax.lax.dynamic_slice(jnp.asarray(input_), starts, sizes)


@like("reverse")
def reverse(tensor: Tensor, axis: Any) -> Tensor:
    return jnp.flip(tensor, sizes_of(axis))


@like("reverse_sequence")
def reverse_sequence(input: Tensor, seq_lengths: Tensor, seq_axis: int, batch_axis: int = 0) -> Any:
    rows = jnp.moveaxis(input, (batch_axis, seq_axis), (0, 1))
    at, ends = jnp.arange(rows.shape[1]), jnp.asarray(seq_lengths, "int32")[:, None]
    rows = jax.vmap(lambda row, ids: row[ids])(rows, jnp.where(at < ends, ends - 1 - at, at))
    return jnp.moveaxis(rows, (0, 1), (batch_axis, seq_axis))


@like("gather")
def gather(params: Tensor, indices: Any, axis: Any = None, batch_dims: int = 0) -> Tensor:
    params = jnp.asarray(params)
    axis = (batch_dims if axis is None else int(axis)) % params.ndim - batch_dims

    def take(rows: Tensor, ids: Tensor) -> Tensor:
        return jnp.take(rows, ids, axis)

    for _ in range(batch_dims):
        take = jax.vmap(take)
    return take(params, checked_ids(indices, params.shape[axis + batch_dims]))


def places_of(indices: Any, shape: Any) -> tuple[Tensor, ...]:
    return tuple(map(checked_ids, jnp.moveaxis(jnp.asarray(indices), -1, 0), sizes_of(shape)))


@like("gather_nd")
def gather_nd(params: Tensor, indices: Any, batch_dims: int = 0) -> Tensor:
    if batch_dims:
        return jax.vmap(lambda x, ids: gather_nd(x, ids, batch_dims - 1))(params, indices)
    return jnp.asarray(params)[places_of(indices, np.shape(params))]


@like("scatter_nd")
def scatter_nd(indices: Any, updates: Tensor, shape: Any) -> Tensor:
    updates = jnp.asarray(updates)
    return jnp.zeros(sizes_of(shape), updates.dtype).at[places_of(indices, shape)].add(updates)


@like("tensor_scatter_nd_update")
def tensor_scatter_nd_update(tensor: Tensor, indices: Any, updates: Tensor) -> Tensor:
    return jnp.asarray(tensor).at[places_of(indices, np.shape(tensor))].set(updates)


@like("tensor_scatter_nd_add")
def tensor_scatter_nd_add(tensor: Tensor, indices: Any, updates: Tensor) -> Tensor:
    return jnp.asarray(tensor).at[places_of(indices, np.shape(tensor))].add(updates)


@like("math.unsorted_segment_sum")
def unsorted_segment_sum(data: Tensor, segment_ids: Tensor, num_segments: int) -> Tensor:
    """It drops the rows whose id is negative."""
    ids = jnp.asarray(segment_ids)
    kept = jnp.where((ids >= 0).reshape(ids.shape + (1,) * (data.ndim - ids.ndim)), data, 0)
    total = jnp.zeros((int(num_segments), *data.shape[ids.ndim :]), data.dtype)
    return total.at[checked_ids(jnp.maximum(ids, 0), len(total))].add(kept)


@like("one_hot")
def one_hot(
    indices: Tensor,
    depth: int,
    on_value: Any = None,
    off_value: Any = None,
    axis: int = -1,
    dtype: str | None = None,
) -> Tensor:
    marks = jax.nn.one_hot(indices, int(depth), dtype="bool", axis=axis)
    if on_value is None and off_value is None:
        return marks.astype(dtype or "float32")
    chosen = jnp.where(
        marks, 1 if on_value is None else on_value, 0 if off_value is None else off_value
    )
    return chosen.astype(dtype or chosen.dtype)


@like("sequence_mask")
def sequence_mask(lengths: Tensor, maxlen: int, dtype: str = "bool") -> Tensor:
    return (jnp.arange(int(maxlen)) < jnp.asarray(lengths)[..., None]).astype(dtype)


@like("linalg.tensor_diag_part")
def tensor_diag_part(input: Tensor) -> Tensor:
    shape = input.shape[: input.ndim // 2]
    return jnp.diagonal(input.reshape(math.prod(shape), -1)).reshape(shape)


@like("linalg.diag_part")
def diag_part(input: Tensor) -> Tensor:
    return jnp.diagonal(input, axis1=-2, axis2=-1)


@like("linalg.diag")
def diag(diagonal: Tensor) -> Tensor:
    return jnp.where(np.eye(diagonal.shape[-1], dtype=bool), diagonal[..., None], 0)


@like("linalg.band_part")
def band_part(input: Tensor, num_lower: Any, num_upper: Any) -> Tensor:
    below = jnp.arange(input.shape[-2])[:, None] - jnp.arange(input.shape[-1])
    inside = ((num_lower < 0) | (below <= num_lower)) & ((num_upper < 0) | (-below <= num_upper))
    return jnp.where(inside, input, jnp.zeros_like(input))
