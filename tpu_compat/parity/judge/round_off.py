"""Measures how far round-off moves a result, by changing the last bits of the weights."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from tpu_compat.parity.candidate.protocol import Candidate
from tpu_compat.parity.reference.messages import Arrays
from tpu_compat.parity.tolerance import PRECISION

# Seeds, in pairs of opposite sign: a ReLU that lies at its switch falls over in one of the two.
_SEEDS = (1, -1, 2, -2)
_ULPS = 4
# How many times the largest effect of such a change may be round-off.
_MARGIN = 8

Nudge = Callable[[Candidate], None]


def within_reach(
    own: Arrays, other: Arrays, rerun: Callable[[Nudge], Arrays], margin: float = _MARGIN
) -> dict[str, float]:
    """The values of `own` that round-off could move to `other`, and how far it could move each.

    `rerun` computes `own` again, and calls what it is given on the candidate before it does.
    """
    reach = dict.fromkeys(own, 0.0)
    distances = {name: distance(value, other.get(name)) for name, value in own.items()}
    for seed in _SEEDS:
        if all(distances[name] <= reach[name] for name in own):
            break
        nudged = rerun(nudging(seed))
        for name, value in own.items():
            reach[name] = max(reach[name], margin * distance(value, nudged[name]))
    return {name: far for name, far in reach.items() if distances[name] <= far}


def distance(one: np.ndarray, other: np.ndarray | None) -> float:
    if other is None or np.size(one) != np.size(other):
        return math.inf
    one, other = np.ravel(one), np.ravel(other)
    unequal = one != other
    if one.dtype.name not in PRECISION:
        return math.sqrt(np.count_nonzero(unequal))
    wide = np.complex128 if one.dtype.kind == "c" else np.float64
    norm = float(np.linalg.norm(one[unequal].astype(wide) - other[unequal].astype(wide)))
    return math.inf if math.isnan(norm) else norm


def nudging(seed: int, ulps: int = _ULPS) -> Nudge:
    random = np.random.default_rng(abs(seed))

    def nudge(candidate: Candidate) -> None:
        for name in (each["name"] for each in candidate.facts["variables"] if each["trainable"]):
            value = candidate.read(name)
            if value.dtype.name in PRECISION:
                size = np.sign(seed) * ulps * PRECISION[value.dtype.name][1]
                factor = 1 + size * random.uniform(-1, 1, value.shape)
                candidate.load({name: np.asarray(value * factor).astype(value.dtype)})

    return nudge
