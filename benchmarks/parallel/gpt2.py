"""GPT-2 at its real size, tensor-parallel, beside one single-threaded process."""

import copy

import torch
import torch.distributed as dist
import transformers
from measure import Step, check_agreement, on_first_rank, race, report, start
from torch import Tensor, nn

import shardwright as sw
from shardwright.demo import PLAN


def trainer(model: nn.Module, tokens: Tensor) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step() -> Tensor:
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return sw.full(loss.detach())

    return step


def main() -> None:
    mesh = start()
    transformers.logging.set_verbosity_error()
    config = transformers.GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False)
    model = transformers.GPT2LMHeadModel(config).to(mesh.device_type)
    tokens = torch.randint(config.vocab_size, (1, 256)).to(mesh.device_type)
    steps = {
        "one device": on_first_rank(trainer(model, tokens)),
        "shardwright": trainer(sw.parallelize(copy.deepcopy(model), mesh, PLAN), tokens),
    }
    check_agreement(steps)
    report(f"GPT-2 on {mesh.size()} ranks, training", race(steps, turns=5), "one device")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
