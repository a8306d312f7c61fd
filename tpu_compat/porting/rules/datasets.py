"""tf.data pipelines, and the Python that feeds them."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow.compat.v2 as tf

from tpu_compat.porting.ir import constants
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.lifting import table
from tpu_compat.porting.lifting.arguments import as_array
from tpu_compat.porting.lifting.calls import arguments_of
from tpu_compat.porting.lifting.carrying import Carrier, is_path
from tpu_compat.porting.lifting.lifter import Lifter
from tpu_compat.porting.lifting.table import Declined, OtherKind, Statement, call_rule
from tpu_compat.porting.rules.flow import function
from tpu_compat.porting.tracing.records import Call

_METHOD = "tf.data.Dataset."
ARRAYS = "numpy_io.input_fn"
table.watch(ARRAYS)
_MOST_NAMED = 64
_FILES = ("filenames", "file_pattern")


def from_arrays(lift: Lifter, call: Call) -> ir.Expr:
    """numpy_input_fn, whose queue becomes a Dataset."""
    given, lift.place = call.arguments, call.place
    rows = given["x"] if given["y"] is None else (given["x"], given["y"])
    dataset = ir.invoke(f"{_METHOD}from_tensor_slices", rows_of(lift, rows, "rows"))
    count = ir.Lit(given["num_epochs"], default=None)
    dataset = ir.method(ir.Ref(lift.add(dataset, "dataset", 0)), "repeat", count=count)
    if given["shuffle"]:
        dataset = ir.method(dataset, "shuffle", lift.argument(given["queue_capacity"]))
    return ir.method(dataset, "batch", lift.argument(given["batch_size"], "batch_size"))


def rows_of(lift: Lifter, value: Any, hint: str) -> ir.Expr:
    """A Dataset's examples. However few, they are stored, unless the author typed them."""
    if type(value) is tuple:
        return ir.tupled(rows_of(lift, each, hint) for each in value)
    if isinstance(value, Mapping) and all(type(key) in (str, int) for key in value):
        return ir.keyed((key, rows_of(lift, each, str(key))) for key, each in value.items())
    array = lift.static(value) if isinstance(value, tf.Tensor) else value
    if _are_files(array):
        return named_files(lift, value, hint)
    if isinstance(value, list) and not [*lift.tensors_in(value)]:
        array = as_array(value)
    if isinstance(array, np.ndarray) and array.size <= 4 * constants.MOST_WRITTEN:
        if not lift.trace.authors.has([*map(constants.python_value, array.flat)]):
            return constants.stored(array, lift.place, hint, lift.shared)
    return lift.argument(value, hint)


def _are_files(value: Any) -> bool:
    items = value.tolist() if isinstance(value, np.ndarray) and value.dtype.kind in "OSU" else value
    items = items if isinstance(items, list) else [items]
    return bool(items) and all(isinstance(each, str | bytes) and is_path(each) for each in items)


def named_files(lift: Lifter, value: Any, hint: str) -> ir.Expr:
    """The names of files, which a later stage opens, must hold from any folder."""
    plain: Any = lift.static(value) if isinstance(value, tf.Tensor) else value
    if not _are_files(plain):
        return lift.argument(value, hint)
    paths = plain.tolist() if isinstance(plain, np.ndarray) else plain
    if not isinstance(paths, list):
        return lift.shared.file(paths)
    if len(paths) <= _MOST_NAMED or any(
        lift.shared.place_file(os.path.abspath(os.fsdecode(e)), False) for e in paths
    ):
        return ir.listed(map(lift.shared.file, paths))
    why = f"arrays.npz lists the {len(paths)} files that the script found. No others are looked for"
    lift.shared.leave(lift.place, why)
    whole = np.array([os.path.abspath(each) for each in paths], object)
    return constants.stored(whole, lift.place, "paths", lift.shared)


def _functions(lift: Lifter, call: Call, arguments: dict[str, Any]) -> dict[str, ir.Expr]:
    """Each argument that is a function, as the call traced it."""
    written: dict[str, ir.Expr] = {}
    for name, value in arguments.items():
        if (
            callable(value)
            and name != "__class__"
            and not isinstance(value, tf.DType)
            and value not in (np.float32, np.int32, np.int64)
        ):
            bodies = [
                body for traced, body in call.mapped if traced is value or _wraps(traced, value)
            ]
            if not bodies:
                raise Declined(f"its {name} was never traced")
            body = bodies[-1]
            made = function(lift, body, body.arguments, [body.result], lambda results: results[0])
            written[name] = ir.Func(made.block, made.name or name.replace("_func", "_fn"))
    return written


def _wraps(wrapper: object, function: object) -> bool:
    cells = getattr(wrapper, "__closure__", None) or []
    return len(cells) == 1 and cells[0].cell_contents is function


def _files(lift: Lifter, arguments: dict[str, Any]) -> dict[str, ir.Expr]:
    written: dict[str, ir.Expr] = {}
    for name in arguments.keys() & _FILES:
        value = arguments[name]
        value = lift.static(value) if isinstance(value, tf.Tensor) else value
        paths = (
            np.asarray(value).tolist() if isinstance(value, np.ndarray | list | tuple) else value
        )
        file = functools.partial(lift.shared.file, is_pattern=name == "file_pattern")
        if isinstance(paths, str | bytes):
            written[name] = file(paths)
        elif isinstance(paths, list) and all(isinstance(each, str | bytes) for each in paths):
            written[name] = ir.listed(map(file, paths))
    return written


def _applied(lift: Lifter, call: Call) -> ir.Expr:
    made = lift.trace.factories.get(call.arguments["transformation_func"])
    if not (made and made.public):
        raise Declined("it applies a transformation that is not TensorFlow's")
    source, given = lift.argument(call.arguments["self"]), made.arguments
    written = _functions(lift, call, given)
    if made.public.name.endswith(".map_and_batch"):
        mapped = ir.method(
            source, "map", written["map_func"], num_parallel_calls=ir.Name("tf.data.AUTOTUNE")
        )
        drops = lift.argument(given["drop_remainder"])
        return ir.method(
            mapped,
            "batch",
            lift.argument(given["batch_size"], "batch_size"),
            drop_remainder=drops,
        )
    args, keywords = arguments_of(lift, made, written)
    return ir.method(source, "apply", ir.invoke(made.public.name, *args, **keywords))


def _generated(lift: Lifter, call: Call) -> ir.Expr:
    given = call.arguments
    carrier = Carrier(lift.shared, lift.trace.authors, call.place)
    generator = carrier.expression(given["generator"], "generate")
    extra = (
        None
        if given["args"] is None
        else ir.tupled(named_files(lift, e, "") for e in given["args"])
    )
    signature = lift.argument(call.result.element_spec)
    return ir.invoke(f"{_METHOD}from_generator", generator, args=extra, output_signature=signature)


@call_rule(table.ANY, first=True)
def _dataset(lift: Lifter, call: Call) -> Statement:
    name, given = call.public.name if call.public else "", call.arguments
    own = name.removeprefix(_METHOD)
    made = given["self"] if call.name.endswith(".__init__") else call.result
    if not name.startswith("tf.data.") or not isinstance(made, tf.data.Dataset):
        raise OtherKind("it makes no Dataset")
    if own == "apply":
        expr = _applied(lift, call)
    elif own == "from_generator":
        expr = _generated(lift, call)
    elif own == "with_options":
        why = "tf.data's options are left out: the input is in order, on TensorFlow's usual threads"
        lift.shared.leave(call.place, why)
        return Statement(lift.argument(given["self"]), made, checks_inputs=False)
    else:
        written = {**_functions(lift, call, given), **_files(lift, given)}
        if "tensors" in given:
            written["tensors"] = rows_of(lift, given["tensors"], "tensors")
        written |= {
            k: ir.Name("tf.data.AUTOTUNE")
            for k, v in given.items()
            if type(v) is int and v == -1 and ("parallel" in k or k == "buffer_size")
        }
        args, keywords = arguments_of(lift, call, written)
        is_method = name.startswith(_METHOD) and "self" in given
        expr = ir.invoke(
            ir.Attribute((lift.argument(given["self"]),), own) if is_method else name,
            *args,
            **keywords,
        )
    return Statement(expr, made, hint="dataset", checks_inputs=False)


@call_rule("script_ops._internal_py_func")
def _python(lift: Lifter, call: Call) -> Statement:
    given = call.arguments
    carried = Carrier(lift.shared, lift.trace.authors, call.place)
    name = "tf.py_function" if given["use_eager_py_func"] else "tf.numpy_function"
    inputs = ir.listed(
        lift.value(each) if isinstance(each, tf.Tensor) else lift.argument(each)
        for each in given["inp"]
    )
    types = lift.argument(given["Tout"] if given["Tout"] is not None else [])
    stateful = (
        None if given["use_eager_py_func"] else ir.Lit(given["stateful"] is not False, default=True)
    )
    called = ir.invoke(
        name, carried.expression(given["func"], "compute"), inputs, types, stateful=stateful
    )
    return Statement(called, hint="result", is_pinned=True, is_effect=True, checks_inputs=False)
