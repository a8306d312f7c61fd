"""What NumPy 2 has changed and we cannot undo. `tpu-compat check` and the docs read this."""

from __future__ import annotations

from collections.abc import Iterator

PROMOTION = (
    "NumPy 2 promotes by type and no longer by value: a float32 array times a NumPy float64 "
    "scalar, as in `w / np.sqrt(2)`, is float64, and so is a variable made of it. Use math.sqrt or "
    "float(), or cast the result."
)
OVERFLOW = (
    "Under NumPy 2 a small integer scalar keeps its type beside a Python int: `np.uint8(200) + 100` "
    "is 44, and was 300. Call int() on it first."
)
RAGGED = (
    "Only np.array, asarray, asanyarray, shape and save still make an object array of uneven rows. "
    "Pass the rows through np.array first."
)
ROWS = {
    "float32 with a float64 scalar": PROMOTION,
    "small integers": OVERFLOW,
    "uneven rows, as in np.random.permutation": RAGGED,
}
_FLOAT64_SCALARS = {"sqrt", "exp", "log", "power", "float64", "prod"}
_SMALL_INTEGERS = {"uint8", "int8", "uint16", "int16"}


def problems(name: str) -> Iterator[tuple[str, str]]:
    """(severity, message) for one use of `np.<name>`."""
    if name in _FLOAT64_SCALARS:
        yield "note", PROMOTION
    elif name in _SMALL_INTEGERS:
        yield "note", OVERFLOW
    elif name in ("random.permutation", "savez", "savez_compressed"):
        yield "note", RAGGED
