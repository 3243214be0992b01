"""Trains a Llama with tied embeddings on two pipeline stages of two tensor ranks, beside one device.

torchrun --nproc-per-node 4 python_examples/pipeline_and_tensor.py
"""

import argparse
import copy

import torch
import torch.distributed as dist
import transformers

import shardwright as sw

MICRO_BATCHES = 4
# Each word is for the axis "tp". The planner chooses the stages, and places what is left.
PINNED = {
    "*.[qkv]_proj.*": "S0",
    "*.o_proj.*": "S1",
    "*.gate_proj.*": "S0",
    "*.up_proj.*": "S0",
    "*.down_proj.*": "S1",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=5)
    steps = parser.parse_args().steps
    mesh = sw.mesh(pp=2, tp=2)
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 352, "num_attention_heads": 4}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=4, tie_word_embeddings=True, use_cache=False)
    model = transformers.LlamaForCausalLM(config).to(mesh.device_type)
    single = copy.deepcopy(model)
    tokens = torch.randint(256, (8, 32)).to(mesh.device_type)
    batch = {"input_ids": tokens, "labels": tokens}

    plan = sw.plan(model, mesh, kwargs=batch, pinned=PINNED, micro_batches=MICRO_BATCHES)
    sw.parallelize(model, mesh, plan)
    optimizers = [torch.optim.AdamW(m.parameters(), 1e-3) for m in (model, single)]
    if dist.get_rank() == 0:
        print(plan)
    for step in range(steps):
        loss = sw.step(model, **batch)
        expected = torch.stack(
            [single(part, labels=part).loss for part in tokens.chunk(MICRO_BATCHES)]
        ).mean()
        expected.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.4f}, on one device {expected.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
