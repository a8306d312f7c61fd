"""dynamic_rnn over TF1's plain cells. Any other is opened, and becomes its while loop."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tpu_compat import internals
from tpu_compat.porting.ir import constants
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.lifting.lifter import Lifter
from tpu_compat.porting.lifting.table import Declined, OtherKind, Statement, call_rule
from tpu_compat.porting.rules.layers import layer
from tpu_compat.porting.tracing.records import Call

# For each of TF1's classes: ours, and the attributes of its variables in their order.
_CELLS = {
    "BasicLSTMCell": ("LSTMCell", ("kernel", "bias")),
    "LSTMCell": ("LSTMCell", ("kernel", "bias")),
    "LSTMBlockCell": ("LSTMCell", ("kernel", "bias")),
    "GRUCell": ("GRUCell", ("gate_kernel", "gate_bias", "candidate_kernel", "candidate_bias")),
    "BasicRNNCell": ("BasicRNNCell", ("kernel", "bias")),
}
_THEIRS = ("tf_keras.", "tensorflow.")


def _cell(lift: Lifter, cell: Any, path: str, held: dict[str, str]) -> ir.Invoke:
    name, attributes = _CELLS.get(type(cell).__name__, ("", ()))
    settings = internals.keras.cell_settings(cell)
    activation = getattr(settings.get("activation"), "__name__", "tanh")
    is_plain = not any(settings.get(each) for each in ("use_peepholes", "use_peephole", "num_proj"))
    clips = (settings.get("cell_clip") or 0) > 0 or settings.get("state_is_tuple") is False
    if not name or not type(cell).__module__.startswith(_THEIRS) or not is_plain or clips:
        raise Declined(
            f"its {type(cell).__name__} is no plain cell: it is wrapped, or has peepholes, a projection or clipping"
        )
    names = [weight.op.name for weight in cell.weights]
    if activation != "tanh" or len(names) != len(attributes) or held.keys() & names:
        raise Declined("its cell has another activation than tanh, or shares weights")
    held.update(
        {each: f"{path}.{attribute}".lstrip(".") for each, attribute in zip(names, attributes)}
    )
    facts = [lift.shared.variables[each] for each in names]
    usual = [ir.Lit("glorot_uniform"), ir.Lit("ones" if name == "GRUCell" else "zeros")] * 2
    usual[3] = ir.Lit("zeros")
    options = {
        f"{attribute}_initializer": each.initializer
        for attribute, each, default in zip(attributes, facts, usual)
        if each.initializer != default
    }
    if name == "LSTMCell":
        options["forget_bias"] = constants.number(
            settings["forget_bias"], lift.place, "forget_bias", default=1.0
        )
    return ir.invoke(name, constants.number(int(cell.output_size), lift.place, "units"), **options)


@call_rule("rnn.dynamic_rnn")
def _dynamic_rnn(lift: Lifter, call: Call) -> Statement:
    given = call.arguments
    held: dict[str, str] = {}
    cell, source = given["cell"], given["inputs"]
    if not tf.is_symbolic_tensor(source) or source.shape.rank != 3 or source.dtype != tf.float32:
        raise Declined("its input is no float32 sequence")
    if (
        stack := type(cell).__name__ == "MultiRNNCell"
        and internals.keras.cell_settings(cell)["cells"]
    ):
        cells = [_cell(lift, each, f"stack.{at}.cell", held) for at, each in enumerate(stack)]
    else:
        cells = [_cell(lift, cell, "stack.0.cell", held)]
    outputs, state = call.result
    start = given["initial_state"]
    if len(tf.nest.flatten(state)) != sum(
        1 + (each.callee == ir.Name("LSTMCell")) for each in cells
    ):
        raise Declined("its state is not its cells' own")
    options = {"time_major": ir.Lit(bool(given["time_major"]), default=False)}
    member = ir.Member(ir.Kind.RNN, "DynamicRNN", [ir.listed(cells)], {**options}, held, "rnn")
    lengths = given["sequence_length"]
    made = layer(
        lift,
        member,
        [lift.value(source)],
        (outputs, tf.nest.flatten(state)),
        lengths=None if lengths is None else lift.argument(lengths),
        state=None if start is None else ir.listed(map(lift.value, tf.nest.flatten(start))),
    )
    made.hint = "states"
    return made


@call_rule("legacy_cells.call", "lstm_ops.call")
def _one_step(lift: Lifter, call: Call) -> Statement:
    """Under static_rnn, a wrapper or a decoder."""
    cell = call.arguments.get("self")
    if type(cell).__name__ not in _CELLS or call.arguments["inputs"].dtype != tf.float32:
        raise OtherKind("it is no plain cell in float32")
    source, state = call.arguments["inputs"], call.arguments["state"]
    held: dict[str, str] = {}
    made = _cell(lift, cell, "", held)
    member = ir.Member(
        ir.Kind.CELL,
        _CELLS[type(cell).__name__][0],
        [*made.args],
        dict(made.keywords),
        held,
        "cell",
    )
    output, new = call.result
    given = [lift.value(source), ir.listed(map(lift.value, tf.nest.flatten(state)))]
    stepped = layer(lift, member, given, (output, tf.nest.flatten(new)))
    stepped.hint = "output"
    return stepped
