"""Parses the command line. TensorFlow is imported only once a command needs it."""

from __future__ import annotations

import argparse
import importlib
import json
import os
import sys
from collections.abc import Sequence

from tpu_compat import __version__, malloc, scripts
from tpu_compat.cli import quiet
from tpu_compat.errors import TpuCompatError, UnsupportedError

_SCRIPT_HELP = "Options come before the script. All that follows it belongs to the script."
_BY_PIPE = "the old interpreter reports through a POSIX pipe. A recording made elsewhere opens here"
_NOT_ON_WINDOWS = {
    "tf1": _BY_PIPE,
    "legacy_python": _BY_PIPE,
    "tpu": "Google's TPU compiler exists for Linux only",
}


def main(words: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(words)
    arguments.words = [*(sys.argv[1:] if words is None else words)]
    if arguments.command == "check" and not arguments.tpu:
        _take_check_paths(arguments)
    if arguments.command != "setup":
        if arguments.script[:1] == ["--"]:
            del arguments.script[0]
        if not (arguments.module or arguments.script or getattr(arguments, "entry", None)):
            took_it = getattr(arguments, "json", None) not in (None, "-")
            hint = ". The word after --json is the file to write" if took_it else ""
            parser.error(f"{arguments.command} needs a script, or -m and a module{hint}")
    if arguments.command in ("parity", "port"):
        if words is None and _is_the_program():
            malloc.restart_without_caches()
        malloc.share_one_heap()
    quiet.begin(arguments.verbose)
    try:
        _refuse_on_windows(arguments)
        return importlib.import_module(f"tpu_compat.cli.{arguments.command}").main(arguments)
    except TpuCompatError as error:
        from tpu_compat.cli.script import report

        report(error)
        return 1 if arguments.command == "run" else 2


def _is_the_program() -> bool:
    """Whether nothing else has run in this process, as it would have under a debugger or a wrapper."""
    started = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]
    is_script = started[1:] == sys.argv[:1] and os.path.basename(sys.argv[0]) == "tpu-compat"
    return is_script or started[1:] == ["-m", "tpu_compat"]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tpu-compat", description="Run TF1 projects on current TensorFlow."
    )
    parser.add_argument("--version", action="version", version=f"tpu-compat {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(
            name, help=summary, description=summary, epilog=_SCRIPT_HELP, allow_abbrev=False
        )
        sub.add_argument(
            "--api",
            choices=["auto", "tf1", "tf2"],
            default="auto",
            help="what plain `import tensorflow` means in the project (default: ask each module)",
        )
        sub.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module instead")
        sub.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")
        return sub

    run = command("run", "Run a script unedited.")
    run.add_argument("--backend", choices=["legacy", "modern"], help="who trains (default: modern)")

    parity = command("parity", "Compare the backends. Exit 0: same, 1: different, 2: incomplete.")
    parity.add_argument(
        "--port",
        metavar="FILE.py[:NAME]",
        help="compare with the Task that NAME(original) returns (default NAME: port)",
    )
    parity.add_argument("--json", metavar="FILE", help="write the full report as JSON")
    parity.add_argument("--html", metavar="FILE", help="write the report as one page with charts")
    parity.add_argument("--start-step", type=_whole, metavar="K", help="set the global step first")
    elsewhere = parity.add_mutually_exclusive_group()
    elsewhere.add_argument(
        "--tf1", action="store_true", help="run the reference on real TF 1.15; see `setup --tf1`"
    )
    elsewhere.add_argument(
        "--legacy-python", metavar="PATH", help="run the reference under that interpreter"
    )
    recordings = parity.add_mutually_exclusive_group()
    recordings.add_argument("--record", metavar="FILE", help="only record the reference")
    recordings.add_argument("--against", metavar="FILE", help="take the reference from a recording")

    convert = command("convert", "Write a script's model, a SavedModel or a .meta file for Keras.")
    convert.add_argument("--out", required=True, metavar="PATH", help="the .keras file to write")
    convert.add_argument("--overwrite", action="store_true", help="replace a file of that name")
    convert.add_argument(
        "--keras-version", type=int, choices=[2, 3], default=2, help="2 is tf-keras (default: 2)"
    )
    convert.add_argument(
        "--outputs",
        type=lambda text: text.split(",") if "," in text else text,
        metavar="NAME[,NAME]",
        help="prediction keys or tensor names (default: all predictions)",
    )
    convert.add_argument("--inference-only", action="store_true", help="keep only what predicts")

    port = command("port", "Write a script as Keras 3 source. Exit 0: proven, 1: not, 2: no port.")
    port.add_argument("--out", required=True, metavar="DIR", help="the folder to write")
    port.add_argument(
        "--target",
        choices=["tensorflow", "jax"],
        default="tensorflow",
        help="what its train.py trains under (default: tensorflow)",
    )
    port.add_argument("--overwrite", action="store_true", help="replace an earlier port there")
    port.add_argument(
        "--tf1", action="store_true", help="prove it against real TF 1.15; see `setup --tf1`"
    )

    port.add_argument(
        "--no-flags", action="store_true", help="fix the script's flags, and so run it only once"
    )

    check = command("check", "List what will not run in a file or folder. Exit 1 if anything.")
    check.add_argument(
        "--tpu", metavar="TOPOLOGY", help="compile a script's step for a TPU, such as v5e:2x4"
    )
    check.add_argument(
        "--entry",
        metavar="SCRIPT",
        help="follow that script's imports, and list first what will stop it",
    )
    check.add_argument(
        "--json",
        nargs="?",
        const="-",
        metavar="FILE",
        help="write the findings as JSON (default: to stdout)",
    )

    summary = "Make, once, what other commands need."
    setup = commands.add_parser(
        "setup",
        help=summary,
        description=summary,
        epilog="It goes into $TPU_COMPAT_CACHE, or else tpu_compat in the user's cache folder.",
        allow_abbrev=False,
    )
    setup.add_argument(
        "--contrib", action="store_true", help="tf.contrib, from Google's TF 1.15.5 wheel"
    )
    setup.add_argument("--wheel", metavar="FILE", help="that wheel, for --contrib with no network")
    setup.add_argument(
        "--tf1",
        action="store_true",
        help="a real TF 1.15.5 environment, for `parity --tf1` and `port --tf1`",
    )

    run.add_argument(
        "--reuse-model",
        action="store_true",
        help="on modern, repeat predict without calling model_fn again",
    )
    for sub in (run, parity, convert, port, check, setup):
        sub.add_argument(
            "--verbose",
            action="store_true",
            help="show TensorFlow's start-up lines and deprecation notices, our debug lines, and "
            "under `port`, the script's own output and why a call became raw ops",
        )
    for sub in (parity, port):
        sub.add_argument(
            "--steps", type=_positive, metavar="N", help="how many steps to compare (default: 20)"
        )
    for sub in (parity, convert, port):
        sub.add_argument(
            "--checkpoint", metavar="PATH", help="where to start (default: the model_dir's newest)"
        )
        sub.add_argument(
            "--at",
            choices=[*scripts.CALLS, *[scripts.RUN] * (sub is not convert)],
            help="the script's call that gives the estimator and input (default: its first)"
            + "; run: its own Session's runs" * (sub is not convert),
        )
        sub.add_argument(
            "--params",
            type=_params,
            metavar="JSON",
            help="entries to add to the estimator's params, or a file of them",
        )
    for sub in (run, parity, port):
        sub.add_argument(
            "--replicas", type=_positive, metavar="N", help="run TPU code on N local devices"
        )
    for sub in (run, parity):
        sub.add_argument(
            "--jit",
            choices=["auto", "on", "off"],
            help="what XLA compiles on modern; auto: what gains",
        )
    return parser


def _refuse_on_windows(arguments: argparse.Namespace) -> None:
    for option, why in _NOT_ON_WINDOWS.items():
        if sys.platform == "win32" and getattr(arguments, option, None):
            raise UnsupportedError(
                f"--{option.replace('_', '-')} does not work on Windows: {why}. Use WSL 2, or "
                "another machine with Linux."
            )


def _take_check_paths(arguments: argparse.Namespace) -> None:
    """No script runs here, so --entry and --json may stand anywhere. --json need not name a file."""
    if "--entry" in arguments.script[:-1]:
        at = arguments.script.index("--entry")
        arguments.entry = arguments.script[at + 1]
        del arguments.script[at : at + 2]
    if "--json" in arguments.script:
        at = arguments.script.index("--json")
        arguments.json = (arguments.script[at + 1 :] or ["-"])[0]
        del arguments.script[at : at + 2]


def _params(text: str) -> dict[str, object]:
    try:
        if text.lstrip().startswith("{"):
            return json.loads(text)
        return importlib.import_module("tpu_compat.files").read_json_object(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"expected a JSON object or its file: {error}") from None


def _whole(text: str) -> int:
    return 0 if text == "0" else _positive(text)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got {text!r}")
    return int(text)


if __name__ == "__main__":
    sys.exit(main())
