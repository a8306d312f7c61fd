"""JAX's devices, and the pure functions that run on them."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
import tensorflow as tf
from jax.experimental import checkify, multihost_utils
from jax.sharding import NamedSharding, PartitionSpec

from tpu_compat.porting.runtime.loop.devices import seeds_of, set_seed
from tpu_compat.porting.runtime.on_jax.checkpoints import state_of
from tpu_compat.porting.runtime.on_jax.gradients import CORES
from tpu_compat.porting.runtime.on_jax.hosts import Host, numbers_of
from tpu_compat.porting.runtime.on_jax.scopes import Scope, arrays_of, assign_all, purely
from tpu_compat.types import Dataset, Nest

MOST_SHAPES = 100


def add_device_flags(add: Callable[..., object]) -> None:
    add("--tpu", nargs="?", const="local", choices=["local"], help="on a TPU VM, or all of a pod's")
    add("--coordinator", metavar="HOST:PORT", help="process 0's, for several hosts that are no pod")
    add("--num_processes", type=int, help="with --coordinator")
    add("--process_id", type=int, help="with --coordinator, from 0")
    add("--max_shapes", type=int, default=MOST_SHAPES, help="of batches; each is compiled anew")
    add(
        "--restart_input",
        action="store_true",
        help="resume without skipping the batches that were used",
    )


def connect(flags: argparse.Namespace) -> None:
    """Choose the devices, before JAX computes anything."""
    tf.config.set_visible_devices([], "GPU")
    given = [flags.coordinator, flags.num_processes, flags.process_id]
    if given.count(None) not in (0, 3):
        sys.exit("Pass --coordinator, --num_processes and --process_id together.")
    if flags.tpu and flags.cpu_replicas > 1:
        sys.exit("--cpu_replicas is for trying replicas without a TPU. Drop it, or --tpu.")
    if flags.tpu or flags.cpu_replicas > 1:
        jax.config.update("jax_platforms", "tpu,cpu" if flags.tpu else "cpu")
        jax.config.update("jax_num_cpu_devices", flags.cpu_replicas)
    if flags.coordinator:
        jax.distributed.initialize(
            *given,
            cluster_detection_method="deactivate",
            coordinator_bind_address=flags.coordinator,
        )
    elif flags.tpu:
        jax.distributed.initialize()
    if jax.process_count() > 1:
        if not jax.distributed.is_initialized():
            sys.exit("This host is one of a pod's. Start train.py with --tpu on each of them.")
        set_seed(
            int(multihost_utils.broadcast_one_to_all(np.frombuffer(os.urandom(4), "uint32"))[0])
        )


class Devices:
    """How batches reach the devices.

    Attributes:
      uneven: with "cut", the devices together take the steps of one. Otherwise each works as a TPU's
        core, on its share. Of a batch that they cannot share evenly, each gets a "copy", or they "refuse".
      host: makes the Host.
      padded: the modes in which sequences are padded further, so that few lengths are compiled.
        List only those in which that changes no result.
    """

    def __init__(
        self, uneven: str = "cut", host: Callable[[], Host] = Host, padded: Sequence[str] = ()
    ) -> None:
        self.uneven, self.make_host, self.host, self.padded = uneven, host, host(), padded
        self.most_shapes = MOST_SHAPES

    def batches(self, dataset: Dataset, mode: str) -> Iterator[Nest]:
        pads = mode in self.padded
        return self.host.batches(dataset, lambda batch: self.host.prepared(batch, mode, pads))


class Compiled:
    """`function(features, labels)` under jax.jit, as a pure function of the variables' values.

    It gives their new values, and for each core the result and the summaries.
    """

    def __init__(
        self,
        devices: Devices,
        function: Callable[..., Nest],
        trainer: Any,
        cores: Any = None,
        writes: bool = True,
        donates: bool = False,
    ) -> None:
        self.devices, self.function, self.model = devices, function, trainer.model
        self.variables = list(state_of(trainer).values()) if writes else self.model.variables
        self.writes = writes
        self.mesh = cores or jax.sharding.Mesh(
            jax.devices() if writes else jax.local_devices(), CORES
        )
        self.whole = NamedSharding(self.mesh, PartitionSpec())
        optimizers = [each for each in vars(trainer).values() if isinstance(each, keras.Optimizer)]
        alike = [*self.model.trainable_weights, *(v for each in optimizers for v in each.variables)]
        self.alike = set(map(id, alike))
        self.shapes: set[Any] = set()
        self.jitted = jax.jit(
            self.checked, static_argnums=2, donate_argnums=[0] * donates, out_shardings=self.whole
        )

    def pure(self, state: list[Any], batch: Nest) -> tuple[list[Any], Nest]:
        def call() -> Nest:
            return self.function(*batch), Scope.active[-1].summaries

        state, results = purely(call, self.variables)(state)
        return state * self.writes, jax.tree.map(lambda each: jnp.asarray(each)[None], results)

    def on_a_core(self, state: list[Any], batch: Nest) -> tuple[list[Any], Nest]:
        """Each core draws other numbers. Of what each has by itself, the first one's is kept."""
        core, seeds = jax.lax.axis_index(CORES), set(map(id, seeds_of(self.model)))
        state = [
            x.at[0].add(core.astype(x.dtype)) if id(v) in seeds else x
            for v, x in zip(self.variables, state, strict=True)
        ]
        state, results = self.pure(state, batch)
        return [
            x if id(v) in self.alike else jax.lax.psum(jnp.where(core, 0, x), CORES).astype(x.dtype)
            for v, x in zip(self.variables, state)
        ], results

    def checked(self, state: list[Any], batch: Nest, is_cut: bool) -> tuple[Any, Nest]:
        """It first gives the error of any check that failed, as of an id that is out of range."""
        function = self.pure
        if self.devices.uneven != "cut" and self.mesh.size > 1:
            shares = jax.tree.map(lambda each: self.spec(each, is_cut), batch)
            function = jax.shard_map(
                self.on_a_core,
                mesh=self.mesh,
                in_specs=(PartitionSpec(), shares),
                out_specs=(PartitionSpec(), PartitionSpec(CORES)),
                check_vma=False,
            )
        return checkify.checkify(function)(state, batch)

    def spec(self, value: Any, is_cut: bool) -> PartitionSpec:
        return PartitionSpec(CORES) if is_cut and value.ndim else PartitionSpec()

    def put(self, value: np.ndarray, is_cut: bool = False) -> Any:
        """Each host puts its own devices' rows."""
        sharding = NamedSharding(self.mesh, self.spec(value, is_cut))
        return jax.make_array_from_callback(
            value.shape, sharding, lambda part: jnp.asarray(value[part], value.dtype), value.dtype
        )

    def state(self) -> list[Any]:
        return [self.put(np.array(each)) for each in self.variables]

    def placed(self, batch: Nest) -> tuple[Nest, bool]:
        """The batch on the devices, and whether each has only a share."""
        batch, count = numbers_of(batch), self.mesh.size
        shapes = tuple(each.shape for each in jax.tree.leaves(batch))
        is_cut = not any(each[0] % count for each in shapes if each)
        if self.devices.uneven == "refuse" and self.writes and not is_cut:
            sys.exit(f"As on the original's TPU, {count} devices must share each batch evenly.")
        self.shapes.add(shapes)
        if len(self.shapes) > self.devices.most_shapes:
            sys.exit(
                f"The batches have over {self.devices.most_shapes} shapes, and JAX compiles for each. "
                "Pad them to a few lengths in inputs.py, or pass a larger --max_shapes."
            )
        return jax.tree.map(lambda each: self.put(each, is_cut), batch), is_cut

    def __call__(self, state: list[Any], batch: Nest, is_cut: bool) -> tuple[list[Any], Nest]:
        error, results = self.jitted(state, batch, is_cut)
        raise_if(error)
        return results

    def outputs(self, state: list[Any], batch: Nest) -> Nest:
        """The function's result for a whole batch."""
        batch, is_cut = self.placed(batch)
        _, (results, _) = self(state, batch, is_cut)
        return jax.tree.map(
            lambda x: np.concatenate(x) if is_cut and x.ndim > 1 else x[0], jax.device_get(results)
        )


def raise_if(error: Any) -> None:
    if message := error.get():
        raise ValueError(message.replace("(`check` failed)", "").strip())


class Steps:
    """A trainer's steps. Between two calls of `take`, its variables have their present values."""

    def __init__(self, devices: Devices, trainer: Any) -> None:
        methods = [*getattr(trainer, "earlier_steps", list)(), trainer.train_step]
        self.compiled = [Compiled(devices, each, trainer, donates=True) for each in methods]
        self.last, self.trainer = self.compiled[-1], trainer
        self.counter = list(map(id, self.last.variables)).index(id(trainer.global_step))

    def begin(self, dataset: Dataset) -> None:
        self.batches = self.last.devices.batches(dataset, "train")
        self.state, self.used = self.last.state(), 0
        self.summaries: Any = {}
        self.coming: Any = []

    def fetch(self) -> None:
        if not self.coming and (batch := next(self.batches, None)) is not None:
            self.coming.append(self.last.placed(batch))

    def run(self, compiled: Compiled, goes_on: bool) -> Any:
        """The loss, or None if the input has ended. Meanwhile, the next batch is made ready."""
        self.fetch()
        if not self.coming:
            return None
        error, (self.state, results) = compiled.jitted(self.state, *self.coming.pop())
        self.used += 1
        if goes_on:
            self.fetch()
        raise_if(error)
        loss, self.summaries = results
        return 0.0 if loss is None else float(np.mean(np.asarray(loss, "float32")))

    def take(self, count: int) -> tuple[int, float]:
        """Advance the global step by `count`. Gives the number of steps, and the last loss."""
        taken, loss, end = 0, 0.0, int(arrays_of(self.trainer.global_step)) + count
        try:
            while taken < count and int(self.state[self.counter]) < end and not np.isnan(loss):
                *_, last = [self.run(each, taken + 1 < count) for each in self.compiled]
                if last is None:
                    break
                taken, loss = taken + 1, last
        finally:
            assign_all(self.last.variables, (each.addressable_data(0) for each in self.state))
        return taken, loss
