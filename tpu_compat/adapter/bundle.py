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
    and the model_fn's own `train_loss` and `eval_loss`; `constraint/<weight>`. All but the first may
    be absent.
    """

    graphs: dict[str, str]
    slices: dict[str, Slice]
    weights: list[WeightSpec]
    tables: dict[str, list[str]]  # keys and values, as packed TensorProtos
    single_output: bool
    why_not_trainable: str = ""
    # Set for a bundle made in this process. It keeps the graphs' py_funcs alive.
    origin: Mapping[str, ModelFnCall] | None = None
    why_no_eval: str = ""  # the model_fn's error. It is not stored.

    @functools.cached_property
    def loaded(self) -> dict[str, Graph]:
        trusted = self.origin is not None
        return {
            name: serialization.unpack_graph(text, trusted) for name, text in self.graphs.items()
        }

    def to_config(self) -> dict[str, Any]:
        for graph in self.loaded.values():
            if what := serialization.objection(graph):
                raise UnsupportedError(
                    f"This model uses {what}, which ties it to this process, so it cannot be "
                    "saved. Move that work into the input_fn, or save the weights alone."
                )
        fields = dataclasses.asdict(dataclasses.replace(self, origin=None))
        del fields["origin"], fields["why_no_eval"]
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
        bundle = cls(**fields)
        bundle.check()
        return bundle

    def check(self) -> None:
        """Raises if its parts do not fit together, before any memory is taken for its weights."""
        declared = {weight["name"]: weight for weight in self.weights}
        if declared.keys() != {name for each in self.slices.values() for name in each.weights}:
            raise ValueError("its list of weights is not that of its graphs")
        for piece in [self.slices["predict"], *self.slices.values()]:
            graph = self.loaded[piece.graph]
            groups = [piece.inputs, piece.outputs, piece.seeds]
            names = [name for group in groups for name in group.values()] + piece.updates
            for group in (piece.input_gradients, piece.weight_gradients):
                names += [name for parts in group.values() for name in parts]
            for name in names:
                graph.as_graph_element(name)
            for name in piece.weights:
                op, weight = graph.get_operation_by_name(name), declared[name]
                found = [each.size for each in op.get_attr("shape").dim], op.get_attr("dtype").name
                if found != (weight["shape"], weight["dtype"]):
                    raise ValueError(f"{name} has another shape or type in its graph")
