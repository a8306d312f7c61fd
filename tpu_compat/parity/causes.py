"""Names the likely cause of a difference, from the numbers. None means no known pattern."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

_SAMPLE = 100_000


@dataclasses.dataclass(frozen=True)
class Change:
    """One variable's value before a step, and after it on each side."""

    before: np.ndarray
    reference: np.ndarray
    candidate: np.ndarray

    def is_numeric(self) -> bool:
        return (
            np.shape(self.before) == np.shape(self.reference)
            and np.asarray(self.before).dtype.kind in "fV"
        )

    def deltas(self) -> tuple[np.ndarray, np.ndarray]:
        start = _flat(self.before)
        return _flat(self.reference) - start, _flat(self.candidate) - start


def constant_factor(pairs: Sequence[tuple[Any, Any]], slack: float = 1e-2) -> float | None:
    """k, if each second array is k times the first."""
    ours = np.concatenate([_flat(a) for a, _ in pairs])
    theirs = np.concatenate([_flat(b) for _, b in pairs])
    if ours.shape != theirs.shape or not np.isfinite(theirs).all() or not ours.any():
        return None
    factor = float(ours @ theirs / (ours @ ours))
    residual = np.linalg.norm(theirs - factor * ours)
    explained = abs(factor - 1) * np.linalg.norm(ours)
    return factor if residual <= slack * min(explained, np.linalg.norm(theirs)) else None


def of_inputs(reference: np.ndarray, candidate: np.ndarray) -> str | None:
    if np.shape(reference)[:1] != np.shape(candidate)[:1]:
        return "the batch sizes differ"
    if np.asarray(reference).dtype.kind != "f" or np.shape(reference) != np.shape(candidate):
        return None
    factor = constant_factor([(reference, candidate)])
    return f"a constant factor of {factor:.4g}: the input is scaled differently" if factor else None


def of_loss(reference: Mapping[str, Any], candidate: Mapping[str, Any], sizes: Any) -> str | None:
    ours, theirs = float(reference["loss"]), float(candidate["loss"])
    penalty, their_penalty = float(reference["penalty"]), float(candidate["penalty"])
    gap, slack = theirs - ours, 2e-6 * abs(ours)
    if not math.isfinite(gap):
        return None

    def gap_is(value: float) -> bool:
        return bool(value) and abs(gap - value) <= 1e-3 * abs(value) + slack

    if gap_is(-penalty):
        return f"the loss gap equals the regularisation terms ({penalty:.4g}): the candidate drops them"
    if gap_is(penalty):
        return (
            "a constant factor of 2 on the regularisation terms: L2's half. tf.nn.l2_loss and slim "
            "halve the sum of squares and Keras does not, so use l2(scale / 2)"
        )
    if gap_is(-penalty / 2):
        return "a constant factor of 0.5 on the regularisation terms: L2's half, applied once too often"
    if gap_is(their_penalty - penalty):
        return (
            f"the loss gap equals the difference in the regularisation terms ({penalty:.4g} against "
            f"{their_penalty:.4g})"
        )
    # One pair of numbers always has a ratio, so only a ratio that means something counts.
    for a, b in ((ours - penalty, theirs - their_penalty), (ours, theirs)):
        if a and b and (meaning := _meaning(b / a, sizes)):
            return f"a constant factor of {b / a:.4g}: {meaning}"
    return None


def of_gradients(pairs: Mapping[str, tuple[Any, Any]], name: str, sizes: Any) -> str | None:
    if not np.any(pairs[name][1]) and np.any(pairs[name][0]):
        return "a frozen variable: the candidate's gradient is zero, as behind a stop_gradient"
    for scope, among in (("", list(pairs.values())), (" on this variable", [pairs[name]])):
        if factor := constant_factor(among):
            meaning = _meaning(factor, sizes)
            return f"a constant factor of {factor:.4g}{scope}" + (f": {meaning}" if meaning else "")
    return None


def of_clipping(
    reference: Sequence[Mapping[str, Any]], candidate: Sequence[Mapping[str, Any]], after_sum: Any
) -> str | None:
    """From each replica's gradient norm before and after clipping, where the replica clips."""
    if "norms" not in reference[0] or "norms" not in candidate[0]:
        return None
    (raw, kept), (their_raw, their_kept) = (
        np.sum([replica["norms"] for replica in side], 0) / len(side)
        for side in (reference, candidate)
    )
    share, their_share = kept / max(raw, 1e-30), their_kept / max(their_raw, 1e-30)
    if len(reference) > 1 and after_sum[0] != after_sum[1]:
        first, second = ("reference", "candidate") if after_sum[1] else ("candidate", "reference")
        if min(share, their_share) < 0.999:
            return (
                f"clipping: the {first} clips each replica's gradient and then sums over "
                f"{len(reference)} replicas, while the {second} clips after the sum"
            )
        return f"clipping: only the {second} clips after the sum over replicas"
    if abs(share - their_share) > 1e-3 * share:
        return (
            f"clipping: a gradient norm of {raw:.4g} becomes {kept:.4g} in the reference and "
            f"{their_share * raw:.4g} in the candidate"
        )
    return None


def of_rates(step: int, rates: tuple[Any, Any]) -> str | None:
    if None in rates or math.isclose(*rates, rel_tol=1e-4):
        return None
    return f"the effective learning rate parts at global step {step}: {rates[0]:.6g} against {rates[1]:.6g}"


def of_momentum(step: int, curve: Any, slots: Any, candidate: Mapping[str, Any]) -> str | None:
    rates = np.interp([step - 1, step], *np.transpose(curve))
    if "Momentum" in slots and candidate.get("rate_in_velocity") and rates[0] != rates[1]:
        return (
            f"the effective learning rate parts at global step {step}, where the rate changes: "
            "Keras keeps the old rate inside its velocity and TF1 does not. Use to_keras_optimizer"
        )
    return None


def of_weights(
    step: int, changes: Mapping[str, Change], drivers: Mapping[str, Sequence[Any]], name: str
) -> str | None:
    """For weights that differ although the gradients, the clipping and the slots agree.

    `drivers` has, for each weight, what an adaptive optimizer may have in its numerator.
    """
    deltas = {key: change.deltas() for key, change in changes.items()}
    if not deltas[name][1].any():
        return "a frozen variable: the candidate's optimizer does not move it"
    if factor := constant_factor(list(deltas.values()), slack=5e-2):
        return (
            f"the effective learning rate parts at global step {step}: every update is "
            f"{factor:.4g} times the reference's"
        )
    ours, theirs = deltas[name]
    noise = 16 * np.spacing(np.abs(_flat(changes[name].reference)).astype(np.float32))
    clear = (np.abs(ours - theirs) > noise + 2e-5 * np.abs(ours)) & (ours != 0) & (theirs != 0)
    if factor := constant_factor([(changes[name].before, theirs - ours)], slack=1e-4):
        return f"weight decay: the candidate's update differs by {factor:.4g} times the weight"
    for driver in drivers.get(name, ()):
        top = _flat(driver)[clear]
        for power in (1, 2):  # epsilon outside the root, or inside it
            gaps = np.abs(top / theirs[clear]) ** power - np.abs(top / ours[clear]) ** power
            middle = np.median(gaps) if gaps.size > 1 else 0
            if middle and np.mean(np.abs(gaps - middle) < 0.2 * abs(middle)) > 0.8:
                size = "larger" if middle > 0 else "smaller"
                return f"the optimizer's epsilon is {size} in the candidate"
    return None


def of_state(name: str, change: Change) -> str | None:
    ours, theirs = change.deltas()
    what = "batch-norm statistics" if "moving" in name else "the variable"
    if not theirs.any() or not ours.any():
        side = "reference (it does not run UPDATE_OPS)" if theirs.any() else "candidate"
        return f"{what} never updated in the {side}"
    factor = constant_factor([(ours, theirs)])
    if factor and "moving" in name:
        return (
            f"batch-norm momentum: the statistics move {factor:.4g} times as far in the candidate"
        )
    return None


def first_layer(
    points: Sequence[Any], reference: Sequence[Any], candidate: Sequence[Any]
) -> tuple[str, str] | None:
    """(layer, where) of the first fingerprint of the reference's that the candidate lacks."""
    theirs = np.reshape(candidate, (-1, 4))
    prints = iter(reference)
    previous = None
    for layer, side, usable in points:
        if usable:
            ours = next(prints)
            allowed = 2e-5 * np.array([0, ours[1], ours[2], ours[1]])
            if not (np.abs(theirs - ours) <= allowed).all(axis=1).any():
                if side == "out":
                    return layer, f"the first layer that differs is {layer}"
                if previous is None:
                    return layer, f"the values differ before the first layer, {layer}"
                return (
                    previous,
                    f"the first layer that differs is {previous}, or what lies between it and {layer}",
                )
        previous = layer
    return previous and (
        previous,
        f"all layers agree up to the last, {previous}; what follows it differs",
    )


def _meaning(factor: float, sizes: Mapping[str, int]) -> str | None:
    for meaning, size in sizes.items():
        if size > 1 and any(math.isclose(factor, k, rel_tol=1e-3) for k in (size, 1 / size)):
            return meaning
    return None


def _flat(value: Any) -> np.ndarray:
    """At most a sample of a large array, always the same elements."""
    flat = np.asarray(value).reshape(-1)
    return flat[:: max(1, flat.size // _SAMPLE)].astype(np.float64)
