"""Whether a call means the same under its TF1 and its TF2 definition."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any

from tpu_compat.tf1.api import differences, signatures
from tpu_compat.tf1.api.signatures import Signature

_SUMS = "TF1 sums the loss over a batch and TF2 averages it"
_COSINE = "the sign differs"
# Calls that differ although their arguments look alike. Keys are prefixes of the dotted name.
_DIFFERENT = {
    "image.resize": "TF1 resizes without half-pixel centres",
    "estimator.Baseline": _SUMS,
    "estimator.DNN": _SUMS,
    "estimator.Linear": _SUMS,
    "keras.layers.GRU": "the default recurrent activation differs",
    "keras.layers.LSTM": "the default recurrent activation differs",
    "keras.initializers.Random": "the default ranges differ",
    "keras.initializers.TruncatedNormal": "the default ranges differ",
    "keras.losses.CosineSimilarity": _COSINE,
    "keras.losses.cosine_similarity": _COSINE,
    "losses.": "TF1 reduces to a scalar and TF2 gives one loss for each example",
    "metrics.": "TF1 returns a value and an update op",
    "nn.softmax_cross_entropy_with_logits": "TF2 lets gradients flow into the labels",
    "summary.": "TF1 builds a summary op and TF2 writes to a summary writer",
}
# The same, but only when a certain argument is given. These prefixes are patterns.
_DIFFERENT_WITH = {
    ("keras.optimizers.[A-Z]", "lr"): "TF2 ignores `lr`",
    ("keras.optimizers.[A-Z]", "decay"): "TF2 has no `decay`",
    ("keras.layers.BatchNormalization", "trainable"): "frozen, TF2's uses its moving statistics",
    ("keras.losses.Huber", "reduction"): "TF2 first averages over the last axis",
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
# Their defaults decide what is printed, or what something is called.
_NO_NUMBERS = {"log_dir", "name", "profile_batch", "verbose"}


def difference(
    name: str, old: Any, new: Any, positional: int, keywords: Collection[str]
) -> str | None:
    """Say how the call `tf.<name>(...)` differs between the dialects, or None if it does not."""
    for prefix, reason in _DIFFERENT.items():
        if name.startswith(prefix):
            return reason
    before, after = signatures.in_1_15().get(name) or signatures.of(old), signatures.of(new)
    if before is None or after is None:
        return None
    given = {*keywords, *before.positional[:positional]}
    for (prefix, argument), reason in _DIFFERENT_WITH.items():
        if re.match(prefix, name) and argument in given:
            return reason
    if accepts(before, keywords) != accepts(after, keywords):
        return None  # the keywords settle it
    for index, (was, now) in enumerate(zip(before.positional[:positional], after.positional)):
        if index and _RENAMED.get(was, was) != _RENAMED.get(now, now):
            return f"argument {index + 1} is `{was}` in TF1 and `{now}` in TF2"
    for key, now in after.defaults.items():
        if key in before.defaults and key not in given | _NO_NUMBERS:
            if not differences.same_default(key, before, now):
                return f"`{key}` defaults to {before.defaults[key]} in TF1 and {now} in TF2"
    return None


def can_differ(name: str, old: Any, new: Any) -> bool:
    """Whether any call of `tf.<name>` does."""
    most = len((signatures.in_1_15().get(name) or Signature(())).positional)
    return any(re.match(prefix, name) for prefix, _ in _DIFFERENT_WITH) or any(
        difference(name, old, new, positional, ()) for positional in (0, most)
    )


def accepts(signature: Signature, keywords: Collection[str]) -> bool:
    return signature.takes_any_keyword or set(keywords) <= set(signature.names)
