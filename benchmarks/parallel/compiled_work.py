"""sw.compile on real workloads: generation, batches of any length, and a large vocabulary."""

import argparse
import copy
import tempfile

import torch
import torch.distributed as dist
import transformers
from measure import check_agreement, peak_bytes, race, report, start
from torch.distributed.device_mesh import DeviceMesh

import shardwright as sw

NAMES = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
NAMES += ["num_key_value_heads"]
#: SmolLM2-135M's, but with 8 and 4 heads in place of 9 and 3, which transformers cannot divide by two.
GENERATING = 49152, 576, 1536, 30, 8, 4
NEW_TOKENS = 32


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
    one = llama(GENERATING, head_dim=64, tie_word_embeddings=True).eval()
    with tempfile.TemporaryDirectory() as folder:
        dist.broadcast_object_list(shared := [folder])
        one.save_pretrained(shared[0])
        dist.barrier()
        theirs = type(one).from_pretrained(shared[0], tp_plan="auto")
        dist.barrier()
    eager = sw.parallelize(one, mesh, one.tp_plan)
    prompt = torch.randint(3, 1000, (1, 16), device=mesh.device_type)
    options = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "do_sample": False}
    models = {"transformers": theirs, "eager": eager, "compiled": sw.compile(eager)}
    steps = {
        name: lambda model=model: sw.full(model.generate(prompt, **options)) for name, model in models.items()
    }
    check_agreement(steps)
    report(f"{NEW_TOKENS} tokens of a Llama of 135 million parameters", race(steps, turns=3), "transformers")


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
