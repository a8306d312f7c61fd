"""Variables and lookup tables."""

from __future__ import annotations

import dataclasses

import numpy as np
import tensorflow.compat.v1 as tf

from tpu_compat import internals
from tpu_compat.porting.ir import constants, naming
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.shared import refusal
from tpu_compat.porting.lifting.lifter import Lifter
from tpu_compat.porting.lifting.table import Declined, OtherKind, Statement, call_rule, op_rule
from tpu_compat.porting.tracing.records import Call
from tpu_compat.types import Op, Tensor

_ASSIGNMENTS = {
    "AssignVariableOp": ir.Primitive.ASSIGN,
    "AssignAddVariableOp": ir.Primitive.ASSIGN_ADD,
    "AssignSubVariableOp": ir.Primitive.ASSIGN_SUB,
}
_SCATTERS = {
    "ResourceScatterUpdate": ir.Primitive.SCATTER_UPDATE,
    "ResourceScatterAdd": ir.Primitive.SCATTER_ADD,
    "ResourceScatterSub": ir.Primitive.SCATTER_SUB,
}
_FROM_TENSORS, _FROM_FILE = (
    ("LookupTableImportV2", "InitializeTableV2"),
    "InitializeTableFromTextFileV2",
)
_WORD, _LINE = (ir.Name("tf.string"), ir.Lit(-2)), (ir.Name("tf.int64"), ir.Lit(-1))
# By the types and the columns of a file's keys and values.
_OF_LINES: dict[tuple[ir.Expr, ...], str] = {
    (*_WORD, *_LINE): "index_table_from_file",
    (*_LINE, *_WORD): "index_to_string_table_from_file",
}


def _variable(lift: Lifter, op: Op, raw: bool = False) -> ir.Var:
    name = lift.variable_name(op.inputs[0])
    if name not in lift.shared.variables:
        raise Declined("its resource is no variable of the model_fn's")
    return lift.variable(name, raw)


@op_rule("ReadVariableOp")
def _read(lift: Lifter, op: Op) -> Statement:
    variable = _variable(lift, op)
    return Statement(ir.invoke(ir.Primitive.READ, variable), hint=variable.name.rpartition("/")[2])


@op_rule(*_ASSIGNMENTS)
def _assignment(lift: Lifter, op: Op) -> Statement:
    variable, value = _variable(lift, op), lift.scalar(op.inputs[1])
    return Statement(ir.invoke(_ASSIGNMENTS[op.type], variable, value), writes=[variable.name])


@op_rule(*_SCATTERS)
def _scatter(lift: Lifter, op: Op) -> Statement:
    variable = _variable(lift, op, raw=True)
    rows, indices = lift.value(op.inputs[2]), lift.value(op.inputs[1])
    return Statement(ir.invoke(_SCATTERS[op.type], variable, rows, indices), writes=[variable.name])


@op_rule("ResourceGather")
def _rows(lift: Lifter, op: Op) -> Statement:
    depth = ir.Lit(op.get_attr("batch_dims"), default=0)
    rows = ir.invoke(
        "tf.gather", _variable(lift, op, raw=True), lift.natural(op.inputs[1]), batch_dims=depth
    )
    return Statement(rows, hint="rows")


def _initializer(lift: Lifter, handle: Tensor) -> ir.Invoke:
    table = lift.outside(handle).op
    kinds = (*_FROM_TENSORS, _FROM_FILE)
    fills = [op for op in table.outputs[0].consumers() if op.type in kinds]
    if table.type != "HashTableV2" or len(fills) != 1:
        raise refusal(lift.place, f"the lookup table {table.name} changes while the model runs")
    [fill], place = fills, lift.trace.place_of(table)
    types = [constants.tf_dtype(table.get_attr(name).name) for name in ("key_dtype", "value_dtype")]
    given = [tf.get_static_value(each) for each in fill.inputs[1:]]
    if any(each is None for each in given):
        raise refusal(place, f"the lookup table {table.name} is filled with computed tensors")
    if fill.type == _FROM_FILE:
        columns = [ir.Lit(fill.get_attr(name)) for name in ("key_index", "value_index")]
        size = ir.Lit(
            None if fill.get_attr("vocab_size") < 0 else fill.get_attr("vocab_size"), default=None
        )
        file, mark = (
            lift.shared.file(np.asarray(given[0]).item(), is_asset=lift.mode != "input"),
            ir.Lit(fill.get_attr("delimiter"), default="\t"),
        )
        order = types[0], columns[0], types[1], columns[1]
        return ir.invoke(
            "tf.lookup.TextFileInitializer", file, *order, vocab_size=size, delimiter=mark
        )
    pairs = [
        constants.stored(array, place, hint, lift.shared)
        if array.size > constants.MOST_WRITTEN
        else constants.written_out(array, place, "index")
        for array, hint in zip(map(np.asarray, given), ("keys", "values"))
    ]
    return ir.invoke("tf.lookup.KeyValueTensorInitializer", *pairs, *types)


def _table(lift: Lifter, handle: Tensor, kind: str, setting: ir.Expr) -> ir.MemberRef:
    """`setting` is the class's second argument: its default value, or its number of buckets."""
    source = _initializer(lift, handle)
    made = ir.invoke(f"tf.lookup.{kind}", source, setting)
    if isinstance(setting, ir.Lit) and (function := _OF_LINES.get(source.args[1:])):
        word = "default_value" if kind == "StaticHashTable" else "num_oov_buckets"
        usual = {"default_value": b"UNK" if "string" in function else -1}.get(word)
        options = {word: dataclasses.replace(setting, default=usual)}
        made = ir.invoke(
            function, source.args[0], **options, vocab_size=dict(source.keywords)["vocab_size"]
        )
    assert isinstance(made.callee, ir.Name)
    name = lift.name_of(lift.outside(handle)).replace("constant", "table")
    member = ir.Member(
        ir.Kind.TABLE, made.callee.text, [*made.args], dict(made.keywords), hint=naming.snake(name)
    )
    return ir.MemberRef(lift.shared.members.setdefault(made, member))


@op_rule("LookupTableFindV2")
def _find(lift: Lifter, op: Op) -> Statement:
    handle, keys, default = op.inputs
    if lift.static(default) is None:
        raise Declined("its default value is computed")
    table = _table(lift, handle, "StaticHashTable", lift.plain(default, "index"))
    return Statement(ir.method(table, "lookup", lift.value(keys)), hint="ids")


@op_rule("LookupTableSizeV2")
def _size(lift: Lifter, op: Op) -> ir.Expr:
    default = ir.Lit(
        "" if lift.outside(op.inputs[0]).op.get_attr("value_dtype") == tf.string else -1
    )
    return ir.method(_table(lift, op.inputs[0], "StaticHashTable", default), "size")


@call_rule("lookup_ops.lookup")
def _find_or_hash(lift: Lifter, call: Call) -> Statement:
    """A table with buckets for the words that it lacks."""
    buckets = internals.variables.buckets_of(call.arguments["self"])
    finds = [op for op in lift.ops_of(call) if op.type == "LookupTableFindV2"]
    hashes = [op for op in lift.ops_of(call) if op.type == "StringToHashBucketFast"]
    keys = call.arguments["keys"]
    if not buckets or len(finds) != 1 or len(hashes) != 1 or keys.dtype != tf.string:
        raise OtherKind("it is no table of words with buckets")
    if lift.static(finds[0].inputs[2]) != -1:
        raise Declined("its table has another default than -1")
    count = constants.number(buckets, lift.place, "num_oov_buckets")
    table = _table(lift, finds[0].inputs[0], "StaticVocabularyTable", count)
    return Statement(ir.method(table, "lookup", lift.argument(keys)), hint="ids")
