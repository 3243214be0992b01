"""The products of a Muon step on the busiest rank, beside one device's. They are counted, not timed."""

import copy

import torch
import torch.distributed as dist
import transformers
from measure import report, start
from torch import nn

import shardwright as sw

SIZES = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 352, "num_hidden_layers": 6}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 4}


def work_of_a_step(model: nn.Module) -> float:
    matrices = [parameter for parameter in model.model.layers.parameters() if parameter.dim() == 2]
    for matrix in matrices:
        matrix.grad = torch.randn_like(matrix)
    with torch.profiler.profile(with_flops=True) as profile:
        torch.optim.Muon(matrices).step()
    work = torch.tensor(float(sum(event.flops for event in profile.events() if event.name.endswith("mm"))))
    dist.all_reduce(work, dist.ReduceOp.MAX)
    return work.item()


def main() -> None:
    mesh = start()
    whole = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)).to(mesh.device_type)
    plans = {"replicated": {}, "fully sharded": {"*": "F0"}, "tensor parallel": whole.tp_plan}
    figures = {
        name: work_of_a_step(sw.parallelize(copy.deepcopy(whole), mesh, plan)) for name, plan in plans.items()
    }
    report("Muon step", {"one device": work_of_a_step(whole), **figures}, "one device", "FLOP")


if __name__ == "__main__":
    main()
