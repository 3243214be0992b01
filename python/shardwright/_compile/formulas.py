"""Dynamo's expressions of sizes, in the postfix notation of a sized graph."""

import functools
from collections.abc import Mapping
from typing import Any

#: By the name of SymPy's class. These take any number of operands.
SIGNS = {"Add": "+", "Mul": "*", "Max": "max", "Min": "min", "Or": "max", "And": "min"}
FORMS = {
    "BooleanTrue": "1",
    "BooleanFalse": "0",
    "Equality": "{0} {1} =",
    "Unequality": "{0} {1} = 0 =",
    "StrictLessThan": "{0} {1} <",
    "StrictGreaterThan": "{1} {0} <",
    "LessThan": "{1} {0} < 0 =",
    "GreaterThan": "{0} {1} < 0 =",
    "Not": "{0} 0 =",
    "FloorToInt": "{0} 1 //",
    "CeilToInt": "{0} -1 // -1 *",
    "TruncToInt": "{0} 0 max 1 // {0} 0 min -1 // -1 * +",
    "OpaqueUnaryFn_sqrt": "{0} 0.5 ^",
    **dict.fromkeys(("ToFloat", "Identity"), "{0}"),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), "{0} {1} //"),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), "{0} {1} /"),
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), "{0} {1} ^"),
    **dict.fromkeys(("Mod", "PythonMod"), "{0} {0} {1} // {1} * -1 * +"),
}


def formula(expression: Any, sizes: Mapping[Any, str]) -> str:
    """`sizes` has the word for each symbol."""
    kind = type(expression).__name__
    if expression in sizes:
        return sizes[expression]
    if expression.is_Number and expression.is_finite:
        return str(expression) if expression.is_Integer else repr(float(expression))
    if kind not in SIGNS and kind not in FORMS:
        raise NotImplementedError(f"a size depends on {expression}")
    parts = [formula(part, sizes) for part in expression.args]
    if kind in FORMS:
        return FORMS[kind].format(*parts)
    return functools.reduce(lambda first, second: f"{first} {second} {SIGNS[kind]}", parts)
