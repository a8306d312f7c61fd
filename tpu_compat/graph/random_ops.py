"""The one classification of TensorFlow's random ops.

This module also runs on Python 3.7 with TF 1.15, for the parity recorder.
"""

from __future__ import annotations

import re

from tpu_compat import internals
from tpu_compat.graph import walk
from tpu_compat.types import NodeDef, Op

# The ops whose one output is a function of their arguments and their stream alone, each with the
# op, if any, that gives the same numbers from a Philox state that it is handed.
DRAWS = {
    "RandomUniform": "StatelessRandomUniformV2",
    "RandomUniformInt": "StatelessRandomUniformIntV2",
    "RandomStandardNormal": "StatelessRandomNormalV2",
    "TruncatedNormal": "StatelessTruncatedNormalV2",
    "ParameterizedTruncatedNormal": None,
    "RandomShuffle": None,
    "Multinomial": None,
}
_RANDOM = re.compile(r"Random|Multinomial|Sampler|TruncatedNormal|SampleDistorted")


def is_random(op_type: str) -> bool:
    """Whether it gives random numbers, stateless or not."""
    return bool(_RANDOM.search(op_type)) and "GetKeyCounter" not in op_type and "Alg" not in op_type


def is_candidate_sampler(op_type: str) -> bool:
    return "Sampler" in op_type


def stateless_twin(op_type: str) -> str | None:
    return DRAWS.get(op_type)


def has_stream(node: NodeDef) -> bool:
    """Whether its kernel keeps a random stream of its own."""
    return "seed2" in node.attr


def is_seeded(node: NodeDef) -> bool:
    return has_stream(node) and bool(node.attr["seed"].i or node.attr["seed2"].i)


def holds_stream(op: Op) -> bool:
    """Whether the op, or one inside it, has a stream."""
    return any(map(has_stream, walk.nodes_of(op)))


def holds_seeded_stream(op: Op) -> bool:
    return internals.graphs.is_stateful(op) and any(map(is_seeded, walk.nodes_of(op)))
