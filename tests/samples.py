"""The trainings behind the stored samples. Run this file to store a new format version.

    python tests/samples.py FOLDER

Beside each sample goes where Google's Estimator takes the same run in MORE further steps.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import tpu_compat

tpu_compat.install()

import keras  # noqa: E402
import models  # noqa: E402
import tensorflow.compat.v1 as tf  # noqa: E402
import tf_keras  # noqa: E402
from support import variables  # noqa: E402

STEPS, MORE = 2, 4
NATIVE = {
    "adam": lambda: models.port(),
    "momentum": lambda: models.port(optimizer=lambda: tf_keras.optimizers.SGD(0.05, 0.9)),
    "tf1": lambda: models.port(optimizer=lambda: tf.train.AdamOptimizer(models.decay())),
    "keras3": lambda: models.port(
        model=lambda: models.keras_model(keras), optimizer=lambda: models.keras_adam(keras)
    ),
}


CONVERTED = {
    "adam": lambda: models.original(
        optimizer=lambda: tf.train.AdamOptimizer(models.decay(), epsilon=1e-3)
    ),
    "momentum": lambda: models.original(
        optimizer=lambda: tf.train.MomentumOptimizer(models.decay(), 0.9)
    ),
}


def continued(task, model_dir):
    tpu_compat.Trainer(task, "legacy", model_dir).train(steps=MORE)
    return {name: value.tolist() for name, value in variables(model_dir).items()}


def write(folder, scratch):
    expected = {}
    for name, task in CONVERTED.items():
        run = scratch / name
        tpu_compat.Trainer(task(), "legacy", run, seed=0).train(steps=STEPS)
        for version in (2, 3):
            model = tpu_compat.to_keras(task(), checkpoint=run, keras_version=version)
            model.compile(tpu_compat.to_keras_optimizer(task(), model, run))
            model.save(folder / f"{name}-keras{version}-format1.keras")
        expected[name] = continued(task(), run)
    for name, task in NATIVE.items():
        run = scratch / f"native-{name}"
        tpu_compat.Trainer(task(), "modern", run, seed=0, keep_checkpoint_max=1).train(steps=STEPS)
        shutil.copytree(
            run, folder / f"native-{name}-format1", ignore=shutil.ignore_patterns("events*")
        )
        # Legacy takes no Keras 3 model. Its tf-keras twin goes on from the same checkpoint.
        expected[run.name] = continued(models.port() if name == "keras3" else task(), run)
    (folder / "continued-format1.json").write_text(json.dumps(expected) + "\n")
    report = tpu_compat.compare(
        models.original(), models.port(model=lambda: models.keras_model(l2=0)), 1
    )
    (folder / "parity-report-format1.json").write_text(
        json.dumps(json.loads(report.to_json())) + "\n"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as unused:
        write(Path(sys.argv[1]), Path(unused))
