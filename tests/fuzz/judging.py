"""The verdict on one program."""

import contextlib
import re
import warnings

import torch

from fuzz.accidents import CancelledSums, OtherRounding, accident_behind, accident_refused
from fuzz.comparing import difference, is_single_precision
from fuzz.programs import mentions
from fuzz.running import attempt

# Verdicts that are no failure.
HARMLESS = ("ok", "invalid", "ill-conditioned", "accident", "refused")
# What docs/reference/compile.md says is refused.
LIMITS_OF_COMPILING = (
    "was changed in place before its backward",
    "This view was created inside a custom Function",
    "as_strided cannot follow a view across",
)
# Without these, a program on multiples of a half is exact, so its ties must fall as on one device.
INEXACT = [
    *("tanh", "soft", "exp", "norm", "mean", "var", "std", "sin", "/", "sigmoid", "log", "gelu", "pool"),
    *("interpol", "rand", "normal", "uniform", "attention", "entropy", "loss", "fft", "linalg", "dropout"),
    *("sqrt", "cdist", "div", "cos", "0.3"),
]


def is_ill_conditioned(program, expected, single, tolerance):
    """Whether a change of the inputs or of sums in their last bits also changes one device's answer."""
    if program["values"] == "ties" and not mentions(program, *INEXACT):
        return False
    noise = 1e-7 if single else 1e-14
    for turn in range(24):
        with OtherRounding(noise) if turn % 2 else contextlib.nullcontext():
            state, seen = attempt(program | {"backward": None} if turn % 2 else program, noise=noise)
        if state == "ok" and difference({name: expected[name] for name in seen}, seen, tolerance / 10):
            return True
    return False


def with_all_values(program):
    return program | {"outs": re.findall(r"^(v\d+) =", "\n".join(program["lines"]), re.MULTILINE)}


def meets_a_limit(program, error):
    """A graph's backward reaches all its inputs, even one with a spoilt history that no loss uses."""
    if "modified by an inplace" in error:
        values = with_all_values(program)["outs"]
        return any("modified by an inplace" in str(attempt(program | {"outs": [v]})[1]) for v in values)
    return any(limit in error for limit in LIMITS_OF_COMPILING)


def passes_through_single_precision(program):
    state, values = attempt(with_all_values(program) | {"backward": None})
    return state == "ok" and is_single_precision(program, values)


def judge(program, on_ranks):
    """The kind of verdict and its details. `on_ranks(program)` gives a list of the ranks' outcomes."""
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        state, expected = attempt(program)
    if any("was resized" in str(warning.message) for warning in warned):
        return "invalid", "resizing an out= argument is deprecated"
    if state == "raised" and "modified by an inplace" not in expected:
        return "invalid", expected
    outcomes = on_ranks(program)
    states = {own for own, _ in outcomes}
    if "died" in states or "waits" in states or len(states) > 1:
        told = [details if own == "raised" else own for own, details in outcomes]
        return "crash" if "died" in states else "hang", str(told)
    if state == "raised":
        if states == {"raised"} or program["compile"] is not None:
            return "ok", ""
        # The ranks may have kept a copy of what one device finds overwritten. Then they owe its gradient.
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda copy: copy):
            state, kept = attempt(program)
        right = state == "ok" and not any(difference(kept, got, 1e-8) for _, got in outcomes)
        return ("ok", "") if right else ("accepts", expected[:80])
    if states == {"raised"}:
        error = outcomes[0][1]
        if program["compile"] is not None and meets_a_limit(program, error):
            return "refused", error
        with CancelledSums():
            if attempt(program) == ("raised", error):
                return "ill-conditioned", ""
        return ("accident", name) if (name := accident_refused(program, error)) else ("raises", error)
    single = is_single_precision(program, expected) or (
        difference(expected, outcomes[0][1], 1e-8) is not None and passes_through_single_precision(program)
    )
    tolerance = 2e-4 if single else 1e-8
    verdict = "ok", ""
    for _, got in outcomes:
        if found := difference(expected, got, tolerance):
            if is_ill_conditioned(program, expected, single, tolerance):
                return "ill-conditioned", ""
            if not (accident := accident_behind(program, expected, got, tolerance)):
                return found
            verdict = "accident", accident
    return verdict


def judge_as_written(program, on_ranks):
    """Returns the program and its verdict. It loses its backward pass if one device has none for it."""
    verdict = judge(program, on_ranks)
    if verdict[0] == "invalid" and program["backward"]:
        program = program | {"backward": None}
        verdict = judge(program, on_ranks)
    return program, verdict
