"""Any model_fn or input_fn, in the form that a TPUEstimator insists on."""

from __future__ import annotations

import copy
import dataclasses
import tempfile

from tpu_compat import internals
from tpu_compat.capture.modes import ModelSource
from tpu_compat.errors import ConversionError
from tpu_compat.internals import estimator_lib
from tpu_compat.task.definition import Task
from tpu_compat.task.signatures import call_with_named
from tpu_compat.types import Estimator, EstimatorSpec, InputFn, ModelFn, Nest, Params, RunConfig


def as_model_fn(model_fn: ModelFn) -> ModelFn:
    """Any Estimator's model_fn, with the full signature that TPUEstimator insists on."""
    takes_params = "params" in internals.function_utils.fn_args(model_fn)
    estimator_lib.model_fn.verify_model_fn_args(model_fn, {} if takes_params else None)

    def full(
        features: Nest, labels: Nest, mode: str, params: Params, config: RunConfig
    ) -> EstimatorSpec:
        if labels is not None and "labels" not in internals.function_utils.fn_args(model_fn):
            raise ValueError("model_fn does not take labels, but input_fn returns labels.")
        given = dict(features=features, labels=labels, mode=mode, params=params, config=config)
        return call_with_named(model_fn, **given)

    return full


@dataclasses.dataclass(frozen=True, eq=False)
class _FullInputFn:
    """Shows the user's function as `func`, as a partial does, so that two can be told apart."""

    func: InputFn

    def __call__(self, params: Params, mode: str, config: RunConfig) -> Nest:
        return call_with_named(self.func, params=params, mode=mode, config=config)


def as_input_fn(input_fn: InputFn) -> InputFn:
    return _FullInputFn(input_fn)


def source_of(
    origin: ModelFn | Estimator | Task,
    input_fn: InputFn | None = None,
    params: Params = None,
    batch_size: int | None = None,
) -> ModelSource:
    """Call install() first."""
    if isinstance(origin, Task):
        if origin.model_fn is None:
            raise ConversionError("This Task has no TF1 model_fn to convert: its parts are native.")
        params = origin.user_params() if params is None else params
        return source_of(
            origin.model_fn, input_fn or origin.input_fn, params, batch_size or origin.batch_size
        )
    if input_fn is None:
        raise TypeError("input_fn is needed, to learn the features' names, types and shapes.")
    if isinstance(origin, estimator_lib.estimator.Estimator):
        if params is not None or batch_size is not None:
            raise ValueError(
                "An Estimator has its own params and batch sizes. Drop those arguments."
            )
        return ModelSource(origin, input_fn, owns_model_dir=True)
    if not callable(origin):
        raise TypeError(f"Expected a model_fn or an Estimator, got {origin!r}.")
    params = copy.copy(params) or {}
    if isinstance(params, dict):
        batch_size = batch_size or params.get("batch_size")
        params.pop("batch_size", None)
    sizes = {f"{mode}_batch_size": batch_size for mode in ("train", "eval", "predict")}
    config = estimator_lib.tpu_config.RunConfig(
        model_dir=tempfile.gettempdir(), log_step_count_steps=None
    )
    estimator = estimator_lib.tpu_estimator.TPUEstimator(
        as_model_fn(origin), config=config, params=params, use_tpu=False, eval_on_tpu=False, **sizes
    )
    return ModelSource(estimator, as_input_fn(input_fn))
