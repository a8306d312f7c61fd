"""What all four stages share: the flags, the JSON config, the input, and the eval loop."""

from __future__ import annotations

import hashlib
import json
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow.compat.v2 as tf
from absl import flags

flags.DEFINE_string("config_path", str(Path(__file__).with_name("runner_config.json")), "JSON.")
flags.DEFINE_enum("runner_mode", "train", ["train", "eval"], "eval follows new checkpoints.")
flags.DEFINE_string("output_dir", None, "Where checkpoints go.", required=True)
flags.DEFINE_string("tf1_checkpoint", None, "Stages 3 and 4: the Estimator run to continue.")
flags.DEFINE_float("eval_timeout", 600, "Seconds to wait for the next checkpoint.")
FLAGS = flags.FLAGS

TOPICS = ["rain snow wind cloud storm", "goal match team coach score", "bread soup salt oven rice"]
FILLER = "the a was very today and then quite".split()


def load_config() -> dict[str, Any]:
    return json.loads(Path(FLAGS.config_path).read_bytes())


def project(word: str, size: int) -> np.ndarray:
    """A word as `size` values of -1, 0 or 1, taken from its hash: no vocabulary is needed."""
    digest = hashlib.shake_128(word.encode()).digest(size)
    return np.frombuffer(digest, np.uint8).astype(np.float32) % 3 - 1


def input_fn_builder(config: dict[str, Any]) -> Callable[[dict[str, Any]], Any]:
    """Made-up sentences about the weather, sport or food."""
    length, size = (config["model_config"][key] for key in ("max_seq_len", "feature_size"))
    rng = random.Random(0)
    table = {
        "projection": np.zeros((256, length, size), np.float32),
        "seq_length": np.zeros(256, np.int32),
        "label": np.arange(256, dtype=np.int32) % len(TOPICS),
    }
    for row, label in enumerate(table["label"]):
        words = rng.choices(FILLER, k=rng.randrange(1, length)) + [
            rng.choice(TOPICS[label].split())
        ]
        rng.shuffle(words)
        table["seq_length"][row] = len(words)
        table["projection"][row, : len(words)] = [project(word, size) for word in words]

    def input_fn(params: dict[str, Any]) -> Any:
        rows = tf.data.Dataset.from_tensor_slices(table)
        return rows.repeat().batch(params["batch_size"], drop_remainder=True)

    return input_fn


def follow_checkpoints(config: dict[str, Any], evaluate: Callable[[str], dict[str, Any]]) -> None:
    """Evaluate the newest checkpoint, then each new one, until the last step or the timeout."""
    for checkpoint in tf.train.checkpoints_iterator(FLAGS.output_dir, timeout=FLAGS.eval_timeout):
        scores = evaluate(checkpoint)
        print("step {global_step}: accuracy {accuracy:.3f}".format(**scores), flush=True)
        if scores["global_step"] >= config["train_steps"]:
            return
