"""tf.contrib.seq2seq. A decoder's loop is one call, and what its cell does in a step is a function."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from tpu_compat.graph import walk
from tpu_compat.porting.ir import dataflow
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.types import PYTHON
from tpu_compat.porting.lifting import table
from tpu_compat.porting.lifting.lifter import Lifter
from tpu_compat.porting.lifting.table import Declined, Statement, call_rule
from tpu_compat.porting.rules.flow import as_result, function
from tpu_compat.porting.tracing.functions import COND, LOOP
from tpu_compat.porting.tracing.records import Body, Call
from tpu_compat.types import Nest, Tensor

_BASIC, _BEAM = "basic_decoder.step", "beam_search_decoder.step"
_FOLLOWING, _SAMPLING = "helper.next_inputs", "helper.maybe_sample"
table.watch(_BASIC, _BEAM, _FOLLOWING, _SAMPLING, "basic_decoder.__init__")
table.defer("helper.__init__", "beam_search_decoder.__init__")


def _given(lift: Lifter, made: object) -> Mapping[str, Any]:
    """Its constructor's arguments."""
    call = lift.trace.made.get(id(made))
    if call is None or not type(made).__module__.startswith("tensorflow.contrib."):
        raise Declined(f"its {type(made).__name__} is the project's own")
    return call.arguments


def _inner(lift: Lifter, outer: Call, name: str, parent: str = "") -> Call:
    """The last call of that name inside `outer`."""
    for op in reversed(lift.trace.ops[outer.first : outer.end]):
        for call in (each for each in lift.trace.calls_around(op) if each.name == name):
            if outer in call.chain() and parent in ("", getattr(call.parent, "name", "")):
                return call
    raise Declined(f"it made no call of {name}")


def _named(lift: Lifter, call: Call, code: ir.Expr, name: str) -> ir.Ref:
    node = lift.add(code, name, call.first)
    node.names, node.type = [((), call.place.scope, name)], PYTHON
    return ir.Ref(node)


def _embed(lift: Lifter, call: Call, branch: Body, ids: Tensor, embedded: Tensor) -> ir.Func:
    """The helper's function from ids to inputs, which it ran in a cond in the loop."""
    loop, _ = lift.inside(_inner(lift, call, LOOP).arguments["body"])
    loop.lift([])
    made = function(loop, Body(branch.graph, (ids,), embedded, "embed"), [ids], [embedded])
    if loop.nodes:
        raise Declined("its embedding is computed inside the loop")
    made.block.params[0].hint = "ids"
    return made


def _greedy(lift: Lifter, call: Call, given: Mapping[str, Any], cond: Call) -> ir.Expr:
    branch = cond.arguments[1]
    inner = [(t, own) for t, own in branch.graph.captures if t.graph is cond.graph]
    ids = [own for t, own in inner if t.dtype == tf.int32 and t.op.type != "Placeholder"]
    if len(ids) != 1:
        raise Declined("its embedding takes more than the ids")
    embed = _embed(lift, call, branch, ids[0], branch.result)
    tokens = (lift.argument(given[name], name) for name in ("start_tokens", "end_token"))
    return ir.invoke("GreedyEmbeddingHelper", embed, *tokens)


def _helper(lift: Lifter, call: Call, helper: object) -> ir.Expr:
    kind, given = type(helper).__name__, _given(lift, helper)
    if kind == "GreedyEmbeddingHelper":
        return _greedy(lift, call, given, _inner(lift, call, COND, _FOLLOWING))
    is_known = kind in ("TrainingHelper", "ScheduledEmbeddingTrainingHelper")
    if not is_known or given.get("seed") or given.get("scheduling_seed"):
        raise Declined(f"ports have no class for its {kind}, or it is seeded")
    if not tf.is_symbolic_tensor(given["inputs"]) or given["inputs"].shape.rank != 3:
        raise Declined("its inputs are no sequence of vectors")
    parts = [lift.value(given["inputs"]), lift.argument(given["sequence_length"])]
    if kind != "TrainingHelper":
        sampling = _inner(lift, call, _SAMPLING)
        ends = (sampling.final[name] for name in ("sample_ids_sampling", "sampled_next_inputs"))
        parts.append(_embed(lift, call, Body(sampling.graph, (), None), *ends))
        parts.append(lift.argument(given["sampling_probability"], "sampling_probability"))
    return ir.invoke(kind, *parts, time_major=ir.Lit(bool(given["time_major"]), default=False))


def _step(
    lift: Lifter, call: Call, step: Call, old: Sequence[Nest], new: Sequence[Nest], wanted: set[int]
) -> tuple[ir.Ref, list[int]]:
    """The function, and the places of those parts of the state that the logits or the `wanted` need."""
    inputs, logits, kept = step.final["inputs"], step.final["cell_outputs"], set(wanted)
    if (
        not all(tf.is_symbolic_tensor(each) for each in (inputs, logits))
        or logits.dtype != tf.float32
    ):
        raise Declined("its cell takes or gives more than one float32 tensor")
    for _ in old:
        above = walk.data_ancestors([logits, *lift.tensors_in([new[at] for at in kept])])
        kept |= {at for at, each in enumerate(old) if next(lift.tensors_in(each)).op in above}
    params, results = (
        [first, *(e[at] for at in sorted(kept))] for first, e in ((inputs, old), (logits, new))
    )
    made = function(lift, Body(step.graph, (), results, "step"), params, results, ir.tupled)
    for node, hint in zip(made.block.params, ["inputs", *["state"] * len(kept)]):
        node.hint = hint
    dataflow.prune(made.block)
    return _named(lift, call, made, "step"), sorted(kept)


def _unsplit(state: Nest) -> list[Tensor]:
    """With a row for each beam of each example, as the cell has it."""
    parts = tf.nest.flatten(state)
    if not all(map(tf.is_symbolic_tensor, parts)):
        raise Declined("its beams keep a history")
    return [each.op.inputs[0] if each.shape.rank > 2 else each for each in parts]


@call_rule("decoder.dynamic_decode")
def _decoded(lift: Lifter, call: Call) -> Statement:
    decoder, (outputs, final, lengths) = call.arguments["decoder"], call.result
    given, kind = _given(lift, decoder), type(decoder).__name__
    if not lift.portable or kind not in ("BasicDecoder", "BeamSearchDecoder"):
        raise Declined(f"ports have no function for a {kind}, or this is the plain version")
    options = {
        "maximum_iterations": lift.argument(call.arguments["maximum_iterations"], "size"),
        "time_major": ir.Lit(bool(call.arguments["output_time_major"]), default=False),
    }
    if kind == "BasicDecoder":
        step, ends = _inner(lift, call, _BASIC), tf.nest.flatten(final)
        helper = _helper(lift, call, given["helper"])
        wanted = {at for at, e in enumerate(ends) if any(map(lift.is_needed, lift.tensors_in(e)))}
        old, new = (tf.nest.flatten(e) for e in (step.arguments["state"], step.final["cell_state"]))
        stepping, kept = _step(lift, call, step, old, new, wanted)
        options["impute_finished"] = ir.Lit(bool(call.arguments["impute_finished"]), default=False)
        name, results = "dynamic_decode", (*outputs, [ends[at] for at in kept], lengths)
    else:
        if given["coverage_penalty_weight"] or call.arguments["impute_finished"]:
            raise Declined("it has a coverage penalty, or imputes finished beams")
        step = _inner(lift, call, _BEAM)
        helper = _greedy(lift, call, given, _inner(lift, call, COND, _BEAM))
        old, new = (
            tf.nest.flatten(step.final["cell_state"]),
            _unsplit(step.final["next_cell_state"]),
        )
        stepping, kept = _step(lift, call, step, old, new, set())
        options |= {k: lift.argument(given[k], k) for k in ("beam_width", "length_penalty_weight")}
        scores = outputs.beam_search_decoder_output.scores
        name, results = "beam_search", (outputs.predicted_ids, scores, final.lengths)
    start = tf.nest.flatten(given["initial_state"])
    state = ir.listed(as_result(lift, start[at]) for at in kept)
    decoded = ir.invoke(name, stepping, _named(lift, call, helper, "helper"), state, **options)
    return Statement(decoded, results, hint="decoded", is_pinned=True, checks_inputs=False)


@call_rule("attention_wrapper._prepare_memory")
def _memory(lift: Lifter, call: Call) -> Statement:
    memory, lengths = call.arguments["memory"], call.arguments["memory_sequence_length"]
    if not tf.is_symbolic_tensor(memory) or memory.shape.rank != 3 or lengths is None:
        raise Declined("its memory is no sequence of vectors with lengths")
    masked = ir.invoke("masked_memory", lift.value(memory), lift.argument(lengths))
    return Statement(masked, hint="values")


@call_rule("attention_wrapper._maybe_mask_score")
def _masked(lift: Lifter, call: Call) -> Statement:
    given = call.arguments
    if given["memory_sequence_length"] is None or tf.is_tensor(given["score_mask_value"]):
        raise Declined("it has no lengths, or its filling is computed")
    fill = ir.Lit(float(given["score_mask_value"]), default=float("-inf"))
    parts = (lift.argument(given[name]) for name in ("score", "memory_sequence_length"))
    return Statement(ir.invoke("masked_scores", *parts, fill=fill), hint="scores")


@call_rule("attention_wrapper._luong_score")
def _luong(lift: Lifter, call: Call) -> Statement:
    given = call.arguments
    scores = ir.invoke("luong_scores", lift.value(given["query"]), lift.value(given["keys"]))
    scale = [] if given["scale"] is None else [lift.operand(given["scale"])]
    return Statement(ir.operation("*", *scale, scores), hint="scores")


@call_rule("attention_wrapper._bahdanau_score")
def _bahdanau(lift: Lifter, call: Call) -> Statement:
    parts = (lift.operand(each) for each in call.arguments.values() if each is not None)
    return Statement(ir.invoke("bahdanau_scores", *parts), hint="scores")


@call_rule("beam_search_decoder._tile_batch")
def _tiled(lift: Lifter, call: Call) -> Statement:
    parts = lift.argument(call.arguments["t"]), lift.argument(call.arguments["multiplier"], "size")
    return Statement(ir.invoke("tile_batch", *parts), hint="tiled")
