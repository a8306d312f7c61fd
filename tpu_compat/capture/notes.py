"""What we remember about an estimator, and about the graph that it builds.

This module also runs on Python 3.7 with TF 1.15, for the parity recorder.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING

from tpu_compat.notes import Notes
from tpu_compat.options import Options
from tpu_compat.types import ModelFn, Nest, Tensor, Variable

if TYPE_CHECKING:
    from tpu_compat.optimizers.update import Update


@dataclasses.dataclass(frozen=True)
class EstimatorNotes(Notes):
    """The arguments that Google's class does not take, or does not keep."""

    options: Options = Options()
    # As a TPUEstimator was given them, before it wrapped the one in the other.
    model_fn: ModelFn | None = None
    batch_axis: Nest = None
    # TrainRunner's `iterations`, which hold off the TPU too.
    steps_per_call: int | None = None


@dataclasses.dataclass(frozen=True)
class GraphNotes(Notes):
    """What a Task's native parts built in a TF1 graph, for parity to inspect."""

    learning_rate: Tensor | None = None
    optimizer: Update | None = None
    # By their names in a checkpoint, where those are not the graph's own.
    saved_variables: Mapping[str, Variable] | None = None
