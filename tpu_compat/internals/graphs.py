"""Private parts of graphs and ops.

This module also runs on Python 3.7 with TF 1.15, for the parity recorder.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from tpu_compat import internals, patching
from tpu_compat.types import Element, Graph, NodeDef, Op, Tensor, Variable

_PRESERVED = "_grappler_do_not_remove"
_ORIGINAL = "__original_position__"
_ENCLOSED = "__in_tf1_control_flow__"


def position(op: Op) -> int:
    """Ops are numbered in the order in which they were built."""
    return op._id


def note_original(copy: Op, original: Op) -> None:
    setattr(copy, _ORIGINAL, position(original))


def original_position(op: Op) -> int | None:
    """That of the op of which this one is a copy."""
    return getattr(op, _ORIGINAL, None)


def is_stateful(op: Op) -> bool:
    return op._is_stateful


def is_stateful_type(graph: Graph, op_type: str) -> bool:
    """A call of a library function, which goes by that one's name, is as stateful as its nodes."""
    return op_type not in functions(graph) and graph.op_def_for_type(op_type).is_stateful


def in_tf1_control_flow(place: Op | Graph) -> bool:
    """Whether an op lies in a Switch-and-Merge cond or loop, or a graph is building one."""
    return place._control_flow_context is not None or is_marked_in_tf1_control_flow(place)


def in_tf1_loop(op: Op) -> bool:
    """Whether a tf.while_loop of Switch and Merge ops holds it. That includes the loop's Enter ops."""
    context = op._control_flow_context
    return context is not None and context.GetWhileContext() is not None


def is_marked_in_tf1_control_flow(place: Op | Graph) -> bool:
    return hasattr(place, _ENCLOSED)


def mark_in_tf1_control_flow(op: Op) -> None:
    setattr(op, _ENCLOSED, True)


def join_context_of(member: Op, op: Op) -> None:
    """Put `op` into the Switch-and-Merge cond or loop of `member`, where gradients look for it."""
    context = member._control_flow_context
    if context is not None:
        op._set_control_flow_context(context)
        context._values.update(tensor.name for tensor in op.outputs)


def intercept_imports(handler: Callable[..., Any]) -> AbstractContextManager[None]:
    """Hand `handler` each imported GraphDef, and import_graph_def's other arguments by keyword."""
    return patching.intercepted(internals.importer, "_import_graph_def_internal", handler)


def intercept_meta_imports(handler: Callable[..., Any]) -> AbstractContextManager[None]:
    name = "import_scoped_meta_graph_with_return_elements"
    return patching.intercepted(internals.meta_graph, name, handler)


@contextlib.contextmanager
def tensor_arrays_by_handle() -> Iterator[None]:
    """The gradient of TF1's kind of TensorArray makes another, which must be of that kind too."""

    def call(handle: Tensor | None, function: Callable[[], Any]) -> Any:
        if handle is None:
            return function()
        util = internals.control_flow_util
        with patching.intercepted(util, "EnableControlFlowV2", lambda *_: False):
            return function()

    def create(initialize: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        call(kwargs.get("handle"), lambda: initialize(*args, **kwargs))

    def follow(build: Callable[..., Any], old: Any, flow: Tensor) -> Any:
        return call(old.handle, lambda: build(old, flow))

    with patching.intercepted(tf.TensorArray, "__init__", create):
        with patching.intercepted(internals.tensor_array_ops, "build_ta_with_new_flow", follow):
            yield


def references_taken(op: Op) -> list[Tensor]:
    """The inputs that it takes as a reference variable's own buffer, and so may write."""
    return [tensor for tensor, kind in zip(op.inputs, op._input_types) if kind._is_ref_dtype]


def set_control_inputs(op: Op, earlier: Sequence[Op]) -> None:
    op._remove_all_control_inputs()
    op._add_control_inputs(earlier)


@contextlib.contextmanager
def unfinalized(graph: Graph) -> Iterator[None]:
    was_final, graph._finalized = graph._finalized, False
    try:
        yield
    finally:
        graph._finalized = was_final


def add_control_input(op: Op, earlier: Op) -> None:
    op._add_control_input(earlier)


def replace_input(op: Op, index: int, tensor: Tensor) -> None:
    op._update_input(index, tensor)


def hide_from_grappler(op: Op) -> None:
    """Grappler then keeps the op, with the value that it has now."""
    op._set_attr(_PRESERVED, tf.compat.v1.AttrValue(b=True))


def hide_node_from_grappler(node: NodeDef) -> None:
    node.attr[_PRESERVED].b = True


def set_text(op: Op, attribute: str, value: bytes) -> None:
    op._set_attr(attribute, tf.compat.v1.AttrValue(s=value))


def is_hidden_from_grappler(op: Op) -> bool:
    return _PRESERVED in op.node_def.attr


def is_loop_body(graph: Graph) -> bool:
    return isinstance(graph, internals.while_v2.util.WhileBodyFuncGraph)


def is_loop_gradient(graph: Graph) -> bool:
    return isinstance(graph, internals.while_v2._WhileBodyGradFuncGraph)


def intercept_matching_of_branches(handler: Callable[..., None]) -> AbstractContextManager[None]:
    """Hand `handler` a kind of op and its branches, whose `structured_outputs` may still change."""
    return patching.intercepted(internals.cond_v2, "_make_output_composite_tensors_match", handler)


def around_conds(handler: Callable[[Callable[[], Any], Sequence[Graph]], Any]) -> None:
    """From now on, `handler` is given what builds an If op, and the branches that it may change."""
    build = internals.cond_v2._build_cond

    def build_cond(pred: Tensor, yes: Graph, no: Graph, *args: Any, **kwargs: Any) -> Any:
        return handler(lambda: build(pred, yes, no, *args, **kwargs), [yes, no])

    patching.permanent(internals.cond_v2, "_build_cond", build_cond)


def are_cond_gradients(kind: int, branches: Sequence[Graph]) -> bool:
    conds = internals.cond_v2
    return kind == conds._COND and isinstance(branches[0], conds._CondGradFuncGraph)


def body_of(loop: Op) -> Graph:
    """Of a While op, as a graph with `inputs` and `outputs`."""
    return internals.while_v2._get_graph(loop, "body", "_body_graph")


def as_attribute(function: Callable[..., Sequence[Tensor]], like: Sequence[Tensor]) -> object:
    """Trace `function` on tensors like these into the current graph's library, for an op to call."""
    util = internals.while_v2.util
    specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in like]
    name = util.unique_fn_name("", function.__name__)
    graph = internals.func_graph.func_graph_from_py_func(
        name, function, [], {}, signature=specs, add_control_dependencies=False
    )
    return tf.compat.v1.AttrValue(func={"name": util.create_new_tf_function(graph)})


def as_function_def(
    body: Sequence[Op], inputs: Sequence[Tensor], outputs: Sequence[Tensor], effects: Sequence[Op]
) -> Any:
    """A FunctionDef of some ops of a graph, under a new name. It always runs its `effects`."""
    c_api, name = internals.c_api, f"whole_slice_{internals.ops.uid()}"
    ends = ([tensor._as_tf_output() for tensor in each] for each in (inputs, outputs))
    ops, kept = ([op._c_op for op in each] for each in (body, effects))
    with body[0].graph._c_graph.get() as graph:
        made = c_api.TF_GraphToFunction_wrapper(
            graph, name, False, ops, *ends, [], kept, [], None, ""
        )
    owner = internals.c_api_util.ScopedTFFunction(made, name)
    with owner.get() as function, internals.c_api_util.tf_buffer() as buffer:
        c_api.TF_FunctionToFunctionDef(function, buffer)
        return internals.function_pb2.FunctionDef.FromString(c_api.TF_GetBuffer(buffer))


def watch_new_ops(op_types: Collection[str], watcher: Callable[[Op], None]) -> None:
    """From now on, `watcher` is shown each op of these types, in any graph or function."""
    create = tf.Graph._create_op_internal

    def create_and_show(graph: Graph, op_type: str, *args: Any, **kwargs: Any) -> Op:
        op = create(graph, op_type, *args, **kwargs)
        if op_type in op_types:
            watcher(op)
        return op

    patching.permanent(tf.Graph, "_create_op_internal", create_and_show)


def replace_new_ops(
    op_types: Collection[str], replace: Callable[[Graph, Sequence[Tensor]], Op | None]
) -> None:
    """From now on, `replace` is shown the inputs of such an op, and may build another instead."""
    create = tf.Graph._create_op_internal

    def create_either(graph: Graph, op_type: str, inputs: Any, *args: Any, **kwargs: Any) -> Op:
        other = replace(graph, inputs) if op_type in op_types else None
        return other or create(graph, op_type, inputs, *args, **kwargs)

    patching.permanent(tf.Graph, "_create_op_internal", create_either)


def create_op(
    graph: Graph,
    op_type: str,
    inputs: Sequence[Tensor],
    dtypes: Sequence[tf.DType] | None = None,
    **options: Any,
) -> Op:
    """Graph.create_op, without its deprecation notice."""
    return graph._create_op_internal(op_type, list(inputs), dtypes, **options)


def functions(graph: Graph) -> Mapping[str, Any]:
    """The graph's library, by name. Each function has a `definition`."""
    return graph._functions


def add_function(graph: Graph, function: object) -> None:
    graph._add_function_recursive(function)


def as_element(value: Any) -> Element | None:
    """What a Session fetches for a variable or the like."""
    return value._as_graph_element() if hasattr(value, "_as_graph_element") else None


def collections_of(graph: Graph) -> dict[Any, list[Any]]:
    return graph._collections


def last_loss_reduction(graph: Graph) -> str | None:
    """The reduction of the last call into tf.losses."""
    return getattr(graph, "_last_loss_reduction", None)


def is_loss_scaled(graph: Graph) -> bool:
    """Whether the last compute_gradients divided its loss by the number of replicas."""
    return graph._is_loss_scaled_by_optimizer


def add_global_step_read(graph: Graph) -> None:
    internals.training_util._get_or_create_global_step_read(graph)


def eval_step() -> Variable:
    return internals.evaluation._get_or_create_eval_step()


def with_open_batch(spec: tf.TypeSpec) -> tf.TypeSpec:
    return spec._unbatch()._batch(None)


def as_only_graph(graph: Graph) -> AbstractContextManager[None]:
    """Hide this thread's default graphs behind `graph`."""
    return patching.scoped(internals.ops._default_graph_stack, "stack", [graph])


def as_one_shard() -> AbstractContextManager[None]:
    """Unlike tpu_shard_context, this may be nested."""
    return patching.scoped(internals.tpu_function.get_tpu_context(), "_number_of_shards", 1)


def count_seeds_with(wrap: Callable[[Any], object]) -> None:
    """From now on, random ops get their seeds from `wrap` of TensorFlow's {graph: count}."""
    seeds = internals.random_seed
    patching.permanent(seeds, "_graph_to_seed_dict", wrap(seeds._graph_to_seed_dict))


def intercept_gradients(handler: Callable[..., Any]) -> AbstractContextManager[None]:
    """Every tf.gradients call goes through this one function, an optimizer's too."""
    return patching.intercepted(internals.gradients_util, "_GradientsHelper", handler)


def wrap_gradient_functions(wrap: Callable[[Any, str], Any]) -> AbstractContextManager[None]:
    """tf.gradients and tapes get `wrap(function, op_type)` for each registered gradient function."""
    gradients = internals.ops._gradient_registry

    def look_up(plain: Callable[..., Any], registry: Any, name: str) -> Any:
        found = plain(registry, name)
        return wrap(found, name) if registry is gradients and found else found

    return patching.intercepted(type(gradients), "lookup", look_up)


def compilable_loops() -> AbstractContextManager[None]:
    """Have a loop's gradient ask for the size of an unchanging list where it needs it.

    Outside XLA, TensorFlow records that size at each forward iteration instead. The result is the
    same, but no longer a constant, and XLA then refuses the loop.
    """
    body = internals.while_v2._WhileBodyGradFuncGraph

    def in_place(
        create: Callable[..., Op],
        graph: Graph,
        op_type: str,
        inputs: Sequence[Tensor],
        *args: Any,
        **kwargs: Any,
    ) -> Op:
        forward = graph._forward_graph
        if op_type in ("TensorListElementShape", "TensorListLength") and any(
            inputs[0] is taken is given for taken, given in zip(forward.inputs, forward.outputs)
        ):
            return super(body, graph)._create_op_internal(op_type, inputs, *args, **kwargs)
        return create(graph, op_type, inputs, *args, **kwargs)

    return patching.intercepted(body, "_create_op_internal", in_place)


def loops_carrying_slices() -> AbstractContextManager[None]:
    """Let a loop's gradient collect IndexedSlices. TensorFlow's step for that no longer runs."""
    rewriter = internals.while_v2.while_v2_indexed_slices_rewriter

    def carry(
        _: object, body: Graph, result: tf.IndexedSlices, variable: Tensor, loop_vars: list[Tensor]
    ) -> list[Tensor]:
        # TF 1.15 began with a zero for row 0, which a momentum therefore moves at every step.
        shape = tf.raw_ops.VariableShape(input=variable)
        zeros = tf.zeros(tf.concat([[1], shape[1:]], 0), result.dtype)
        zeros = tf.ensure_shape(zeros, [1, *result.values.shape[1:]])
        start = tf.IndexedSlices(zeros, tf.zeros([1], result.indices.dtype), shape)
        with body.as_default():
            parts = (start.values, start.indices, start.dense_shape)
            taken = [tf.compat.v1.placeholder(t.dtype, [None, *t.shape[1:]]) for t in parts]
            # Each part of the result is a concatenation, whose first piece stands for all rows.
            joined = [part.op.inputs[0].op for part in (result.values, result.indices)]
            longer = [tf.concat([t, *op.inputs[1:-1]], 0) for t, op in zip(taken, joined)]
        so_far, after = tf.IndexedSlices(*taken), tf.IndexedSlices(*longer, taken[2])
        return rewriter._update_indexed_slices_param(body, loop_vars, start, so_far, after, result)

    return patching.intercepted(rewriter, "_rewrite_input_as_indexed_slices", carry)


def adding_attributes(
    graph: Graph, attributes: dict[str, Any]
) -> contextlib.AbstractContextManager[None]:
    """Give them to each op that is built meanwhile."""
    return graph._attr_scope(attributes)


def eager_tensors_as(convert: Callable[[Tensor], Tensor]) -> AbstractContextManager[None]:
    """A TF1 graph refuses an eager tensor. Meanwhile it gets what `convert` makes of it."""

    def as_tensor(original: Callable[..., Tensor], tensor: Tensor, *args: Any, **kw: Any) -> Tensor:
        if internals.context.executing_eagerly():
            return original(tensor, *args, **kw)
        return convert(tensor).__tf_tensor__(*args, **kw)

    return patching.intercepted(internals.ops._EagerTensorBase, "__tf_tensor__", as_tensor)


def showing_new_ops(watcher: Callable[[Op], None]) -> AbstractContextManager[None]:
    """For a while, `watcher` is shown each op that this thread builds."""

    def create_and_show(create: Callable[..., Op], *args: Any, **kwargs: Any) -> Op:
        # Under a tracing hook Python is several times slower, and this is most of what it runs.
        with patching.tracing_hook(None):
            op = create(*args, **kwargs)
            watcher(op)
        return op

    return patching.intercepted(tf.Graph, "_create_op_internal", create_and_show)


@contextlib.contextmanager
def with_untraced_checks() -> Iterator[None]:
    """These build no op, and yet make most of the calls that a tracing hook would see."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(patching.untraced(internals.ops, "executing_eagerly_outside_functions"))
        for name in ("_SatisfiesTypeConstraint", "_ExtractAttrProto", "_GetOpDef"):
            stack.enter_context(patching.untraced(internals.op_def_library, name))
        yield


def intercept_custom_gradients(handler: Callable[..., Any]) -> AbstractContextManager[None]:
    """Hand `handler` the function of a tf.custom_gradient, its arguments and its keywords."""
    return patching.intercepted(internals.custom_gradient, "_graph_mode_decorator", handler)


def graph_of_function(graph: Graph, name: str) -> Graph:
    """One of a graph's library functions, with `inputs` and `outputs`."""
    with graph.as_default():
        definition = functions(graph)[name].definition
        return internals.function_def_to_graph.function_def_to_graph(definition)


class _WithOutputs:
    """An op, as the generated function that built it sees it, with other outputs."""

    def __init__(self, op: Op, outputs: Sequence[Tensor]) -> None:
        self._op, self.outputs = op, list(outputs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._op, name)


def replacing_outputs(
    replace: Callable[[Op], Sequence[Tensor] | None],
) -> AbstractContextManager[None]:
    """For a while, whoever builds an op in this thread gets what `replace` makes of it, if anything."""

    def build(apply: Callable[..., tuple[Any, ...]], *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        structure, stateful, op, *outputs = built = apply(*args, **kwargs)
        others = replace(op)
        if others is None:
            return built
        if outputs:
            return structure, stateful, op, list(others)
        return structure, stateful, _WithOutputs(op, others)  # up to TensorFlow 2.0

    library = internals.op_def_library
    return patching.intercepted(
        getattr(library, "OpDefLibrary", library), "_apply_op_helper", build
    )


def file_functions() -> tuple[object, str]:
    """The compiled module behind tf.io.gfile, and the name of what opens a file for writing there."""
    module = internals.file_io
    if hasattr(module, "_pywrap_file_io"):
        return module._pywrap_file_io, "WritableFile"
    return module.pywrap_tensorflow, "CreateWritableFile"


def is_global_default(graph: Graph) -> bool:
    """Whether it is the default graph outside any `with graph.as_default()`."""
    return graph is internals.ops._default_graph_stack._global_default_graph


@contextlib.contextmanager
def with_tf2_tensors() -> Iterator[None]:
    """Sizes are ints and == compares elements, also after a script's disable_v2_behavior()."""
    with patching.scoped(internals.tensor_shape, "_TENSORSHAPE_V2_OVERRIDE", True):
        with patching.scoped(tf.Tensor, "_USE_EQUALITY", True):
            yield
