"""A converted model's architecture, as the plain data that goes into a .keras file."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, TypedDict

from tpu_compat.adapter import serialization
from tpu_compat.capture.model_fn import ModelFnCall
from tpu_compat.errors import InputFileError, UnsupportedError
from tpu_compat.types import Graph

FORMAT_VERSION = 1


class WeightSpec(TypedDict):
    """A weight of a converted model, under its TF1 name."""

    name: str
    shape: list[int]
    dtype: str
    trainable: bool


@dataclasses.dataclass(frozen=True)
class Slice:
    """A function cut out of one of the graphs, with its backward pass. Tensors go by name."""

    graph: str
    inputs: dict[str, str]  # by the path of a feature, or by "boundary/<i>"
    outputs: dict[str, str]
    updates: list[str]
    weights: list[str]
    # The backward pass: a placeholder for each differentiable output, then what comes of them.
    seeds: dict[str, str]
    input_gradients: dict[str, list[str]]
    weight_gradients: dict[str, list[str]]


@dataclasses.dataclass
class Bundle:
    """The graphs of the three modes, and the functions cut out of them.

    Slices: `predict`; for training=True, `train` (up to the boundary) and `tail`; `penalties`;
    and the model_fn's own `train_loss` and `eval_loss`. All but the first may be absent.
    """

    graphs: dict[str, str]
    slices: dict[str, Slice]
    weights: list[WeightSpec]
    tables: dict[str, list[str]]  # keys and values, as packed TensorProtos
    single_output: bool
    why_not_trainable: str = ""
    # Set for a bundle made in this process. It keeps the graphs' py_funcs alive.
    origin: Mapping[str, ModelFnCall] | None = None

    @functools.cached_property
    def loaded(self) -> dict[str, Graph]:
        trusted = self.origin is not None
        return {
            name: serialization.unpack_graph(text, trusted) for name, text in self.graphs.items()
        }

    def to_config(self) -> dict[str, Any]:
        for graph in self.loaded.values():
            if op := serialization.unportable_op(graph):
                raise UnsupportedError(
                    f"This model uses a {op} op, which ties it to this process, so it cannot be "
                    "saved. Move that work into the input_fn, or save the weights alone."
                )
        fields = dataclasses.asdict(dataclasses.replace(self, origin=None))
        del fields["origin"]
        return {"format_version": FORMAT_VERSION, **fields}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Bundle:
        fields = dict(config)
        if (version := fields.pop("format_version", None)) != FORMAT_VERSION:
            raise InputFileError(
                f"The converted model has format version {version}, and this tpu_compat reads "
                f"version {FORMAT_VERSION}. Upgrade tpu_compat."
            )
        fields["slices"] = {name: Slice(**each) for name, each in fields["slices"].items()}
        fields["origin"] = None
        return cls(**fields)
