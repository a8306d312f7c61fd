"""Has glibc keep freed memory while large tensors come and go.

By default glibc hands a large buffer back to the kernel, and faulting its pages in again can take as
long as the step that uses it.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import platform
import sys
from collections.abc import Iterator

from tpu_compat import patching

# mallopt's parameters.
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -2, -3, -4, -8
_KEEPING = {_MMAP_MAX: 0, _TRIM_THRESHOLD: 1 << 30, _TOP_PAD: 64 << 20}
# Any mallopt call stops glibc from adjusting its thresholds, so these are where it would end up.
_USUAL = {
    _MMAP_MAX: 1 << 16,
    _MMAP_THRESHOLD: 32 << 20,
    _TRIM_THRESHOLD: 64 << 20,
    _TOP_PAD: 128 << 10,
}
_REUSING = {**_KEEPING, _TRIM_THRESHOLD: -1}
_SYSTEM_ALLOCATOR = "TF_ONEDNN_USE_SYSTEM_ALLOCATOR"
_NO_CACHE = "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"
_keeping = _held = False


def restart_without_caches() -> None:
    """Starts this process's command again, since glibc reads these settings only then.

    Aligning a tensor leaves crumbs beside it. While glibc caches those, the tensor's room does not
    merge with its neighbours', and is too small for the next one of its size. A third is lost so.
    """
    if os.environ.get("GLIBC_TUNABLES") == _NO_CACHE:
        del os.environ["GLIBC_TUNABLES"]  # the script's own processes keep glibc's defaults
    elif _is_ours_to_tune():
        os.execve(
            sys.executable,
            [sys.executable, *sys.orig_argv[1:]],
            {**os.environ, "GLIBC_TUNABLES": _NO_CACHE},
        )


def share_one_heap() -> None:
    """Or oneDNN and each thread would keep gigabytes that NumPy cannot use. Call it before they start."""
    if _is_ours_to_tune() and _SYSTEM_ALLOCATOR not in os.environ:
        patching.permanent_item(os.environ, _SYSTEM_ALLOCATOR, "1")
        _set({_ARENA_MAX: 1})


@contextlib.contextmanager
def reusing_memory() -> Iterator[None]:
    """For a comparison, in which one copy of a model after another takes the same room."""
    global _keeping, _held
    was_held, _held = _held, True
    if _is_ours_to_tune():
        _keeping = True
        _set(_REUSING)
    try:
        yield
    finally:
        _held = was_held
        release()


def keep_freed() -> None:
    global _keeping
    if not _keeping and _is_ours_to_tune():
        _keeping = True
        _set(_KEEPING)


def release() -> None:
    global _keeping
    if _keeping and not _held:
        _keeping = False
        _set(_USUAL)
        ctypes.CDLL(None).malloc_trim(0)


def _is_ours_to_tune() -> bool:
    tuned = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    return not tuned and _is_glibc


def _set(settings: dict[int, int]) -> None:
    for parameter, value in settings.items():
        ctypes.CDLL(None).mallopt(parameter, value)


_is_glibc = platform.libc_ver()[0] == "glibc"
