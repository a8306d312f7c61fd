"""The arguments of a public function's call, as its author would write them."""

from __future__ import annotations

from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.lifting.lifter import Lifter
from tpu_compat.porting.lifting.table import Declined
from tpu_compat.porting.tracing.records import Call


def arguments_of(
    lift: Lifter, call: Call, written: dict[str, ir.Expr] | None = None
) -> tuple[list[ir.Expr], dict[str, ir.Expr]]:
    """Those without a default go by position. Those left at their default are left out."""
    assert call.public is not None
    args, keywords = [], {}
    for name, parameter in call.public.signature.parameters.items():
        value, default = call.arguments[name], parameter.default
        if name in ("name", "self") or (type(value) is type(default) and value == default):
            continue
        if (new := call.public.keywords) is not None:
            if name not in new:
                raise Declined(f"TensorFlow 2's function has no argument {name}")
            keywords[new[name]] = lift.argument(value, name)
        elif parameter.kind is parameter.VAR_KEYWORD:
            keywords.update({k: lift.argument(v, k) for k, v in value.items() if k != "name"})
        elif parameter.kind is parameter.VAR_POSITIONAL:
            args += [lift.argument(each) for each in value]
        elif default is parameter.empty and parameter.kind is not parameter.KEYWORD_ONLY:
            args.append((written or {}).get(name) or lift.argument(value, name))
        else:
            keywords[name] = (written or {}).get(name) or lift.argument(value, name)
    return args, keywords
