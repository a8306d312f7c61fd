"""The command line of train.py."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Sequence


def add_device_flags(add: Callable[..., object]) -> None:
    add("--tpu", nargs="?", const="local", help="a TPU's name, address, or 'local'")
    add("--no_jit", action="store_true", help="compile nothing with XLA, which a TPU cannot do")


def parse_flags(
    flags: argparse.Namespace, about: str, model_dir: Sequence[str] = (), fixed: Sequence[str] = ()
) -> None:
    """Update `flags`, which has the defaults of the original's own.

    `model_dir` are other names for that flag. `fixed` are the original's flags that cannot change.
    """

    def spellings(*names: str) -> list[str]:
        return sorted({f"--{each}" for name in names for each in (name, name.replace("_", "-"))})

    parser = argparse.ArgumentParser(
        description=about, allow_abbrev=False, conflict_handler="resolve"
    )
    add = parser.add_argument
    add(*spellings("model_dir", *model_dir), dest="model_dir", required=True, help="for all output")
    add("--mode", choices=["train", "eval", "predict", "export"], help="make only such calls")
    add("--max_steps", dest="last_step", type=int, help="the global step to end the training at")
    add("--eval_steps", dest="most_batches", type=int, help="batches to evaluate; 0 for none")
    add_device_flags(add)
    add("--cpu_replicas", type=int, default=1, help="to try replicas without a TPU")
    start = parser.add_mutually_exclusive_group().add_argument
    start("--from_scratch", action="store_true", help="skip the ported checkpoint")
    start("--tf1_checkpoint", metavar="PATH", help="start from a checkpoint of the original's")
    own = {"last_step": None, "most_batches": None}
    for name, value in vars(flags).items():
        add(
            *spellings(name),
            dest=name,
            type=type(value),
            help=f"default: {value}".replace("%", "%%"),
        )
    vars(flags).update(own)
    _, unknown = parser.parse_known_args(namespace=flags)
    for word in unknown:
        if (flag := word.partition("=")[0]) in spellings(*fixed, *(f"no{name}" for name in fixed)):
            sys.exit(
                f"{flag} is fixed in this port. Leave it out, or port the script with that value."
            )
    if flags.tpu and getattr(flags, "no_jit", False):
        parser.error("A TPU runs only what XLA has compiled. Drop --no_jit, or --tpu.")
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
