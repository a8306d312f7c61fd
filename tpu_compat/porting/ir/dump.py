"""The IR as text, for people. Nothing reads it back."""

from __future__ import annotations

from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.program import Program
from tpu_compat.porting.ir.shared import located

_BRACKETS = {ir.List: ("[", "]"), ir.Tuple: ("(", ")"), ir.Dict: ("{", "}")}


def dump(program: Program) -> str:
    return "\n".join(dump_block(block, name) for name, block in program.blocks())


def dump_block(block: ir.Block, name: str = "") -> str:
    return _Dumper().block(block, name, "") + "\n"


class _Dumper:
    """Numbers the values of one function."""

    def __init__(self) -> None:
        self._numbers: dict[ir.Node, int] = {}

    def _name(self, node: ir.Node) -> str:
        return f"%{self._numbers.setdefault(node, len(self._numbers))}"

    def block(self, block: ir.Block, name: str, margin: str) -> str:
        params = ", ".join(f"{self._name(each)}: {each.type}" for each in block.params)
        lines, margin = [f"{name}({params}):"], margin + "  "
        for node in block.nodes:
            writes = " ".join(["writes", *sorted(node.writes)]) * bool(node.writes)
            notes = [located(node.place), "|".join(sorted(node.cases)), writes]
            typed = f"{self._name(node)}: {node.type}".removesuffix(": ?")
            text = f"{typed} = {self._text(node.code, margin)}"
            lines.append(f"{margin}{text}  # {', '.join(filter(None, notes))}".removesuffix("  # "))
        result = [f"{margin}return {self._text(block.result, margin)}"] if block.result else []
        return "\n".join(lines + result)

    def _text(self, expr: ir.Expr, margin: str) -> str:
        parts = [self._text(each, margin) for each in ir.children(expr)]
        if isinstance(expr, ir.Invoke):
            names = [""] * len(expr.args) + [f"{name}=" for name, _ in expr.keywords]
            return f"{parts[0]}({', '.join(map(str.__add__, names, parts[1:]))})"
        if isinstance(expr, ir.Choice):
            cases = ("|".join(sorted(cases)) for cases, _ in expr.options)
            return f"choice({', '.join(map('{}: {}'.format, cases, parts))})"
        if isinstance(expr, ir.Func | ir.ForLoop):
            head = f"for [{', '.join(parts)}]" if isinstance(expr, ir.ForLoop) else "function"
            return self.block(expr.block, head, margin) + f"\n{margin}end"
        if isinstance(expr, ir.Operator):
            return f"({f' {expr.label} '.join(parts)})" if parts[1:] else expr.label + parts[0]
        if isinstance(expr, ir.Compound):
            head = f"{type(expr).__name__.lower()}{f'.{expr.label}' * bool(expr.label)}("
            opening, closing = _BRACKETS.get(type(expr), (head, ")"))
            if isinstance(expr, ir.Dict):
                parts = [*map("{}: {}".format, parts[::2], parts[1::2])]
            return opening + ", ".join(parts) + closing
        return self._leaf(expr)

    def _leaf(self, expr: ir.Expr) -> str:
        if isinstance(expr, ir.Ref):
            steps = (
                f"[@{each.weight}]" if isinstance(each, ir.WeightIndex) else ir.path_text((each,))
                for each in expr.path
            )
            return self._name(expr.node) + "".join(steps)
        if isinstance(expr, ir.WeightList):
            return "all_weights" if expr.has_all else "weights"
        if isinstance(expr, ir.MemberRef):
            member = expr.member
            given = ", ".join(self._text(each, "") for each in member.args)
            return f"<{member.callee or member.hint}({given})>"
        if isinstance(expr, ir.Lit | ir.Const):
            return repr(expr.value)
        if isinstance(expr, ir.Var):
            return f"@{expr.name}"
        return expr.name if isinstance(expr, ir.Primitive) else getattr(expr, "text", str(expr))
