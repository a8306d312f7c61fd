"""The pass place_state."""

from tpu_compat.porting.ir.nodes import Const
from tpu_compat.porting.passes.place_state import place_state

from .building import after, steps_of, write


def placed(**fills):
    state = ["a/m", "b/m", "count"]
    program = steps_of([write(name, Const(1)) for name in state], state=state)
    for weight, fill in fills.items():
        program.shared.variables[f"{weight}/m"].fill = fill
    return after(program, place_state)


def test_slots_of_one_kind_are_one_list():
    program = placed()
    assert program.trainer.singles == ["global_step", "count"]
    assert program.trainer.lists["{}/m"].by_weight == {"a": "a/m", "b": "b/m"}
    assert program.weights.owner_of("b/m") == "b"


def test_slots_that_start_otherwise_stay_single():
    trainer = placed(b=1).trainer
    assert not trainer.lists and {"a/m", "b/m"} < {*trainer.singles}
    assert len({*trainer.attributes.values()}) == 4
