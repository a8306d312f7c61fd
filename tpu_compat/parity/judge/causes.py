"""Names the likely cause of a difference, from the numbers. None means no known pattern."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tpu_compat.optimizers import table
from tpu_compat.parity.reference.messages import Curve, Facts, ReplicaStep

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


class Losses(NamedTuple):
    """One side's loss, and the part of it that is regularisation."""

    total: np.floating
    penalty: np.floating


def constant_factor(
    pairs: Sequence[tuple[np.ndarray, np.ndarray]], slack: float = 1e-2
) -> float | None:
    """k, if each second array is k times the first."""
    expected = np.concatenate([_flat(a) for a, _ in pairs])
    actual = np.concatenate([_flat(b) for _, b in pairs])
    if expected.shape != actual.shape or not np.isfinite(actual).all() or not expected.any():
        return None
    factor = float(expected @ actual / (expected @ expected))
    residual = np.linalg.norm(actual - factor * expected)
    explained = abs(factor - 1) * np.linalg.norm(expected)
    return factor if residual <= slack * min(explained, np.linalg.norm(actual)) else None


def of_inputs(reference: np.ndarray, candidate: np.ndarray) -> str | None:
    if np.shape(reference)[:1] != np.shape(candidate)[:1]:
        return "the batch sizes differ"
    if np.asarray(reference).dtype.kind != "f" or np.shape(reference) != np.shape(candidate):
        return None
    factor = constant_factor([(reference, candidate)])
    return f"a constant factor of {factor:.4g}: the input is scaled differently" if factor else None


def of_loss(reference: Losses, candidate: Losses, sizes: Mapping[str, int]) -> str | None:
    expected, actual = float(reference.total), float(candidate.total)
    penalty, candidate_penalty = float(reference.penalty), float(candidate.penalty)
    gap, slack = actual - expected, 2e-6 * abs(expected)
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
    if gap_is(candidate_penalty - penalty):
        return (
            f"the loss gap equals the difference in the regularisation terms ({penalty:.4g} against "
            f"{candidate_penalty:.4g})"
        )
    # One pair of numbers always has a ratio, so only a ratio that means something counts.
    for a, b in ((expected - penalty, actual - candidate_penalty), (expected, actual)):
        if a and b and (meaning := _meaning(b / a, sizes)):
            return f"a constant factor of {b / a:.4g}: {meaning}"
    return None


def of_gradients(
    pairs: Mapping[str, tuple[np.ndarray, np.ndarray]], name: str, sizes: Mapping[str, int]
) -> str | None:
    expected, actual = pairs[name]
    if np.any(expected) and not np.any(actual):
        return "a frozen variable: the candidate's gradient is zero, as behind a stop_gradient"
    for scope, among in (("", list(pairs.values())), (" on this variable", [pairs[name]])):
        if factor := constant_factor(among):
            meaning = _meaning(factor, sizes)
            return f"a constant factor of {factor:.4g}{scope}" + (f": {meaning}" if meaning else "")
    return None


def of_clipping(
    reference: Sequence[ReplicaStep], candidate: Sequence[ReplicaStep], after_sum: Sequence[bool]
) -> str | None:
    """From each replica's gradient norm before and after clipping, where the replica clips."""
    if "norms" not in reference[0] or "norms" not in candidate[0]:
        return None
    (raw, kept), (candidate_raw, candidate_kept) = (
        np.sum([replica["norms"] for replica in side], 0) / len(side)
        for side in (reference, candidate)
    )
    share, candidate_share = kept / max(raw, 1e-30), candidate_kept / max(candidate_raw, 1e-30)
    if len(reference) > 1 and after_sum[0] != after_sum[1]:
        first, second = ("reference", "candidate") if after_sum[1] else ("candidate", "reference")
        if min(share, candidate_share) < 0.999:
            return (
                f"clipping: the {first} clips each replica's gradient and then sums over "
                f"{len(reference)} replicas, while the {second} clips after the sum"
            )
        return f"clipping: only the {second} clips after the sum over replicas"
    if abs(share - candidate_share) > 1e-3 * share:
        return (
            f"clipping: a gradient norm of {raw:.4g} becomes {kept:.4g} in the reference and "
            f"{candidate_share * raw:.4g} in the candidate"
        )
    return None


def of_rates(step: int, reference: float | None, candidate: float | None) -> str | None:
    if reference is None or candidate is None or math.isclose(reference, candidate, rel_tol=1e-4):
        return None
    return f"the effective learning rate parts at global step {step}: {reference:.6g} against {candidate:.6g}"


def of_momentum(step: int, curve: Curve, slots: Sequence[str], candidate: Facts) -> str | None:
    rates = np.interp([step - 1, step], *np.transpose(curve))
    if table.ACCUMULATOR in slots and candidate.get("rate_in_velocity") and rates[0] != rates[1]:
        return (
            f"the effective learning rate parts at global step {step}, where the rate changes: "
            "Keras keeps the old rate inside its velocity and TF1 does not. Use to_keras_optimizer"
        )
    return None


def of_weights(
    step: int, changes: Mapping[str, Change], drivers: Mapping[str, Sequence[np.ndarray]], name: str
) -> str | None:
    """For weights that differ although the gradients, the clipping and the slots agree.

    `drivers` has, for each weight, what an adaptive optimizer may have in its numerator.
    """
    deltas = {key: change.deltas() for key, change in changes.items()}
    expected, actual = deltas[name]
    if not actual.any():
        return "a frozen variable: the candidate's optimizer does not move it"
    if factor := constant_factor(list(deltas.values()), slack=5e-2):
        return (
            f"the effective learning rate parts at global step {step}: every update is "
            f"{factor:.4g} times the reference's"
        )
    noise = 16 * np.spacing(np.abs(_flat(changes[name].reference)).astype(np.float32))
    clear = (
        (np.abs(expected - actual) > noise + 2e-5 * np.abs(expected))
        & (expected != 0)
        & (actual != 0)
    )
    if factor := constant_factor([(changes[name].before, actual - expected)], slack=1e-4):
        return f"weight decay: the candidate's update differs by {factor:.4g} times the weight"
    for driver in drivers.get(name, ()):
        top = _flat(driver)[clear]
        for power in (1, 2):  # epsilon outside the root, or inside it
            gaps = np.abs(top / actual[clear]) ** power - np.abs(top / expected[clear]) ** power
            middle = np.median(gaps) if gaps.size > 1 else 0
            if middle and np.mean(np.abs(gaps - middle) < 0.2 * abs(middle)) > 0.8:
                size = "larger" if middle > 0 else "smaller"
                return f"the optimizer's epsilon is {size} in the candidate"
    return None


def of_state(name: str, change: Change) -> str | None:
    expected, actual = change.deltas()
    what = "batch-norm statistics" if "moving" in name else "the variable"
    if not actual.any() or not expected.any():
        side = "reference (it does not run UPDATE_OPS)" if actual.any() else "candidate"
        return f"{what} never updated in the {side}"
    factor = constant_factor([(expected, actual)])
    if factor and "moving" in name:
        return (
            f"batch-norm momentum: the statistics move {factor:.4g} times as far in the candidate"
        )
    return None


def is_among(fingerprint: np.ndarray, others: Sequence[np.ndarray]) -> bool:
    allowed = 2e-5 * np.array([0, fingerprint[1], fingerprint[2], fingerprint[1]])
    return bool((np.abs(np.reshape(others, (-1, 4)) - fingerprint) <= allowed).all(axis=1).any())


def first_layer(
    points: Sequence[tuple[str, str, bool]],
    reference: Sequence[np.ndarray],
    candidate: Sequence[np.ndarray],
) -> tuple[str, str] | None:
    """(layer, where) of the first fingerprint of the reference's that the candidate lacks."""
    prints = iter(reference)
    previous = None
    for layer, side, usable in points:
        if usable:
            if not is_among(next(prints), candidate):
                if side == "out":
                    return layer, f"the first layer that differs is {layer}"
                if previous is None:
                    return layer, f"the values differ before the first layer, {layer}"
                return (
                    previous,
                    f"the first layer that differs is {previous}, or what lies between it and {layer}",
                )
        previous = layer
    if previous is None:
        return None
    return previous, f"all layers agree up to the last, {previous}; what follows it differs"


def _meaning(factor: float, sizes: Mapping[str, int]) -> str | None:
    for meaning, size in sizes.items():
        if size > 1 and any(math.isclose(factor, k, rel_tol=1e-3) for k in (size, 1 / size)):
            return meaning
    return None


def _flat(value: np.ndarray) -> np.ndarray:
    """At most a sample of a large array, always the same elements."""
    flat = np.asarray(value).reshape(-1)
    return flat[:: max(1, flat.size // _SAMPLE)].astype(np.float64)
