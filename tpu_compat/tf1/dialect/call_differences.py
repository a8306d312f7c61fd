"""Whether a call means the same under its TF1 and its TF2 definition."""

from __future__ import annotations

import inspect
from collections.abc import Collection
from typing import Any

from tpu_compat.tf1.dialect.detect import parameters

# Calls that differ although their arguments look alike. Keys are prefixes of the dotted name.
_DIFFERENT = {
    "image.resize": "TF1 resizes without half-pixel centres",
    "estimator.Baseline": "TF1 sums the loss over a batch and TF2 averages it",
    "estimator.DNN": "TF1 sums the loss over a batch and TF2 averages it",
    "estimator.Linear": "TF1 sums the loss over a batch and TF2 averages it",
    "keras.layers.GRU": "the default recurrent activation differs",
    "keras.layers.LSTM": "the default recurrent activation differs",
    "keras.initializers.Random": "the default ranges differ",
    "keras.initializers.TruncatedNormal": "the default ranges differ",
    "losses.": "TF1 reduces to a scalar and TF2 gives one loss for each example",
    "metrics.": "TF1 returns a value and an update op",
    "nn.softmax_cross_entropy_with_logits": "TF2 lets gradients flow into the labels",
    "summary.": "TF1 builds a summary op and TF2 writes to a summary writer",
}
# Renamed parameters whose position kept its meaning.
_RENAMED = {
    "dim": "axis",
    "dimension": "axis",
    "filter": "filters",
    "input": "x",
    "input_tensor": "x",
    "keep_dims": "keepdims",
    "sp_input": "x",
    "value": "x",
}
# Defaults that differ in spelling only.
_UNSET = (None, False, "euclidean")


def difference(
    name: str, old: Any, new: Any, positional: int, keywords: Collection[str]
) -> str | None:
    """Say how the call `tf.<name>(...)` differs between the dialects, or None if it does not."""
    for prefix, reason in _DIFFERENT.items():
        if name.startswith(prefix):
            return reason
    before, after = parameters(old), parameters(new)
    if inspect.isclass(old) or before is None or after is None:
        return None
    if (set(keywords) <= set(before)) != (set(keywords) <= set(after)):
        return None  # the keywords settle it
    for index, (was, now) in enumerate(zip(list(before)[:positional], after)):
        if index and _RENAMED.get(was, was) != _RENAMED.get(now, now):
            return f"argument {index + 1} is `{was}` in TF1 and `{now}` in TF2"
    for key in before.keys() & after.keys() - {*keywords, *list(before)[:positional]}:
        defaults = before[key].default, after[key].default
        settled = any(d is inspect.Parameter.empty or d in _UNSET for d in defaults)
        if not settled and defaults[0] != defaults[1]:
            return f"`{key}` defaults to {defaults[0]!r} in TF1 and {defaults[1]!r} in TF2"
    return None
