"""Errors that tpu_compat raises on its own account. Each names a cause and a next step."""

from __future__ import annotations

import re
from collections.abc import Iterable

NO_TPU_ADVICE = (
    "To run it on this machine's CPU or GPUs instead, use `tpu-compat run --replicas N`."
)
NO_EMBEDDINGS = (
    "TPU embeddings (embedding_config_spec) are not supported. Use tf.nn.embedding_lookup, or "
    "port to tf.tpu.experimental.embedding."
)
MOVED_SCHEMES = ("s3", "hdfs", "viewfs", "har")
_OP_STACK = re.compile(
    r"Graph execution error:\s*|Detected at node .*\(most recent call last\):\n"
    r"(<stack traces unavailable>\n|  .*\n|\n)*(Node: .*\n)?"
)


class TpuCompatError(Exception):
    """Base class. The command line prints these without a traceback of our own frames."""


class UnsupportedError(TpuCompatError, NotImplementedError):
    """The project asks for something that the chosen backend does not do."""


class AmbiguousDialectError(TpuCompatError, RuntimeError):
    """A call means different things in TF1 and TF2, and its module gives no hint."""


class InstallError(TpuCompatError, RuntimeError):
    """install() cannot do its work in this process."""


class SetupError(TpuCompatError, RuntimeError):
    """`tpu-compat setup` cannot make something, or has not made it yet."""


class DeviceError(TpuCompatError, RuntimeError):
    """The requested TPU, replicas or cluster cannot be had."""


class InterruptedRunError(TpuCompatError, RuntimeError):
    """A worker, a TPU or a bucket stayed away. TPUEstimator would swallow TensorFlow's own error."""


class CheckpointError(TpuCompatError, ValueError):
    """A checkpoint is missing, damaged, or does not fit the model."""


class ModelDirBusyError(TpuCompatError, RuntimeError):
    """Another process is training in the same model_dir."""


class ConversionError(TpuCompatError, ValueError):
    """A model_fn or optimizer cannot be turned into its Keras counterpart."""


class PairingError(ConversionError):
    """A swapped-in model's weights are not those of the model_fn that it goes into."""

    def __init__(self, name: str, detail: str, cause: str) -> None:
        super().__init__(
            f"The new model does not have the model_fn's variables. {name}: {detail} ({cause}). "
            "Mend the model, or pass mapping= to replace()."
        )
        self.finding = name, detail, cause


class CompilerCrashError(TpuCompatError, RuntimeError):
    """`port` itself failed. The message says where its draft and its traceback were kept."""


class ComparisonError(TpuCompatError, ValueError):
    """The two sides of a parity run could not be compared."""


class ProtectedFileError(TpuCompatError, RuntimeError):
    """A script is about to change a file that a command which only reads could not put back."""


class InputFileError(TpuCompatError, ValueError):
    """A file handed to us is unreadable, too large or of the wrong form."""


class NoEstimatorError(InputFileError):
    """A script has ended without a call of an Estimator."""


def no_file_system(scheme: str) -> str:
    if scheme not in MOVED_SCHEMES:
        return f"TensorFlow has no file system for {scheme}://. Use a local path or gs://."
    return (
        f"TensorFlow has no file system for {scheme}://, which moved to tensorflow-io in 2.6. "
        "Import tensorflow_io first, if it has a release for your TensorFlow, or mount or copy the "
        "folder and use its local path."
    )


def abbreviate(names: Iterable[str], limit: int = 6) -> str:
    """The first few names, for a message."""
    names = list(names)
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if names[limit:] else "")


def without_stack(message: str) -> str:
    """The cause in an op's error, before which TensorFlow puts the stack that built the op."""
    return _OP_STACK.sub("", message).strip()


def brief(error: BaseException) -> str:
    """An error's type and first line, for a message."""
    lines = without_stack(str(getattr(error, "message", error))).splitlines() or [""]
    return f"{type(error).__name__}: {lines[0][:160]}" + "..." * (len(lines[0]) > 160)
