"""The one way in which this package changes what is not its own. applied() lists the changes.

This module also runs on Python 3.7 with TF 1.15, for the parity recorder.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, MutableMapping
from typing import Any


@dataclasses.dataclass(frozen=True, eq=False)
class Patch:
    """One attribute, key or list entry that holds our value."""

    owner: object
    name: str
    value: object
    permanent: bool


@dataclasses.dataclass
class _Overlay:
    """The scoped patches of one attribute, oldest first, and what lies under them."""

    original: object
    inherited: bool
    patches: list[Patch] = dataclasses.field(default_factory=list)


class _ThisThread(threading.local):
    """Each thread's handlers for the functions that it intercepts, oldest first."""

    def __init__(self) -> None:
        self.handlers: dict[Hashable, list[Callable[..., Any]]] = {}


_lock = threading.RLock()
_permanent: list[Patch] = []
_overlays: dict[Hashable, _Overlay] = {}
_this_thread = _ThisThread()


def applied() -> list[Patch]:
    with _lock:
        return [*_permanent, *(patch for each in _overlays.values() for patch in each.patches)]


def permanent(owner: object, name: str, value: object) -> None:
    """Set an attribute for the rest of the process."""
    with _lock:
        setattr(owner, name, value)
        _permanent.append(Patch(owner, name, value, True))


def permanent_item(owner: MutableMapping[str, Any], key: str, value: object) -> None:
    with _lock:
        owner[key] = value
        _permanent.append(Patch(owner, key, value, True))


@contextlib.contextmanager
def tracing_hook(function: Callable[..., Any] | None) -> Iterator[None]:
    """This thread's `sys.settrace`, for a while."""
    earlier = sys.gettrace()
    sys.settrace(function)
    try:
        yield
    finally:
        sys.settrace(earlier)


def untraced(owner: object, name: str) -> contextlib.AbstractContextManager[None]:
    """For a while, a function runs without its thread's tracing hook, and so at its usual speed."""
    function = getattr(owner, name)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        hook = sys.gettrace()
        sys.settrace(None)  # tracing_hook would itself be traced
        try:
            return function(*args, **kwargs)
        finally:
            sys.settrace(hook)

    return scoped(owner, name, call)


def prepend(owner: list[Any], value: object) -> None:
    with _lock:
        owner.insert(0, value)
        _permanent.append(Patch(owner, "0", value, True))


@contextlib.contextmanager
def scoped(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute for a while. All threads see it, and their scopes may end in any order."""
    key, patch = _key(owner, name), Patch(owner, name, value, False)
    with _lock:
        inherited = isinstance(owner, type) and name not in vars(owner)
        overlay = _overlays.get(key) or _Overlay(getattr(owner, name), inherited)
        setattr(owner, name, value)
        overlay.patches.append(patch)
        _overlays[key] = overlay
    try:
        yield
    finally:
        with _lock:
            overlay.patches.remove(patch)
            if overlay.patches:
                setattr(owner, name, overlay.patches[-1].value)
            elif _overlays.pop(key).inherited:
                delattr(owner, name)
            else:
                setattr(owner, name, overlay.original)


@contextlib.contextmanager
def intercepted(owner: object, name: str, handler: Callable[..., Any]) -> Iterator[None]:
    """For a while, this thread's calls of a function go to `handler(function, *args, **kwargs)`.

    Other threads go on calling the function itself. Scopes nest, and the innermost is asked first.
    """
    key = _key(owner, name)
    with contextlib.ExitStack() as stack:
        with _lock:
            original = _overlays[key].original if key in _overlays else getattr(owner, name)
            stack.enter_context(scoped(owner, name, _dispatcher(key, original)))
        handlers = _this_thread.handlers.setdefault(key, [])
        handlers.append(handler)
        stack.callback(handlers.remove, handler)
        yield


def _dispatcher(key: Hashable, original: Any) -> Callable[..., Any]:
    @functools.wraps(original)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        function = original
        for handler in _this_thread.handlers.get(key, ()):
            function = functools.partial(handler, function)
        return function(*args, **kwargs)

    return dispatch


def _key(owner: object, name: str) -> Hashable:
    return id(owner), name, isinstance(owner, threading.local) and threading.get_ident()
