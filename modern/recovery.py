"""Goes on after a lost worker or another transient error, as Estimator's session does."""

from __future__ import annotations

import itertools
import time
import zlib
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from tpu_compat import log, storage
from tpu_compat.errors import InterruptedRunError, brief
from tpu_compat.modern.distribute import connection, strategies
from tpu_compat.types import Nest, Strategy

_MOST_TRIES = 5
_FIRST_PAUSE = 0.05


class Recovery:
    """Counts the failures of one call that brought it no further. Estimator tries without end."""

    def __init__(self, strategy: Strategy, activity: str, advice: str) -> None:
        self._strategy, self._activity, self._advice = strategy, activity, advice
        self._failures, self._reached = 0, -1

    def survives(self, error: tf.errors.OpError, reached: int) -> bool:
        """False for an error of the model's own. Else waits until it is worth starting again."""
        if not isinstance(error, storage.TRANSIENT) and connection.is_intact(self._strategy):
            return False
        self._failures = 0 if reached > self._reached else self._failures
        self._reached = max(self._reached, reached)
        while True:
            self._failures += 1
            if self._failures > _MOST_TRIES or strategies.is_multi_worker(self._strategy):
                raise InterruptedRunError(
                    f"{self._activity} cannot go on: {error.message}\n{self._advice}"
                ) from error
            log.logger.warning(f"{brief(error)}; {self._activity.lower()} starts again.")
            time.sleep(_FIRST_PAUSE * 2**self._failures)
            try:
                connection.reconnect(self._strategy)
                return True
            except tf.errors.OpError as again:
                error = again


class Yielded:
    """The batches of predictions that the caller has got: how many, and their checksum."""

    def __init__(self) -> None:
        self.count = self._checksum = 0

    def rest_of(self, batches: Iterator[Nest]) -> Iterator[Nest]:
        """`batches` begins at the start of the input, each time."""
        again = list(itertools.accumulate(itertools.islice(batches, self.count), _added, initial=0))
        if (len(again) - 1, again[-1]) != (self.count, self._checksum):
            raise InterruptedRunError(
                f"Prediction cannot go on: after a transient error its first {self.count} batches "
                "came out differently, so examples would be lost or repeated. Run it again."
            )
        for batch in batches:
            self.count, self._checksum = self.count + 1, _added(self._checksum, batch)
            yield batch


def _added(checksum: int, batch: Nest) -> int:
    for array in map(np.asarray, tf.nest.flatten(batch)):
        data = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
        checksum = zlib.crc32(data, checksum)
    return checksum
