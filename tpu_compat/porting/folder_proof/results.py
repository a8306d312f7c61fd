"""Judges what one short call left in the port against what it left in the original."""

from __future__ import annotations

import collections
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tpu_compat.checkpoints import state
from tpu_compat.parity.judge.ledger import Ledger
from tpu_compat.parity.reference import model_end
from tpu_compat.parity.tolerance import Gap, measure, peak
from tpu_compat.porting.folder_proof import answers
from tpu_compat.porting.rehearsal.calls import Call
from tpu_compat.porting.rehearsal.short_calls import Outcome

STAGES = {
    "train": "trained weights",
    "evaluate": "evaluations",
    "predict": "predicted rows",
    "export": "served answers",
}
# These steps run free, so round-off grows. A fault of the loop moves most elements by far more.
_OF_THE_CHANGE, _LAST_BITS = 0.02, 1e-6
# A mean square this far below the largest of its kind comes of a gradient that is all round-off.
_ROUND_OFF = 1e-8
# A weight that moves by less than this share of the largest change, on both sides, moves by round-off.
_FAINT = 1e-5


def judge(ledger: Ledger, call: Call, found: Mapping[str, Any]) -> None:
    assert call.outcome
    if call.kind == "train":
        _weights(ledger, call.outcome, found)
    elif call.kind == "evaluate":
        _metrics(ledger, call, found)
    elif call.kind == "predict":
        _predictions(ledger, call.outcome, [*map(json.loads, found["rows"].item().splitlines())])
    else:
        answers.judge(ledger, call.outcome.result, found["path"])


def _weights(ledger: Ledger, outcome: Outcome, found: Mapping[str, Any]) -> None:
    assert outcome.start and outcome.end
    stage, step = STAGES["train"], state.global_step(outcome.end)
    if found.get("step") != step:
        return ledger.fail(
            stage,
            "global_step",
            f"{step} against {found.get('step')}",
            "the loop takes other steps, or does not save",
        )
    ledger.enter(stage, "global_step", Gap(0, 0))
    prefixes = outcome.start, outcome.end

    def original(weight: Mapping[str, Any]) -> list[np.ndarray]:
        """Before and after the original's steps."""
        name, corner = weight["name"], weight.get("corner", ())
        part = tuple(slice(at, at + size) for at, size in zip(corner, weight["value"].shape))
        return [state.read(each, [name])[name][part] for each in prefixes]

    noise = _moved_by_round_off(outcome.end, {each["name"] for each in found["weights"]})
    weights = [each for each in found["weights"] if each["name"] not in noise]
    largest = max((peak(end - start) for start, end in map(original, weights)), default=0)
    for each in weights:
        name, actual, (start, expected) = each["name"], each["value"], original(each)
        if 0 < max(peak(expected - start), peak(actual - start)) < _FAINT * largest:
            continue  # as for a bias that the loss does not depend on
        change, error = np.abs(expected - start), np.abs(expected - actual)
        is_off = ~(
            error <= _OF_THE_CHANGE * (change + 0.1 * peak(change)) + _LAST_BITS * np.abs(expected)
        )
        moved = np.count_nonzero((change > 0) | is_off)
        detail = (
            f"{is_off.sum()} of the {moved} elements that moved differ, by up to {peak(error):.3g}"
        )
        gap = Gap(2 * is_off.sum() / max(moved, 1), peak(error), detail)
        ledger.enter(
            stage,
            name,
            gap,
            lambda: "the loop feeds other batches, or does more than to call train_step",
        )


def _moved_by_round_off(checkpoint: str, weights: set[str]) -> set[str]:
    """Adam takes whole steps even then, as for a bias before batch norm, and their signs are chance."""
    peaks: dict[str, dict[str, float]] = collections.defaultdict(dict)
    for name in state.shapes(checkpoint):
        owner, _, slot = name.rpartition("/")
        if owner in weights:
            peaks[slot][owner] = peak(state.read(checkpoint, [name])[name])
    return {
        name
        for each in peaks.values()
        for name, size in each.items()
        if 0 < size < _ROUND_OFF * max(each.values())
    }


def _metrics(ledger: Ledger, call: Call, found: Mapping[str, Any]) -> None:
    assert call.outcome
    stage, expected = STAGES["evaluate"], call.outcome.result
    folder = "_".join(filter(None, ["eval", call.keywords["name"]]))
    events = {
        tag: value
        for *place, value in found["events"]
        for at, tag, step in [place]
        if (at, step) == (folder, expected["global_step"])
    }
    for name, value in expected.items():
        if isinstance(value, bytes):
            continue  # a summary
        is_scalar = not np.ndim(value) and name != "global_step"
        if name not in found["metrics"] or is_scalar and name not in events:
            ledger.fail(
                stage, name, f"the port's {folder}/ lacks it at step {expected['global_step']}"
            )
        else:
            ledger.enter(
                stage,
                name,
                measure(value, np.float32(events[name]) if is_scalar else found["metrics"][name]),
            )


def _predictions(ledger: Ledger, outcome: Outcome, rows: list[dict[str, Any]]) -> None:
    stage, expected = STAGES["predict"], []
    for batch in map(model_end.by_prediction_name, outcome.result):
        sizes = {np.shape(each)[:1] for each in batch.values()}
        expected += (
            [batch]
            if len(sizes) > 1 or () in sizes
            else [dict(zip(batch, row)) for row in zip(*batch.values())]
        )
    forms = [f"{len(side)} rows of {sorted(side[0]) if side else []}" for side in (expected, rows)]
    if forms[0] != forms[1]:
        return ledger.fail(stage, "predictions.jsonl", " against ".join(forms))
    ledger.enter(stage, "predictions.jsonl", Gap(0, 0))
    for key in expected[0] if expected else ():
        columns = [
            [
                np.asarray(row[key], object if isinstance(row[key], bytes) else None)
                for row in expected
            ],
            [row[key] for row in rows],
        ]
        if columns[0][0].dtype.hasobject:
            columns[1] = [
                np.array(
                    tf.nest.map_structure(lambda text: text.encode(errors="surrogateescape"), each),
                    object,
                )
                for each in columns[1]
            ]
        one, other = (np.concatenate([np.ravel(each) for each in side]) for side in columns)
        ledger.enter(
            stage, key, measure(one, other.astype(one.dtype) if one.dtype.kind == "f" else other)
        )
