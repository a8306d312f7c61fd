"""Tries the known causes of a different update in turn, on what a phase knows of both sides."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from tpu_compat.optimizers import table
from tpu_compat.parity.judge import causes
from tpu_compat.parity.judge.compared_step import ComparedStep, total_gradient
from tpu_compat.parity.judge.phase import Phase
from tpu_compat.parity.judge.tolerance import Gap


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
    if name not in inventory.trainable:
        return None
    moments = [
        n
        for n, (_, slot) in inventory.slots.items()
        if n in gaps and not table.follows_update(slot)
    ]
    if not all(gaps[n].ok for n in moments):
        return None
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
