"""Makes one change to a program's training, at a place that a seed chooses."""

import re
from typing import NamedTuple

from .draws import Draws

FLOAT = r"(?<![\w.])(\d+\.\d+|\de-\d)"


def _scaled(found):
    return repr(float(f"{float(found[0]) * 0.7:.4g}"))


def _swaps(*words):
    """Each word becomes the next, and the last the first."""
    others = [*words[1:], words[0]]
    return [(rf"{re.escape(word)}\b", other) for word, other in zip(words, others)]


# For each kind: what a line must have, and the (pattern, replacement) pairs to choose from.
KINDS = {
    "constant": ("", [(FLOAT, _scaled)]),
    "op": (
        "",
        [
            *_swaps("tf.tanh", "tf.sigmoid", "tf.nn.relu", "tf.nn.elu", "tf.nn.softplus"),
            *_swaps("tf.reduce_mean", "tf.reduce_sum", "tf.reduce_max"),
            *_swaps("tf.square", "tf.abs"),
            *_swaps("tf.minimum", "tf.maximum"),
            (r" \+ ", " - "),
            (r" - ", " + "),
            (r" \+= ", " -= "),
            (r"tf\.stop_gradient", "tf.identity"),
            (r"use_nesterov=True", "use_nesterov=False"),
        ],
    ),
    "initialiser": (
        "_initializer",
        [
            (FLOAT, _scaled),
            *_swaps("tf.truncated_normal_initializer", "tf.random_normal_initializer"),
            ("glorot_uniform", "glorot_normal"),
            ("zeros_initializer", "ones_initializer"),
        ],
    ),
    "draw": (
        r"(?<!\.)[dD]ropout|\.dropout|tf\.random\.|num_sampled",
        [
            (FLOAT, _scaled),
            *_swaps("tf.random.normal", "tf.random.truncated_normal"),
            *_swaps("input_keep_prob", "output_keep_prob", "state_keep_prob"),
            *_swaps("nce_loss", "sampled_softmax_loss"),
            ("num_sampled=3", "num_sampled=4"),
            (r"noise_shape=\[1, 4\]", "noise_shape=None"),
            (r"tf\.shape\(net\), ", "[4], "),
            (r"training=training", "training=False"),
            (r"\[4\], stddev", "[], stddev"),
        ],
    ),
    "input": (
        r"rows\b|dict\(features",
        [
            (r"shuffle\(\d+\)", "shuffle(4)"),
            (r"\.shuffle\(\d+\)", ""),
            (r"shuffle\((\d+)\)", r"shuffle(\1, reshuffle_each_iteration=False)"),
            (r"(shuffle\(\d+\))\.(repeat\(\d*\))", r"\2.\1"),
            (r"repeat\(\d*\)", "repeat(20)"),
            (r"rows = rows\.", "rows = rows.take(20)."),
            (r"rows = rows\.", "rows = rows.skip(1)."),
            (r"rows = (.*)", r"rows = \1.take(560)"),
            (r"x=(.*)\), labels", r"x=0.9 * (\1)), labels"),
            (r"batch\(8", "batch(7"),
            (
                r"rows = rows\.(shuffle\(\d+\))",
                r"rows = tf.data.Dataset.zip((rows.map(lambda x, y: x).\1, rows.map(lambda x, y: y).\1))",
            ),
        ],
    ),
    "late branch": (
        r"loss .?= .*step",
        [
            (r"(?<![\w.])[3-6]\d(?![\d.])", lambda found: str(int(found[0]) + 6)),
            (r"(?<![\w.])[3-6]\d(?![\d.])", lambda found: str(int(found[0]) - 1)),
            (FLOAT, _scaled),
            (r"(loss .?= .*)", r"\1; loss *= tf.where(tf.equal(step // 5, 13), 0.0, 1.0)"),
            (r"loss .?= .*", "pass"),
        ],
    ),
}


class Mutant(NamedTuple):
    """A changed program."""

    source: str
    line: str  # the changed one


def mutants(source, kind, seed):
    """All changes of one kind to the code between the data and the Estimator, in a random order."""
    wanted, changes = KINDS[kind]
    lines, found = source.split("\n"), []
    first = next(at for at, line in enumerate(lines) if line.startswith("def "))
    last = next(at for at, line in enumerate(lines) if line.startswith("config = "))
    for at in (at for at in range(first, last) if re.search(wanted, lines[at])):
        for pattern, new in changes:
            for match in re.finditer(pattern, lines[at]):
                text = new(match) if callable(new) else match.expand(new)
                line = lines[at][: match.start()] + text + lines[at][match.end() :]
                found.append(Mutant("\n".join([*lines[:at], line, *lines[at + 1 :]]), line.strip()))
    draws = Draws(seed)
    while found:
        chosen = draws.one_of(found)
        found.remove(chosen)
        yield chosen
