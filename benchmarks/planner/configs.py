"""Compares the parameters that `shardwright search` counts with transformers', for each causal model type.

    python benchmarks/planner/configs.py [defaults|altered] [TYPE ...]

The types that the command hands to Python are traced in this process, which saves an import for each.
"""

import collections
import copy
import json
import os
import subprocess
import sys
import tempfile
import time
import warnings

import torch
import transformers
from command import COMMAND
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from shardwright_cli import traced
from shardwright_cli.messages import Refusal

SEQUENCE = 64
ROOMY = f"--gpu H100 --gpus 1 --batch 1 --memory 1000t --sequence {SEQUENCE} --details".split()


def altered(kind):
    defaults = transformers.CONFIG_MAPPING[kind]().get_text_config()
    sizes = {"num_hidden_layers": 4, "vocab_size": 300_001, "intermediate_size": 1536}
    sizes["tie_word_embeddings"] = not getattr(defaults, "tie_word_embeddings", False)
    return (
        sizes if defaults.model_type == kind else {"text_config": sizes | {"model_type": defaults.model_type}}
    )


def built(fields):
    config = transformers.AutoConfig.for_model(**copy.deepcopy(fields))
    if type(config.get_text_config()) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        config = config.get_text_config()
    with torch.device("meta"):
        return sum(p.numel() for p in transformers.AutoModelForCausalLM.from_config(config).parameters())


def counted(fields):
    """How it was counted and the count, or else "refused" and the reason."""
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(fields, file)
        file.flush()
        environment = os.environ | {"SHARDWRIGHT_PYTHON": "absent"}
        done = subprocess.run([COMMAND, "search", file.name, *ROOMY], capture_output=True, env=environment)
        if done.returncode == 0:
            return "by the command", json.loads(done.stdout)["parameters"]
        try:
            model = traced.trace(file.name, "bf16", SEQUENCE)
        except Refusal as refusal:
            return "refused", " ".join(str(refusal).replace(file.name, "").split())[:130]
    parts = [model["embedding"], model["head"], *(model["types"][kind] for kind in model["layers"])]
    return "by tracing", sum(part["parameters"] for part in parts) - model["tied_parameters"]


def main(sizes="defaults", *kinds):
    warnings.simplefilter("ignore")
    tally = collections.Counter()
    for kind in kinds or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        start = time.process_time()
        try:
            fields = {"model_type": kind} | (altered(kind) if sizes == "altered" else {})
            expected = built(fields)
        except Exception:  # each type rejects sizes in its own way
            tally["transformers cannot build"] += 1
            continue
        way, found = counted(fields)
        verdict = way if way == "refused" else f"exact {way}" if found == expected else "WRONG"
        tally[verdict] += 1
        print(f"{kind:28}{time.process_time() - start:5.1f} s  {verdict}: {found}", flush=True)
    print(dict(tally))
    return not tally["WRONG"]


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
