"""The strides, sizes and padding of a convolution or a pooling, as Keras takes them."""

from __future__ import annotations

from typing import Any

from tpu_compat.porting.ir import constants
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.lifting.lifter import Lifter
from tpu_compat.types import Op

# Keras would take it from the user's keras.json.
CHANNELS_LAST: dict[str, ir.Expr] = {"data_format": ir.Const("channels_last")}


def window(op: Op, attribute: str, default: int | None = None) -> ir.Lit | None:
    """An NHWC op's strides, dilations or window, as Keras takes them."""
    batch, *sizes, channels = op.get_attr(attribute)
    if op.get_attr("data_format") not in (b"NHWC", b"NDHWC") or (batch, channels) != (1, 1):
        return None
    more: dict[str, Any] = {} if default is None else {"default": default}
    return ir.Lit(sizes[0] if len({*sizes}) == 1 else tuple(sizes), attribute, **more)


def sourced(lift: Lifter, size: ir.Lit, hint: str) -> ir.Lit:
    return constants.number(size.value, lift.place, hint, default=size.default)


def padding(op: Op) -> ir.Lit | None:
    kind = op.get_attr("padding").decode().lower()
    return None if kind == "explicit" else ir.Lit(kind, "padding", default="valid")
