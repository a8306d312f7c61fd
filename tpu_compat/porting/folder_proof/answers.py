"""Asks two SavedModels the same, as a TF1 client would."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from tpu_compat import internals, scopes
from tpu_compat.errors import brief
from tpu_compat.parity.judge.ledger import Ledger
from tpu_compat.parity.tolerance import Gap, measure, other_form
from tpu_compat.task import made_up_text
from tpu_compat.types import Session

_STAGE = "served answers"
_ROWS, _LENGTH = 2, 3


@dataclasses.dataclass
class _Server:
    """A SavedModel that has been loaded."""

    session: Session
    signatures: Mapping[str, Any]
    assets: Mapping[str, str]

    def answer(self, name: str, request: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        signature = self.signatures[name]
        feeds = {signature.inputs[key].name: value for key, value in request.items()}
        return self.session.run({key: each.name for key, each in signature.outputs.items()}, feeds)


@contextlib.contextmanager
def _serving(folder: str) -> Iterator[_Server]:
    with contextlib.closing(tf.Session(graph=tf.Graph())) as session:
        with scopes.building(session.graph):
            meta = tf.saved_model.loader.load(session, [tf.saved_model.SERVING], folder)
        assets = internals.saved_model_loader.get_asset_tensors(os.path.abspath(folder), meta)
        yield _Server(
            session, {k: v for k, v in meta.signature_def.items() if not k.startswith("__")}, assets
        )


def judge(ledger: Ledger, original: str, port: str) -> None:
    with _serving(original) as old, _serving(port) as new:
        if old.signatures.keys() != new.signatures.keys():
            return ledger.fail(
                _STAGE, "signatures", f"{sorted(old.signatures)} against {sorted(new.signatures)}"
            )
        for name in sorted(old.signatures):
            expected, actual = (_form(side.signatures[name]) for side in (old, new))
            if expected != actual:
                ledger.fail(_STAGE, name, f"{expected} against {actual}", "another signature")
            else:
                _judge_answers(ledger, name, old, new)


def _form(signature: Any) -> str:
    def listed(tensors: Mapping[str, Any], with_shapes: bool) -> str:
        shapes = {
            key: f" {tf.TensorShape(e.tensor_shape)}" * with_shapes for key, e in tensors.items()
        }
        return ", ".join(
            f"{key}: {tf.as_dtype(tensors[key].dtype).name}{shapes[key]}" for key in sorted(tensors)
        )

    method = signature.method_name.rpartition("/")[2]
    return f"{method}({listed(signature.inputs, True)}) -> {listed(signature.outputs, False)}"


def _judge_answers(ledger: Ledger, name: str, old: _Server, new: _Server) -> None:
    failure = ""
    for request in _requests(old, name):
        try:
            expected, again = old.answer(name, request), old.answer(name, request)
        except (tf.errors.OpError, ValueError) as error:
            failure = failure or brief(error)
            continue
        try:
            actual = new.answer(name, request)
        except tf.errors.OpError as error:
            return ledger.fail(_STAGE, name, f"the port's export fails with {brief(error)}")
        for key, value in expected.items():
            is_drawn = not measure(value, again[key]).ok
            if is_drawn:
                ledger.skip(
                    f"the values of {key} that {name} serves, which the original draws at random"
                )
            gap = other_form(value, actual[key]) or (
                Gap(0, 0) if is_drawn else measure(value, actual[key])
            )
            ledger.enter(_STAGE, f"{name}: {key}", gap)
        return None
    return ledger.leave_out(
        [_STAGE], f"the original's {name} takes none of the made-up requests: {failure}"
    )


def _requests(server: _Server, name: str) -> Iterator[dict[str, np.ndarray]]:
    """The most telling first. An integer may be an id or a length, and a string a picture."""
    with scopes.eager():
        picture = tf.io.encode_jpeg(
            np.random.RandomState(0).randint(0, 256, [32, 32, 3], np.uint8)
        ).numpy()
    for word, whole in itertools.product(
        (made_up_text.ANY_WORD, b"1", picture), ((1, 3), (0, 2), (1, 2))
    ):
        random, request = np.random.RandomState(0), {}
        for key, info in sorted(server.signatures[name].inputs.items()):
            tensor = server.session.graph.get_tensor_by_name(info.name)
            sizes = tensor.shape.as_list() if tensor.shape.rank is not None else [None]
            shape = [size or (_LENGTH if at else _ROWS) for at, size in enumerate(sizes)]
            if tensor.dtype == tf.string:
                request[key] = np.full(shape, None, object)
                request[key].fill(made_up_text.text_for(tensor, server.assets, word))
            else:
                drawn = (
                    random.random_sample(shape)
                    if tensor.dtype.is_floating
                    else random.randint(whole[0], whole[1], shape)
                )
                request[key] = np.asarray(drawn, tensor.dtype.as_numpy_dtype)
        yield request
