"""What an Estimator did: the loops, the checkpoints and the exports. Any model can use it."""

import argparse
import contextlib
import copy
import ctypes
import functools
import itertools
import json
import math
import os
import platform
import re
import signal
import sys
import threading
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import ops
from tensorflow.core.protobuf import saved_model_pb2

HERE = Path(__file__).parent


def add_device_flags(add):
    add("--tpu", nargs="?", const="local", help="a TPU's name, address, or 'local'")
    add("--no_jit", action="store_true", help="compile nothing with XLA, which a TPU cannot do")


def parse_flags(flags, about, model_dir=(), fixed=()):
    """Update `flags`, which has the defaults of the original's own.

    `model_dir` are other names for that flag. `fixed` are the original's flags that cannot change.
    """

    def spellings(*names):
        return sorted({f"--{each}" for name in names for each in (name, name.replace("_", "-"))})

    parser = argparse.ArgumentParser(
        description=about, allow_abbrev=False, conflict_handler="resolve"
    )
    add = parser.add_argument
    add(*spellings("model_dir", *model_dir), dest="model_dir", required=True, help="for all output")
    add("--mode", choices=["train", "eval", "predict", "export"], help="make only such calls")
    add("--max_steps", dest="last_step", type=int, help="the global step to end the training at")
    add("--eval_steps", dest="most_batches", type=int, help="batches to evaluate; 0 for none")
    add_device_flags(add)
    add("--cpu_replicas", type=int, default=1, help="to try replicas without a TPU")
    start = parser.add_mutually_exclusive_group().add_argument
    start("--from_scratch", action="store_true", help="skip the ported checkpoint")
    start("--tf1_checkpoint", metavar="PATH", help="start from a checkpoint of the original's")
    own = {"last_step": None, "most_batches": None}
    for name, value in vars(flags).items():
        add(
            *spellings(name),
            dest=name,
            type=type(value),
            help=f"default: {value}".replace("%", "%%"),
        )
    vars(flags).update(own)
    _, unknown = parser.parse_known_args(namespace=flags)
    for word in unknown:
        if (flag := word.partition("=")[0]) in spellings(*fixed, *(f"no{name}" for name in fixed)):
            sys.exit(
                f"{flag} is fixed in this port. Leave it out, or port the script with that value."
            )
    if flags.tpu and getattr(flags, "no_jit", False):
        parser.error("A TPU runs only what XLA has compiled. Drop --no_jit, or --tpu.")
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")


def connect(tpu, cpu_replicas):
    """The strategy to train under."""
    if tpu is not None:
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu)
        tf.config.experimental_connect_to_cluster(resolver)
        tf.tpu.experimental.initialize_tpu_system(resolver)
        tf.config.set_soft_device_placement(True)  # so that summaries go to the host
        return tf.distribute.TPUStrategy(resolver)
    if cpu_replicas > 1:
        parts = [tf.config.LogicalDeviceConfiguration()] * cpu_replicas
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], parts)
        return tf.distribute.MirroredStrategy([f"CPU:{i}" for i in range(cpu_replicas)])
    return tf.distribute.get_strategy()


def set_seed(seed):
    """Under TensorFlow's global seed, all functions and replicas would draw the same numbers."""
    keras.utils.set_random_seed(seed)
    tf.random.set_seed(None)


def seeds_of(model):
    weights = {id(each) for each in model.weights}
    return [each for each in model.variables if id(each) not in weights]


def settle_replicas(strategy, model, variables):
    """Give all replicas what a checkpoint would hold. Each has its own batch norm statistics."""
    seeds = {id(seed.value) for seed in seeds_of(model)}
    for each in variables if strategy.num_replicas_in_sync > 1 else ():
        if id(each) not in seeds:
            each.assign(each.numpy())


def draw_apart(strategy, model):
    """Give each replica its own dropout masks."""
    for seed in seeds_of(model):
        for i, own in enumerate(strategy.experimental_local_results(seed.value)):
            own.assign_add(tf.constant([i, 0], own.dtype))


def features_and_labels(batch):
    return tuple(batch) if isinstance(batch, tuple | list) and len(batch) == 2 else (batch, None)


def rows_in(batch):
    """Its size: a number where that is static, and otherwise a tensor."""
    first = next(each for each in tf.nest.flatten(batch) if each is not None and each.shape.rank)
    if isinstance(first, tf.RaggedTensor):
        return tf.cast(first.nrows(), tf.int32)
    return first.shape[0] or tf.shape(first)[0]


def rows_of(batch, start, count):
    def part(leaf):
        if leaf is None or leaf.shape.rank == 0:
            return leaf
        if isinstance(leaf, tf.SparseTensor):
            corner, size = [start] + [0] * (leaf.shape.rank - 1), tf.shape(leaf)[1:]
            return tf.sparse.slice(
                leaf, tf.cast(corner, tf.int64), tf.cast(tf.concat([[count], size], 0), tf.int64)
            )
        rows = leaf[start : start + count]
        is_static = isinstance(count, int) and isinstance(leaf, tf.Tensor)
        return tf.ensure_shape(rows, [count, *leaf.shape[1:]]) if is_static else rows

    return tf.nest.map_structure(part, batch)


def distributed(strategy, input_fn, uneven):
    """The batches of `input_fn`, each cut into a share for every replica.

    `uneven` is for a batch that they cannot share evenly: "cut" it all the same, give each replica
    a "copy" of all of it, or "refuse".
    """
    replicas = strategy.num_replicas_in_sync

    def share(batch, replica):
        rows, replica = rows_in(batch), tf.cast(replica, tf.int32)
        if uneven == "refuse":
            message = f"As on the original's TPU, {replicas} replicas must share each batch evenly"
            tf.debugging.assert_equal(rows % replicas, 0, message)
        if uneven == "refuse" or isinstance(rows, int) and not rows % replicas:
            return rows_of(batch, replica * (rows // replicas), rows // replicas)
        start, stop = rows * replica // replicas, rows * (replica + 1) // replicas
        if uneven == "copy":
            start, stop = tf.unstack(tf.where(rows % replicas == 0, [start, stop], [0, rows]))
        return rows_of(batch, start, stop - start)

    def on_host(host):
        count = replicas // host.num_input_pipelines
        own = tf.data.Dataset.range(
            count * host.input_pipeline_id, count * (host.input_pipeline_id + 1)
        )
        return input_fn().flat_map(
            lambda *batch: own.map(lambda replica: share(batch if batch[1:] else batch[0], replica))
        )

    if replicas == 1:
        return strategy.distribute_datasets_from_function(lambda host: input_fn())
    return strategy.distribute_datasets_from_function(on_host)


class Forward:
    """Runs `function(features, labels)` on whole batches, of which each replica takes a share."""

    def __init__(self, strategy, function, spec):
        self.strategy, self.function = strategy, function
        self.replicas = strategy.num_replicas_in_sync
        self.whole, self.shared = (
            tf.function(functools.partial(self.run, shares), input_signature=[spec])
            for shares in (1, self.replicas)
        )
        self.can_share = self.replicas > 1

    def __call__(self, batch):
        is_shared = self.can_share and not rows_in(batch) % self.replicas
        return self.shared(batch) if is_shared else self.whole(batch)

    def run(self, shares, batch):
        def given(replica):
            if shares == 1:
                return batch
            count = rows_in(batch) // shares
            return rows_of(batch, replica.replica_id_in_sync_group * count, count)

        def joined(*parts):
            return parts[0] if len(parts) == 1 or not parts[0].shape.rank else tf.concat(parts, 0)

        values = self.strategy.experimental_distribute_values_from_function(given)
        results = self.strategy.run(
            lambda each: self.function(*features_and_labels(each)), (values,)
        )
        return tf.nest.map_structure(
            joined, *self.strategy.experimental_local_results(results)[:shares]
        )

    def check(self, batch):
        """Whether shares give what the whole gives. If not, it no longer shares batches."""

        def agree(one, other):
            if one.shape != other.shape or not one.dtype.is_floating:
                return one.shape == other.shape and (one.shape.rank or one == other)
            return np.allclose(one, other, 1e-2, 1e-3 * np.abs(one).max(initial=0), equal_nan=True)

        batch = rows_of(batch, 0, int(rows_in(batch)) // self.replicas * self.replicas)
        if self.can_share and rows_in(batch) > 0:
            results = [tf.nest.flatten(each(batch)) for each in (self.whole, self.shared)]
            self.can_share = all(map(agree, *results))
        return self.can_share


def state_of(trainer):
    """Variable by variable, since tf.train.Checkpoint misses what Keras keeps in a list."""
    state = {**vars(trainer), "model": {each.path: each.value for each in trainer.model.weights}}
    for name, part in state.items():
        if isinstance(part, keras.optimizers.Optimizer):
            state[name] = [each.value for each in part.variables]
    return state


def variables_of(trainer):
    """The same by paths, such as "model/model/dense/kernel" and "optimizer/3"."""
    found = {}
    for name, part in state_of(trainer).items():
        found[name] = part
        if isinstance(part, list | dict):
            items = part.items() if isinstance(part, dict) else enumerate(part)
            found |= {f"{name}/{key}": each for key, each in items}
    return {path: each for path, each in found.items() if isinstance(each, tf.Variable)}


def tf1_names():
    return json.loads((HERE / "checkpoint" / "tf1_names.json").read_text("utf-8"))


def load_tf1_checkpoint(trainer, checkpoint, whole=True):
    """Weights, slots and step. Unless it must be `whole`, the weights alone will do."""
    reader, sources = tf.train.load_checkpoint(checkpoint), tf1_names()["variables"]
    shapes = reader.get_variable_to_shape_map()
    for path, variable in variables_of(trainer).items():
        source, is_weight = sources.get(path, {}), path.startswith("model/")
        if shapes.get(source.get("name")) == source.get("shape", list(variable.shape)):
            value = reader.get_tensor(source["name"])
            if "corner" in source:  # one part of a partitioned variable
                value = tf.slice(value, source["corner"], variable.shape)
            variable.assign(tf.cast(value, variable.dtype).numpy())
        elif is_weight or (whole and source):
            sys.exit(f"{checkpoint} has no {source.get('name', path)} of shape {variable.shape}.")


def newest_of_tf1(model_dir):
    newest = tf.train.latest_checkpoint(model_dir)
    return newest if newest and tf.train.load_checkpoint(newest).has_tensor("global_step") else None


def step_of_tf1(checkpoint):
    try:
        return tf.train.load_variable(checkpoint, "global_step") if checkpoint else -1
    except (ValueError, tf.errors.OpError) as error:
        sys.exit(f"{checkpoint} is no TF1 checkpoint with a global step: {error}")


def local_files(kind, path):
    """Options under which this process uses a local path, and no remote worker does."""
    return kind(experimental_io_device=None if "://" in path else "/job:localhost")


class Checkpoints:
    """Those of a model_dir. Beside a TF1 run's, they go into keras/, so that these stay whole."""

    def __init__(self, trainer, model_dir, keep, hours):
        self.trainer, self.checkpoint = trainer, trainer.checkpoint()
        self.tf1 = newest_of_tf1(model_dir)
        self.folder = os.path.join(model_dir, "keras") if self.tf1 else model_dir
        self.manager = tf.train.CheckpointManager(self.checkpoint, self.folder, keep, hours)

    def start(self, flags):
        """Take the newer of the model_dir's and --tf1_checkpoint, or else the ported one."""
        own, ported = self.manager.latest_checkpoint, str(HERE / "checkpoint" / "training")
        old = flags.tf1_checkpoint or self.tf1
        old_step = step_of_tf1(old)
        if own and int(own.rpartition("-")[2]) > old_step:
            return self.read(own)
        if old:
            load_tf1_checkpoint(self.trainer, old)
            return old
        if not flags.from_scratch:
            return self.read(ported)
        loaded, weights = tf1_names()["loaded"], state_of(self.trainer)["model"]
        some = {path: each for path, each in weights.items() if f"model/{path}" in loaded}
        self.read(ported, tf.train.Checkpoint(state={"model": some}))
        return "the initialisers" + f", and {len(some)} weights that the original loads" * bool(
            some
        )

    def read(self, prefix, checkpoint=None):
        try:
            options = local_files(tf.train.CheckpointOptions, prefix)
            status = (checkpoint or self.checkpoint).read(prefix, options)
            status.expect_partial().assert_existing_objects_matched()
        except (ValueError, AssertionError) as error:
            sys.exit(
                f"{prefix} does not fit the model: {str(error)[:300]}\n"
                "For a model of other sizes, pass --from_scratch and a new --model_dir."
            )
        return prefix

    def read_step(self, step):
        self.read(os.path.join(self.folder, f"ckpt-{step}"))

    def save(self, step):
        for path, variable in variables_of(self.trainer).items():
            if variable.dtype.is_floating and tf.reduce_any(tf.math.is_nan(variable)):
                raise FloatingPointError(f"{path} is NaN at step {step}, and so is not saved.")
        self.manager.save(step, options=local_files(tf.train.CheckpointOptions, self.folder))


class Every:
    """A timer that goes by steps or by seconds. It is due until it is first marked."""

    def __init__(self, steps=None, secs=None):
        self.steps, self.secs = steps or math.inf, math.inf if secs is None else secs
        self.step = self.time = -math.inf

    def is_due(self, step):
        return step - self.step >= self.steps or time.monotonic() - self.time >= self.secs

    def mark(self, step):
        self.step, self.time = step, time.monotonic()


@contextlib.contextmanager
def deferred_signals():
    """Yields a list that gets a first SIGTERM or Ctrl-C, so that there is time to save."""
    received = []

    def note(number, frame):
        received.append(number)
        signal.signal(number, usual[number])

    numbers = [signal.SIGTERM, signal.SIGINT] * (
        threading.current_thread() is threading.main_thread()
    )
    usual = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)


class Signature:
    """One way to call a SavedModel.

    Attributes:
      inputs: a tf.TensorSpec for each key of a request.
      prepare: makes the model's features of a request.
      outputs: the model's output for each key of the answer.
      method: "predict", "classify" or "regress", for TensorFlow Serving.
    """

    def __init__(self, inputs, prepare, outputs, method="predict"):
        self.inputs, self.prepare, self.outputs, self.method = inputs, prepare, outputs, method

    def names(self):
        """A name for each key of a request. TensorFlow 2 takes no key such as "petal width"."""
        are_plain = all(re.fullmatch(r"[A-Za-z][\w/.-]*", key, re.ASCII) for key in self.inputs)
        are_plain &= len({re.sub(r"\W", "_", key) for key in self.inputs}) == len(self.inputs)
        return {key: key if are_plain else f"input_{i}" for i, key in enumerate(self.inputs)}

    def traced(self, model):
        names = self.names()

        @tf.function
        def serve(request):
            features = self.prepare({key: request[name] for key, name in names.items()})
            outputs = model(features, training=False)
            return {key: outputs[name] for key, name in self.outputs.items()}

        return serve.get_concrete_function(
            {names[k]: tf.TensorSpec(e.shape, e.dtype, names[k]) for k, e in self.inputs.items()}
        )


def tables_in(owner):
    """The lookup tables of a layer, and of those inside it."""
    for each in owner if isinstance(owner, list) else vars(owner).values():
        if isinstance(each, tf.saved_model.experimental.TrackableResource):
            yield each
        elif isinstance(each, list | keras.Layer | tf.Module):
            yield from tables_in(each)


class Serving:
    """What an export offers. `tables` are those that its `prepare` functions use."""

    def __init__(self, signatures, tables=(), assets_extra=None):
        self.signatures, self.tables, self.assets_extra = signatures, tables, assets_extra or {}

    def save(self, model, path):
        module = tf.Module()
        module.weights = [variable.value for variable in model.variables]
        module.tables = [*self.tables, *{id(each): each for each in tables_in(model)}.values()]
        traced = {name: each.traced(model) for name, each in self.signatures.items()}
        tf.saved_model.save(module, path, traced, local_files(tf.saved_model.SaveOptions, path))
        for name, source in self.assets_extra.items():
            tf.io.gfile.makedirs(
                os.path.dirname(target := os.path.join(path, "assets.extra", name))
            )
            tf.io.gfile.copy(source, target)
        self.restore_names(os.path.join(path, "saved_model.pb"))

    def restore_names(self, file):
        """tf.saved_model.save calls every signature a predict, and knows no key but the names."""
        with tf.io.gfile.GFile(file, "rb") as stored:
            saved = saved_model_pb2.SavedModel.FromString(stored.read())
        for name, each in self.signatures.items():
            signature = saved.meta_graphs[0].signature_def[name]
            signature.method_name = f"tensorflow/serving/{each.method}"
            inputs = {
                key: copy.deepcopy(signature.inputs[own]) for key, own in each.names().items()
            }
            signature.ClearField("inputs")
            for key, tensor in inputs.items():
                signature.inputs[key].CopyFrom(tensor)
        with tf.io.gfile.GFile(file, "wb") as stored:
            stored.write(saved.SerializeToString())


def new_export(folder, save, keep):
    """A server that watches `folder` sees the export only when it is whole."""
    tf.io.gfile.makedirs(folder)
    names = (name.rstrip("/") for name in tf.io.gfile.listdir(folder))
    versions = sorted(int(name) for name in names if name.isdigit() and len(name) == 10)
    versions.append(max([int(time.time()), *(each + 1 for each in versions)]))
    draft, path = (os.path.join(folder, f"{start}{versions[-1]}") for start in ("temp-", ""))
    save(draft)
    tf.io.gfile.rename(draft, path)
    for version in versions[:-keep] if keep else ():
        tf.io.gfile.rmtree(os.path.join(folder, str(version)))
    return path


# With other ops, XLA is slower on a CPU, drops a check of an index, or may magnify its rounding.
XLA_OPS = """
Abs Add AddN AddV2 AssignAddVariableOp AssignSubVariableOp AssignVariableOp BatchMatMulV2 BiasAdd
BiasAddGrad BroadcastGradientArgs BroadcastTo Cast ConcatOffset ConcatV2 Const Conv2D
Conv2DBackpropFilter Conv2DBackpropInput DivNoNan DynamicStitch Einsum Elu EluGrad Equal Exp
ExpandDims Fill FloorDiv FloorMod Greater GreaterEqual Identity IdentityN InvertPermutation IsFinite
L2Loss LeakyRelu LeakyReluGrad Less LessEqual Log1p LogSoftmax LogicalAnd LogicalNot LogicalOr
MatMul Max Maximum Mean Min Minimum Mul Neg NoOp NotEqual OneHot OnesLike Pack Placeholder Pow Prod
Range ReadVariableOp RealDiv Relu Relu6 Relu6Grad ReluGrad Reshape Rsqrt RsqrtGrad Select SelectV2
Shape ShapeN Sigmoid SigmoidGrad Sign Size Slice Softmax SoftmaxCrossEntropyWithLogits
SparseSoftmaxCrossEntropyWithLogits Split SplitV Sqrt SqrtGrad Square SquaredDifference Squeeze
StopGradient StridedSlice StridedSliceGrad Sub Sum Tanh TanhGrad Tile Transpose Unpack ZerosLike
""".split()

COMPILING = "XLA compiles the training step."


def suits_xla(op):
    types = [each.dtype for each in (*op.inputs, *op.outputs) if each.dtype != tf.resource]
    if op.type not in XLA_OPS or not {*types} <= {tf.float32, tf.int32, tf.int64, tf.bool}:
        return False
    if op.type == "Conv2D":  # only a short one along a sequence
        is_plain = {*op.get_attr("strides"), *op.get_attr("dilations")} == {1}
        return is_plain and op.inputs[0].shape[1] == 1 and op.inputs[1].shape[1] <= 7
    rounds = op.type.startswith("Floor") or op.type == "Cast" and types[1].is_integer
    return not (rounds and types[0].is_floating)


def gains_by_xla(step):
    """XLA compiles anew for each shape, and would clamp a slice, so the data may decide neither."""
    of_data = set()
    for op in step.graph.get_operations():
        given = [each for each in op.inputs if each.op in of_data]
        if op.type == "Placeholder" or given and op.type not in ("Shape", "ShapeN", "Size"):
            of_data.add(op)
            is_fixed = all(each.shape.is_fully_defined() for each in op.outputs)
            may_decide = not given or any(each.dtype.is_integer for each in given)
            if may_decide and ("Slice" in op.type or not is_fixed):
                return False
    return all(map(suits_xla, step.graph.get_operations()))


def faster_step(method, features, labels):
    """Takes the step on one device, and compiles it if it gains by that."""
    step = tf.function(method).get_concrete_function(features, labels)
    if not gains_by_xla(step):
        return step(features, labels)
    print(COMPILING, "--no_jit turns that off.", file=sys.stderr)
    return tf.function(lambda *batch: step(*batch), jit_compile=True)(features, labels)


def keep_freed_memory():
    """Otherwise glibc hands large tensors back after each step, and the next must fault them in."""
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        mmap_max, trim_threshold, top_pad = -4, -1, -2
        for setting, value in ((mmap_max, 0), (trim_threshold, 1 << 30), (top_pad, 64 << 20)):
            ctypes.CDLL(None).mallopt(setting, value)


def as_json(value):
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else float(value)


class RunConfig:
    """When to save and to report."""

    def __init__(
        self,
        save_checkpoints_steps=None,
        save_checkpoints_secs=None,
        keep_checkpoint_max=None,
        keep_checkpoint_every_n_hours=None,
        log_step_count_steps=100,
        save_summary_steps=None,
    ):
        self.save_checkpoints_steps = save_checkpoints_steps
        self.save_checkpoints_secs = save_checkpoints_secs
        self.keep_checkpoint_max = keep_checkpoint_max
        self.keep_checkpoint_every_n_hours = keep_checkpoint_every_n_hours
        self.log_step_count_steps = log_step_count_steps
        self.save_summary_steps = save_summary_steps


class Calls:
    """A trainer and its model_dir, with the calls that an Estimator has. Run takes the steps.

    Attributes:
      evaluator: makes an Evaluator of the model.
      predictions: which of the model's outputs `predict` writes.
      learning_rate: a function of the global step, for TensorBoard.
      hooks: those that every training has.
      trains_once: whether the plan has one training, which --max_steps may then make longer.
    """

    nan_hint = ""

    def __init__(
        self,
        trainer,
        checkpoints,
        flags,
        config,
        evaluator=None,
        predictions=(),
        learning_rate=None,
        hooks=(),
        trains_once=False,
    ):
        self.trainer, self.flags, self.config = trainer, flags, config
        self.evaluator, self.predictions, self.learning_rate = evaluator, predictions, learning_rate
        self.model_dir, self.hooks, self.trains_once = flags.model_dir, hooks, trains_once
        self.checkpoints = checkpoints(
            trainer,
            self.model_dir,
            config.keep_checkpoint_max,
            config.keep_checkpoint_every_n_hours,
        )
        start = self.checkpoints.start(flags)
        print(f"Starting from {start}, at global step {self.step}.", file=sys.stderr)
        keep_freed_memory()
        self.writers = {}
        self.made = {}

    def batches(self, input_fn):
        """The input of one training, as `steps` takes it."""
        raise NotImplementedError

    def steps(self, batches, count, summarises):
        """Advance the global step by `count`. Gives the number of steps, and the last loss."""
        raise NotImplementedError

    def count(self, evaluator, dataset):
        """Have the evaluator count all batches."""
        raise NotImplementedError

    def predicted(self, dataset, keys, prepare):
        """These outputs of the model, for each batch."""
        raise NotImplementedError

    def save_model(self, serving, path):
        raise NotImplementedError

    def agreed(self, *values):
        """What a clock or a signal decides, as all processes of the run are to take it."""
        return values

    @property
    def step(self):
        return int(self.trainer.global_step.numpy())

    def first_step(self):
        """The global step from which a training counts its steps. Ask before it takes any."""
        return self.step

    def makes(self, kind):
        is_wanted = self.flags.mode in (None, kind)
        return self.made.setdefault(kind, is_wanted)

    def writer(self, folder=""):
        if folder not in self.writers:
            with tf.device("/job:localhost"):
                path = os.path.join(self.model_dir, folder)
                self.writers[folder] = tf.summary.create_file_writer(path)
        return self.writers[folder]

    def end_of(self, steps, max_steps):
        own = self.first_step() + steps if steps else max_steps or math.inf
        if self.flags.last_step is None:
            return own
        return self.flags.last_step if self.trains_once else min(own, self.flags.last_step)

    def train(self, input_fn, steps=None, max_steps=None, hooks=(), after_save=None):
        """Take so many more `steps`, or go on to `max_steps`, or to the end of the input."""
        end, hooks, config = (
            self.end_of(steps, max_steps),
            [*copy.deepcopy(self.hooks), *hooks],
            self.config,
        )
        if not self.makes("train") or self.step >= end:
            return
        is_resumed = self.step > self.first_step()
        if is_resumed and self.agreed(any([each.should_stop(self) for each in hooks]))[0]:
            return
        batches, most = self.batches(input_fn), 1
        saving = Every(config.save_checkpoints_steps, config.save_checkpoints_secs)
        saving.mark(self.step)
        with deferred_signals() as signals:
            while True:
                began, due = time.monotonic(), [each.next_look(self) for each in hooks]
                taken, loss = self.advance(
                    batches, min(end, saving.step + saving.steps, *due), most
                )
                # A call of about a second leaves time to act on a signal.
                most = max(1, min(8 * most, 1000, int(taken / (time.monotonic() - began))))
                if math.isnan(loss):
                    raise FloatingPointError(f"The loss is NaN at step {self.step}.{self.nan_hint}")
                stops = any([each.should_stop(self) for each in hooks])
                most, stops, caught, saves = self.agreed(
                    most, stops, max(signals, default=0), saving.is_due(self.step)
                )
                is_over = not taken or self.step >= end or stops or caught
                if taken:
                    self.report(loss, is_over)
                if is_over:
                    break
                if saves:
                    saving.mark(self.step)
                    self.checkpoints.save(self.step)
                    if after_save:
                        after_save()
            self.checkpoints.save(self.step)
        if caught := self.agreed(max(signals, default=0))[0]:
            print(f"Saved step {self.step}, and stopped on a signal.", file=sys.stderr)
            sys.exit(128 + caught)

    def advance(self, batches, end, most):
        """One call of the loop, which ends where a summary or a log line is due."""
        step, summaries = self.step, self.config.save_summary_steps
        if summaries and step % summaries == 0:
            return self.steps(batches, 1, summarises=True)
        due = (n - step % n for n in (summaries, self.config.log_step_count_steps) if n)
        return self.steps(batches, max(1, int(min(most, end - step, *due))), summarises=False)

    def report(self, loss, is_last):
        if is_last or self.step % self.config.log_step_count_steps == 0:
            print(f"step {self.step}: loss {loss:.6g}")
            with self.writer().as_default(self.step):
                tf.summary.scalar("loss", loss)
                if self.learning_rate:
                    rate = self.learning_rate(ops.array(self.step, "int64"))
                    tf.summary.scalar("learning_rate", np.asarray(rate))

    @contextlib.contextmanager
    def serving_weights(self, checkpoint):
        """`checkpoint` is the step of an earlier one of this run, or a TF1 checkpoint's path."""
        variables = [] if checkpoint is None else variables_of(self.trainer).values()
        current = [(each, each.numpy()) for each in variables]
        if isinstance(checkpoint, str):
            load_tf1_checkpoint(self.trainer, checkpoint, whole=False)
        elif checkpoint is not None:
            self.checkpoints.read_step(checkpoint)
        with getattr(self.trainer, "averaged_weights", contextlib.nullcontext)():
            yield
        for variable, value in current:
            variable.assign(value)

    def once(self, kind, work, *key):
        """Where --mode or --max_steps leaves out the training, a loop would repeat its work."""
        key = (kind, self.step, *(getattr(each, "func", each) for each in key))
        if self.makes(kind) and key not in self.made:
            self.made[key] = work()
        return self.made.get(key)

    def evaluate(self, input_fn, steps=None, name=None, checkpoint=None):
        """The metrics of at most so many batches. They also go to eval/ or eval_NAME/."""
        steps = steps if self.flags.most_batches is None else self.flags.most_batches

        def work():
            assert self.evaluator
            with self.serving_weights(checkpoint):
                evaluator, step = self.evaluator(self.trainer.model), self.step
                self.count(evaluator, input_fn().take(steps or -1))
                scores = {key: np.asarray(value)[()] for key, value in evaluator.results().items()}
            print(", ".join(f"{key} {value}" for key, value in scores.items()))
            self.record(f"eval_{name}" if name else "eval", scores, step)
            return {**scores, "global_step": step}

        return None if steps == 0 else self.once("eval", work, input_fn, steps, name, checkpoint)

    def record(self, folder, scores, step):
        with self.writer(folder).as_default(step):
            for key, value in scores.items():
                if np.ndim(value) == 0 and not isinstance(value, bytes):
                    tf.summary.scalar(key, value)
        self.writer(folder).flush()
        with tf.io.gfile.GFile(os.path.join(self.model_dir, folder, "scores.jsonl"), "a") as file:
            file.write(json.dumps({**scores, "global_step": step}, default=as_json) + "\n")

    def history(self, folder):
        """The results of each evaluation that went to this folder, those of earlier runs too."""
        path = os.path.join(self.model_dir, folder, "scores.jsonl")
        if not tf.io.gfile.exists(path):
            return []
        with tf.io.gfile.GFile(path) as file:
            return [json.loads(line) for line in file if line.endswith("\n")]

    def predict(
        self,
        input_fn,
        keys=None,
        rows=None,
        file="predictions.jsonl",
        prepare=None,
        checkpoint=None,
    ):
        """Write a line of JSON for each example, or for the first `rows`. Returns the path."""

        def examples():
            for outputs in self.predicted(input_fn(), keys or self.predictions, prepare):
                columns = {key: np.asarray(value) for key, value in outputs.items()}
                if len(sizes := {each.shape[:1] for each in columns.values()}) > 1 or () in sizes:
                    yield columns  # not all have a row for each example
                else:
                    yield from (
                        dict(zip(columns, row, strict=True))
                        for row in zip(*columns.values(), strict=True)
                    )

        def work():
            path = os.path.join(self.model_dir, file)
            tf.io.gfile.makedirs(self.model_dir)
            with self.serving_weights(checkpoint), tf.io.gfile.GFile(f"{path}.part", "w") as lines:
                lines.write("")
                for each in itertools.islice(examples(), rows):
                    lines.write(json.dumps(each, default=as_json) + "\n")
            tf.io.gfile.rename(f"{path}.part", path, overwrite=True)
            return path

        return self.once("predict", work, file)

    def export(self, serving, folder="export", keep=None, checkpoint=None):
        """Write a SavedModel to FOLDER/TIMESTAMP, and return its path."""

        def save(path):
            with self.serving_weights(checkpoint):
                self.save_model(serving, path)

        base = os.path.join(self.model_dir, folder)
        return self.once("export", lambda: new_export(base, save, keep), serving, folder)

    def train_and_evaluate(
        self,
        train_input,
        eval_input,
        max_steps=None,
        hooks=(),
        eval_steps=None,
        name=None,
        throttle_secs=600,
        exporters=(),
    ):
        """Evaluate and export at a checkpoint, if `throttle_secs` have passed, and at the end."""
        throttle, end = Every(secs=throttle_secs), self.end_of(None, max_steps)

        def judge():
            throttle.mark(self.step)
            scores = self.evaluate(eval_input, eval_steps, name)
            history = self.history(f"eval_{name}" if name else "eval")
            for each in exporters:
                if self.flags.mode or not scores or each.is_due(history, self.step >= end):
                    self.export(each.serving, os.path.join("export", each.name), each.keep)

        def after_save():
            if self.agreed(throttle.is_due(self.step))[0]:
                judge()

        self.train(train_input, None, max_steps, hooks, after_save)
        if throttle.step != self.step:
            judge()

    def finish(self):
        if self.flags.mode and not self.made.get(self.flags.mode):
            sys.exit(
                f"The original makes no {self.flags.mode} call. Add one to plan() in train.py."
            )
        if self.made.get("train"):
            tf.io.gfile.makedirs(self.model_dir)
            self.trainer.model.save_weights(os.path.join(self.model_dir, "final.weights.h5"))
        for writer in self.writers.values():
            writer.close()


def training_loop(strategy, trainer, compiles=False):
    """A function that advances the global step by `count`. It gives its steps and last loss.

    With `compiles`, XLA takes a step on one CPU that gains by it.
    """
    is_one_cpu = strategy is tf.distribute.get_strategy() and not tf.config.get_visible_devices(
        "GPU"
    )

    def step():
        return tf.cast(trainer.global_step, tf.int64)

    def run(method, batch, spec):
        given = features_and_labels(with_static_shapes(batch.get_value(), spec))
        with tf.name_scope(""):  # or the tag of each summary would begin with "while/"
            if compiles and is_one_cpu:
                return faster_step(method, *given)
            return strategy.run(method, given)

    @tf.function
    def take_steps(batches, count):
        taken, loss, end = 0, tf.constant(0.0), step() + tf.cast(count, tf.int64)
        for _ in tf.range(count):
            for method in getattr(trainer, "earlier_steps", list)():
                batch = batches.get_next_as_optional()
                if batch.has_value():
                    run(method, batch, batches.element_spec)
            batch = batches.get_next_as_optional()
            if not batch.has_value():
                break
            losses = run(trainer.train_step, batch, batches.element_spec)
            mean = tf.reduce_mean(strategy.experimental_local_results(losses))
            taken, loss = taken + 1, tf.cast(mean, tf.float32)
            if step() >= end or tf.math.is_nan(loss):
                break
        return taken, loss

    return take_steps


def with_static_shapes(batch, spec):
    """A TPU needs them, and get_next_as_optional forgets the batch's size."""
    for tensor, known in zip(*(tf.nest.flatten(x, True) for x in (batch, spec)), strict=True):
        if isinstance(tensor, tf.Tensor):
            tensor.set_shape(known.shape)
    return batch


class Run(Calls):
    """An Estimator's calls under a tf.distribute strategy. Further options are those of Calls.

    Attributes:
      take_steps: what training_loop gives.
      uneven: for a batch that the replicas cannot share evenly; see `distributed`. With "cut", the
        replicas take the steps of one device, and otherwise those of a TPU's cores.
    """

    nan_hint = " Under XLA, a label that is out of range gives that too. --no_jit would name it."

    def __init__(self, strategy, trainer, take_steps, flags, config, uneven="cut", **options):
        super().__init__(trainer, Checkpoints, flags, config, **options)
        self.strategy, self.take_steps, self.uneven = strategy, take_steps, uneven
        draw_apart(strategy, trainer.model)
        self.summarising_step = training_loop(strategy, trainer)
        with tf.device("/job:localhost"):
            self.summary_step = tf.Variable(0, dtype=tf.int64)

    def batches(self, input_fn):
        self.require_same_steps(input_fn)
        return iter(distributed(self.strategy, input_fn, self.uneven))

    def steps(self, batches, count, summarises):
        if summarises:
            self.summary_step.assign(self.step + 1)
            with self.writer().as_default(self.summary_step):
                taken, loss = self.summarising_step(batches, tf.constant(count))
        else:
            taken, loss = self.take_steps(batches, tf.constant(count))
        return int(taken), float(loss)

    def require_same_steps(self, input_fn):
        if self.strategy.num_replicas_in_sync > 1 and self.uneven == "cut":
            assert self.evaluator
            dataset, forward = input_fn(), self.evaluator(self.trainer.model).forward
            if not Forward(self.strategy, forward, dataset.element_spec).check(next(iter(dataset))):
                sys.exit(
                    "The model gives other results on a part of a batch, so it needs one replica."
                )

    def outputs(self, function, dataset):
        """Each batch, with `function(features, labels)` of it."""
        forward = Forward(self.strategy, function, dataset.element_spec)
        for at, batch in enumerate(dataset):
            if not at and self.uneven == "cut":
                forward.check(batch)
            yield batch, forward(batch)

    @contextlib.contextmanager
    def serving_weights(self, checkpoint):
        settle_replicas(self.strategy, self.trainer.model, variables_of(self.trainer).values())
        with super().serving_weights(checkpoint):
            yield

    def count(self, evaluator, dataset):
        update = tf.function(evaluator.update, reduce_retracing=True)
        for batch, outputs in self.outputs(evaluator.forward, dataset):
            update(*features_and_labels(batch), outputs)

    def predicted(self, dataset, keys, prepare):
        def predictions(features, labels):
            outputs = self.trainer.model(prepare(features) if prepare else features, training=False)
            return {key: outputs[key] for key in keys}

        return (outputs for _, outputs in self.outputs(predictions, dataset))

    def save_model(self, serving, path):
        serving().save(self.trainer.model, path)
