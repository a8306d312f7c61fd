"""serving.py."""

from __future__ import annotations

from tpu_compat.porting.emit import inputs_file, modules
from tpu_compat.porting.emit.printing import Printer, indented
from tpu_compat.porting.ir import naming
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.plan import Serving, Signature
from tpu_compat.porting.ir.program import Program
from tpu_compat.porting.ir.shared import SharedState


def text(program: Program) -> str:
    shared = program.shared
    settings = modules.Constants([*shared.reserved, *shared.carried])
    lines = [
        line
        for name, each in program.plan.servings.items()
        for line in _function(name, each, settings, shared)
    ]
    summary = "What the exports take and give."
    return modules.module(
        summary, settings.lines(), "\n".join(lines), shared.carried, "\nimport loop"
    )


def _function(
    name: str, serving: Serving, settings: modules.Constants, shared: SharedState
) -> list[str]:
    blocks = [*dict.fromkeys(each.prepare for each in serving.signatures.values() if each.prepare)]
    printer, tables = inputs_file.printer_for(blocks, settings, shared)
    lines = [f"{table} = {made}" for table, made in tables.items()]
    names: dict[ir.Block | None, str] = {}
    for block in blocks:
        names[block] = naming.fresh("prepare", names.values())
        own = Printer(printer.context).function(block, {block.params[0]: "request"}, frozenset())
        lines += ["", f"def {names[block]}(request):", *indented(own), ""]
    if adapter := next(iter(serving.signatures.values())).adapter:
        lines += ["", "def as_the_model_takes(features):", f"    return {adapter}", ""]
    texts = {
        key: _signature(each, names.get(each.prepare, ""), printer)
        for key, each in serving.signatures.items()
    }
    shared_texts = [
        each for each in dict.fromkeys(texts.values()) if [*texts.values()].count(each) > 1
    ]
    variables = {
        each: "signature" + f"_{at + 1}" * bool(at) for at, each in enumerate(shared_texts)
    }
    lines += [f"{variable} = {each}" for each, variable in variables.items()]
    words = [
        "{"
        + ", ".join(f"{key!r}: {variables.get(each, each)}" for key, each in texts.items())
        + "}"
    ]
    words += [f"tables=[{', '.join(tables)}]"] * bool(tables)
    words += [f"assets_extra={printer.expression(ir.keyed(serving.assets_extra.items()))}"] * bool(
        serving.assets_extra
    )
    summary = '"""Each way to call the export, by its name."""'
    return [
        f"def {name}():",
        *indented([summary, *lines, f"return loop.Serving({', '.join(words)})"]),
        "",
    ]


def _signature(signature: Signature, prepare: str, printer: Printer) -> str:
    given = "request"
    if any(own != key for own, key in signature.inputs.items()):
        given = (
            "{"
            + ", ".join(f"{own!r}: request[{key!r}]" for own, key in signature.inputs.items())
            + "}"
        )
    steps = [each for each in (prepare, "as_the_model_takes" * bool(signature.adapter)) if each]
    for step in steps:
        given = f"{step}({given})"
    function = steps[0] if steps and given == f"{steps[0]}(request)" else f"lambda request: {given}"
    method = f", method={signature.method!r}" * (signature.method != "predict")
    specs = printer.expression(ir.keyed(signature.specs.items()))
    return (
        f"loop.Signature(inputs={specs}, prepare={function}, outputs={signature.outputs!r}{method})"
    )
