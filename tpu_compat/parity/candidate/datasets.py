"""Opens a TensorFlow 2 Dataset for a survey."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Iterator

from tpu_compat.graph import pipelines
from tpu_compat.graph.lineage import input_leaves
from tpu_compat.parity.reference.input_conditions import InputConditions
from tpu_compat.parity.reference.input_survey import Opened
from tpu_compat.parity.reference.messages import Arrays
from tpu_compat.types import Dataset


@contextlib.contextmanager
def opened(make: Callable[[], Dataset], conditions: InputConditions) -> Iterator[Opened]:
    with conditions.building():
        dataset = make()

    def batches() -> Generator[Arrays, None, None]:
        for batch in pipelines.untuned(pipelines.as_written(dataset)):
            leaves = input_leaves(*(batch if isinstance(batch, tuple | list) else (batch, None)))
            yield {path: value.numpy() for path, value in leaves.items()}

    with contextlib.closing(batches()) as each:
        yield Opened(each, int(dataset.cardinality()), not pipelines.is_observable(dataset))
