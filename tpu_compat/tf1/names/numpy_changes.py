"""What NumPy 2 has changed and we cannot undo. `tpu-compat check` and the docs read this."""

from __future__ import annotations

import ast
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
RAGGED = "Rows of unequal length no longer make an object array. Pass dtype=object."
COPY = "`copy=False` now fails where a copy is needed. Use np.asarray."
FROMSTRING = "np.fromstring no longer reads binary data. Use np.frombuffer(...).copy()."
METHODS = {
    "tostring": "NumPy arrays have lost `tostring`. Use `tobytes`.",
    "itemset": "NumPy arrays have lost `itemset`. Assign by index.",
}
ROWS = {
    "float32 with a float64 scalar": PROMOTION,
    "small integers": OVERFLOW,
    "np.array of uneven rows": RAGGED,
    "np.array(copy=False)": COPY,
    "np.fromstring": FROMSTRING,
    **{f"ndarray.{name}": advice for name, advice in METHODS.items()},
}
_FLOAT64_SCALARS = {"sqrt", "exp", "log", "power", "float64", "prod"}
_SMALL_INTEGERS = {"uint8", "int8", "uint16", "int16"}


def problems(name: str, call: ast.Call | None) -> Iterator[tuple[str, str]]:
    """(severity, message) for one use of `np.<name>`."""
    keywords = {each.arg: ast.unparse(each.value) for each in call.keywords} if call else {}
    if name in _FLOAT64_SCALARS:
        yield "note", PROMOTION
    elif name in _SMALL_INTEGERS:
        yield "note", OVERFLOW
    elif call and name == "fromstring" and "sep" not in keywords and len(call.args) < 4:
        yield "error", FROMSTRING
    elif call and name == "array" and keywords.get("copy") == "False":
        yield "warning", COPY
    elif call and name in ("array", "asarray") and "dtype" not in keywords and len(call.args) == 1:
        if isinstance(call.args[0], ast.ListComp):
            yield "note", RAGGED
