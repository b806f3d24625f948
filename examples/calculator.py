"""A tool: rlme train --tool examples/calculator.py:multiply"""


def multiply(a: float, b: float) -> float:
    """Multiply two numbers.

    Args:
        a: The first number.
        b: The second number.
    """
    return a * b
