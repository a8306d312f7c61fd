"""What the names of variables have in common, whichever library or person chose them."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection

# What TF1 layers, slim and Sonnet call the things that Keras has its own words for.
_KIND_SYNONYMS = {
    "b": "bias",
    "biases": "bias",
    "depthwise_weights": "depthwise_kernel",
    "embedding": "embeddings",
    "output_bias": "bias",
    "output_weights": "kernel",
    "pointwise_weights": "pointwise_kernel",
    "w": "kernel",
    "weight": "kernel",
    "weights": "kernel",
}
_KINDS = {"beta", "bias", "gamma", "kernel", "moving_mean", "moving_variance"}
_WORD_SYNONYMS = {
    "attn": "attention",
    "bw": "backward",
    "emb": "embedding",
    "embed": "embedding",
    "embeddings": "embedding",
    "fw": "forward",
    "k": "key",
    "out": "output",
    "pos": "position",
    "q": "query",
    "segment": "type",
    "v": "value",
}
# The names that a layer gets when nobody gives it one. Their numbers only tell an order.
_AUTOMATIC = re.compile(
    r"(dense|einsum_dense|fully_connected|linear|(\w+_)?conv(\dd)?(_transpose)?|embedding|variable"
    r"|(batch|layer)_?norm(alization)?|(\w*(lstm|gru|rnn))(_cell)?|sequential|bidirectional)(_\d+)?"
)
_EMPTY_WORDS = set(
    "basic batch bias biases bidirectional cell connected conv conv1d conv2d conv3d dense fully "
    "gamma beta kernel layer linear model moving mean variance norm normalization sequential "
    "variable weight weights".split()
)


@functools.lru_cache(maxsize=1 << 14)
def parts(name: str) -> tuple[str, ...]:
    """A name's scopes, then its kind. Keras 3 forbids "/" in a name, so there "." stands for it."""
    *scopes, last = re.split(r"[/.]", name.lower())
    return (*scopes, _KIND_SYNONYMS.get(last, last))


def kind(name: str) -> str | None:
    last = parts(name)[-1]
    return last if last in _KINDS else None


def scope(name: str) -> tuple[str, ...]:
    return parts(name)[:-1]


def words(name: str) -> frozenset[str]:
    """The words of a name that say what a variable is for, such as `attention` and `query`."""
    found = re.findall(r"[a-z]+\dd|[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    return frozenset(_WORD_SYNONYMS.get(w, w) for w in map(str.lower, found)) - _EMPTY_WORDS


def is_automatic(name: str) -> bool:
    """`dense_1` in one model need not be `dense_1` in the other."""
    return len(parts(name)) > 1 and bool(_AUTOMATIC.fullmatch(parts(name)[-2]))


def place(name: str) -> tuple[str, ...]:
    """A name's scopes, without the automatic ones."""
    return tuple(each for each in scope(name) if not _AUTOMATIC.fullmatch(each))


def numbers(name: str) -> list[int]:
    """Of the blocks that it lies in."""
    return [int(n) for each in place(name) for n in re.findall(r"\d+", each)]


def unnumbered(name: str) -> str:
    return re.sub(r"_?\d+", "", name)


def natural_key(name: str) -> list[list[int | str]]:
    """Sorts dense, dense_1, dense_2, dense_10 in that order."""
    return [
        [int(piece) if piece.isdigit() else piece for piece in re.split(r"(\d+)", part)]
        for part in name.split("/")
    ]


def meant_by(name: str, among: Collection[str]) -> list[str]:
    """What a mapping may mean by `name`: that very name, or else those that end with it."""
    name = name.removesuffix(":0")
    return [name] if name in among else [each for each in among if each.endswith("/" + name)]


def slot_owner(name: str, names: Collection[str]) -> tuple[str, str] | None:
    """(variable, slot) if `name` is an optimizer slot such as `scope/w/Adam_1` of one of `names`."""
    owner, _, slot = name.rpartition("/")
    while owner:
        if owner in names:
            return owner, slot
        owner = owner.partition("/")[2]
    return None
