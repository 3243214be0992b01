"""Writes the stub by which mypy checks calls of the plugin's operators: python tests/ops_stub.py"""

import re
from pathlib import Path

import torch

import shardwright  # noqa: F401

SOURCE = Path(__file__).parents[1] / "python"
STUB = SOURCE / "shardwright/_core/operators.pyi"
HEADER = '''"""The plugin's operators that Python calls. tests/ops_stub.py writes this from their schemas."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

# fmt: off
# ruff: noqa: E501
'''
NAMES = {"Scalar": "float", "number": "float", "Device": "torch.device", "ScalarType": "torch.dtype"}


def annotation(kind, sequence):
    if isinstance(kind, torch.OptionalType):
        return f"{annotation(kind.getElementType(), sequence)} | None"
    if isinstance(kind, torch.ListType):
        return f"{sequence}[{annotation(kind.getElementType(), sequence)}]"
    if isinstance(kind, torch.TupleType):
        return f"tuple[{', '.join(annotation(part, sequence) for part in kind.elements())}]"
    return "torch.ScriptObject" if isinstance(kind, torch.ClassType) else NAMES.get(str(kind), str(kind))


def signature(name):
    schema = getattr(torch.ops.shardwright, name).default._schema
    parts = []
    for argument in schema.arguments:
        if argument.kwarg_only and "*" not in parts:
            parts.append("*")
        default = " = ..." * argument.has_default_value()
        parts.append(f"{argument.name}: {annotation(argument.real_type, 'Sequence')}{default}")
    results = [annotation(result.real_type, "list") for result in schema.returns]
    returned = f"tuple[{', '.join(results)}]" if len(results) > 1 else "".join(results) or "None"
    return f"def {name}({', '.join(parts)}) -> {returned}: ...\n"


def stub():
    source = "".join(path.read_text() for path in SOURCE.rglob("*.py"))
    return HEADER + "".join(map(signature, sorted(set(re.findall(r"(?<![\w.])ops\.(\w+)", source)))))


if __name__ == "__main__":
    STUB.write_text(stub())
