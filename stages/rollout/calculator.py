"""The tool of the `calculator` experiment."""

import ast
import operator
from collections.abc import Callable
from fractions import Fraction

OPERATORS: dict[type, Callable[..., Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}


def calculator(expression: str) -> int | float:
    """Does arithmetic.

    Args:
        expression: Numbers with + - * / and brackets.
    """
    value = _value(ast.parse(str(expression).strip(), mode="eval").body)
    return int(value) if value.denominator == 1 else float(value)


def _value(node: ast.expr) -> Fraction:
    if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
        return Fraction(str(node.value))
    if isinstance(node, ast.BinOp) and type(node.op) in OPERATORS:
        return OPERATORS[type(node.op)](_value(node.left), _value(node.right))
    if isinstance(node, ast.UnaryOp) and type(node.op) in OPERATORS:
        return OPERATORS[type(node.op)](_value(node.operand))
    raise ValueError("Only numbers, + - * / and brackets are allowed.")
