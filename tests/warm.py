"""Runs the tpu-compat command in a process of its own, without importing TensorFlow again.

A fork server imports this module once, before any TensorFlow operation has run, and each command
is a child of it. Tests that are about a cold start use support.python instead.
"""

import os
import sys

from tpu_compat.cli.main import main
from tpu_compat.frontend.install import ensure_installed

ensure_installed()

import tensorflow_estimator  # noqa: E402, F401


def run(words, environment, folder, stdout, stderr):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    sys.path[1:1] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    for descriptor, path in ((1, stdout), (2, stderr)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    sys.exit(main(words))
