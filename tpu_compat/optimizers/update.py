"""What a native Task needs from its optimizer, be it Keras's or TF1's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypedDict

from tpu_compat.types import Gradient, Tensor, Variable


class UpdateFacts(TypedDict, total=False):
    """What parity needs to know of an optimizer, to explain a difference."""

    clips_after_sum: bool
    clips: bool
    nesterov: bool
    corrects_bias: bool  # as Adam does, and BERT's optimizer does not
    squares_uses: bool  # and not their sum, where a sparse gradient lists a row twice
    rate_in_velocity: bool
    needless_slots: list[str]  # those that TF1 fills and this optimizer may lack


class Update:
    """An optimizer, built for one list of weights. By default, little is known of its inside."""

    state: dict[str, Variable]  # by their names in a checkpoint

    def apply(self, gradients: Sequence[Gradient | None]) -> None:
        """On a replica: takes the gradients of all replicas together, and updates the weights."""
        raise NotImplementedError

    def clipped(self, gradients: Sequence[Gradient]) -> Sequence[Gradient]:
        return gradients

    def rate(self, step: Tensor) -> Tensor | None:
        """The learning rate at a global step."""
        raise NotImplementedError

    def set_step(self, step: int) -> None:
        """For an optimizer that counts its own steps, and does not read the run's."""

    def facts(self, replicated: bool) -> UpdateFacts:
        return {}
