"""The numbers that a random op gives for a key. They are the same on every TensorFlow and NumPy.

This module also runs on Python 3.7 with TF 1.15, for the recorder.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf

from tpu_compat import internals, scopes
from tpu_compat.types import NodeDef

UNIFORM, NORMAL, TRUNCATED = FLOAT_KINDS = ("uniform", "normal", "truncated normal")
INTEGER, CATEGORICAL, PERMUTATION = "uniform integer", "categorical", "permutation"
# Each kind, by its ops: those with a stream of their own, and those that are handed one.
_KINDS = {
    r"(Stateless)?RandomUniform(V2)?|StatefulUniform": UNIFORM,
    r"RandomStandardNormal|(Stateless)?RandomNormal(V2)?|StatefulStandardNormalV2": NORMAL,
    r"(State(less|ful))?TruncatedNormal(V2)?": TRUNCATED,
    r"(Stateless)?RandomUniformInt(V2)?|StatefulUniformInt": INTEGER,
    r"(Stateless)?Multinomial": CATEGORICAL,
    r"(Random|Stateless)Shuffle": PERMUTATION,
}
# These are computed by their own kernels, from a seed that the key decides.
_SAMPLERS = re.compile(
    r"\w+CandidateSampler|SampleDistortedBoundingBox(V2)?|Random(Gamma|Poisson(V2)?|Crop)"
    r"|ParameterizedTruncatedNormal"
)
# The inputs that the result depends on, beside its shape.
ARGUMENTS = {INTEGER: ("minval", "maxval"), CATEGORICAL: ("logits",), PERMUTATION: ("value",)}
_MANTISSA = {"bfloat16": 7, "float16": 10, "float32": 23, "float64": 52}
_STRIDES = np.sqrt([2, 3, 7, 11, 13, 19]) % 1


class Key(NamedTuple):
    """Which numbers a draw gives."""

    site: int  # tells the draws of one step apart
    turn: int  # the step, or in an input pipeline the count of the op's own draws


FIXED = Key(0, 0)


@functools.lru_cache(maxsize=None)  # noqa: UP033
def kind_of(op_type: str) -> str | None:
    """What an op draws, or None if it draws nothing, or its draws cannot be keyed."""
    for pattern, kind in _KINDS.items():
        if re.fullmatch(pattern, op_type):
            return kind
    return re.sub("V2$", "", op_type) if _SAMPLERS.fullmatch(op_type) else None


def is_sampler(kind: str) -> bool:
    return kind not in _KINDS.values()


def floats(kind: str, key: Key, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """A draw of one of FLOAT_KINDS. An element depends on its place in the flat array alone."""
    count = int(np.prod(shape))
    if key != FIXED or count < 2:
        return _floats(kind, key, count, dtype).reshape(shape)
    # Each initialiser of a model gets the same ones.
    known = _longest_fixed(kind, np.dtype(dtype))
    if len(known[0]) < count:
        known[0] = _floats(kind, key, count, dtype)
    return known[0][:count].reshape(shape).copy()


@functools.lru_cache(maxsize=None)  # noqa: UP033
def _longest_fixed(kind: str, dtype: np.dtype) -> list[np.ndarray]:
    return [np.zeros(0, dtype)]


def _floats(kind: str, key: Key, count: int, dtype: np.dtype) -> np.ndarray:
    if kind == UNIFORM:
        steps = 2.0 ** _MANTISSA[np.dtype(dtype).name]
        values = np.floor(_uniform(key, count) * steps) / steps
    elif kind == NORMAL:
        values = _normal(key, count)
    else:
        values = _normal(key, count + count // 10 + 64)  # 4.6% lie beyond two
        values = values[np.abs(values) < 2][:count]
    return values.astype(dtype)


def like(real: np.ndarray, kind: str, key: Key, arguments: Sequence[np.ndarray]) -> np.ndarray:
    """A draw of any kind but a sampler's, in the shape and type of the op's real result."""
    if kind in FLOAT_KINDS:
        return floats(kind, key, real.shape, real.dtype)
    if kind == PERMUTATION:
        [value] = arguments
        return value[np.argsort(_hashed(key, len(value)))] if np.ndim(value) else value
    if kind == INTEGER:
        low, high = map(int, arguments)
        values = low + np.floor(_uniform(key, real.size) * (high - low))
        return values.astype(real.dtype).reshape(real.shape)
    return _categorical(key, arguments[0], real.shape[1]).astype(real.dtype)


def sampled(node: NodeDef, key: Key, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The outputs of a sampler's own kernel, made afresh with a seed from the key."""
    seeds = {"seed": tf.AttrValue(i=key.site + 1), "seed2": tf.AttrValue(i=key.turn + 1)}
    attributes = {name: value for name, value in node.attr.items() if name[0] != "_"}
    with scopes.building(tf.Graph()):
        graph = tf.get_default_graph()
        given = [tf.constant(value) for value in inputs]
        op = internals.graphs.create_op(graph, node.op, given, attrs={**attributes, **seeds})
        # On the caller's thread, since the shared pool may be full of ops that wait for draws.
        with tf.Session(config=tf.ConfigProto(inter_op_parallelism_threads=-1)) as session:
            return session.run(list(op.outputs))


def _hashed(key: Key, count: int) -> np.ndarray:
    """Numbers between 0 and 1: SplitMix64 (Steele, Lea and Flood, 2014) of the key and the index."""

    def mixed(bits: np.ndarray) -> np.ndarray:
        bits *= np.uint64(0x9E3779B97F4A7C15)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            bits ^= bits >> np.uint64(shift)
            bits *= np.uint64(factor)
        return bits

    start = mixed(np.array([(key.site + 1 << 40) + key.turn], np.uint64))
    bits = mixed(start + np.arange(count, dtype=np.uint64))
    return ((bits >> np.uint64(12)) + 0.5) * 2.0**-52


def _uniform(key: Key, count: int) -> np.ndarray:
    """A lone number spreads evenly over the turns, so that a few show both sides of a coin."""
    if count > 1:
        return _hashed(key, count)
    return (_hashed(Key(key.site, 0), count) + key.turn * _STRIDES[key.site % len(_STRIDES)]) % 1


def _normal(key: Key, count: int) -> np.ndarray:
    radius, angle = _hashed(key, 2 * count).reshape(-1, 2).T
    return np.sqrt(-2 * np.log(radius)) * np.cos(2 * np.pi * angle)


def _categorical(key: Key, logits: np.ndarray, samples: int) -> np.ndarray:
    """By the largest noisy logit. Round-off seldom moves that, unlike a place in a running sum."""
    columns = np.zeros([len(logits), samples])
    for sample in range(samples):
        noise = _hashed(Key(key.site, key.turn + (sample << 20)), logits.size).reshape(logits.shape)
        columns[:, sample] = np.argmax(logits.astype(np.float64) - np.log(-np.log(noise)), 1)
    return columns
