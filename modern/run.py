"""What the engine needs from a model. captured/run.py and native/run.py each provide it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from tpu_compat.modern.config import TrainConfig
from tpu_compat.modern.controller import Callback, LoopCall
from tpu_compat.types import Nest, Strategy, Tensor


@dataclasses.dataclass(frozen=True)
class UserHooks:
    """The user's hooks, by the place that Estimator gives them among its own."""

    chief: Sequence[Callback] = ()
    given: Sequence[Callback] = ()  # to train, evaluate or predict
    from_spec: Sequence[Callback] = ()


@dataclasses.dataclass(frozen=True)
class TrainingPlan:
    """The config as a model amends it, and the model's own share in saving and summaries."""

    config: TrainConfig
    # Asked once the graph is final. None: the loss is all there is to write.
    find_summary_op: Callable[[], Tensor | None] = lambda: None
    # Calls a method of each CheckpointSaverListener, and returns their answers.
    tell_listeners: Callable[..., Sequence[object]] = lambda event, *step: ()
    # Saves after a signal, where the user's own hook does the saving.
    save_by_hook: Callable[[int], None] | None = None
    write_graph: Callable[[], None] = lambda: None


class Run(Protocol):
    """A model in one mode, with its input, ready to step once it is open."""

    strategy: Strategy
    hooks: UserHooks
    checkpoint: str | None  # that open() restores
    for_tpu: bool  # TPUEstimator's rules apply: fixed loops, and an input that may not end

    def plan_training(self, config: TrainConfig) -> TrainingPlan:
        """Before open()."""

    def open(self) -> None:
        """Restore or initialise the variables."""

    def restart(self, checkpoint: str | None) -> None:
        """As open(), with all made anew: the worker that held the variables may be gone."""

    def close(self) -> None: ...

    def global_step(self) -> int: ...

    def advance(self, call: LoopCall) -> None:
        """Take the call's steps of training or evaluation."""

    def predict_batch(self, call: LoopCall) -> None:
        """Set the call's predictions, as NumPy values."""

    def metrics(self) -> dict[str, Nest]:
        """Of the evaluation so far, `global_step` among them."""

    def write_checkpoint(self, prefix: str, with_graph: bool) -> None: ...

    def trainable_values(self) -> Mapping[str, Tensor]: ...
