"""The form of what the recorder sends. A recording stores these keys, so none may be renamed.

Python 3.7 has no TypedDict, so the recorder imports this module for its annotations only.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypedDict

import numpy as np

from tpu_compat.checkpoints.inventory import Described
from tpu_compat.optimizers.update import UpdateFacts
from tpu_compat.parity.draws.drawn import Drawn
from tpu_compat.parity.reference.late import Turn

Arrays = Mapping[str, np.ndarray]
Curve = list[list[float]]  # (step, rate) pairs, by rising step


class Facts(UpdateFacts, total=False):
    """Plain data about one side's graph."""

    variables: list[Described]
    first_step: int
    restored_step: int | None  # that of the checkpoint, if it starts from one
    last_step: int  # of the planned run
    end_is_planned: bool
    turns: list[Turn]
    draws: list[str]  # version 1 only: the type of each random op whose output it holds
    hidden_draws: list[str]  # the names of the random ops that cannot be keyed
    compiles_draws: bool  # a candidate's, under jit=True
    shuffles: int
    input_draws: int  # how many random ops the input has
    random_input: bool  # queues or threads decide its batches
    takes_gradients: bool
    overtaken: str  # a weight whose update may come before the backward pass has read it
    inner_gradients: list[str]  # the variables that get one in a cond or loop, or from a tape
    coarsest: str  # a 16-bit dtype that takes part, or ""
    layers: list[tuple[str, str, bool]]  # (layer, "in" or "out", whether it has a fingerprint)
    rate: Curve | None
    guide_errors: list[str]  # why PREDICT, and then EVAL, cannot show where the model ends
    forget_biases: dict[str, float]  # of LSTM cells, by the op that adds it
    gelu: list[str]  # the forms that occur: "exact", "tanh"
    serves_averages: bool  # a native candidate's only
    end_is_guessed: bool  # no predictions show it, so it was searched for from the loss


class InputStage(TypedDict, total=False):
    """A shuffle, repeat, take or skip."""

    name: str
    count: int | None  # None if a tensor decides it
    once: bool  # a shuffle that gives each epoch the same order


class Survey(TypedDict):
    """An input, read far past the compared steps with its shuffles on."""

    batches: int
    ended: bool
    cardinality: int
    repeats: bool  # whether a second reading gives the same
    calls_python: bool
    stages: list[InputStage]
    drawn: list[Drawn]
    summaries: Arrays  # a row for each batch; input_survey.py names the columns
    rows: Arrays  # a digest of each of the first examples


class ReplicaStep(TypedDict, total=False):
    """What one replica saw and computed in one step."""

    inputs: Arrays
    draws: list[np.ndarray]  # in version 1, and from a candidate that compiles its draws
    outputs: Arrays  # where the model ends and the loss begins
    tail: Arrays  # the predictions
    real_rows: int  # of a TPU's padded predictions; the candidate's only
    layers: list[np.ndarray]  # fingerprints
    relus: list[list[np.ndarray]]  # near_switches.nearest_to_zero of each one's input
    pools: list[np.ndarray]  # near_switches.wins of each max pool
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
    drawn: list[Drawn]
    origins: dict[str, str]
    survey: Survey
    needs_hook: bool  # the survey failed as an input does that a hook feeds
    planned: int  # how many batches the whole run takes
    step: int
    counters: Arrays  # what a late step starts from, where it differs from the ordinary steps' end


# A live comparison answers "late" with the candidate's turns.
Sink = Callable[[Message], "list[Turn] | None"]
