"""The passes for JAX, and what its files have beside those for TensorFlow."""

from __future__ import annotations

from pathlib import Path

import tensorflow as tf

from tpu_compat import scopes
from tpu_compat.errors import ConversionError
from tpu_compat.porting import passes
from tpu_compat.porting.emit import inputs_file, modules
from tpu_compat.porting.emit.model_file import ModelFile
from tpu_compat.porting.emit.printing import Printer, indented
from tpu_compat.porting.emit.train_file import TrainFile
from tpu_compat.porting.for_jax import lowering
from tpu_compat.porting.for_jax.host import Host, split_lookups
from tpu_compat.porting.importing import import_port
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.modes import PREDICT
from tpu_compat.porting.ir.program import Program
from tpu_compat.types import Nest

# `port` tries in which modes padding changes nothing, and puts those in its place.
NONE_PADDED = "padded=[]"


def passes_in_order(host: Host, order_weights: passes.Pass) -> list[passes.Pass]:
    """Devices that take the steps of one need no pass for that: JAX divides the work by itself."""
    before: dict[passes.Pass, list[passes.Pass]] = {
        passes.split_model: [
            lowering.enclose_inner_gradients,
            lowering.give_seeds,
            split_lookups,
            host.move,
            lowering.check_subscripts,
            lowering.check_gradients,
        ],
        order_weights: [lowering.lower_model],
    }
    usual = (each for each in passes.in_order(order_weights) if each is not passes.join_replicas)
    ordered = (own for each in usual for own in (*before.get(each, ()), each))
    return [lowering.seed_shuffles, *ordered, lowering.lower_training]


def model_text(program: Program, host: Host, features: Nest, labels: Nest, folder: Path) -> str:
    """The model takes what `prepare` gives, so that is written first, and traced."""
    if host.prepare:
        text = inputs_text(program, host, with_pipelines=False).replace("\nimport loop\n", "\n")
        (folder / "inputs.py").write_text(text.replace("loop.Host(", "dict("), "utf-8")
        with scopes.eager(), scopes.tf2_behavior():
            prepare = import_port(folder, ["inputs"])[0].on_host()["prepare"]
            specs = tf.nest.map_structure(tf.type_spec_from_value, (features, labels))
            traced = tf.function(prepare, autograph=False).get_concrete_function(*specs, True, True)
        features = traced.structured_outputs
    return ModelFile(program).text(_numeric(features), _numeric(labels))


def _numeric(batch: Nest) -> Nest:
    """What reaches the devices, as loop.numbers_of chooses it."""
    if isinstance(batch, dict):
        found = {key: _numeric(each) for key, each in batch.items()}
        return {key: each for key, each in found.items() if each is not None}
    if isinstance(batch, tuple | list):
        return tuple(map(_numeric, batch))
    return batch if isinstance(batch, tf.Tensor) and batch.dtype != tf.string else None


class JaxTrainFile(TrainFile):
    """train.py, with a function that says how the devices share the work."""

    def __init__(self, program: Program, host: Host) -> None:
        super().__init__(program)
        self._host = host

    def lowered(self, expr: ir.Expr) -> ir.Expr:
        return lowering.lowered(expr)

    def target_parts(self) -> dict[str, object]:
        words = [
            *self.uneven * (not self.program.fixed_batch),  # or a core could not take a share
            *["host=inputs.on_host"] * bool(self._host.prepare or self._host.finish),
            NONE_PADDED,
        ]
        return {"jax": True, "devices": ", ".join(words)}


def require_open_batch(program: Program, replicas: int | None, why: str) -> None:
    """`why` is how the model_fn fails with an open batch size, if it does."""
    if program.fixed_batch and program.plan.by_cores and (replicas or 1) > 1:
        raise ConversionError(
            f"The model needs the size of the whole batch{f', since without it {why}' * bool(why)}. "
            "So JAX cannot give each core a share. Port it for one replica, and the devices then "
            "share the steps of one, or switch off what needs that size, such as transpose_input."
        )


def inputs_text(program: Program, host: Host, with_pipelines: bool = True) -> str:
    shared = program.shared
    settings = modules.Constants([*shared.reserved, *shared.carried])
    lines = inputs_file.pipelines(program, settings) if with_pipelines else []
    lines += _on_host(program, host, settings)
    own = modules.definitions_of("layers", False) | modules.definitions_of("inputs", True)
    return modules.module(
        inputs_file.SUMMARY,
        settings.lines(),
        "\n".join(lines),
        own | shared.carried,
        "\nimport loop\nimport vocabularies",
    )


def _on_host(program: Program, host: Host, settings: modules.Constants) -> list[str]:
    parts = {
        "prepare": (host.prepare, "features, labels, training, for_loss", program.modes),
        "finish": (host.finish, "features, outputs", frozenset([PREDICT])),
    }
    blocks = [block for block, _, _ in parts.values() if block]
    if not blocks:
        return []
    printer, tables = inputs_file.printer_for(blocks, settings, program.shared)
    lines, words = [f"{name} = {made}" for name, made in tables.items()], []
    for name, (block, parameters, cases) in parts.items():
        if block:
            given = dict(zip(block.params, parameters.split(", ")))
            body = Printer(printer.context).function(block, given, cases)
            lines += ["", f"def {name}({parameters}):", *indented(body), ""]
            words.append(f"{name}={name}")
    words += [f"tables=[{', '.join(tables)}]"] * bool(tables)
    summary = '"""The parts of the model that JAX cannot run. They stay on TensorFlow."""'
    return ["def on_host():", *indented([summary, *lines, f"return loop.Host({', '.join(words)})"])]
