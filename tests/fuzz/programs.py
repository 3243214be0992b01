"""A program is a dictionary that JSON can hold. These functions give its inputs and its text.

| Key | Meaning |
| `inputs` | For each a `name`, `shape`, `dtype`, `seed`, `place` (None: plain), `param` and `grad` |
| `lines`, `outs` | The statements, and the variables that are returned |
| `values` | "normal", "ties" (multiples of a half) or "special" (with infinities, zeros or NaN) |
| `backward` | None, or one of BACKWARDS |
| `compile` | None, or the options of sw.compile |
"""

import math
import re

import torch

DTYPES = {"f": torch.float64, "i": torch.int64, "b": torch.bool, "c": torch.complex128}
BACKWARDS = ["plain", "plain", "sum", "twice", "double", "hooks", "cotangents"]
SPECIAL = [-math.inf, 0.0, -math.inf, math.inf, math.nan]
VARIABLE = re.compile(r"\b[av]\d+\b")
# A run seeds the default generator, whose noise would be the same at every try.
shaker = torch.Generator().manual_seed(0)


def value_of(spec, program, turn=0, noise=0.0):
    """An input's whole value at that call of the program, with a relative error of about `noise`."""
    generator = torch.Generator().manual_seed(spec["seed"] + 7919 * turn)
    shape, kind = spec["shape"], spec["dtype"]
    if kind == "i":
        value = torch.randint(spec.get("low", 0), spec.get("high", 5), shape, generator=generator)
    elif kind == "b":
        value = torch.rand(shape, generator=generator) < 0.5
    else:
        value = torch.randn(shape, generator=generator, dtype=DTYPES[kind])
        if program["values"] == "ties" and kind == "f":
            value = (value * 2).round() / 2 + 0.0
        if program["values"] == "special" and kind == "f" and "P" not in (spec["place"] or ""):
            chosen = torch.rand(shape, generator=generator) < spec["seed"] % 4 * 0.15
            value = value.masked_fill(chosen, SPECIAL[spec["seed"] % 5])
        if noise:
            value = value * (1 + noise * torch.randn(shape, dtype=torch.float64, generator=shaker))
    if spec.get("order"):
        back = sorted(range(len(shape)), key=spec["order"].__getitem__)
        value = value.permute(spec["order"]).contiguous().permute(back).clone()
    return value


def source_of(program):
    names = ", ".join(spec["name"] for spec in program["inputs"])
    body = "".join(f"    {line}\n" for text in program["lines"] for line in text.split("\n"))
    return f"def program({names}):\n{body}    return [{', '.join(program['outs'])}]\n"


def mentions(program, *words):
    return any(word in text for text in program["lines"] for word in words)


def pruned(program):
    """Without the inputs that no line uses and the results that no line makes."""
    used = set(VARIABLE.findall("\n".join(program["lines"])))
    made = {text.split(" =")[0] for text in program["lines"]}
    return program | {
        "inputs": [spec for spec in program["inputs"] if spec["name"] in used],
        "outs": [name for name in program["outs"] if name in made],
    }


def shown(program):
    inputs = [
        f"{spec['name']}: {spec['dtype']}{spec['shape']} {spec['place']}"
        + " param" * spec["param"]
        + " grad" * spec["grad"]
        + (f" order={spec['order']}" if spec.get("order") else "")
        for spec in program["inputs"]
    ]
    options = " ".join(f"{key}={program[key]}" for key in ("values", "backward", "compile"))
    head = f"seed {program['seed']} mesh {program['mesh']} {options}"
    return "\n".join([head, "  " + "; ".join(inputs), *source_of(program).splitlines()[1:]])
