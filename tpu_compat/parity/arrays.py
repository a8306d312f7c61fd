"""Mappings of arrays that are not all in memory at once.

This module also runs on Python 3.7, for the recorder.
"""

from __future__ import annotations

import contextlib
import functools
import tempfile
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import IO, TYPE_CHECKING, Any

import numpy as np

# So many bytes of one set of variables stay in memory.
ROOM = 64 << 20
_FETCHED = 4 * ROOM  # at once. A Session prepares its graph anew for each group.
_Base = Mapping[str, Any] if TYPE_CHECKING else Mapping  # Python 3.7 cannot subscript it
# Writing over a file's cached pages is several times faster than getting new ones.
_spare_files: list[list[IO[bytes]]] = []


@contextlib.contextmanager
def reusing_files() -> Iterator[None]:
    """Meanwhile, `stored` writes over the files of copies that are gone."""
    _spare_files.append([])
    try:
        yield
    finally:
        for file in _spare_files.pop():
            file.close()


class Computed(_Base):  # type: ignore[valid-type, misc]
    """Makes each value when it is asked for, and keeps none."""

    def __init__(self, names: Collection[str], make: Callable[[str], Any]) -> None:
        self._names, self._make = dict.fromkeys(names), make

    def __getitem__(self, name: str) -> Any:
        if name not in self._names:
            raise KeyError(name)
        return self._make(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def in_groups(
    tensors: Mapping[str, Any], fetch: Callable[[list[str]], Mapping[str, Any]]
) -> Mapping[str, Any]:
    """The tensors' values, of which `fetch` is asked for a group at a time, as they are read."""
    groups: dict[str, int] = {}
    total = 0
    for name, tensor in tensors.items():
        total += (tensor.shape.num_elements() or 0) * 4
        groups[name] = total // _FETCHED

    @functools.lru_cache(maxsize=1)
    def fetched(group: int) -> Mapping[str, Any]:
        return fetch([name for name in groups if groups[name] == group])

    return (
        fetched(0) if total < ROOM else Computed(groups, lambda name: fetched(groups[name])[name])
    )


def stored(values: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
    """A copy of them, of which all beyond ROOM waits in a temporary file."""
    kept: dict[str, np.ndarray] = {}
    places: dict[str, tuple[int, tuple[int, ...], np.dtype[Any]]] = {}
    file: IO[bytes] | None = None
    room = ROOM
    for name, value in values.items():
        array = np.asarray(value)
        if array.nbytes <= max(room, 1 << 10) or array.dtype.hasobject:
            kept[name], room = value, room - array.nbytes
            continue
        file = file or _empty_file()
        places[name] = file.tell(), array.shape, array.dtype
        file.write(np.ravel(array).view(np.uint8).data)
    if file is None:
        return kept

    def read(name: str) -> np.ndarray:
        if name in kept:
            return kept[name]
        start, shape, dtype = places[name]
        array = np.empty(shape, dtype)
        file.seek(start)
        file.readinto(array.reshape(-1).view(np.uint8).data)  # type: ignore[attr-defined]
        return array

    copy = Computed(values.keys(), read)
    weakref.finalize(copy, _give_up, file)
    return copy


def _empty_file() -> IO[bytes]:
    file = _spare_files[-1].pop() if _spare_files and _spare_files[-1] else tempfile.TemporaryFile()
    file.seek(0)
    return file


def _give_up(file: IO[bytes]) -> None:
    if _spare_files:
        _spare_files[-1].append(file)
    else:
        file.close()


def stored_lists(values: Mapping[str, Sequence[np.ndarray]]) -> Mapping[str, list[np.ndarray]]:
    """As stored(), for gradients, each of which is one array or two."""
    counts = {name: len(parts) for name, parts in values.items()}
    flat = stored({f"{at}:{name}": part for name in counts for at, part in enumerate(values[name])})
    return Computed(counts, lambda name: [flat[f"{at}:{name}"] for at in range(counts[name])])
