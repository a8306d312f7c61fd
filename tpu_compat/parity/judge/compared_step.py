"""One training step as both sides took it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import numpy as np

from tpu_compat.parity.candidate.protocol import Given, dense
from tpu_compat.parity.judge.phase import Replicas
from tpu_compat.parity.reference.messages import Arrays
from tpu_compat.parity.tolerance import Gap, measure, peak

# The reference's and the candidate's gradient, by the reference's name.
Pairs = Mapping[str, tuple[np.ndarray, np.ndarray]]


@dataclasses.dataclass(frozen=True)
class ComparedStep:
    """Each side's replicas, and the variables before and after."""

    reference: Replicas
    candidate: Replicas
    given: Sequence[Given]
    before: Arrays
    reference_after: Arrays
    candidate_after: Arrays

    @property
    def sides(self) -> tuple[Replicas, Replicas]:
        return self.reference, self.candidate

    def factors(self) -> dict[str, int]:
        """The factors by which a port's loss is often off, each under its explanation."""
        first = self.reference[0]
        shapes = [np.shape(v) for v in [*first["outputs"].values(), *first["inputs"].values()]]
        shape = next((shape for shape in shapes if shape), (1,))
        replicas = len(self.reference)
        return {
            f"the replica count ({replicas}): a sum against a mean over replicas": replicas,
            f"a sum against a mean over the batch of {shape[0]}": shape[0],
            f"a sum against a mean over the global batch of {shape[0] * replicas}": shape[0]
            * replicas,
            f"a sum against a mean over the {shape[-1]} outputs": shape[-1],
            "a sum against a mean over all elements": int(np.prod(shape)),
            "a sum against a mean over all positions": int(np.prod(shape[:-1])),
            "L2's half: tf.nn.l2_loss halves the sum of squares": 2,
        }


def total_gradient(replicas: Replicas, name: str, like: np.ndarray) -> np.ndarray:
    found = (each["gradients"][name] for each in replicas if name in each["gradients"])
    parts = [dense(each, np.shape(like)) for each in found]
    return functools.reduce(np.add, parts) if parts else np.zeros_like(like)


def gradient_gaps(pairs: Pairs, coarsest: str) -> dict[str, Gap]:
    top = max((peak(reference) for reference, _ in pairs.values()), default=0.0)
    return {name: measure(*pair, stage_peak=top, coarsest=coarsest) for name, pair in pairs.items()}
