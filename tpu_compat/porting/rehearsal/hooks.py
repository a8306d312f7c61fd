"""What becomes of an Estimator's hooks and its RunConfig in a port."""

from __future__ import annotations

import ast
import collections
import contextlib
import dataclasses
import inspect
import operator
import os
import re
import types
from collections.abc import Iterable, Mapping, Sequence

import tensorflow.compat.v1 as tf

from tpu_compat import internals
from tpu_compat.graph import walk
from tpu_compat.graph.hooks import is_stock, only_watches
from tpu_compat.options import whole_steps
from tpu_compat.porting.ir.plan import Invocation, invocation
from tpu_compat.porting.ir.shared import SharedState, Unported
from tpu_compat.porting.tracing import statements
from tpu_compat.porting.tracing.tracer import is_projects
from tpu_compat.types import Estimator, EstimatorSpec, Hook, Listener, Nest, Op

# The port's own loop and summaries do their work.
_COVERED = re.compile(
    r"ExamplesPerSecond|StepCounter|NanTensor|LoggingTensor|SummarySaver|CheckpointSaverHook"
    r"|OutfeedHostCall|CheckForStopping|SummaryWriters|DatasetInitializer"
)
_AT_THE_START = ("__init__", "begin", "after_create_session")
_NEVER = 10000  # hours, as TensorFlow says it


def of_spec(spec: EstimatorSpec) -> list[Hook]:
    return [hook for name in spec._fields if "hooks" in name for hook in getattr(spec, name) or ()]


def stopping(
    hooks: Sequence[Hook], variables: Mapping[Hook, str] | None = None
) -> list[Invocation]:
    """`variables` are those that `shared` gives."""
    return [
        dataclasses.replace(each, variable=(variables or {}).get(hook, ""))
        for hook in hooks
        if (each := _stopping(hook))
    ]


def shared(trainings: Iterable[Sequence[Hook]]) -> dict[Hook, str]:
    """A name for each stopping hook that takes a count or a timer into a later training."""
    counts = collections.Counter(
        hook
        for hooks in trainings
        for hook in hooks
        if (each := _stopping(hook)) and "last_step" not in each.keywords
    )
    again = (hook for hook, count in counts.items() if count > 1)
    return {hook: "stop" + f"_{at + 1}" * bool(at) for at, hook in enumerate(again)}


def _stopping(hook: Hook) -> Invocation | None:
    if not is_stock(hook):
        return None
    if isinstance(hook, tf.train.StopAtStepHook):
        steps, last = map(whole_steps, internals.sessions.stops_at(hook))
        return invocation("StopAtStep", num_steps=steps, last_step=None if steps else last)
    if not internals.sessions.is_early_stopping(hook):
        return None
    test = internals.sessions.stopping_test(hook)
    if not getattr(test, "__module__", "").endswith("estimator.early_stopping"):
        return None
    given = inspect.getclosurevars(test).nonlocals
    steps, seconds = internals.sessions.cadence_of(hook)
    folder = os.path.basename(os.path.normpath(given["eval_dir"]))
    return invocation(
        "EarlyStopping",
        given["metric_name"],
        higher_is_better=given["is_lhs_better"] is operator.gt,
        threshold=float(given["threshold"]) if "threshold" in given else None,
        patience_steps=whole_steps(given.get("max_steps_without_improvement")),
        eval_dir=None if folder == "eval" else folder,
        min_steps=whole_steps(given["min_steps"]) or None,
        every_steps=whole_steps(steps),
        every_secs=seconds,
    )


def _runs_train_ops(hook: Hook) -> bool:
    is_theirs = type(hook).__module__.startswith(("tensorflow_gan.", "tensorflow.contrib.gan."))
    return is_theirs and type(hook).__name__ == "RunTrainOpsHook"


def earlier_runs(spec: EstimatorSpec) -> list[tuple[Op, ...]]:
    """The ops that TF-GAN's hooks run before each step, each time on a batch of its own."""
    fetched: list[Nest] = []
    context = types.SimpleNamespace(session=types.SimpleNamespace(run=fetched.append))
    for hook in filter(_runs_train_ops, of_spec(spec)):
        hook.before_run(context)
    return [tuple(map(walk.op_of, walk.elements(each))) for each in fetched]


def run_config(estimator: Estimator, hooks: Sequence[Hook], spec: EstimatorSpec) -> Invocation:
    """A saver hook takes the place of the RunConfig's cadence, and a scaffold's saver of its limits."""
    config = estimator.config
    steps, seconds = config.save_checkpoints_steps, config.save_checkpoints_secs
    kept, hours = config.keep_checkpoint_max, config.keep_checkpoint_every_n_hours
    for hook in hooks:
        if isinstance(hook, tf.train.CheckpointSaverHook):
            steps, seconds = internals.sessions.cadence_of(hook)
    if isinstance(saver := getattr(getattr(spec, "scaffold", None), "saver", None), tf.train.Saver):
        kept, hours = internals.sessions.limits_of(saver)
    logging = whole_steps(config.log_step_count_steps)
    return invocation(
        "RunConfig",
        save_checkpoints_steps=whole_steps(steps) or None,
        save_checkpoints_secs=seconds or None,
        keep_checkpoint_max=kept or None,
        keep_checkpoint_every_n_hours=None if hours in (_NEVER, 0) else hours,
        log_step_count_steps=None if logging in (100, 0) else logging,
    )


def summary_steps(estimator: Estimator, hooks: Sequence[Hook]) -> int | None:
    """The shortest interval at which something is written or logged."""
    reporting = (tf.train.LoggingTensorHook, tf.train.SummarySaverHook)
    timers = [internals.sessions.cadence_of(h)[0] or 100 for h in hooks if isinstance(h, reporting)]
    return whole_steps(
        min(filter(None, [estimator.config.save_summary_steps, *timers]), default=None)
    )


def note_unported(hooks: Sequence[Hook | Listener], shared: SharedState, trains: bool) -> None:
    """One that could change the training is a gap. What a hook does at the start, the port's state has."""
    for hook in hooks:
        name = type(hook).__name__
        kind = "saving listener" if isinstance(hook, tf.train.CheckpointSaverListener) else "hook"
        methods = _own_methods(hook)
        if _runs_train_ops(hook) or not methods and (_stopping(hook) or _COVERED.search(name)):
            continue
        where = next((f"{os.path.basename(file)}:{node.lineno}" for file, node in methods), "")
        later = [node for _, node in methods if node.name not in _AT_THE_START]
        is_stopping = internals.sessions.is_early_stopping(hook) or isinstance(
            hook, tf.train.StopAtStepHook
        )
        is_unknown = not methods and not only_watches(hook) and kind == "hook"
        if trains and (is_stopping or is_unknown or any(map(_may_interfere, later))):
            shared.gap(
                Unported(where, f"the {kind} {name} could change the training, and is not ported")
            )
        elif later or not methods:
            feature = Unported(
                where, f"the {kind} {name} is not ported. Its work belongs in loop.py"
            )
            shared.unported += [feature] * (feature not in shared.unported)


def _own_methods(hook: object) -> list[tuple[str, ast.FunctionDef]]:
    found = []
    for function in (each for cls in type(hook).__mro__ for each in vars(cls).values()):
        if inspect.isfunction(function) and is_projects(function.__globals__):
            code = function.__code__
            with contextlib.suppress(StopIteration):
                nodes = (
                    n
                    for n in ast.walk(statements.tree_of(code.co_filename))
                    if isinstance(n, ast.FunctionDef)
                )
                node = next(
                    n for n in nodes if n.name == code.co_name and n.lineno >= code.co_firstlineno
                )
                found.append((code.co_filename, node))
    return found if any(node.name != "__init__" for _, node in found) else []


def _may_interfere(method: ast.FunctionDef) -> bool:
    """Whether it stops the run, feeds a value, or does more with the session than to read the step."""
    reads: set[ast.AST] = set()
    for node in (each for each in ast.walk(method) if isinstance(each, ast.Call)):
        name = ast.unparse(node.func)
        if (
            name.endswith(".run")
            and len(node.args) == 1
            and re.search(r"step(_tensor)?$", ast.unparse(node.args[0]))
        ):
            reads.update(ast.walk(node.func))
        if name.endswith("SessionRunArgs") and (
            node.args[1:] or any(k.arg == "feed_dict" for k in node.keywords)
        ):
            return True
    words = {
        getattr(n, "attr", getattr(n, "id", ""))
        for n in ast.walk(method)
        if n not in reads and isinstance(getattr(n, "ctx", None), ast.Load)
    }
    stops = method.name == "after_save" and any(
        isinstance(n, ast.Return) and n.value for n in ast.walk(method)
    )
    return stops or not words.isdisjoint(("request_stop", "session", "sess"))
