"""A Mixtral with split experts, beside the same with all-to-alls written by hand."""

import copy
import types

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from measure import check_agreement, race, report, start
from torch import Tensor, nn

import shardwright as sw

SIZES = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
SIZES |= {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}
BATCH = (4, 256)


class Exchange(torch.autograd.Function):
    received = 0

    @staticmethod
    def forward(ctx, rows: Tensor, send: list[int], receive: list[int]) -> Tensor:
        ctx.counts = receive, send
        arrived = rows.new_empty(sum(receive), *rows.shape[1:])
        dist.all_to_all_single(arrived, rows.contiguous(), receive, send)
        Exchange.received += (len(arrived) - receive[dist.get_rank()]) * rows[:1].nbytes
        return arrived

    @staticmethod
    def backward(ctx, gradient: Tensor) -> tuple[Tensor, None, None]:
        return Exchange.apply(gradient, *ctx.counts), None, None


def routed(experts: nn.Module, tokens: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    """Counts go first and cross to the host once. Arrivals are sorted by expert again, as in Megatron."""
    ranks, own = dist.get_world_size(), len(experts.down_proj)
    order = choices.flatten().argsort()
    leaving = choices.flatten().bincount(minlength=ranks * own)
    coming = Exchange.apply(leaving, [own] * ranks, [own] * ranks).view(ranks, own)
    send, receive = torch.stack([leaving.view(ranks, own), coming]).sum(2).tolist()
    rows = Exchange.apply(tokens[order // choices.size(1)], send, receive)
    targets = torch.arange(own, device=rows.device).repeat(ranks)
    grouping = targets.repeat_interleave(coming.flatten(), output_size=len(rows)).argsort()
    ends = coming.sum(0).cumsum(0, dtype=torch.int32)
    gate, up = F.grouped_mm(rows[grouping], experts.gate_up_proj.mT, offs=ends).chunk(2, -1)
    rows = F.grouped_mm(F.silu(gate) * up, experts.down_proj.mT, offs=ends)
    rows = Exchange.apply(torch.empty_like(rows).index_copy_(0, grouping, rows), receive, send)
    rows = torch.empty_like(rows).index_copy_(0, order, rows)
    return (rows.unflatten(0, choices.shape) * weights[..., None]).sum(1)


def by_hand(whole: nn.Module) -> nn.Module:
    model = copy.deepcopy(whole)
    for layer in model.model.layers:
        experts = layer.mlp.experts
        experts.forward = types.MethodType(routed, experts)
        for name, stacked in list(experts.named_parameters()):
            own = stacked.detach().chunk(dist.get_world_size())[dist.get_rank()]
            setattr(experts, name, nn.Parameter(own.clone()))
    return model


def main() -> None:
    mesh = start()
    ranks = mesh.size()
    whole = transformers.MixtralForCausalLM(transformers.MixtralConfig(**SIZES, use_cache=False))
    whole.to(mesh.device_type)
    tokens = torch.randint(SIZES["vocab_size"], (ranks, *BATCH))[dist.get_rank()].to(mesh.device_type)
    hand = by_hand(whole)
    ours = sw.parallelize(copy.deepcopy(whole), mesh, {"*.experts.*": "S0"}, inputs="S0")
    dense = [p for name, p in hand.named_parameters() if ".experts." not in name]
    optimizers = {model: torch.optim.AdamW(model.parameters(), 1e-4, fused=True) for model in (hand, ours)}

    def step(model: nn.Module) -> Tensor:
        loss = model(tokens, labels=tokens).loss
        (loss / ranks if model is hand else loss).backward()
        if model is hand:
            sums = torch.cat([p.grad.flatten() for p in dense] + [loss.detach()[None] / ranks])
            dist.all_reduce(sums)
            Exchange.received += 2 * sums.nbytes * (ranks - 1) // ranks
            *gradients, loss = sums.split([p.numel() for p in dense] + [1])
            for parameter, gradient in zip(dense, gradients, strict=True):
                parameter.grad = gradient.view_as(parameter)
        optimizers[model].step()
        optimizers[model].zero_grad()
        return sw.full(loss.detach()).reshape(())

    steps = {"by hand": lambda: step(hand), "shardwright": lambda: step(ours)}
    for _ in range(2):
        Exchange.received = 0
        with sw.traffic() as log:
            check_agreement(steps)
    busiest = torch.tensor([Exchange.received, log.bytes], device=mesh.device_type)
    dist.all_reduce(busiest, dist.ReduceOp.MAX)
    report("Mixtral with split experts, step", race(steps, turns=25, warm=3), "by hand")
    report(
        "Mixtral with split experts, bytes", dict(zip(steps, busiest.tolist(), strict=True)), "by hand", "B"
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
