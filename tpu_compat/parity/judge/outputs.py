"""Pairs the two sides' outputs, and judges them."""

from __future__ import annotations

import dataclasses

import numpy as np

from tpu_compat.parity.candidate.protocol import Candidate
from tpu_compat.parity.judge.ledger import Explain, Ledger
from tpu_compat.parity.reference.messages import Facts, ReplicaStep
from tpu_compat.parity.tolerance import Gap, measure, other_form


def judge_outputs(
    ledger: Ledger,
    stage: str,
    reference: ReplicaStep,
    candidate: ReplicaStep,
    sides: tuple[Facts, Candidate],
    explain: Explain | None = None,
    loss_agrees: bool = False,
) -> None:
    """A port may end where the loss begins (the logits) or where PREDICT ends, and return more."""
    facts, side = sides
    expected = {**reference.get("outputs", {}), **reference.get("tail", {})}
    actual = {**candidate.get("outputs", {}), **candidate.get("tail", {})}
    if not expected or not actual:
        return
    closest: dict[str, tuple[str, Gap]] = {}
    for name, value in actual.items():
        alike = {
            key: _gap(other, value, facts.get("coarsest", ""), stage)
            for key, other in expected.items()
            if key == name or (name not in expected and np.size(other) == np.size(value))
        }
        if alike:
            closest[name] = min(alike.items(), key=lambda item: (not item[1].ok, item[1].largest))
    agreeing = {name for name, (_, gap) in closest.items() if gap.ok}
    # A mask that both sides only hand through shows nothing of the model.
    inputs = reference["inputs"].values()
    shown = any(not any(np.array_equal(actual[n], given) for given in inputs) for n in agreeing)
    # Where a side's end was searched for, the two may have been found at different points.
    unsure = loss_agrees and (side.is_graph or facts.get("end_is_guessed"))
    judged = 0
    for name in actual:
        is_extra = (
            shown and name not in ledger.paired_outputs and (loss_agrees or stage != "forward")
        )
        if name not in expected and name not in agreeing and unsure:
            ledger.skip(f"the candidate's output {name}: the loss agrees, and it has no partner")
        elif name not in closest or (name not in expected and name not in agreeing and is_extra):
            if stage == "predictions" or not side.stores_start:  # or else only its loss reads it
                ledger.skip(f"the candidate's output {name}: the reference has none like it")
        else:
            ledger.enter(stage, *closest[name], explain)
            judged += 1
    # Zeros, as a linear model gives them at first, agree by chance.
    ledger.paired_outputs |= {name for name in agreeing if np.count_nonzero(actual[name])}
    lacking = [n for n in reference["tail"] if n not in actual] if stage == "predictions" else []
    if not (judged or unsure) or (lacking and side.is_whole):
        name = (lacking or list(expected))[0]
        detail = f"shape {np.shape(expected[name])}, and the candidate has no such output"
        ledger.fail(stage, name, detail)


def _gap(expected: np.ndarray, actual: np.ndarray, coarsest: str, stage: str) -> Gap:
    """A prediction's type and shape are what its reader gets. A loss takes what it is given."""
    gap = measure(expected, actual, coarsest=coarsest)
    form = other_form(expected, actual) if stage == "predictions" and gap.ok else None
    return dataclasses.replace(form, largest=gap.largest) if form else gap
