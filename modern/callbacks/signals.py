"""Stops training in good order when the process is asked to end."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from typing import Any

from tpu_compat import log
from tpu_compat.modern.controller import Callback, LoopCall

_ENDING = (signal.SIGINT, signal.SIGTERM)
# How long Python has to act on a second signal by itself, with the script's own clean-up.
_GRACE_SECONDS = 1.0
_listening: list[Signals] = []


class Signals(Callback):
    """Turns SIGTERM and Ctrl-C into: finish this call, save, exit non-zero. List it last."""

    def __init__(self, save: Callable[[int], None] | None) -> None:
        self._save = save
        self._received: int | None = None
        self._previous: dict[int, Any] = {}
        self._watcher: _SecondSignal | None = None

    def start(self, step: int) -> None:
        if threading.current_thread() is not threading.main_thread() or self in _listening:
            return
        _listening.append(self)
        for number in _ENDING:
            # A handler that the script installed is its own way of stopping.
            if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                self._previous[number] = signal.signal(number, self._note)
        # An interrupt must not take a notebook's kernel, or a prompt, with it.
        interactive = hasattr(sys, "ps1") or "ipykernel" in sys.modules
        if fatal := [n for n in self._previous if n == signal.SIGTERM or not interactive]:
            self._watcher = _SecondSignal(fatal)

    def after(self, call: LoopCall) -> None:
        self.end(call.step)

    def end(self, step: int) -> None:
        if self._received is None:
            return
        if self._save:
            self._save(step)
        name = signal.Signals(self._received).name
        outcome = (
            "is saved" if self._save else "is not saved, since this task writes no checkpoints"
        )
        log.logger.warning(f"stopped by {name}; step {step} {outcome}.")
        raise KeyboardInterrupt if name == "SIGINT" else SystemExit(128 + self._received)

    def close(self) -> None:
        self._restore_handlers()
        watcher, self._watcher = self._watcher, None
        if watcher:
            watcher.close()
        if self in _listening:
            _listening.remove(self)

    def _note(self, number: int, frame: object) -> None:
        self._received = number
        self._restore_handlers()  # a second signal acts at once

    def _restore_handlers(self) -> None:
        while self._previous:
            number, previous = self._previous.popitem()
            if signal.getsignal(number) == self._note:  # else a hook has put its own there since
                signal.signal(number, previous)


class _SecondSignal:
    """Python runs no handler while TensorFlow waits, so a thread ends the process in its place."""

    def __init__(self, fatal: list[int]) -> None:
        self._fatal, self._owner = fatal, os.getpid()
        self._closed = threading.Event()
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        self._previous = signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)
        self._thread = threading.Thread(target=self._watch, name="tpu_compat signals", daemon=True)
        self._thread.start()

    def close(self) -> None:
        signal.set_wakeup_fd(self._previous)
        if self._owner == os.getpid():
            self._closed.set()
            self._writer.shutdown(socket.SHUT_WR)
            self._thread.join()
        self._reader.close()
        self._writer.close()

    def _watch(self) -> None:
        seen = 0
        while received := self._reader.recv(1):
            if self._previous != -1:  # an event loop's
                with contextlib.suppress(OSError):
                    os.write(self._previous, received)
            seen += received[0] in self._fatal
            if seen > 1 and not self._closed.wait(_GRACE_SECONDS):
                os.write(2, b"tpu_compat: ended by a second signal. The last checkpoint stands.\n")
                os._exit(128 + received[0])


# A forked child must end on terminate(). Signals wait until its handlers are the usual ones again.
_masks = threading.local()


def _before_fork() -> None:
    _masks.usual = signal.pthread_sigmask(signal.SIG_BLOCK, _ENDING) if _listening else None


def _after_fork() -> None:
    if _masks.usual is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _masks.usual)


def _in_child() -> None:
    for each in reversed(_listening[:]):
        each.close()
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
