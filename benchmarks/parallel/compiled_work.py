"""sw.compile on real workloads: generation, batches of any length, and a large vocabulary."""

import argparse
import copy

import torch
import torch.distributed as dist
import transformers
from measure import Step, check_agreement, peak_bytes, race, report, start
from torch.distributed.device_mesh import DeviceMesh
from transformers.distributed import DistributedConfig

import shardwright as sw

NAMES = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
NAMES += ["num_key_value_heads"]
GENERATING = "HuggingFaceTB/SmolLM2-135M-Instruct"
#: transformers cannot divide its 9 and 3 heads by two, so these are the plans that it can run.
MLP = {"layers.*.mlp.gate_proj": "colwise", "layers.*.mlp.up_proj": "colwise"}
MLP |= {"layers.*.mlp.down_proj": "rowwise"}
PROJECTIONS = {f"layers.*.self_attn.{name}_proj": "colwise_gather_output" for name in "qkvo"}
PEER_PLANS = {"attention whole": MLP, "projections gathered": MLP | PROJECTIONS}
PROMPT, NEW_TOKENS = "The lighthouse keeper opened the door and", 32


def llama(sizes: tuple[int, ...], **more: object) -> transformers.LlamaForCausalLM:
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**dict(zip(NAMES, sizes, strict=True)), **more)
    )


class Loss(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(tokens, labels=tokens).loss


def generation(mesh: DeviceMesh) -> None:
    """The peer is the fastest of transformers' plans, and that one with a static cache and torch.compile."""
    prompt = transformers.AutoTokenizer.from_pretrained(GENERATING)(PROMPT, return_tensors="pt")
    options = {"max_new_tokens": NEW_TOKENS, "eos_token_id": None, "do_sample": False}

    def load(**more: object) -> torch.nn.Module:
        return transformers.AutoModelForCausalLM.from_pretrained(
            GENERATING, dtype=torch.float32, **more
        ).eval()

    def load_split(plan: dict[str, str]) -> torch.nn.Module:
        config = transformers.AutoConfig.from_pretrained(GENERATING)
        config.base_model_tp_plan = plan
        return load(config=config, distributed_config=DistributedConfig(tp_size=mesh.size()))

    def writing(model: torch.nn.Module, **more: object) -> Step:
        return lambda: sw.full(model.generate(**prompt, **options, **more))

    theirs = {name: load_split(plan) for name, plan in PEER_PLANS.items()}
    peers = {f"transformers, {name}": writing(model) for name, model in theirs.items()}
    dist.broadcast_object_list(seconds := [race(peers, turns=2)])
    best = min(PEER_PLANS, key=lambda name: seconds[0][f"transformers, {name}"])
    compiled = load_split(PEER_PLANS[best])
    compiled.forward = torch.compile(compiled.forward)
    steps = {
        f"transformers, {best}": writing(theirs[best]),
        f"transformers, {best}, compiled": writing(compiled, cache_implementation="static"),
    }
    del theirs, peers
    ours = load()
    sw.parallelize(ours, mesh, ours.tp_plan)
    steps |= {"eager": writing(ours), "compiled": writing(sw.compile(ours))}
    steps["compiled, Inductor"] = writing(sw.compile(ours, inductor=True))
    check_agreement(steps)
    figures = race(steps, turns=5, warm=2)
    peer = min((name for name in figures if name.startswith("transformers")), key=figures.get)
    report(f"{NEW_TOKENS} tokens of SmolLM2-135M", figures, peer)


def lengths(mesh: DeviceMesh) -> None:
    one = llama((4096, 256, 704, 4, 8, 4), use_cache=False)
    eager, other = (sw.parallelize(copy.deepcopy(one), mesh, one.tp_plan) for _ in range(2))
    models = {"eager": Loss(eager), "compiled": Loss(sw.compile(other))}
    for title, multiple in (("random lengths", 1), ("lengths padded to multiples of 16", 16)):
        sizes = (torch.randint(8, 97, (24,)) + multiple - 1) // multiple * multiple
        batches = [torch.randint(4096, (2, size), device=mesh.device_type) for size in sizes.tolist()]

        def epoch(model: torch.nn.Module, batches: list[torch.Tensor] = batches) -> None:
            for tokens in batches:
                model(tokens).backward()

        steps = {name: lambda model=model: epoch(model) for name, model in models.items()}
        report(f"An epoch of {title}", race(steps, turns=3, warm=2), "eager")


def logits(mesh: DeviceMesh) -> None:
    one = Loss(llama((128000, 64, 192, 2, 2, 1), use_cache=False, max_position_embeddings=4096))
    model = sw.parallelize(one, mesh, inputs="S0")
    tokens = torch.randint(128000, (1, 4096 // mesh.size()))
    figures = {}
    for name, own in {"eager": model, "compiled": sw.compile(model)}.items():
        for _ in range(1 + (name == "compiled")):
            model.zero_grad()
            figures[name] = peak_bytes(
                lambda own=own: own(tokens).backward(), map(sw.local, one.parameters())
            )
    report("A step of 4,096 tokens with 128,000 words, peak memory", figures, "eager", "bytes")


def main() -> None:
    parts = {part.__name__: part for part in (generation, lengths, logits)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=parts)
    wanted, mesh = parser.parse_args().part, start("cpu")
    for name, part in parts.items():
        if wanted in (None, name):
            part(mesh)


if __name__ == "__main__":
    main()
