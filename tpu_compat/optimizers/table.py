"""One row for each TF1 optimizer that a Keras optimizer can continue."""

from __future__ import annotations

import dataclasses
import pkgutil
from collections.abc import Mapping

from tpu_compat.types import KerasOptimizer, Tf1Optimizer

_TRAIN, _CONTRIB = "tensorflow.compat.v1.train", "tensorflow.contrib.opt"
# A Keras optimizer's moving average of a weight, and TF1's name for the same.
KERAS_AVERAGE, TF1_AVERAGE = "average", "ExponentialMovingAverage"
# Keras's SGD keeps a velocity where TF1's Momentum keeps an accumulator; see velocity_scale.
VELOCITY, ACCUMULATOR = "velocity", "Momentum"


@dataclasses.dataclass(frozen=True)
class Slot:
    """A variable that an optimizer keeps for each weight."""

    stored_as: str  # in a checkpoint: TF1's name, wherever the numbers mean the same
    keras: tuple[str, ...]  # its names in Keras 3, tf-keras and tf-keras's legacy classes
    start: float | None = None  # TF1's initial value, where Keras's is another
    follows_update: bool = False  # it sums up the weight's changes, and not its gradients
    optional: bool = False  # TF1 fills it even where it never reads it, and Keras then has none


@dataclasses.dataclass(frozen=True)
class Row:
    """A TF1 optimizer, and the Keras optimizer that takes the same steps."""

    tf1_class: str  # a dotted name, which is imported only to confirm a match
    keras_class: str  # of keras.optimizers, or else of adapter/keras_2.py and keras_3.py
    arguments: Mapping[str, str] = dataclasses.field(default_factory=dict)  # Keras's: TF1's
    slots: tuple[Slot, ...] = ()
    # Keras's arguments that TF1 has no word for, or that Keras reads otherwise if they are 0.
    if_zero: Mapping[str, float] = dataclasses.field(default_factory=dict)
    # The row holds only while these arguments have these values.
    when: Mapping[str, object] = dataclasses.field(default_factory=dict)
    # On a sparse gradient it touches only the listed rows. In Keras, only legacy classes do that.
    row_wise: bool = False
    decay: str = ""  # the argument that is its weight decay, which may follow the step
    in_port: str = ""  # the class that a port uses: Keras's own, or one of porting/runtime


def _same(*names: str) -> dict[str, str]:
    return {name: name for name in names}


_UNREGULARIZED = {"l1_regularization_strength": 0, "l2_regularization_strength": 0}
_SGD = Row(
    f"{_TRAIN}.GradientDescentOptimizer",
    "SGD",
    slots=(Slot(VELOCITY, ("m", "momentum")),),
    in_port="keras.optimizers.SGD",
)
_ADAM = Row(
    f"{_TRAIN}.AdamOptimizer",
    "Adam",
    {"beta_1": "beta1", "beta_2": "beta2", "epsilon": "epsilon"},
    (Slot("Adam", ("m", "momentum")), Slot("Adam_1", ("v", "velocity"))),
    in_port="keras.optimizers.Adam",
)
_ADAGRAD = Row(
    f"{_TRAIN}.AdagradOptimizer",
    "Adagrad",
    _same("initial_accumulator_value"),
    (Slot("Adagrad", ("accumulator",)),),
    if_zero={"epsilon": 0.0},
    in_port="Adagrad",
)
_MEAN_SQUARE = Slot("RMSProp", ("rms", "velocity"), start=1.0)
_RMSPROP = Row(
    f"{_TRAIN}.RMSPropOptimizer",
    "RMSprop",
    {"rho": "decay", **_same("momentum", "epsilon", "centered")},
    (_MEAN_SQUARE, Slot("RMSProp_1", ("momentum",), follows_update=True, optional=True)),
    if_zero={
        "momentum": 1e-30
    },  # without momentum, the legacy class moves epsilon outside the root
    when={"centered": False},
    row_wise=True,
    in_port="RMSProp",
)
# Projects copy this one from BERT, so it is known by what it computes and not by its class.
ADAM_WEIGHT_DECAY = Row(
    "", "AdamWeightDecay", slots=(Slot("adam_m", ("m",)), Slot("adam_v", ("v",)))
)
ROWS = [
    ADAM_WEIGHT_DECAY,
    dataclasses.replace(
        _ADAM, tf1_class=f"{_CONTRIB}.LazyAdamOptimizer", keras_class="LazyAdam", in_port="LazyAdam"
    ),
    Row(
        f"{_CONTRIB}.AdamWOptimizer",
        "Tf1AdamW",
        _ADAM.arguments,
        (Slot("AdamW", ("m",)), Slot("AdamW_1", ("v",))),
        decay="weight_decay",
    ),
    Row(
        f"{_CONTRIB}.LARSOptimizer",
        "Tf1Lars",
        {**_same("momentum", "eeta", "epsilon"), "nesterov": "use_nesterov"},
        (Slot("LARSOptimizer", ("accumulator",)),),
        decay="weight_decay",
    ),
    _SGD,
    _ADAM,
    _ADAGRAD,
    _RMSPROP,
    dataclasses.replace(
        _RMSPROP,
        slots=(
            _MEAN_SQUARE,
            Slot("RMSProp_1", ("mg", "average_gradient")),
            Slot("RMSProp_2", ("momentum",), follows_update=True, optional=True),
        ),
        when={"centered": True},
    ),
    dataclasses.replace(
        _SGD, tf1_class=f"{_TRAIN}.ProximalGradientDescentOptimizer", when=_UNREGULARIZED
    ),
    dataclasses.replace(
        _ADAGRAD, tf1_class=f"{_TRAIN}.ProximalAdagradOptimizer", when=_UNREGULARIZED
    ),
    Row(
        f"{_TRAIN}.MomentumOptimizer",
        "Tf1Momentum",
        {"momentum": "momentum", "nesterov": "use_nesterov"},
        (Slot(ACCUMULATOR, ("accumulator",)),),
        row_wise=True,
        in_port="Momentum",
    ),
    Row(
        f"{_TRAIN}.AdadeltaOptimizer",
        "Adadelta",
        _same("rho", "epsilon"),
        (
            Slot("Adadelta", ("accum_grad", "accumulated_grad")),
            Slot("Adadelta_1", ("accum_var", "accumulated_delta_var"), follows_update=True),
        ),
        row_wise=True,
        in_port="Adadelta",
    ),
    Row(
        f"{_TRAIN}.FtrlOptimizer",
        "Ftrl",
        _same(
            "learning_rate_power",
            "initial_accumulator_value",
            "beta",
            *_UNREGULARIZED,
            "l2_shrinkage_regularization_strength",
        ),
        (Slot("Ftrl", ("accumulator",)), Slot("Ftrl_1", ("linear",))),
        row_wise=True,
        in_port="Ftrl",
    ),
]
# Keras classes that continue no TF1 optimizer, and have the slots of one that does.
_SAME_SLOTS = {"AdamW": "Adam"}


def rows_for_tf1(kind: type[Tf1Optimizer]) -> list[Row]:
    """By its exact class: a subclass may have another rule. The caller checks each row's `when`."""
    named = [row for row in ROWS if row.tf1_class.endswith(f".{kind.__name__}")]
    named *= kind.__module__.startswith("tensorflow.")  # a namesake must not ask for tf.contrib
    return [row for row in named if pkgutil.resolve_name(row.tf1_class) is kind]


def slots_for_keras(optimizer: KerasOptimizer) -> tuple[Slot, ...]:
    for cls in type(optimizer).__mro__:
        for row in ROWS:
            if row.keras_class == _SAME_SLOTS.get(cls.__name__, cls.__name__) and all(
                getattr(optimizer, name, value) == value for name, value in row.when.items()
            ):
                return row.slots
    return ()


def follows_update(stored_as: str) -> bool:
    """Whether a slot of that name may sum up a weight's changes."""
    slots = (slot for row in ROWS for slot in row.slots)
    return any(slot.follows_update for slot in slots if slot.stored_as == stored_as)


def velocity_scale(last_rate: float | None) -> float:
    """Keras's velocity over TF1's accumulator. Never 0, so that it can be divided by."""
    return -(last_rate or 1e-30)
