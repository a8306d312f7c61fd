"""RNNs over TF1's stock cells and their wrappers, and Keras's own. Any other becomes its while loop."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from tpu_compat import internals
from tpu_compat.porting.ir import constants
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.lifting.lifter import Lifter
from tpu_compat.porting.lifting.table import Declined, OtherKind, Statement, call_rule, watch
from tpu_compat.porting.rules.layers import layer
from tpu_compat.porting.tracing.records import Call
from tpu_compat.types import Nest, Tensor

_LSTM = ("LSTMCell", ("kernel", "bias"))
_GRU = ("GRUCell", ("gate_kernel", "gate_bias", "candidate_kernel", "candidate_bias"))
# For each of TF1's classes: ours, and the attributes of its first variables in their order.
_CELLS = {
    "BasicLSTMCell": _LSTM,
    "LSTMCell": _LSTM,
    "LSTMBlockCell": _LSTM,
    "LSTMBlockFusedCell": _LSTM,
    "CudnnCompatibleLSTMCell": _LSTM,
    "GRUCell": _GRU,
    "BasicRNNCell": ("BasicRNNCell", ("kernel", "bias")),
}
_THEIRS = ("tf_keras.", "tensorflow.")
_ACTIVATIONS = ("tanh", "relu", "relu6", "sigmoid", "elu", "selu", "softsign", "softplus", "linear")
_DROPOUT = ir.Name("DropoutWrapper")
watch("legacy_cells.__init__", "lstm_ops.__init__", "legacy_cell_wrappers.__init__")


def _activation(function: Any) -> ir.Expr:
    name = getattr(function, "__name__", "tanh")
    is_theirs = function is None or getattr(function, "__module__", "").startswith(_THEIRS)
    if is_theirs and name == "hard_sigmoid":
        return ir.Name(name)
    if not is_theirs or name not in _ACTIVATIONS:
        raise Declined(f"Keras has no activation like its {name}")
    return ir.Lit(name, "activation", default="tanh")


@dataclasses.dataclass
class _Cells:
    """Writes the constructors of cells, and notes the attribute that each variable is."""

    lift: Lifter
    held: dict[str, str] = dataclasses.field(default_factory=dict)

    def made(self, cell: Any, path: str) -> ir.Invoke:
        kind, settings = type(cell).__name__, internals.keras.cell_settings(cell)
        if not type(cell).__module__.startswith(_THEIRS) or settings.get("state_is_tuple") is False:
            raise Declined(f"its {kind} is the project's own, or keeps its state in one tensor")
        if kind in _CELLS:
            return self._plain(cell, settings, path)
        if kind == "MultiRNNCell":
            inner = [self.made(e, f"{path}cells.{at}.") for at, e in enumerate(settings["cells"])]
            named = (each.updated(name=ir.Const(f"cell_{at}")) for at, each in enumerate(inner))
            return ir.invoke(kind, ir.listed(named))
        if kind == "ResidualWrapper" and settings["residual_fn"] is None:
            return ir.invoke(kind, self.made(cell.cell, f"{path}cell."))
        if kind == "DeviceWrapper":
            return self.made(cell.cell, path)
        if kind == "DropoutWrapper":
            return self._with_dropout(cell, settings, path)
        raise Declined(f"ports have no class for its {kind}")

    def _with_dropout(self, cell: Any, settings: Mapping[str, Any], path: str) -> ir.Invoke:
        shares = {key: settings[f"{key}_keep_prob"] for key in ("input", "output", "state")}
        if not all(isinstance(each, float) for each in shares.values()):
            raise Declined("its dropout is computed")
        if min(shares.values()) == 1:
            return self.made(cell.cell, path)
        if shares.pop("state") < 1 or settings["variational_recurrent"] or settings["seed"]:
            raise Declined("its dropout is variational, seeded, or on its state")
        kept = {
            f"{key}_keep_prob": self._number(
                cell, tf.float32.as_numpy_dtype(each), "keep_prob", 1.0
            )
            for key, each in shares.items()
        }
        return ir.invoke(_DROPOUT, self.made(cell.cell, f"{path}cell."), **kept)

    def _number(self, cell: Any, value: Any, hint: str, default: object) -> ir.Lit:
        if tf.is_tensor(value):
            raise Declined(f"its {hint} is a tensor")
        if value == default:
            return ir.Lit(default, hint, default=default)
        place = getattr(self.lift.trace.made.get(id(cell)), "place", self.lift.place)
        return constants.number(value, place, hint, default=default)

    def _plain(self, cell: Any, settings: Mapping[str, Any], path: str) -> ir.Invoke:
        name, attributes = _CELLS[type(cell).__name__]
        variables = [weight.op.name for weight in cell.weights]
        if self.held.keys() & variables or any("/part_" in each for each in variables):
            raise Declined("its cells share their weights, or have them in parts")
        # A projection's is called `kernel` too.
        more = [each.rpartition("/")[2].replace("kernel", "projection") for each in variables]
        own = dict(zip(variables, [*attributes, *more[len(attributes) :]]))
        self.held |= {variable: path + attribute for variable, attribute in own.items()}
        options = {"activation": _activation(settings.get("activation"))}
        if name == "LSTMCell":
            clip = settings.get("cell_clip")
            if clip is not None and "Block" in str(type(cell).__mro__):
                if clip > 0:
                    raise Declined("a block cell's gradient passes its clipping over")
                clip = None
            options |= {
                "forget_bias": self._number(cell, settings["forget_bias"], "forget_bias", 1.0),
                "use_peepholes": ir.Lit("w_i_diag" in own.values(), default=False),
                "cell_clip": self._number(cell, clip, "cell_clip", None),
                "num_proj": self._number(cell, settings.get("num_proj") or None, "num_proj", None),
                "proj_clip": self._number(cell, settings.get("proj_clip"), "proj_clip", None),
            }
        options |= _initializers(self.lift, own, {"gate_bias": "ones"})
        return ir.invoke(
            name, self._number(cell, int(settings["num_units"]), "units", None), **options
        )


def _initializers(
    lift: Lifter, held: Mapping[str, str], usual: Mapping[str, str]
) -> dict[str, ir.Expr]:
    """The arguments for those that are not the usual ones."""
    found = {}
    for name, attribute in held.items():
        default = usual.get(attribute, "zeros" if "bias" in attribute else "glorot_uniform")
        if (first := lift.shared.variables[name].initializer) is None:
            raise Declined(f"Keras has no initialiser like that of {name}")
        if first != ir.Lit(default):
            found[
                f"{attribute.removesuffix('_kernel' * ('recurrent' in attribute))}_initializer"
            ] = first
    return found


def _without_dropout(expr: ir.Expr) -> ir.Expr:
    def unwrapped(each: ir.Expr) -> ir.Expr:
        if not ir.calls(each, _DROPOUT):
            return each
        [inner] = each.args
        assert isinstance(inner, ir.Invoke)
        return inner.updated(name=dict(each.keywords).get("name"))

    return ir.rewrite(expr, unwrapped)


def _called(
    lift: Lifter,
    member: ir.Member,
    inputs: Sequence[ir.Expr],
    outputs: Nest,
    **keywords: Any,
) -> Statement:
    """A mode without dropout calls the layer that training has, with `training=False`."""
    whole = ir.invoke(member.callee, *member.args, **member.options)
    drops, earlier = (
        whole != _without_dropout(whole),
        lift.shared.members.get(tuple(member.weights)),
    )
    if earlier and not drops:
        known = ir.invoke(earlier.callee, *earlier.args, **earlier.options)
        if known != whole == _without_dropout(known):
            member, keywords["training"] = earlier, ir.Lit(False)
    if drops:
        keywords["training"] = ir.Lit(True)
    made = layer(lift, member, inputs, outputs, **keywords)
    made.hint, made.is_pinned = "states", drops
    return made


def _sequence(lift: Lifter, source: Any) -> ir.Expr:
    if not tf.is_symbolic_tensor(source) or source.shape.rank != 3 or source.dtype != tf.float32:
        raise Declined("its input is no float32 sequence")
    return lift.value(source)


def _state(lift: Lifter, start: Nest) -> ir.Expr | None:
    return None if start is None else ir.listed(map(lift.value, tf.nest.flatten(start)))


def _lengths(lift: Lifter, lengths: Tensor | None) -> ir.Expr | None:
    return None if lengths is None else lift.argument(lengths)


def _whole(lift: Lifter, call: Call, cell: Any, **flags: bool) -> Statement:
    given, cells, (outputs, state) = call.arguments, _Cells(lift), call.result
    source, made = _sequence(lift, given["inputs"]), cells.made(cell, "loop.cell.")
    options: dict[str, ir.Expr] = {k: ir.Lit(bool(v), default=False) for k, v in flags.items()}
    hint = "rnn_backward" if flags.get("backward") else "rnn"
    return _called(
        lift,
        ir.Member(ir.Kind.RNN, "DynamicRNN", [made], options, cells.held, hint),
        [source],
        (outputs, tf.nest.flatten(state)),
        lengths=_lengths(lift, given["sequence_length"]),
        state=_state(lift, given["initial_state"]),
    )


@call_rule("rnn.dynamic_rnn")
def _dynamic_rnn(lift: Lifter, call: Call) -> Statement:
    return _whole(lift, call, call.arguments["cell"], time_major=call.arguments["time_major"])


@call_rule("lstm_ops.call", first=True)
def _fused(lift: Lifter, call: Call) -> Statement:
    if "sequence_length" not in call.arguments:
        raise OtherKind("it is one step of a block cell")
    return _whole(lift, call, call.arguments["self"], time_major=True)


@call_rule("fused_rnn_cell.__call__")
def _fused_backward(lift: Lifter, call: Call) -> Statement:
    wrapper = call.arguments["self"]
    cell = internals.keras.cell_settings(wrapper)["cell"]
    if (type(wrapper).__name__, type(cell).__name__) != (
        "TimeReversedFusedRNN",
        "LSTMBlockFusedCell",
    ):
        raise OtherKind("it reverses no fused LSTM")
    return _whole(lift, call, cell, time_major=True, backward=True)


@call_rule("rnn.bidirectional_dynamic_rnn")
def _bidirectional(lift: Lifter, call: Call) -> Statement:
    given, cells, (outputs, states) = call.arguments, _Cells(lift), call.result
    source = _sequence(lift, given["inputs"])
    both: list[ir.Expr] = [cells.made(given[f"cell_{k}"], f"{k}.loop.cell.") for k in ("fw", "bw")]
    options: dict[str, ir.Expr] = {"time_major": ir.Lit(bool(given["time_major"]), default=False)}
    return _called(
        lift,
        ir.Member(ir.Kind.RNN, "BidirectionalRNN", both, options, cells.held, "birnn"),
        [source],
        (*outputs, *map(tf.nest.flatten, states)),
        lengths=_lengths(lift, given["sequence_length"]),
        state_fw=_state(lift, given["initial_state_fw"]),
        state_bw=_state(lift, given["initial_state_bw"]),
    )


@call_rule("legacy_cells.call", "lstm_ops.call")
def _one_step(lift: Lifter, call: Call) -> Statement:
    """Under static_rnn, a decoder, or a wrapper that ports have no class for."""
    cell, source = call.arguments.get("self"), call.arguments["inputs"]
    is_step = type(cell).__name__ in _CELLS and "state" in call.arguments
    if not is_step or source.dtype != tf.float32:
        raise OtherKind("it is no step of a plain cell in float32")
    cells, (output, new) = _Cells(lift), call.result
    made = cells.made(cell, "")
    name = _CELLS[type(cell).__name__][0]
    member = ir.Member(ir.Kind.CELL, name, [*made.args], dict(made.keywords), cells.held, "cell")
    state = ir.listed(map(lift.value, tf.nest.flatten(call.arguments["state"])))
    stepped = layer(lift, member, [lift.value(source), state], (output, tf.nest.flatten(new)))
    stepped.hint = "output"
    return stepped


@call_rule("base_rnn.call", "lstm.call", "gru.call")
def _keras_rnn(lift: Lifter, call: Call) -> Statement:
    old, given = call.arguments["self"], call.arguments
    name = type(old).__name__
    if name not in ("LSTM", "GRU", "SimpleRNN") or not type(old).__module__.startswith(_THEIRS):
        raise OtherKind("it is none of Keras's three stock RNNs")
    if old.stateful or old.time_major or (old.dropout or old.recurrent_dropout):
        raise Declined(
            "it is stateful or time-major, or has dropout, which Keras 3 draws otherwise"
        )
    source, *start = tf.nest.flatten(given["inputs"])
    mask = next(iter(tf.nest.flatten(given["mask"])))
    held = dict(zip((w.op.name for w in old.cell.weights), ("kernel", "recurrent_kernel", "bias")))
    options = {"activation": _activation(old.activation)}
    if name != "SimpleRNN":
        gates = _activation(old.recurrent_activation)
        is_named = isinstance(gates, ir.Lit)
        options["recurrent_activation"] = (
            ir.Lit(old.recurrent_activation.__name__, default="sigmoid") if is_named else gates
        )
    flags = {"use_bias": True, "unit_forget_bias": True, "reset_after": True, "unroll": False}
    flags |= dict.fromkeys(["return_sequences", "return_state", "go_backwards"], False)
    flags["zero_output_for_mask"] = False
    options |= {k: ir.Lit(getattr(old, k), default=v) for k, v in flags.items() if hasattr(old, k)}
    drawn = {
        k: v for k, v in held.items() if v != "bias" or not getattr(old, "unit_forget_bias", 0)
    }
    options |= _initializers(lift, drawn, {"recurrent_kernel": "orthogonal"})
    units = constants.number(old.units, lift.place, "units")
    paths = {variable: f"cell.{attribute}" for variable, attribute in held.items()}
    member = ir.Member(ir.Kind.RNN, f"keras.layers.{name}", [units], options, paths, name.lower())
    return layer(
        lift,
        member,
        [_sequence(lift, source)],
        call.result,
        initial_state=_state(lift, start or given["initial_state"]),
        mask=None if mask is None else lift.value(mask),
    )
