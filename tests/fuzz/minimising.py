"""Making a failing program as small as it can be while it fails in the same way."""

import re
import time

from fuzz.judging import judge
from fuzz.programs import VARIABLE, pruned


def masked(error):
    """The error without its sizes."""
    return re.sub(r"\[[^\]]*\]|\d+", "#", error.replace("[shardwright]", ""))[:70]


def without_a_line(program):
    lines = program["lines"]
    for k in reversed(range(len(lines))):
        rest, name = lines[:k] + lines[k + 1 :], lines[k].split(" =")[0]
        if not re.fullmatch(r"v\d+", name) or not any(re.search(rf"\b{name}\b", text) for text in rest):
            earlier = [text.split(" =")[0] for text in rest if re.match(r"v\d+ =", text)][-1:]
            outs = [out for out in program["outs"] if out != name]
            outs += [out for out in earlier if out not in outs and name in program["outs"]]
            yield pruned(program | {"lines": rest, "outs": outs})
        elif sources := VARIABLE.findall(lines[k])[1:2]:
            yield pruned(program | {"lines": [re.sub(rf"\b{name}\b", sources[0], text) for text in rest]})


def simpler_inputs(spec):
    words = (spec["place"] or "R").split(",")
    for axis, word in enumerate(words):
        for plain in dict.fromkeys(["R", word[:2].replace("F", "S")]):
            if word not in (plain, "R"):
                yield spec | {"place": ",".join([*words[:axis], plain, *words[axis + 1 :]])}
    if spec.get("order"):
        yield spec | {"order": None}
    if spec["param"] and "F" not in spec["place"]:
        yield spec | {"param": False}
    if spec["grad"]:
        yield spec | {"grad": False}


def simpler(program):
    if program["compile"] is not None:
        yield program | {"compile": None}
    if program["compile"]:
        yield program | {"compile": {}}
    if program["backward"]:
        yield program | {"backward": None}
    yield from without_a_line(program)
    if program["backward"] not in (None, "plain"):
        yield program | {"backward": "plain"}
    if program["values"] != "normal":
        yield program | {"values": "normal"}
    outs, inputs = program["outs"], program["inputs"]
    for k in range(len(outs)) if len(outs) > 1 else ():
        yield program | {"outs": outs[:k] + outs[k + 1 :]}
    for k, spec in enumerate(inputs):
        for changed in simpler_inputs(spec):
            yield program | {"inputs": [*inputs[:k], changed, *inputs[k + 1 :]]}


def minimise(program, verdict, on_ranks, seconds):
    deadline, changed = time.monotonic() + seconds, True
    while changed:
        changed, position = False, 0
        while position < len(candidates := list(simpler(program))) and time.monotonic() < deadline:
            candidate = candidates[position]
            kind, details = judge(candidate, on_ranks) if candidate["lines"] else ("ok", "")
            if kind == verdict[0] and (kind != "raises" or masked(details) == masked(verdict[1])):
                program, verdict, changed = candidate, (kind, details), True
            else:
                position += 1
    return program, verdict
