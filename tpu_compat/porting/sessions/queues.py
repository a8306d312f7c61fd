"""Writes an input of queue runners as tf.data: a producer, perhaps a reader, and tf.train.batch."""

from __future__ import annotations

import tensorflow.compat.v1 as tf

from tpu_compat.graph import walk
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.shared import refusal
from tpu_compat.porting.lifting import table
from tpu_compat.porting.lifting.lifter import Lifter
from tpu_compat.porting.rules import datasets, flow
from tpu_compat.porting.tracing.records import Body, Call, Trace
from tpu_compat.types import Op, Tensor

_BATCH, _SHUFFLE_BATCH = "input._batch", "input._shuffle_batch"
_FILES, _ROWS = "input.string_input_producer", "input.slice_input_producer"
table.watch(_BATCH, _SHUFFLE_BATCH, _FILES, _ROWS)
_ADVICE = "Write that input with tf.data."


def batching_of(pull: Op, trace: Trace) -> Call | None:
    """The call of tf.train.batch or shuffle_batch that made this op."""
    return trace.call_around(pull, _BATCH, _SHUFFLE_BATCH)


def as_dataset(lift: Lifter, call: Call) -> ir.Expr:
    given, tensors = call.arguments, tuple(call.final["tensor_list"])
    if given["keep_input"] is not True:
        raise refusal(call.place, "the queue takes only some of the examples", _ADVICE)
    lift.lift([])
    dataset, arguments = _examples(lift, call, tensors)
    body = Body(lift.graph, arguments, tensors, "prepare", 0, len(lift.trace.ops))
    if len(arguments) != len(tensors) or any(a is not b for a, b in zip(arguments, tensors)):
        function = flow.function(lift, body, arguments, [tensors], lambda results: results[0])
        dataset = _then(lift, dataset, "map", function)
    lift.place = call.place
    if given["enqueue_many"]:
        dataset = _then(lift, dataset, "unbatch")
    if call.name == _SHUFFLE_BATCH:  # a queue holds at least so many, and at most its capacity
        dataset = _then(lift, dataset, "shuffle", ir.Lit(max(given["min_after_dequeue"], 1)))
    return ir.method(
        dataset,
        "padded_batch" if given.get("dynamic_pad") else "batch",
        lift.argument(given["batch_size"], "batch_size"),
        drop_remainder=ir.Lit(not given["allow_smaller_final_batch"], default=False),
    )


def _then(lift: Lifter, dataset: ir.Expr, name: str, *args: ir.Expr) -> ir.Expr:
    node = lift.add(ir.method(dataset, name, *args), "dataset", len(lift.nodes))
    node.names = [((), lift.trace.root, "dataset")]
    return ir.Ref(node)


def _examples(
    lift: Lifter, call: Call, tensors: tuple[Tensor, ...]
) -> tuple[ir.Expr, tuple[Tensor, ...]]:
    """A dataset of single examples, and the tensors that stand for one."""

    def earlier(op: Op) -> list[Op]:
        return [] if op.type.startswith(walk.INPUT_OPS) else [each.op for each in op.inputs]

    ops = walk.in_order((each.op for each in tensors), earlier)
    pulls = [op for op in ops if op.type.startswith(walk.INPUT_OPS)]
    is_read = len(pulls) == 1 and pulls[0].type == "ReaderReadV2"
    made_by = pulls[0].inputs[1].op if is_read else pulls[0] if len(pulls) == 1 else None
    producer = made_by and lift.trace.call_around(made_by, _FILES if is_read else _ROWS)
    if not producer:
        what = "the batches come neither from one reader of files nor from slice_input_producer"
        raise refusal(call.place, what, _ADVICE)
    given, lift.place = producer.arguments, producer.place
    if is_read:
        rows = datasets.named_files(lift, given["string_tensor"], "filenames")
    else:
        rows = datasets.rows_of(lift, tuple(given["tensor_list"]), "rows")
    first = ir.invoke("tf.data.Dataset.from_tensor_slices", rows)
    dataset: ir.Expr = ir.Ref(lift.add(first, "dataset", len(lift.nodes)))
    if given["shuffle"]:
        dataset = _then(lift, dataset, "shuffle", ir.method(dataset, "cardinality"))
    epochs = [] if given["num_epochs"] is None else [lift.argument(given["num_epochs"], "epochs")]
    dataset = _then(lift, dataset, "repeat", *epochs)
    if not is_read:
        return dataset, tuple(producer.result)
    reader, (key, value) = pulls[0].inputs[0].op, pulls[0].outputs
    path = ir.Node(ir.PARAMETER, producer.place, "path")
    if reader.type == "WholeFileReaderV2":
        both = ir.tupled([ir.Ref(path), ir.invoke("tf.io.read_file", ir.Ref(path))])
        return _then(lift, dataset, "map", ir.Func(ir.Block([], both, [path]))), (key, value)
    records = _records(reader, ir.Ref(path), call)
    return _then(lift, dataset, "flat_map", ir.Func(ir.Block([], records, [path]))), (value,)


def _records(reader: Op, path: ir.Expr, call: Call) -> ir.Expr:
    def setting(name: str, default: object) -> ir.Lit:
        value = reader.get_attr(name)
        return ir.Lit(
            tf.compat.as_str(value) if isinstance(value, bytes) else value, default=default
        )

    if reader.type == "TFRecordReaderV2":
        return ir.invoke(
            "tf.data.TFRecordDataset", path, compression_type=setting("compression_type", "")
        )
    if reader.type == "TextLineReaderV2":
        lines, header = ir.invoke("tf.data.TextLineDataset", path), setting("skip_header_lines", 0)
        return ir.method(lines, "skip", header) if header.value else lines
    if reader.type == "FixedLengthRecordReaderV2" and not reader.get_attr("hop_bytes"):
        return ir.invoke(
            "tf.data.FixedLengthRecordDataset",
            path,
            setting("record_bytes", 0),
            header_bytes=setting("header_bytes", 0),
            footer_bytes=setting("footer_bytes", 0),
            compression_type=setting("encoding", ""),
        )
    raise refusal(call.place, f"the files are read by a {reader.type}", _ADVICE)
