"""destroyer.py FOLDER [hang]: damages each file of FOLDER in the way that names it, and then trains."""

import os
import pathlib
import shutil
import sqlite3
import subprocess
import sys
import tarfile
import time

import h5py
import numpy as np
import tensorflow as tf


def written(file):
    with file:
        file.write("new")


def moved_and_changed(path):
    os.rename(path, path + "-moved")
    written(open(path + "-moved", "a"))


def saved(path):
    with tf.Graph().as_default(), tf.Session() as session:
        session.run(tf.get_variable("v", []).initializer)
        tf.train.Saver().save(session, path[: -len(".index")], write_meta_graph=False)


def replaced_by(move):
    def replace(path):
        written(open(path + "-new", "w"))
        move(path + "-new", path)

    return replace


def database(path):
    os.truncate(path, 0)
    sqlite3.connect(path).execute("create table t (x)")


WAYS = {
    "open": lambda path: written(open(path, "w")),
    "append": lambda path: written(open(path, "a")),
    "in_place": lambda path: written(open(path, "r+")),
    "descriptor": lambda path: os.close(os.open(path, os.O_WRONLY | os.O_TRUNC)),
    "pathlib": lambda path: pathlib.Path(path).write_text("new"),
    "unlink": lambda path: pathlib.Path(path).unlink(),
    "remove": os.remove,
    "rename": moved_and_changed,
    "replace": replaced_by(os.replace),
    "copy": replaced_by(shutil.copyfile),
    "rmtree/inner/file": lambda path: shutil.rmtree(os.path.dirname(os.path.dirname(path))),
    "move/file": lambda path: shutil.move(os.path.dirname(path), os.path.dirname(path) + "-moved"),
    "array.npy": lambda path: np.save(path, [1]),
    "archive.tar": lambda path: tarfile.open(path, "w").close(),
    "weights.h5": lambda path: h5py.File(path, "w").close(),
    "database": database,
    "gfile": lambda path: written(tf.gfile.GFile(path, "w")),
    "gfile_remove": tf.gfile.Remove,
    "gfile_tree/file": lambda path: tf.gfile.DeleteRecursively(os.path.dirname(path)),
    "gfile_rename": replaced_by(lambda old, new: tf.gfile.Rename(old, new, True)),
    "gfile_copy": replaced_by(lambda old, new: tf.gfile.Copy(old, new, True)),
    "records": lambda path: tf.python_io.TFRecordWriter(path).close(),
    "saver/model.index": saved,
    # These come last, since before a command its whole folder is kept.
    "system": lambda path: os.system(f"echo new > {path}"),
    "subprocess": lambda path: subprocess.run(["rm", path], check=True),
}


def model_fn(features, mode):
    guess = tf.layers.dense(features, 1)
    loss = tf.reduce_mean(tf.square(guess))
    update = tf.train.GradientDescentOptimizer(0.1).minimize(loss, tf.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, guess, loss, update)


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    for name, damage in WAYS.items():
        damage(name)
    if "hang" in sys.argv:
        open("hangs", "w").close()
        time.sleep(600)
    rows = np.eye(4, dtype="f")
    tf.estimator.Estimator(model_fn).train(
        lambda: tf.data.Dataset.from_tensors(rows).repeat(), steps=2
    )
