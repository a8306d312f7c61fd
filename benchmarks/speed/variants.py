"""The workloads. A seed picks each one's sizes, cell, pooling and optimizer among these."""

from __future__ import annotations

import random
from types import SimpleNamespace
from typing import Any

_OPTIMIZERS = ("adam", "momentum", "rmsprop", "adagrad")
CHOICES: dict[str, dict[str, tuple[Any, ...]]] = {
    "mlp": dict(
        batch=(16, 32, 8), inputs=(5, 8, 20), units=((10,), (16, 8), (32,)), optimizer=_OPTIMIZERS
    ),
    "cnn": dict(
        batch=(32, 16, 24),
        side=(28, 24, 32),
        channels=(1, 3),
        filters=((16, 32), (8, 16, 32), (32, 32)),
        kernel=(3, 5),
        pooling=(("max", 2), ("average", 2), ("max", 3)),
        optimizer=_OPTIMIZERS,
    ),
    "bert": dict(
        batch=(16, 8),
        length=(64, 48, 96),
        vocabulary=(30522, 8000),
        width=(128, 96, 192),
        layers=(2, 3),
        heads=(2, 4),
        optimizer=("bert",),
    ),
    "lstm": dict(
        batch=(32, 16, 64),
        length=(32, 24, 48),
        vocabulary=(1000, 4000),
        width=(64, 48, 32),
        units=(64, 96, 128),
        cell=("LSTMCell", "BasicLSTMCell", "GRUCell"),
        optimizer=_OPTIMIZERS,
    ),
    "wide": dict(
        batch=(256, 128, 512),
        length=(20, 10, 39),
        vocabulary=(1_000_000, 300_000, 2_000_000),
        width=(16, 8, 32),
        optimizer=("adagrad", "momentum", "sgd"),
    ),
    "conv1d": dict(
        batch=(32, 16),
        length=(128, 64, 96),
        width=(32, 16),
        filters=(64, 32, 96),
        kernels=((5, 3, 3), (3, 3), (7, 5)),
        pooling=("max", "mean"),
        optimizer=_OPTIMIZERS,
    ),
    "attention": dict(
        batch=(16, 8, 32),
        length=(64, 32, 96),
        width=(64, 96),
        layers=(2, 1, 3),
        heads=(4, 2, 8),
        pooling=("mean", "max"),
        optimizer=_OPTIMIZERS,
    ),
    "softmax": dict(
        batch=(64, 32, 128),
        inputs=(128, 64),
        units=(128, 64, 256),
        classes=(10_000, 5000, 20_000),
        optimizer=_OPTIMIZERS,
    ),
    "depthwise": dict(
        batch=(16, 32),
        side=(32, 24, 40),
        channels=(3,),
        filters=((32, 64, 64), (16, 32, 32), (24, 48, 96)),
        kernel=(3, 5),
        pooling=("mean", "max"),
        optimizer=_OPTIMIZERS,
    ),
}


def variant(workload: str, seed: int) -> SimpleNamespace:
    """Seeds that follow one another go through all choices of a setting, in an order of its own."""
    chosen = {"name": workload, "classes": 2}
    for setting, choices in CHOICES[workload].items():
        turn, place = divmod(seed, len(choices))
        order = random.Random(f"{workload} {setting} {turn}").sample(choices, len(choices))
        chosen[setting] = order[place]
    return SimpleNamespace(**chosen)
