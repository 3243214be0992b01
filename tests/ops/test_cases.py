"""Short programs: faults reported against other systems, and traffic budgets derived on paper."""

import torch

import shardwright as sw
from support import cases, check, program_of, strict

# The budgets leave out a few numbers of bookkeeping, such as the flag for a bad target.
SLACK_BYTES = 64


def run(case, mesh):
    operands = []
    for spec in case["inputs"]:
        shape, dtype = spec["shape"], getattr(torch, spec["dtype"])
        values = torch.randint(spec["high"], shape) if "high" in spec else torch.randn(shape)
        operands.append(
            (values > 0 if dtype == torch.bool else values.to(dtype), ",".join(spec["placements"]))
        )
    with torch.device(mesh.device_type):
        return check(program_of(case), mesh, *operands, grad=case.get("grad", False), tolerance=2e-4)


@cases("faults")
def test_known_fault(mesh, case):
    run(case, mesh)


@cases("traffic")
def test_traffic_budget(mesh, case):
    strict()
    outcome = run(case, mesh)
    for log, key in ((outcome.forward, "forward_bytes"), (outcome.backward, "backward_bytes")):
        if key in case:
            assert log.bytes <= (case[key] and 1.02 * case[key] + SLACK_BYTES), f"{key} is {case[key]}\n{log}"
    result = outcome.results[0]
    assert sw.local(result).numel() <= case.get("local_share", 1) * result.numel()
