"""A port for JAX, built once. Its steps are pure, so all candidates share them, each with its own state."""

from __future__ import annotations

import contextlib
import functools
import runpy
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import keras
import numpy as np

from tpu_compat import scopes
from tpu_compat.errors import InputFileError
from tpu_compat.graph.lineage import named_leaves
from tpu_compat.parity.on_jax.interception import Interception
from tpu_compat.parity.reference import determinism
from tpu_compat.parity.reference.input_conditions import InputConditions
from tpu_compat.parity.reference.messages import Arrays
from tpu_compat.task import custom_loop, keras_parts
from tpu_compat.types import Dataset, Nest

_FORMAT_VERSION = 1
_CORES = 8  # of one TPU host


class LoadedPort:
    """`devices` pads nothing, since draws of another size would not pair up. padding.py judges that."""

    def __init__(self, folder: Path) -> None:
        with scopes.eager(), scopes.tf2_behavior():
            scope = runpy.run_path(str(folder / "parity.py"), run_name="port_parity")
            if scope["FORMAT_VERSION"] > _FORMAT_VERSION:
                raise InputFileError(f"A newer tpu_compat wrote {folder}. Upgrade tpu_compat.")
            self.task, self.train = scope["on_jax"]()
        self.folder, self.loop, self.devices = folder, self.train.loop, self.train.devices()
        self.padded, self.devices.padded, self.devices.most_shapes = (
            self.devices.padded,
            (),
            sys.maxsize,
        )
        self.built = self.build()
        self.trainer, self.model = self.built.trainer, self.built.model
        self.state = list(self.loop.state_of(self.trainer).values())
        self.first = [each.value for each in self.state]
        self.methods = [*getattr(self.trainer, "earlier_steps", list)(), self.trainer.train_step]
        self.replicas = 1 if self.devices.uneven == "cut" else jax.device_count()
        self.interception = Interception(folder)
        self.compiled: dict[object, Any] = {}

    def build(self, seed: int = determinism.SEED) -> custom_loop.Built:
        return custom_loop.build(self.task, seed)

    def dataset(self, mode: str) -> tuple[Dataset, InputConditions]:
        conditions = InputConditions()
        with conditions.building():
            return keras_parts.load_dataset(self.task, mode), conditions

    def load(
        self, values: Mapping[str, np.ndarray], built: custom_loop.Built | None = None
    ) -> None:
        """By their TF1 names."""
        built = built or self.built
        for name, value in values.items():
            built.variables[name].assign(np.asarray(value))
        # A Keras optimizer counts its own steps, and Adam's bias correction follows that count.
        for part in vars(built.trainer).values() if custom_loop.STEP in values else ():
            if isinstance(part, keras.Optimizer):
                part.iterations.assign(np.asarray(values[custom_loop.STEP]))

    @contextlib.contextmanager
    def holding(self, values: list[Any]) -> Iterator[None]:
        """Meanwhile the variables have these values. The list then has their new ones."""
        self.loop.assign_all(self.state, values)
        yield
        values[:] = [each.value for each in self.state]

    def keyed(self, function: Callable[..., Nest], place: int = 0) -> Callable[..., Nest]:
        """With its draws counted from a number that depends on its place among a step's functions."""

        @functools.wraps(function)
        def call(*args: Nest) -> Nest:
            with self.interception.drawing(place << 12):
                return function(*args)

        return call

    def predictions_in(self, outputs: Mapping[str, Any]) -> Arrays:
        keys = self.task.loop.predictions or outputs
        return {
            k: np.asarray(v) for k, v in named_leaves({key: outputs[key] for key in keys}).items()
        }

    def lower_for_tpu(self) -> int:
        """The port's own steps, with nothing of parity's in them. Returns the number of cores."""
        batch = self.loop.numbers_of(next(self.devices.batches(self.dataset("train")[0], "train")))
        rows = [each.shape[0] for each in jax.tree.leaves(batch) if each.ndim]
        counts = range(_CORES, 0, -1) if self.replicas == 1 else [self.replicas]
        cores = next((n for n in counts if not any(each % n for each in rows)), _CORES)
        mesh = jax.sharding.AbstractMesh((cores,), (self.loop.CORES,))
        for method in self.methods:
            step = self.loop.Compiled(self.devices, method, self.trainer, mesh)

            def spec(value: Any, is_cut: bool = False, step: Any = step) -> Any:
                sharding = jax.sharding.NamedSharding(mesh, step.spec(value, is_cut))
                return jax.ShapeDtypeStruct(value.shape, value.dtype, sharding=sharding)

            shares = jax.tree.map(functools.partial(spec, is_cut=True), batch)
            jax.export.export(step.jitted, platforms=["tpu"])(
                [*map(spec, self.state)], shares, True
            )
        return cores
