"""Holds a converted model against Google's Estimator, on the script's own input."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Iterator

import tensorflow as tf

from tpu_compat import log, patching, scopes
from tpu_compat.capture.tpu_use import on_cpu
from tpu_compat.checkpoints import keras_weights
from tpu_compat.errors import ConversionError
from tpu_compat.options import Options
from tpu_compat.parity import tolerance, wiring
from tpu_compat.parity.reference.messages import Message
from tpu_compat.parity.reference.plan import Plan
from tpu_compat.types import Estimator, InputFn, KerasModel

_BATCHES = 2


@dataclasses.dataclass
class _Outcome:
    """One comparison: a gap for each output of each batch."""

    coarsest: str = ""  # a 16-bit dtype that takes part
    gaps: list[tuple[str, tolerance.Gap]] = dataclasses.field(default_factory=list)
    beyond_rounding: bool = False  # some float differs by more than `coarsest` explains

    @property
    def failed(self) -> list[tuple[str, tolerance.Gap]]:
        return [(name, gap) for name, gap in self.gaps if not gap.ok]

    @property
    def largest(self) -> float:
        return max(gap.largest for _, gap in self.gaps)


def verify(
    model: KerasModel, estimator: Estimator, mode: str, input_fn: InputFn, checkpoint: str | None
) -> float:
    """The largest difference. Raises if it is more than rounding."""
    usual = _compare(model, estimator, mode, input_fn, checkpoint)
    if not usual.gaps:
        raise ConversionError(
            "The input gave no batch to verify the model on, so nothing was written."
        )
    if not usual.failed:
        return usual.largest
    name, gap = usual.failed[0]
    if usual.coarsest and not usual.beyond_rounding:
        with _without_grappler(estimator):
            plain = _compare(model, estimator, mode, input_fn, checkpoint)
        if plain.gaps and not plain.failed:
            log.logger.warning(
                f"TensorFlow's graph optimiser (Grappler) changes how {usual.coarsest} is rounded, "
                f"so expect small differences from the Estimator ({name}: {gap.detail}). The two "
                "were compared without it. To run the model so, first call "
                "tf.config.optimizer.set_experimental_options({'disable_meta_optimizer': True})."
            )
            return plain.largest
    raise ConversionError(
        f"The converted model's {name} differs from the Estimator's ({gap.detail}), so nothing "
        "was written. If it draws random numbers in a loop, choose other --outputs."
    )


def _compare(
    model: KerasModel, estimator: Estimator, mode: str, input_fn: InputFn, checkpoint: str | None
) -> _Outcome:
    outcome, draws = _Outcome(), model.runner.random_tensors()

    def take(message: Message) -> None:
        if message["kind"] == "phase":
            outcome.coarsest = outcome.coarsest or message["facts"].get("coarsest", "")
        with scopes.eager():
            if message["kind"] == "phase" and checkpoint is None:
                for name, weight in keras_weights.named_weights(model).items():
                    if name in message["variables"]:
                        weight.assign(message["variables"][name])
            for replica in message.get("replicas", ()):
                drawn = {
                    name: replica["outputs"][name] for name in draws if name in replica["outputs"]
                }
                for name, value in model.runner.predict_with(replica["inputs"], drawn).items():
                    pair = {**replica["outputs"], **replica["tail"]}[name], value.numpy()
                    outcome.gaps.append((name, tolerance.measure(*pair)))
                    # Rounding can tip an argmax, so only floats are held to a bound.
                    if value.dtype.is_floating or value.dtype.is_complex:
                        rounded = tolerance.measure(*pair, coarsest=outcome.coarsest)
                        outcome.beyond_rounding |= not rounded.ok

    names = (*model.runner.bundle.slices["predict"].outputs.items(), *zip(draws, draws))
    plan = Plan(mode, _BATCHES, checkpoint, tensors=names)
    with on_cpu(estimator):
        wiring.record_on_legacy(estimator, input_fn, plan, Options(), take)
    return outcome


@contextlib.contextmanager
def _without_grappler(estimator: Estimator) -> Iterator[None]:
    """In the Estimator's Session and in tf.function."""
    config = copy.deepcopy(estimator._session_config)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    before = tf.config.optimizer.get_experimental_options()["disable_meta_optimizer"]
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    try:
        with patching.scoped(estimator, "_session_config", config):
            yield
    finally:
        tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": before})
