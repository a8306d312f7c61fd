"""An event file for TensorBoard that holds no thread and no open file between writes."""

from __future__ import annotations

import os
import socket
import threading
import time
import uuid
from collections.abc import Callable

import tensorflow as tf

from tpu_compat import internals, patching, storage

tf1 = tf.compat.v1
# In a bucket, adding to a file sends all of it again.
_SECONDS_BETWEEN_UPLOADS = 120


def writer_for(folder: str) -> tf.compat.v1.summary.FileWriter:
    """The folder's FileWriter in TensorFlow's cache, where hooks and Estimator will find it."""

    def make(unused_class: Callable[..., object], logdir: str, *unused: object) -> EventFile:
        return EventFile(logdir)

    with (
        internals.context.graph_mode(),
        patching.intercepted(internals.summary_writer, "EventFileWriter", make),
    ):
        return tf1.summary.FileWriterCache.get(folder)


class EventFile:
    """A FileWriter's event writer, by which one process adds to one file, as Estimator does."""

    def __init__(self, folder: str) -> None:
        self._folder = os.fsdecode(folder)
        name = f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}"
        self._path = os.path.join(self._folder, name)
        self._waiting: list[bytes] = []
        self._lock = threading.RLock()
        self._pause = _SECONDS_BETWEEN_UPLOADS if storage.is_remote(self._folder) else 0
        self._written_at = time.monotonic()

    def get_logdir(self) -> str:
        return self._folder

    def add_event(self, event: tf.compat.v1.Event, pause: float = 0) -> None:
        """Within `pause` seconds of the last write, it waits for a later event or for flush()."""
        with self._lock:
            self._waiting.append(event.SerializeToString())
            if time.monotonic() >= self._written_at + max(pause, self._pause):
                self.flush()

    def flush(self) -> None:
        with self._lock:
            if self._waiting:
                storage.retrying(self._append)
                self._waiting, self._written_at = [], time.monotonic()

    close = flush

    def reopen(self) -> None:
        """Do nothing, since the file is never really closed."""

    def _append(self) -> None:
        events, mode = self._waiting, "ab"
        if not tf.io.gfile.exists(self._path):
            tf.io.gfile.makedirs(self._folder)
            header = tf1.Event(wall_time=time.time(), file_version="brain.Event:2")
            events, mode = [header.SerializeToString(), *events], "wb"
        with tf.io.gfile.GFile(self._path, mode) as file:
            file.write(_as_records(events))


def _as_records(events: list[bytes]) -> bytes:
    """TFRecordWriter cannot append, so it writes elsewhere first."""
    with tf.io.TFRecordWriter(path := f"ram://{uuid.uuid4().hex}") as writer:
        for event in events:
            writer.write(event)
    with tf.io.gfile.GFile(path, "rb") as file:
        records = file.read()
    tf.io.gfile.remove(path)
    return records
