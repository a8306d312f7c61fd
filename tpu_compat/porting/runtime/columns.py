"""Feature columns. A column says how a feature is read, and the layer that takes it has the weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tpu_compat.types import Tensor


def feature_rows(feature: Any) -> Any:
    """With a row for each example, even where that is a single value."""
    if feature.shape.rank != 1:
        return feature
    if isinstance(feature, tf.SparseTensor):
        return tf.sparse.expand_dims(feature, -1)
    return feature[:, None]


def given_values(feature: Any, missing: object = None) -> tf.SparseTensor:
    """As a sparse tensor, without the `missing` ones. By default those are "" and -1."""
    feature = feature_rows(feature)
    if isinstance(feature, tf.SparseTensor):
        return feature
    if missing is None:
        missing = "" if feature.dtype == tf.string else -1
    places = tf.where(feature != tf.cast(missing, feature.dtype))
    return tf.SparseTensor(places, tf.gather_nd(feature, places), tf.shape(feature, tf.int64))


class Column(tf.Module):
    """`dense(features)` gives `size` numbers for each example, and `ids(features)` ids below `size`."""

    def __init__(self, key: str, size: int) -> None:
        super().__init__()
        self.key, self.size = key, size

    def id_weights(self, features: Any) -> tf.SparseTensor | None:
        return None


class NumericColumn(Column):
    """A feature's own numbers."""

    def __init__(self, key: str, size: int = 1) -> None:
        super().__init__(key, size)

    def dense(self, features: Any) -> Tensor:
        return tf.reshape(tf.cast(features[self.key], tf.float32), [-1, self.size])


class BucketizedColumn(Column):
    """Which range each number lies in. A boundary belongs to the range above it."""

    def __init__(self, source: NumericColumn, boundaries: Sequence[float]) -> None:
        super().__init__(f"{source.key}_bucketized", source.size * (len(boundaries) + 1))
        self.source, self.boundaries = source, tuple(boundaries)

    def buckets(self, features: Any) -> Tensor:
        numbers = self.source.dense(features)
        limits = tf.constant(self.boundaries, tf.float32)
        found = tf.searchsorted(limits, tf.reshape(numbers, [-1]), "right")
        return tf.reshape(found, [-1, self.source.size])

    def dense(self, features: Any) -> Tensor:
        marks = tf.one_hot(self.buckets(features), len(self.boundaries) + 1)
        return tf.reshape(marks, [-1, self.size])

    def ids(self, features: Any) -> tf.SparseTensor:
        firsts = tf.range(0, self.size, len(self.boundaries) + 1)
        return given_values(tf.cast(self.buckets(features) + firsts, tf.int64))


class IdentityColumn(Column):
    """A feature that holds the ids themselves. `default` stands for one that is out of range."""

    def __init__(self, key: str, size: int, default: int | None = None) -> None:
        super().__init__(key, size)
        self.default = default

    def ids(self, features: Any) -> tf.SparseTensor:
        given = given_values(features[self.key])
        ids = tf.cast(given.values, tf.int64)
        fits = (ids >= 0) & (ids < self.size)
        if self.default is not None:
            return given.with_values(tf.where(fits, ids, self.default))
        with tf.control_dependencies(
            [tf.Assert(tf.reduce_all(fits), [self.key, "is out of range"])]
        ):
            return given.with_values(tf.identity(ids))


class HashedColumn(Column):
    """Each value's hash."""

    def ids(self, features: Any) -> tf.SparseTensor:
        given = given_values(features[self.key])
        words = given.values if given.dtype == tf.string else tf.as_string(given.values)
        return given.with_values(tf.strings.to_hash_bucket_fast(words, self.size))


class VocabularyColumn(Column):
    """Each value's place in a list or a file. Others get the `default`, or one of `oov_buckets`."""

    def __init__(self, key: str, words: Any, default: int = -1, oov_buckets: int = 0) -> None:
        if not isinstance(words, tf.lookup.TextFileInitializer):
            keys = tf.constant(words, tf.int64 if isinstance(words[0], int) else tf.string)
            source = tf.lookup.KeyValueTensorInitializer(keys, tf.range(len(words), dtype=tf.int64))
        else:
            source = words
        self.table = tf.lookup.StaticHashTable(source, default)
        self.oov_buckets = oov_buckets
        with tf.init_scope():
            super().__init__(key, int(self.table.size()) + oov_buckets)

    def ids(self, features: Any) -> tf.SparseTensor:
        given = given_values(features[self.key])
        values = tf.cast(given.values, self.table.key_dtype)
        ids = self.table.lookup(values)
        if self.oov_buckets:
            words = values if values.dtype == tf.string else tf.as_string(values)
            buckets = tf.strings.to_hash_bucket_fast(words, self.oov_buckets)
            ids = tf.where(ids == -1, self.size - self.oov_buckets + buckets, ids)
        return given.with_values(ids)


class CrossedColumn(Column):
    """A hash of each combination of some columns' ids, or of features' values, given by their keys."""

    def __init__(self, parts: Sequence[Any], size: int, hash_key: int | None = None) -> None:
        super().__init__("_X_".join(sorted(getattr(each, "key", each) for each in parts)), size)
        self.parts, self.hash_key = list(parts), hash_key

    def ids(self, features: Any) -> tf.SparseTensor:
        values = [
            feature_rows(features[each]) if isinstance(each, str) else each.ids(features)
            for each in self.parts
        ]
        return tf.sparse.cross_hashed(values, self.size, self.hash_key)


class WeightedColumn(Column):
    """Another column's ids, each with a weight from the feature `weight_key`."""

    def __init__(self, source: Any, weight_key: str) -> None:
        super().__init__(f"{source.key}_weighted_by_{weight_key}", source.size)
        self.source, self.weight_key = source, weight_key

    def ids(self, features: Any) -> tf.SparseTensor:
        return self.source.ids(features)

    def id_weights(self, features: Any) -> tf.SparseTensor:
        return tf.cast(given_values(features[self.weight_key], 0), tf.float32)


class IndicatorColumn(Column):
    """How often an example has each id."""

    def __init__(self, source: Any) -> None:
        super().__init__(f"{source.key}_indicator", source.size)
        self.source = source

    def dense(self, features: Any) -> Tensor:
        ids = tf.sparse.to_dense(self.source.ids(features), -1)
        return tf.reduce_sum(tf.one_hot(ids, self.size), -2)


class EmbeddingColumn(Column):
    """The mean, "sum" or "sqrtn" of the rows for an example's ids. Columns of one `key` share them."""

    def __init__(
        self,
        source: Any,
        size: int,
        combiner: str = "mean",
        max_norm: float | None = None,
        initializer: Any = None,
        key: str | None = None,
    ) -> None:
        super().__init__(key or f"{source.key}_embedding", size)
        self.source, self.combiner, self.max_norm = source, combiner, max_norm
        self.initializer = initializer or keras.initializers.TruncatedNormal(stddev=size**-0.5)

    def dense(self, features: Any, table: keras.Variable) -> Tensor:
        return combined_rows(table, self.source, features, self.combiner, self.max_norm)


def combined_rows(
    table: keras.Variable, column: Any, features: Any, combiner: str, max_norm: float | None = None
) -> Tensor:
    """For each example, the table's rows for its ids as one. Without any id, that is zeros."""
    ids, weights = column.ids(features), column.id_weights(features)
    if ids.shape.rank != 2:
        shape = [tf.shape(ids)[0], -1]
        ids = tf.sparse.reshape(ids, shape)
        weights = None if weights is None else tf.sparse.reshape(weights, shape)
    return tf.nn.safe_embedding_lookup_sparse(
        table.value, ids, weights, combiner, max_norm=max_norm
    )


class DenseFeatures(keras.layers.Layer):
    """The columns' numbers, side by side."""

    def __init__(self, columns: list[Any], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.columns = columns
        self.embedded = {each.key: each for each in columns if hasattr(each, "initializer")}

    def build(self) -> None:
        self.tables = [
            self.add_weight(
                (each.source.size, each.size), each.initializer, name=key.replace("/", "_")
            )
            for key, each in self.embedded.items()
        ]

    def call(self, features: Any) -> Tensor:
        tables = {key: [table] for key, table in zip(self.embedded, self.tables, strict=True)}
        return tf.concat(
            [each.dense(features, *tables.get(each.key, ())) for each in self.columns], 1
        )


class LinearModel(keras.layers.Layer):
    """A weighted sum of the columns, with a weight for each of their numbers or ids."""

    def __init__(
        self, columns: list[Any], units: int = 1, combiner: str = "sum", **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.columns, self.units, self.combiner = columns, units, combiner

    def build(self) -> None:
        self.tables = [
            self.add_weight((each.size, self.units), "zeros", name=each.key.replace("/", "_"))
            for each in self.columns
        ]
        self.bias = self.add_weight((self.units,), "zeros", name="bias")

    def call(self, features: Any) -> Tensor:
        parts = [
            combined_rows(table, column, features, self.combiner)
            if hasattr(column, "ids")
            else tf.matmul(column.dense(features), table)
            for column, table in zip(self.columns, self.tables, strict=True)
        ]
        return tf.add_n(parts) + self.bias
