"""Tries the known causes of a different update in turn, on what a phase knows of both sides."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from tpu_compat.optimizers import table
from tpu_compat.parity.judge import causes
from tpu_compat.parity.judge.compared_step import ComparedStep, total_gradient
from tpu_compat.parity.judge.phase import Phase, Replicas
from tpu_compat.parity.reference.messages import Facts
from tpu_compat.parity.tolerance import Gap


def explain(
    phase: Phase,
    step: ComparedStep,
    changes: Mapping[str, causes.Change],
    gaps: Mapping[str, Gap],
    name: str,
) -> str | None:
    """Why the weight or slot `name` ends the step elsewhere, if a cause fits."""
    inventory, at = phase.variables.reference, phase.ledger.global_step
    lacking = phase.variables.unpaired_slots()
    if kinds := {inventory.slots[n].slot for n in lacking} - {
        *phase.candidate.facts.get("needless_slots", ())
    }:
        return f"another optimizer: the candidate keeps no {', '.join(sorted(kinds))} slots"
    curve = phase.facts["rate"]
    rates = (
        float(np.interp(at, *np.transpose(curve))) if curve else None,
        phase.candidate.rate(at),
    )
    if cause := causes.of_rates(at, *rates) or clipping(phase, step):
        return cause
    if curve and (
        cause := causes.of_momentum(at, curve, inventory.slot_kinds, phase.candidate.facts)
    ):
        return cause
    owner = inventory.slots[name].variable if name in inventory.slots else name
    rows = list(step.reference[0]["gradients"].get(owner, []))[1:]
    if rows and len(np.unique(rows)) < np.size(rows) and phase.candidate.facts.get("squares_uses"):
        return (
            "sparse gradients: Keras 3 squares each use of a row, and TF1 their sum. Use "
            "to_keras_optimizer"
        )
    if name not in inventory.trainable:
        return None
    moments = [
        n
        for n, (_, slot) in inventory.slots.items()
        if n in gaps and not table.follows_update(slot)
    ]
    if not all(gaps[n].ok for n in moments):
        return None
    if cause := _other_rule(phase.facts, phase.candidate.facts):
        return cause
    weights = {n: change for n, change in changes.items() if n in inventory.trainable}
    drivers = [changes[n].reference for n in moments if inventory.slots[n].variable == name][:1]
    if drivers and name in step.reference[0]["gradients"]:
        drivers.append(total_gradient(step.reference, name, step.before[name]))
    return causes.of_weights(at, weights, {name: drivers}, name)


def clipping(phase: Phase, step: ComparedStep) -> str | None:
    after_sum = [
        facts.get("clips_after_sum", False) for facts in (phase.facts, phase.candidate.facts)
    ]
    return causes.of_clipping(step.reference, step.candidate, after_sum)


def has_clipped(side: Replicas) -> bool:
    return any("norms" in each and each["norms"][1] < 0.999 * each["norms"][0] for each in side)


def _other_rule(reference: Facts, candidate: Facts) -> str | None:
    """For weights that part although the slots agree."""
    old, new = reference.get("nesterov"), candidate.get("nesterov")
    if None not in (old, new) and old != new:
        return f"Nesterov momentum: only the {'reference' if old else 'candidate'} has it"
    old, new = reference.get("corrects_bias"), candidate.get("corrects_bias")
    if None not in (old, new) and old != new:
        advice = "" if old else ". BERT's optimizer does not; to_keras_optimizer gives its rule"
        side = "reference" if old else "candidate"
        return f"bias correction: only the {side} divides Adam's moments by 1 - beta^step{advice}"
    return None
