"""Reads an export's serving_input_receiver_fn, and the signatures that Estimator makes of it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow.compat.v1 as tf

from tpu_compat import scopes
from tpu_compat.errors import ConversionError
from tpu_compat.graph.hooks import is_stock
from tpu_compat.internals import estimator_lib
from tpu_compat.porting import capturing, structures
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.origins import Place, Scope
from tpu_compat.porting.ir.plan import Code, Invocation, Serving, Signature, invocation
from tpu_compat.porting.ir.shared import SharedState, Unported, refusal
from tpu_compat.porting.lifting import table
from tpu_compat.porting.lifting.carrying import Carrier
from tpu_compat.porting.lifting.lifter import Lifter
from tpu_compat.porting.tracing import functions
from tpu_compat.porting.tracing.authorship import AuthorsSource
from tpu_compat.porting.tracing.records import Call, Trace
from tpu_compat.porting.tracing.tracer import Tracer
from tpu_compat.types import EstimatorSpec, Nest, Tensor


@dataclasses.dataclass
class Receiver:
    """A serving_input_receiver_fn. `name` is that of the port's function, in serving.py."""

    name: str
    received: Any = None  # the ServingInputReceiver
    # For the receiver's tensors, and for each alternative: they, and what makes features of them.
    ways: list[tuple[Mapping[str, Tensor], ir.Block]] = dataclasses.field(default_factory=list)
    assets_extra: dict[str, ir.Expr] = dataclasses.field(default_factory=dict)
    refusal: ConversionError | None = None


def lift_receiver(
    name: str,
    receiver_fn: Callable[[], Any],
    assets_extra: Mapping[str, str] | None,
    shared: SharedState,
) -> Receiver:
    receiver, tracer = Receiver(name), Tracer(table.FOR_CALLS)
    with (
        scopes.detached(),
        scopes.tf2_behavior(),
        scopes.building(tf.Graph()),
        scopes.control_flow_v2(),
    ):
        with functions.recording(tracer):
            received = receiver.received = receiver_fn()
        alternatives = getattr(received, "receiver_tensors_alternatives", None) or {}
        try:
            for given in (received.receiver_tensors, *alternatives.values()):
                request = given if isinstance(given, Mapping) else {"input": given}
                build = functools.partial(
                    _prepare, tracer.trace, shared, request, received.features
                )
                receiver.ways.append((request, capturing.lifted(build, shared)))
        except ConversionError as error:
            receiver.refusal = error
    receiver.assets_extra = {
        k: shared.file(path, is_asset=True) for k, path in (assets_extra or {}).items()
    }
    return receiver


def _prepare(
    trace: Trace,
    shared: SharedState,
    request: Mapping[str, Tensor],
    features: Nest,
    opened: set[Call],
) -> ir.Block:
    place = trace.place_of(trace.ops[-1])
    if not all(isinstance(each, tf.Tensor) for each in request.values()):
        raise refusal(place, "a request holds a sparse or ragged tensor")
    if any(each.op.type == "PlaceholderWithDefault" for each in request.values()):
        shared.leave(
            place,
            "a request must have every key, since signatures have no defaults in TensorFlow 2",
        )
    lift = Lifter(trace, shared, "serving", tf.get_default_graph(), opened, portable=False)
    parameter = lift.parameter(dict(request), "request", place)
    lift.lift([*lift.tensors_in(features)])
    try:
        return lift.finish(lift.argument(features), [parameter])
    except table.Declined as declined:
        raise refusal(
            place, f"a serving input is made in a way in which {declined.reason}"
        ) from None


def exported_tensors(spec: EstimatorSpec, predictions: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those that an export gives and the predictions lack, by the keys that the model gives them."""
    found: dict[str, Tensor] = {}
    for name, output in sorted((spec.export_outputs or {}).items()):
        parts = {key: getattr(output, key, None) for key in ("classes", "scores", "value")}
        for key, tensor in getattr(output, "outputs", parts).items():
            if tensor is not None and not any(
                tensor is each for each in (*predictions.values(), *found.values())
            ):
                found[f"{name}/{key}" if key in predictions or key in found else key] = tensor
    return found


def serving_of(
    receiver: Receiver, spec: EstimatorSpec, features: Nest, outputs: Mapping[str, Tensor]
) -> Serving:
    """`spec` is that of PREDICT, which was built on `features`, and gives the model's `outputs`."""
    received, signatures = receiver.received, {}
    prefixes = [
        "",
        *(
            f"{name or None}:"
            for name in getattr(received, "receiver_tensors_alternatives", None) or ()
        ),
    ]
    keys = {tensor.name: key for key, tensor in reversed([*outputs.items()])}
    for prefix, (request, block) in zip(prefixes, receiver.ways):
        for name, output in sorted(spec.export_outputs.items()):
            try:
                definition = output.as_signature_def(request)
            except ValueError:
                continue  # as Estimator does: only a single string can be classified
            if tf.saved_model.is_valid_signature(definition):
                wanted = {info.name: key for key, info in definition.inputs.items()}
                signatures[f"{prefix}{name}"] = Signature(
                    block,
                    {wanted[each.name]: _spec(each) for each in request.values()},
                    {key: wanted[each.name] for key, each in request.items()},
                    structures.adapter(received.features, features),
                    {key: keys[info.name] for key, info in sorted(definition.outputs.items())},
                    definition.method_name.rpartition("/")[2],
                )
    return Serving(signatures, receiver.assets_extra)


def plain_serving(features: Nest, predictions: list[str]) -> Serving | None:
    """For a script that exports nothing: the features as they are, and all predictions."""
    leaves = structures.leaves_of(features)
    if not all(isinstance(each, tf.Tensor) for each in leaves):
        return None
    is_flat = isinstance(features, Mapping) and all(map(tf.is_tensor, features.values()))
    numbered = {"features" + f"_{at}" * bool(at): each for at, each in enumerate(leaves)}
    request = features if is_flat else numbered
    adapter = (
        ""
        if is_flat
        else structures.packed(features, iter(f"features[{key!r}]" for key in request))
    )
    specs, same = (
        {str(key): _spec(each) for key, each in request.items()},
        {key: str(key) for key in request},
    )
    return Serving(
        {
            "serving_default": Signature(
                None, specs, same, adapter, {k: k for k in predictions}, "predict"
            )
        },
        {},
    )


def _spec(tensor: Tensor) -> ir.Expr:
    sizes = None if tensor.shape.rank is None else tensor.shape.as_list()
    return ir.invoke("tf.TensorSpec", ir.Const(sizes), ir.Name(f"tf.{tensor.dtype.name}"))


def is_stock_exporter(exporter: Any) -> bool:
    return is_stock(exporter) and _kind_of(exporter) is not None


def _kind_of(exporter: Any) -> str | None:
    kinds = ("BestExporter", "FinalExporter", "LatestExporter")
    return next(
        (name for name in kinds if isinstance(exporter, getattr(estimator_lib.exporter, name))),
        None,
    )


def parts_of(exporter: Any) -> tuple[Callable[[], Any], Mapping[str, str] | None]:
    inner = exporter._saved_model_exporter
    return inner._serving_input_receiver_fn, inner._assets_extra


def exporter_of(exporter: Any, receiver: Receiver, shared: SharedState) -> Invocation:
    keep, compare = (
        getattr(exporter, "_exports_to_keep", None),
        getattr(exporter, "_compare_fn", None),
    )
    made = invocation(
        str(_kind_of(exporter)), exporter.name, Code(f"serving.{receiver.name}"), keep=keep
    )
    if compare in (None, estimator_lib.exporter._loss_smaller):
        return made
    try:
        carrier = Carrier(shared, AuthorsSource(), Place(Scope("", "", 0, None), "", 0))
        return made.updated(is_better=Code(carrier.callable(compare, "is_better")))
    except ConversionError as error:
        shared.gap(
            Unported("", f"the compare_fn of the exporter {exporter.name} is not ported: {error}")
        )
        return made
