"""Feature columns: each input layer and each linear model is one layer, which is given its columns."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from tpu_compat import internals
from tpu_compat.graph import walk
from tpu_compat.porting.ir import constants, naming
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.lifting.lifter import Lifter
from tpu_compat.porting.lifting.table import Declined, OtherKind, Statement, call_rule, watch
from tpu_compat.porting.rules.layers import layer
from tpu_compat.porting.tracing.records import Call
from tpu_compat.types import Nest, Op

_NUMERIC = "feature_column_v2._transform_input_tensor"
watch(_NUMERIC)
_LONGEST = 200  # words of a vocabulary that stands in the source


def _kind(column: Any) -> str:
    if not type(column).__module__.startswith("tensorflow."):
        raise Declined(f"its {type(column).__name__} is the project's own")
    return type(column).__name__.strip("_").removesuffix("Column").removesuffix("Categorical")


@dataclasses.dataclass
class _Columns:
    """Writes the constructors of one call's columns, and notes what they read."""

    lift: Lifter
    call: Call
    features: Mapping[str, Nest]
    read: dict[str, Nest] = dataclasses.field(default_factory=dict)  # by the port's key
    # The ops of the author's normalizer_fns, which stay statements of their own.
    outside: set[Op] = dataclasses.field(default_factory=set)

    def key(self, key: object) -> ir.Const:
        if not isinstance(key, str) or key not in self.features:
            raise Declined(f"it reads {key!r}, which is no feature's name")
        self.read[key] = self.features[key]
        return ir.Const(key)

    def made(self, column: Any) -> ir.Invoke:
        kind = _kind(column)
        if kind == "Numeric":
            size = ir.Lit(math.prod(column.shape), "size", default=1)
            key = self._normalized(column) if column.normalizer_fn else self.key(column.key)
            return ir.invoke("NumericColumn", key, size=size)
        if kind == "Bucketized":
            limits = ir.Const([float(e) if e % 1 else int(e) for e in column.boundaries])
            return ir.invoke("BucketizedColumn", self.made(column.source_column), limits)
        if kind == "Hashed":
            return ir.invoke(
                "HashedColumn", self.key(column.key), self._size(column.hash_bucket_size)
            )
        if kind == "Identity":
            given = self.key(column.key), self._size(column.num_buckets)
            return ir.invoke("IdentityColumn", *given, default=_option(column.default_value))
        if kind in ("VocabularyList", "VocabularyFile"):
            return ir.invoke(
                "VocabularyColumn",
                self.key(column.key),
                self._words(column) if kind == "VocabularyList" else self._file(column),
                default=_option(column.default_value, -1),
                oov_buckets=_option(column.num_oov_buckets, 0),
            )
        if kind == "Crossed":
            size = self._size(column.hash_bucket_size)
            parts = ir.listed(self._crossed(column))
            return ir.invoke("CrossedColumn", parts, size, hash_key=_option(column.hash_key))
        if kind == "Weighted":
            source = self.made(column.categorical_column)
            return ir.invoke("WeightedColumn", source, self.key(column.weight_feature_key))
        if kind == "Indicator" and _kind(column.categorical_column) != "Weighted":
            return ir.invoke("IndicatorColumn", self.made(column.categorical_column))
        if kind in ("Embedding", "SharedEmbedding") and hasattr(column, "dimension"):
            shared = getattr(column, "shared_embedding_collection_name", None)
            return ir.invoke(
                "EmbeddingColumn",
                self.made(column.categorical_column),
                self._size(column.dimension),
                combiner=_option(column.combiner, "mean"),
                max_norm=_option(column.max_norm),
                key=shared and ir.Const(shared),
            )
        raise Declined(f"ports have no class for a {type(column).__name__} like {column.name}")

    def _size(self, size: int) -> ir.Lit:
        return constants.number(int(size), self.lift.place, "size")

    def _crossed(self, column: Any) -> list[ir.Expr]:
        parts: list[ir.Expr] = []
        for each in column.keys:
            if isinstance(each, str):
                parts.append(self.key(each))
            else:
                parts += self._crossed(each) if _kind(each) == "Crossed" else [self.made(each)]
        return parts

    def _words(self, column: Any) -> ir.Expr:
        """Several columns may have one vocabulary, so it gets a name."""
        words = [*map(constants.python_value, column.vocabulary_list)]
        if not all(type(each) in (str, bytes, int) for each in words):
            raise Declined(f"the vocabulary of {column.name} holds more than words or numbers")
        shared = self.lift.shared
        if len(words) > _LONGEST or not self.lift.trace.authors.has(words):
            return ir.invoke(
                "load_data", ir.Const(shared.data([*map(_as_json, words)], column.key))
            )
        return shared.vocabulary(words, column.key)

    def _file(self, column: Any) -> ir.Expr:
        if getattr(column, "file_format", None):
            raise Declined(f"the vocabulary of {column.name} is no text file")
        return ir.invoke(
            "tf.lookup.TextFileInitializer",
            self.lift.shared.file(column.vocabulary_file, is_asset=True),
            constants.tf_dtype("int64" if column.dtype.is_integer else "string"),
            ir.Name("tf.lookup.TextFileIndex.WHOLE_LINE"),
            constants.tf_dtype("int64"),
            ir.Name("tf.lookup.TextFileIndex.LINE_NUMBER"),
            vocab_size=ir.Const(column.vocabulary_size),
        )

    def _normalized(self, column: Any) -> ir.Const:
        trace = self.lift.trace
        calls = (trace.call_around(op, _NUMERIC) for op in self.lift.ops_of(self.call))
        found = next((each for each in calls if each and each.arguments["self"] is column), None)
        if found is None:
            raise Declined(f"the normalizer_fn of {column.name} built nothing")
        key = naming.fresh(f"{column.key}_normalized", self.features)
        self.read[key] = found.result
        self.outside.update(walk.data_ancestors([found.result]))
        return ir.Const(key)

    def given(self) -> ir.Expr:
        """The model_fn's own dict where that has them, with those that the author has changed."""
        values = {
            key: self.lift.value(each) if isinstance(each, tf.Tensor) else self.lift.argument(each)
            for key, each in self.read.items()
        }
        owners = {
            key: ir.Ref(each.node, each.path[:-1])
            for key, each in values.items()
            if isinstance(each, ir.Ref) and each.node.is_parameter and each.path[-1:] == (key,)
        }
        if len({*owners.values()}) != 1:
            return ir.keyed(values.items())
        others = [(key, each) for key, each in values.items() if key not in owners]
        whole = next(iter(owners.values()))
        return ir.operation("|", whole, ir.keyed(others)) if others else whole


def _as_json(word: object) -> object:
    return {"bytes": [*word]} if isinstance(word, bytes) else word


def _option(value: object, default: object = None) -> ir.Lit:
    return ir.Lit(constants.python_value(value), default=default)


def _variables(lift: Lifter, call: Call) -> list[str]:
    """In the order of their first use, which is that of the columns."""
    ops = walk.data_ancestors([call.result]).intersection(lift.ops_of(call))
    handles = (each for op in sorted(ops, key=lift.time_of) for each in op.inputs)
    names = (lift.variable_name(each) or lift.variable_read(each) for each in handles)
    return [*dict.fromkeys(filter(None, names))]


def _called(columns: _Columns, member: ir.Member) -> Statement:
    lift, call = columns.lift, columns.call
    covers = [op for op in lift.ops_of(call) if op not in columns.outside]
    return layer(lift, member, [columns.given()], call.result, covers)


def _require_shapes(lift: Lifter, names: Sequence[str], widths: Sequence[int]) -> None:
    if [lift.shared.variables[name].shape[-1] for name in names] != [*widths]:
        raise Declined("its weights are in several parts, or it uses others too")


@call_rule("dense_features.call", "feature_column._internal_input_layer")
def _dense_features(lift: Lifter, call: Call) -> Statement:
    old = internals.columns.of_layer(call.arguments | call.final)
    columns = _Columns(lift, call, call.arguments["features"])
    made, names = [columns.made(each) for each in old], _variables(lift, call)
    sharing: dict[object, list[int]] = {}
    for at, each in enumerate(made):
        if ir.calls(each, ir.Name("EmbeddingColumn")):
            sharing.setdefault(dict(each.keywords).get("key", at), []).append(at)
    _require_shapes(lift, names, [old[places[0]].dimension for places in sharing.values()])
    for name, places in zip(names, sharing.values()):
        facts = lift.shared.variables[name]
        if facts.initializer is None:
            raise Declined(f"Keras has no initialiser like that of {name}")
        for at in places if not _is_usual(facts.initializer, facts.shape[1]) else ():
            made[at] = made[at].updated(initializer=facts.initializer)
    held = {name: f"tables.{at}" for at, name in enumerate(names)}
    member = ir.Member(ir.Kind.COLUMNS, "DenseFeatures", [ir.listed(made)], {}, held, "input_layer")
    return _called(columns, member)


def _is_usual(initializer: ir.Expr, width: int) -> bool:
    if not ir.calls(initializer, ir.Name("keras.initializers.TruncatedNormal")):
        return False
    given = {key: getattr(each, "value", 0) for key, each in initializer.keywords}
    return [*given] == ["stddev"] and math.isclose(given["stddev"], width**-0.5, rel_tol=1e-6)


@call_rule("linear.call", "feature_column.call")
def _linear_model(lift: Lifter, call: Call) -> Statement:
    if type(call.arguments["self"]).__name__ not in ("_LinearModelLayer", "_LinearModel"):
        raise OtherKind("it is no linear model's own call")
    old = internals.columns.of_layer(call.arguments | call.final)
    columns, units = _Columns(lift, call, call.arguments["features"]), call.result.shape[-1]
    made, names = ir.listed(map(columns.made, old)), _variables(lift, call)
    _require_shapes(lift, names, [units] * (len(old) + 1))
    if any(lift.shared.variables[name].fill != 0 for name in names):
        raise Declined("its weights do not start at zero")
    options: dict[str, ir.Expr] = {
        "units": _option(int(units), 1),
        "combiner": _option(internals.columns.combiner_of(call.arguments["self"]), "sum"),
    }
    held = {**{name: f"tables.{at}" for at, name in enumerate(names[:-1])}, names[-1]: "bias"}
    return _called(
        columns, ir.Member(ir.Kind.COLUMNS, "LinearModel", [made], options, held, "linear")
    )
