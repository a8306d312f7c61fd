"""The form of what the recorder sends. A recording stores these keys, so none may be renamed.

Python 3.7 has no TypedDict, so the recorder imports this module for its annotations only.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypedDict

import numpy as np

from tpu_compat.checkpoints.inventory import Described
from tpu_compat.optimizers.update import UpdateFacts

Arrays = Mapping[str, np.ndarray]
Curve = list[list[float]]  # (step, rate) pairs, by rising step


class Facts(UpdateFacts, total=False):
    """Plain data about one side's graph."""

    variables: list[Described]
    first_step: int
    draws: list[str]  # the distribution of each random op whose output is handed over
    hidden_draws: list[str]  # the names of those whose output cannot be
    shuffles: int
    random_input: bool
    coarsest: str  # a 16-bit dtype that takes part, or ""
    layers: list[tuple[str, str, bool]]  # (layer, "in" or "out", whether it has a fingerprint)
    rate: Curve | None
    guide_errors: list[str]  # why PREDICT, and then EVAL, cannot show where the model ends
    forget_biases: dict[str, float]  # of LSTM cells, by the op that adds it
    gelu: list[str]  # the forms that occur: "exact", "tanh"
    serves_averages: bool  # a native candidate's only
    end_is_guessed: bool  # no predictions show it, so it was searched for from the loss


class ReplicaStep(TypedDict, total=False):
    """What one replica saw and computed in one step."""

    inputs: Arrays
    draws: list[np.ndarray]
    outputs: Arrays  # where the model ends and the loss begins
    tail: Arrays  # the predictions
    real_rows: int  # of a TPU's padded predictions; the candidate's only
    layers: list[np.ndarray]  # fingerprints
    loss: np.ndarray
    penalty: np.ndarray
    gradients: Mapping[str, list[np.ndarray]]  # [values], or [values, row indices]
    norms: list[np.ndarray]  # of all gradients, before and after clipping


class Message(TypedDict, total=False):
    """`kind` says which of the other keys it has; recorder.py lists the kinds."""

    kind: str
    tensorflow: str
    mode: str
    facts: Facts
    variables: Arrays
    replicas: list[ReplicaStep]
    metrics: Arrays
    why: str


Sink = Callable[[Message], None]
