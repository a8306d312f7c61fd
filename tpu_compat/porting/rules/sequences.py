"""Losses and decoders of whole sequences: CRF and CTC."""

from __future__ import annotations

import tensorflow as tf

from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.lifting.lifter import Lifter
from tpu_compat.porting.lifting.table import Declined, Statement, call_rule
from tpu_compat.porting.tracing.records import Call
from tpu_compat.types import Tensor


def _require_logits(lift: Lifter, logits: Tensor) -> None:
    is_known = tf.is_symbolic_tensor(logits) and logits.shape.rank == 3 and logits.shape[2]
    if not (lift.portable and is_known and logits.dtype == tf.float32):
        raise Declined("its scores are no float32 sequence, or this is the plain version")


@call_rule("crf.crf_log_likelihood")
def _crf_likelihood(lift: Lifter, call: Call) -> Statement:
    given, (likelihood, transitions) = call.arguments, call.result
    _require_logits(lift, given["inputs"])
    parts = (given["inputs"], given["tag_indices"], given["sequence_lengths"], transitions)
    called = ir.invoke("crf_log_likelihood", *map(lift.operand, parts))
    return Statement(called, likelihood, hint="log_likelihood")


@call_rule("crf.crf_decode")
def _crf_decode(lift: Lifter, call: Call) -> Statement:
    given = call.arguments
    _require_logits(lift, given["potentials"])
    parts = (given[name] for name in ("potentials", "transition_params", "sequence_length"))
    return Statement(ir.invoke("crf_decode", *map(lift.operand, parts)), hint="tags")


@call_rule("ctc_ops.ctc_loss")
def _ctc_loss(lift: Lifter, call: Call) -> Statement:
    given = call.arguments
    unusual = given["preprocess_collapse_repeated"] or given["ignore_longer_outputs_than_inputs"]
    if unusual or not given["ctc_merge_repeated"]:
        raise Declined("TensorFlow 2's ctc_loss has not its options")
    logits = given["logits"] if given["inputs"] is None else given["inputs"]
    losses = ir.invoke(
        "tf.nn.ctc_loss",
        lift.argument(given["labels"]),
        lift.argument(logits),
        label_length=ir.Const(None),
        logit_length=lift.argument(given["sequence_length"]),
        logits_time_major=ir.Lit(bool(given["time_major"]), default=True),
        blank_index=ir.Const(-1),
    )
    return Statement(losses, hint="losses")


@call_rule("ctc_ops.ctc_beam_search_decoder")
def _ctc_beam_search(lift: Lifter, call: Call) -> Statement:
    given = call.arguments
    if given["merge_repeated"]:
        raise Declined("TensorFlow 2's ctc_beam_search_decoder has no merge_repeated")
    parts = (lift.argument(given[name]) for name in ("inputs", "sequence_length"))
    widths = {name: lift.argument(given[name], name) for name in ("beam_width", "top_paths")}
    return Statement(ir.invoke("tf.nn.ctc_beam_search_decoder", *parts, **widths), hint="decoded")
