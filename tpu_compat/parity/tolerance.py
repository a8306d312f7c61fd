"""When two arrays count as equal."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

# dtype: (relative tolerance, machine epsilon). Other types must be exactly equal.
PRECISION = {
    "float64": (1e-9, 2.3e-16),
    "float32": (1e-4, 1.2e-7),
    "complex64": (1e-4, 1.2e-7),
    "complex128": (1e-9, 2.3e-16),
    "float16": (1e-2, 9.8e-4),
    "bfloat16": (5e-2, 7.9e-3),
}
# Round-off in a sum scales with its largest terms, not with the element that comes out.
_OF_TENSOR, _OF_STAGE = 0.1, 0.01
_ULPS = 4
_SINGLE_RANGE = 1e-30, 1e30  # beyond it, an allowance could underflow or overflow
_CHUNK = 1 << 15  # elements. The temporaries then fit into the processor's cache.


@dataclasses.dataclass(frozen=True)
class Gap:
    """`excess` is the worst element's error over its allowance: above 1 is a difference."""

    excess: float
    largest: float
    detail: str = ""

    @property
    def ok(self) -> bool:
        return self.excess <= 1


def peak(array: ArrayLike) -> float:
    array = np.asarray(array)
    if not array.size or array.dtype.kind != "f" and array.dtype.name not in PRECISION:
        return 0.0
    top = float(np.abs(array).max() if array.dtype.kind == "c" else max(array.max(), -array.min()))
    return top if np.isfinite(top) else float(np.abs(array[np.isfinite(array)]).max(initial=0))


def measure(
    reference: ArrayLike,
    candidate: ArrayLike,
    start: ArrayLike | None = None,
    stage_peak: float = 0.0,
    coarsest: str = "",
) -> Gap:
    """Compare element by element.

    Args:
      start: the value before the step. The tolerance then applies to the change, which is far
        smaller than the weight, plus the last few bits of the weight itself.
      stage_peak: the largest magnitude among the tensors computed along with this one.
      coarsest: a less precise dtype that took part in the computation.
    """
    reference, candidate = np.asarray(reference), np.asarray(candidate)
    if np.squeeze(reference).shape != np.squeeze(candidate).shape:
        return Gap(np.inf, np.inf, f"shape {reference.shape} against {candidate.shape}")
    expected, actual = reference.reshape(-1), candidate.reshape(-1)
    known = [PRECISION[a.dtype.name] for a in (reference, candidate) if a.dtype.name in PRECISION]
    if not known or "O" in (reference.dtype.kind, candidate.dtype.kind):
        unequal = np.flatnonzero(expected != actual)
        return _gap(reference, actual, unequal[0], np.inf, np.inf) if unequal.size else Gap(0, 0)
    relative, epsilon = max(known)
    relative = max(relative, PRECISION.get(coarsest, (0.0,))[0])
    base = None if start is None else np.asarray(start).reshape(-1)
    if base is not None and base.size != expected.size:
        base = None
    pieces = [slice(at, at + _CHUNK) for at in range(0, expected.size, _CHUNK)]
    unsettled = [
        piece for piece in pieces if not np.array_equal(expected[piece], actual[piece])
    ]  # NaN is unequal to itself, so it stays
    if not unsettled:
        return Gap(0, 0)

    def change(piece: slice) -> np.ndarray:
        own = expected[piece].astype(wide, copy=False)
        return own if base is None else own - base[piece].astype(wide, copy=False)

    # Single precision is several times faster, and near values have an exact difference in it.
    is_single = all(each is None or each.dtype == np.float32 for each in (expected, actual, base))
    double = np.complex128 if reference.dtype.kind == "c" else np.float64
    wide: Any
    for wide in [*[np.float32] * is_single, double]:  # noqa: B007
        with np.errstate(invalid="ignore", over="ignore"):
            floor = _OF_TENSOR * max(peak(change(each)) for each in pieces) + _OF_STAGE * stage_peak
        if _SINGLE_RANGE[0] < floor < _SINGLE_RANGE[1]:
            break
    worst, largest, where = 0.0, 0.0, 0
    for piece in unsettled:
        expected_part, actual_part = (e[piece].astype(wide, copy=False) for e in (expected, actual))
        with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
            error = np.abs(expected_part - actual_part)
            allowed = relative * (np.abs(change(piece)) + floor)
            allowed += _ULPS * epsilon * np.abs(expected_part)
            excess = error / allowed
        if np.isnan(top := excess.max()):  # equal infinities, zeros without an allowance, or a NaN
            same = expected_part == actual_part
            error, excess = (
                np.nan_to_num(np.where(same, 0, each), nan=np.inf, posinf=np.inf)
                for each in (error, excess)
            )
            top = excess.max()
        largest = max(largest, float(error.max()))
        if top > worst:
            worst, where = float(top), piece.start + int(excess.argmax())
    return _gap(reference, actual, where, worst, largest)


def other_form(reference: ArrayLike, candidate: ArrayLike, exact: bool = True) -> Gap | None:
    """How their types or shapes differ. Unless `exact`, shapes and the widths of integers may."""
    one, other = np.asarray(reference), np.asarray(candidate)
    kinds = {one.dtype.kind, other.dtype.kind}
    if one.dtype != other.dtype and not (kinds <= {*"OSU"} or kinds <= {*"iu"} and not exact):
        return Gap(np.inf, np.inf, f"dtype {one.dtype.name} against {other.dtype.name}")
    if exact and one.shape != other.shape:
        return Gap(np.inf, np.inf, f"shape {one.shape} against {other.shape}")
    return None


def _gap(reference: np.ndarray, actual: np.ndarray, at: int, excess: float, largest: float) -> Gap:
    index = [int(i) for i in np.unravel_index(at, reference.shape)] if reference.ndim else []
    values = [
        repr(each) if isinstance(each, bytes) else f"{each.item():.7g}"
        for each in (reference.flat[at], actual[at])
    ]
    return Gap(
        excess, largest, f"{values[0]} against {values[1]}" + (f" at {index}" if index else "")
    )
