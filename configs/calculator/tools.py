"""A tool is a function. Its type hints and its docstring are what the model is told about it."""

import operator
import re

OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
NUMBER = r"\s*(-?\d{1,18}(?:\.\d{1,18})?)\s*"


def calculator(expression: str) -> str:
    """Add, subtract, multiply or divide two numbers.

    Args:
        expression: Such as 12 * 34.
    """
    # The model wrote this text, so it is parsed and never passed to eval.
    if not (match := re.fullmatch(rf"{NUMBER}([-+*/]){NUMBER}", expression)):
        raise ValueError("give two numbers with + - * or / between them")
    left, right = (float(text) if "." in text else int(text) for text in (match[1], match[3]))
    return str(OPERATORS[match[2]](left, right))
