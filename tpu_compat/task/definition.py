"""Task: a model, an input, a loss and an optimizer."""

from __future__ import annotations

import copy
import dataclasses
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import tpu_compat
from tpu_compat.types import (
    InputFn,
    KerasModel,
    KerasOptimizer,
    ModelFn,
    NameMapping,
    Nest,
    Params,
    StrPath,
    Tensor,
    Tf1Optimizer,
)

# A Keras metric, its class, or a function of (labels, outputs).
Metric = object
Metrics = Mapping[str, Metric] | Sequence[Metric] | Callable[..., object] | None
_PARTS = ("model", "loss", "optimizer")


@dataclasses.dataclass(frozen=True, eq=False)
class FromModelFn:
    """Stands for a part of a Task that is still the TF1 model_fn's own."""

    part: str
    convert: Callable[[], KerasModel] | None = None

    def __call__(self, *args: object) -> KerasModel:
        if self.convert is None:
            raise TypeError(
                f"This task's {self.part} lives inside its model_fn and cannot be called alone. "
                f"Swap it with task.replace({self.part}=...)."
            )
        return self.convert()


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class CustomLoop:
    """Training code of your own, in place of a Task's loss, optimizer and metrics.

    Attributes:
      trainer: takes the built model. Its `train_step(features, labels)` updates the model on one
        replica, advances the global step, and returns the loss. If it has `earlier_steps()`, the
        methods which that lists run before each step, each on a batch of its own.
      state: takes the trainer, and returns its variables by their TF1 names, "global_step" among
        them. A name with `{}` in it is that of a slot, and has pairs of a weight and its slot.
      evaluator: takes the model. Its `forward(features, labels)` gives a replica's outputs,
        `update(features, labels, outputs)` counts a whole batch, and `results()` gives a dict.
      learning_rate: a function of the global step, for parity to compare over the whole run.
      predictions: the keys of the model's outputs that `predict` gives. Default: all.
    """

    trainer: Callable[[KerasModel], Any]
    state: Callable[[Any], Mapping[str, Any]]
    evaluator: Callable[[KerasModel], Any] | None = None
    learning_rate: Callable[[Tensor], Tensor] | None = None
    predictions: Sequence[str] = ()


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Task:
    """What to train, in a form that both backends run.

    Attributes:
      model: builds a fresh Keras model or layer. Its own `losses` are added to the loss.
      input_fn: takes `params` (and `mode`, if it names it), and returns a batched Dataset of
        (features, labels), or of features alone.
      loss: `loss(labels, outputs)`, for each example, or a scalar that is that replica's mean. If it
        has a parameter `features`, it gets those too, as does a metric function.
      optimizer: builds a fresh Keras or tf.compat.v1.train optimizer. In a native Task on modern it
        may take the built `model`.
      batch_size: the global batch, handed to input_fn as params["batch_size"].
      metrics: {name: metric}, where a metric is a Keras metric, its class, or a function of
        (labels, outputs) whose values are averaged. A list of them, or a function that returns
        either, also works.
      params: further entries for `params`.
      label_key: the feature that holds the labels.
      input_keys: the features to pass to the model as positional arguments.
      model_fn: set by from_model_fn.
      mapping: as for load_tf1_weights, where the model's weights do not pair by themselves.
      averaged: whether a native Task evaluates and predicts with moving averages. Default: if its
        optimizer keeps them.
      loop: a CustomLoop, for a Task on modern whose `model` comes built.
    """

    model: Callable[[], KerasModel]
    input_fn: InputFn
    loss: Callable[..., Tensor] | None = None
    optimizer: Callable[..., KerasOptimizer | Tf1Optimizer] | None = None
    batch_size: int
    metrics: Metrics = None
    params: Mapping[str, Any] | None = None
    label_key: str | None = None
    input_keys: Sequence[str] | None = None
    model_fn: ModelFn | None = None
    mapping: NameMapping | None = None
    averaged: bool | None = None
    loop: CustomLoop | None = None

    def __post_init__(self) -> None:
        replaced = ("loss", "optimizer", "metrics", "label_key", "input_keys", "model_fn")
        if self.loop and (given := [name for name in replaced if getattr(self, name) is not None]):
            raise ValueError(f"{given[0]} has no effect in a Task with a loop. Drop one of them.")
        for name, giveaway in (("model", "weights"), ("optimizer", "apply_gradients")):
            part = getattr(self, name)
            if not inspect.isclass(part) and hasattr(type(part), giveaway):
                raise TypeError(
                    f"{name} must be a function that builds the {name}, because each run needs a "
                    f"fresh one. Got the {type(part).__name__} itself: pass {name}=lambda: ..."
                )
        for name in (*_PARTS, "input_fn"):
            part = getattr(self, name)
            if not callable(part) and (part is not None or name in ("model", "input_fn")):
                raise TypeError(f"{name} must be callable, got {part!r}.")
        if not hasattr(self.batch_size, "__index__") or self.batch_size < 1:
            raise ValueError(f"batch_size must be a positive integer, got {self.batch_size!r}.")
        if isinstance(self.input_keys, str):
            raise TypeError(f"input_keys must be a list of names, such as [{self.input_keys!r}].")
        size = self.params.get("batch_size") if isinstance(self.params, Mapping) else None
        if size not in (None, self.batch_size):
            raise ValueError(f"params has batch_size {size}, but batch_size is {self.batch_size}.")

    @classmethod
    def from_model_fn(
        cls,
        model_fn: ModelFn,
        input_fn: InputFn,
        *,
        batch_size: int,
        params: Mapping[str, Any] | None = None,
    ) -> Task:
        """The same interface from TF1 code. Use replace() to port one part at a time."""

        def convert() -> KerasModel:
            return tpu_compat.to_keras(model_fn, input_fn, params=params, batch_size=batch_size)

        return cls(
            model=FromModelFn("model", convert),
            loss=FromModelFn("loss"),
            optimizer=FromModelFn("optimizer"),
            input_fn=input_fn,
            batch_size=batch_size,
            params=params,
            model_fn=model_fn,
        )

    @classmethod
    def from_computation(
        cls, fn: Callable[..., Nest], input_fn: InputFn, *, batch_size: int
    ) -> Task:
        """The same interface from a low-level TPU program.

        `fn` is what tpu.rewrite takes: `fn(features, labels)`, or `fn()` reading its infeed, that
        returns tensors followed by ops. `fn(inputs)` is a strategy's step function. The loss is
        the first scalar that it returns, or else what it differentiates.
        """
        from tpu_compat.task.computation import model_fn_for

        return cls.from_model_fn(model_fn_for(fn, input_fn), input_fn, batch_size=batch_size)

    @classmethod
    def from_script(
        cls, argv: Sequence[StrPath], at: str | None = None, params: Mapping[str, Any] | None = None
    ) -> Task:
        """The estimator and input of an unedited script, which is run up to that call and no further.

        Args:
          argv: the script and its arguments, or "-m", a module and its arguments.
          at: "train", "evaluate", "predict" or "export". Default: whichever the script calls first.
            Its earlier calls are passed over.
          params: entries to add to the estimator's own.
        """
        from tpu_compat.launch import (
            script,  # up the stack: it needs install(), and so both backends
        )

        caller = Path(sys._getframe(1).f_code.co_filename)
        return script.task_from(argv, at, params, caller)

    def replace(self, **parts: Any) -> Task:
        """A copy with some fields swapped. Once model, loss and optimizer all are, it is native."""
        task = dataclasses.replace(self, **parts)
        if task.model_fn is not None and not any(map(task.keeps, _PARTS)):
            return dataclasses.replace(task, model_fn=None)
        if task.model_fn is not None and task.averaged is not None:
            raise ValueError("averaged= is for a native Task. The model_fn chooses what it serves.")
        return task

    def keeps(self, part: str) -> bool:
        """Whether the model, loss or optimizer is still the model_fn's own."""
        return self.model_fn is not None and isinstance(getattr(self, part), FromModelFn)

    def require(self, part: str) -> Callable[..., Any]:
        if getattr(self, part) is None:
            raise ValueError(f"This needs a {part}, and the Task has none. Pass {part}=...")
        return getattr(self, part)

    def user_params(self) -> Params:
        """`params` without the entry that the backends fill in."""
        if not isinstance(self.params, Mapping):
            return copy.deepcopy(self.params) or {}
        return {k: copy.deepcopy(v) for k, v in self.params.items() if k != "batch_size"}
