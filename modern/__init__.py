"""The modern backend: a tf.function and GradientTape loop under a tf.distribute strategy.

It opens no Session, and imports nothing from tpu_compat.legacy or tensorflow_estimator. The rest of
the package uses the names below, and none of the modules behind them.
"""

from tpu_compat.modern.callbacks import event_file
from tpu_compat.modern.callbacks.summaries import write_metrics
from tpu_compat.modern.captured.hooks import HookCallback
from tpu_compat.modern.captured.run import GraphRun
from tpu_compat.modern.captured.session import GraphSession
from tpu_compat.modern.config import StepsPerCall, TrainConfig
from tpu_compat.modern.controller import Callback, LoopCall
from tpu_compat.modern.distribute import cluster, connection, strategies, tpu
from tpu_compat.modern.distribute.collectives import left_apart
from tpu_compat.modern.engine import evaluate, predict, predict_from, train
from tpu_compat.modern.loop import Loop
from tpu_compat.modern.native.custom_run import CustomRun, run_class
from tpu_compat.modern.native.run import Pass, TaskRun
from tpu_compat.modern.replay.runtime import GraphRuntime
from tpu_compat.modern.xla.compiled_step import CompiledStep, XlaMode

__all__ = [
    "Callback",
    "CompiledStep",
    "CustomRun",
    "GraphRun",
    "GraphRuntime",
    "GraphSession",
    "HookCallback",
    "Loop",
    "LoopCall",
    "Pass",
    "StepsPerCall",
    "TaskRun",
    "run_class",
    "TrainConfig",
    "XlaMode",
    "cluster",
    "connection",
    "evaluate",
    "event_file",
    "left_apart",
    "predict",
    "predict_from",
    "strategies",
    "tpu",
    "train",
    "write_metrics",
]
