"""tf.contrib.predictor: an exported model as a function from arrays to arrays."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from typing import Any

import tensorflow.compat.v1 as tf

from tpu_compat import scopes
from tpu_compat.types import Estimator, Graph, Nest, Session

__all__ = ["from_estimator", "from_saved_model"]


class SessionPredictor:
    """A loaded SavedModel's signature, called with a dict of arrays."""

    def __init__(
        self, session: Session, inputs: Mapping[str, str], outputs: Mapping[str, str]
    ) -> None:
        self.session, self.graph = session, session.graph
        self.feed_tensors = {
            key: self.graph.get_tensor_by_name(name) for key, name in inputs.items()
        }
        self.fetch_tensors = {
            key: self.graph.get_tensor_by_name(name) for key, name in outputs.items()
        }

    def __call__(self, input_dict: Mapping[str, object]) -> dict[str, Nest]:
        if unknown := sorted(input_dict.keys() - self.feed_tensors.keys()):
            raise ValueError(
                f"The model has no input {unknown}. It takes {sorted(self.feed_tensors)}."
            )
        feeds = {
            self.feed_tensors[key]: value for key, value in input_dict.items() if value is not None
        }
        return self.session.run(self.fetch_tensors, feeds)


def from_saved_model(
    export_dir: Any,
    signature_def_key: str | None = None,
    signature_def: Any = None,
    input_names: Mapping[str, str] | None = None,
    output_names: Mapping[str, str] | None = None,
    tags: str | None = None,
    graph: Graph | None = None,
    config: tf.ConfigProto | None = None,
) -> SessionPredictor:
    with scopes.building(graph or tf.Graph()):
        session = tf.Session(config=config)
        signatures = tf.saved_model.load(
            session, (tags or "serve").split(","), export_dir
        ).signature_def
    if input_names is None or output_names is None:
        key = signature_def_key or "serving_default"
        if signature_def is None and key not in signatures:
            raise ValueError(f"The model has no signature {key!r}. It has {sorted(signatures)}.")
        signature = signature_def or signatures[key]
        input_names = input_names or {name: info.name for name, info in signature.inputs.items()}
        output_names = output_names or {name: info.name for name, info in signature.outputs.items()}
    return SessionPredictor(session, input_names, output_names)


def from_estimator(
    estimator: Estimator,
    serving_input_receiver_fn: Any,
    output_key: str | None = None,
    graph: Graph | None = None,
    config: tf.ConfigProto | None = None,
) -> SessionPredictor:
    with tempfile.TemporaryDirectory() as folder:
        exported = estimator.export_saved_model(folder, serving_input_receiver_fn)
        return from_saved_model(exported, output_key, graph=graph, config=config)
