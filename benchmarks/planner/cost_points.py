"""Compares `--cost-model galvatron` with figures that Galvatron's own cost model gave.

    python benchmarks/planner/cost_points.py POINTS.json

Each of the file's `points` applies one strategy to all layers and the embedding of one of its `contexts`.
"""

import json
import sys
import tempfile
from pathlib import Path

from command import shardwright

MB = 2**20
CONTEXT_MB = 1024  # Galvatron counts this with the embedding; the command shows it as reserved


def plan_of(point, context, embedding_ulysses):
    layers, stages = context["model"]["num_layers"], point["pp"]
    division = [layers // stages] * stages
    division[-1] += layers % stages
    each = {"tp_sizes_enc": "t", "use_sp": "ulysses", "dp_types_enc": "zero3", "checkpoint": "checkpoint"}
    return {
        **{key: [point[name]] * layers for key, name in each.items()},
        **{key: context["flags"][key] for key in ("pipeline_type", "default_dp_type")},
        "pp_deg": stages,
        "pp_division": division,
        "global_bsz": point["global_bsz"],
        "chunks": point["chunks"],
        "vtp": point["t"],
        "vsp": embedding_ulysses,
        "embed_sdp": point["zero3"],
    }


def estimate(point, context, embedding_ulysses, may_fail=False):
    problem = context | {"memory_constraint_gb": 4096, "batch": {"settle_bsz": point["global_bsz"]}}
    with tempfile.NamedTemporaryFile("w", suffix=".json") as plan:
        json.dump(plan_of(point, context, embedding_ulysses), plan)
        plan.flush()
        options = ("--plan", plan.name, "--cost-model", "galvatron", "--details")
        return shardwright("estimate", problem, *options, may_fail=may_fail)


def pairs(point, context):
    """Our figure and Galvatron's, for each that the point gives."""
    rejected = point["embedding_ms"] is None
    outcome = estimate(point, context, point["ulysses"], may_fail=rejected)
    if rejected:
        yield float(outcome is None), 1.0
        outcome = estimate(point, context, embedding_ulysses=1)
    found = outcome.json
    first = found["per_layer"][0]
    yield 1000 * first["micro_batch_s"], point["layer_nosync_ms"]
    yield 1000 * (first["micro_batch_s"] + first["once_s"]), point["layer_sync_ms"]
    for layer in found["per_layer"]:
        yield layer["bytes"] / MB, point["layer_mb"][layer["stage"]]
    for other in [] if rejected else found["beside_layers"]:
        yield 1000 * other["micro_batch_s"], point["embedding_ms"][other["stage"]]
        yield other["bytes"] / MB + CONTEXT_MB, point["other_mb"][other["stage"]]


def main(path):
    file = json.loads(path.read_text())
    worst = 0
    for point in file["points"]:
        context = file["contexts"][point["context"]]
        profiles = {name: str(path.parent / place) for name, place in context["profiles"].items()}
        for ours, theirs in pairs(point, context | {"profiles": profiles}):
            worst = max(worst, abs(ours - theirs) / (theirs or 1))
    print(f"{len(file['points'])} points: the worst relative difference is {worst:.1e} (target: 1e-6)")
    return worst <= 1e-6


if __name__ == "__main__":
    sys.exit(__doc__ if len(sys.argv) != 2 else not main(Path(sys.argv[1]).resolve()))
