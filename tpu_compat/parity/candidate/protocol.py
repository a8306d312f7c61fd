"""What the comparison needs from the side under test."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from tpu_compat.checkpoints.pairing.keras_layers import Structure
from tpu_compat.parity.candidate.production import Production
from tpu_compat.parity.candidate.xla_probe import Trace, XlaProbe
from tpu_compat.parity.draws.drawn import Drawn
from tpu_compat.parity.draws.sites import Sites
from tpu_compat.parity.reference.input_survey import Opener
from tpu_compat.parity.reference.messages import Arrays, Facts, ReplicaStep
from tpu_compat.types import Variable


class Given(NamedTuple):
    """What one replica of the candidate is handed from the reference's step."""

    inputs: Arrays  # by the candidate's paths
    draws: Mapping[int, np.ndarray]  # by site, for a candidate that compiles its draws
    gradients: Mapping[str, Sequence[np.ndarray]]  # they replace the candidate's own in the update


class Candidate(Protocol):
    """One phase of the modern side. It takes each step with the reference's batch and keys."""

    facts: Facts  # complete after the first step
    is_graph: bool  # a TF1 graph
    # Whether it stands for all of the reference, and so owes each of its predictions and metrics.
    is_whole: bool
    structure: Structure | None  # of a Keras model
    xla: XlaProbe
    draws: Sites
    # Whether it is a folder that `port` wrote, which begins at a checkpoint of its own.
    stores_start: bool
    open_input: Opener

    def start(self, step: int) -> tuple[Arrays, bool]:
        """What it begins with by itself, and whether that is its checkpoint, made at `step`."""

    def initial_values(self) -> Arrays:
        """What its initialisers give from fixed draws."""

    def restart_hooks(self) -> None:
        """Leave them as a step that finds no input, and then another call of train, would."""

    def drawn(self) -> list[Drawn]:
        """In the last step."""

    def read(self, name: str) -> np.ndarray: ...

    def load(self, values: Mapping[str, np.ndarray]) -> None: ...

    def copies(self, name: str) -> Sequence[Variable]:
        """Each replica's variable of that name. None, if the step does not use it."""

    def next_inputs(self) -> list[Arrays]:
        """Each replica's next batch from the candidate's own pipeline."""

    def step(self, given: Sequence[Given]) -> list[ReplicaStep]: ...

    def step_again(self, given: Sequence[Given], trace: Trace | None = None) -> list[ReplicaStep]:
        """The last step again, unseen by hooks, and without XLA unless `trace` brings it in."""

    def with_switches_of(self, reference: Sequence[ReplicaStep]) -> Trace | None:
        """For a step whose ReLUs and max pools fall as the reference's did, if it can take one."""

    def predictions(self, replicas: Sequence[ReplicaStep]) -> Arrays:
        """A step's outputs, joined over the replicas as predict() joins them."""

    def production(self, most_steps: int) -> Production:
        """A fresh run of the same model. This candidate may be closed by then."""

    def fingerprints(self, given: Given) -> list[np.ndarray]:
        """Of every float tensor in the forward pass. May change the variables."""

    def rate(self, step: int) -> float | None: ...

    def metrics(self) -> Arrays: ...

    def close(self) -> None: ...


def dense(parts: Sequence[np.ndarray], shape: Sequence[int]) -> np.ndarray:
    """A gradient as an array, given as [values] or as [values, row indices]."""
    if len(parts) == 1:
        return np.asarray(parts[0])
    total = np.zeros(shape, parts[0].dtype)
    np.add.at(total, parts[1], parts[0])
    return total


def as_rows(parts: Sequence[np.ndarray]) -> list[np.ndarray]:
    """A gradient as [values, row indices]. Of a dense one, the rows that are not all zero."""
    if len(parts) == 2:
        return list(parts)
    rows = np.flatnonzero(np.reshape(parts[0], (len(parts[0]), -1)).any(axis=1))
    return [parts[0][rows], rows]
