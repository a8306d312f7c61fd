"""Shows this port to `tpu-compat parity --port`. No other file of the port needs tpu_compat."""

from pathlib import Path

import tpu_compat

HERE = Path(__file__).parent
# The proof also runs train.py, and holds what it leaves against what the whole script leaves.
WHOLE_SCRIPT = True
model, inputs, train = tpu_compat.import_port(HERE)


def slots(optimizer, weights, name):
    """Each weight with the variable of that name which a Keras optimizer keeps for it."""
    kept = {variable.name: variable for variable in optimizer.variables}
    return [(each, kept.get(f"{each.path.replace('/', '_')}_{name}")) for each in weights]


def state(trainer):
    """The trainer's variables under their TF1 names, in which `{}` stands for a weight's."""
    weights = trainer.model.trainable_weights
    return {
        "global_step": trainer.global_step,
        "{}/Adam": slots(trainer.optimizer, weights, "momentum"),
        "{}/Adam_1": slots(trainer.optimizer, weights, "velocity"),
    }


def port(original):
    return tpu_compat.Task(
        model=model.build_model,
        input_fn=lambda mode: inputs.train_input(),
        batch_size=original.batch_size,
        mapping=HERE / "mapping.json",
        averaged=hasattr(train.Trainer, "averaged_weights"),
        loop=tpu_compat.CustomLoop(
            trainer=train.Trainer,
            state=state,
            evaluator=train.Evaluator,
            learning_rate=train.learning_rate,
            predictions=model.PREDICTIONS,
        ),
    )
