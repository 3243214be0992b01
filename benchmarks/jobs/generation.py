"""Pretrained models, streamed into shards, must write the same 50 tokens as on one device.

for n in 1 2 3; do torchrun --nproc-per-node $n benchmarks/jobs/generation.py; done
"""

import torch
import torch.distributed as dist
import transformers

import shardwright as sw
from shardwright.demo import PLAN

MODELS = {"openai-community/gpt2": PLAN, "HuggingFaceTB/SmolLM2-135M-Instruct": None}
PROMPT = "The lighthouse keeper opened the door and"


def write(model, prompt, sample):
    torch.manual_seed(0)
    options = {"min_new_tokens": 50, "max_new_tokens": 50, "do_sample": sample, "pad_token_id": 0}
    return sw.full(model.eval().generate(**prompt, **options))[0, -50:]


def main():
    transformers.logging.disable_progress_bar()
    mesh, kind, failed = sw.mesh(device="cpu", tp=-1), transformers.AutoModelForCausalLM, False
    for name, plan in MODELS.items():
        prompt = transformers.AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt")
        with torch.device("meta"):
            model = kind.from_config(transformers.AutoConfig.from_pretrained(name), dtype=torch.float32)
        sw.load_pretrained(sw.parallelize(model, mesh, plan or model.tp_plan), name)
        results = {sample: write(model, prompt, sample) for sample in (False, True)}
        if dist.get_rank() == 0:
            reference = kind.from_pretrained(name, dtype=torch.float32)
            for sample, tokens in results.items():
                same = tokens.eq(write(reference, prompt, sample)).sum().item()
                failed |= same != 50
                print(f"{name}, {mesh.size()} ranks, {'sampled' if sample else 'greedy'}: {same} of 50 equal")
    dist.destroy_process_group()
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
