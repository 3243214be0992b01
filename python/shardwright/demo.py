"""Fine-tunes distilgpt2 tensor-parallel, beside the same steps on one device.

Half of the steps run eagerly and the rest compiled. On GPUs it uses NCCL and shardwright's allocator.
Without transformers, a small built-in model stands in.

torchrun --nproc-per-node 2 -m shardwright.demo
"""

import argparse
import contextlib
import copy
import importlib.util
import os
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import shardwright as sw
from shardwright._core.job import Job

MODEL = "distilbert/distilgpt2"
PLAN = {
    "*.c_attn.weight": "S1/3",  # q, k and v, each cut by heads
    "*.c_attn.bias": "S0/3",
    "*.c_fc.weight": "S1",
    "*.c_fc.bias": "S0",
    "*.c_proj.weight": "S0",
    "*.wte.weight": "S0",  # the vocabulary, which the output layer shares
}
SMALL_PLAN = {"net.0.weight": "S0", "net.1.*": "S0", "net.3.weight": "S1"}
# The other dropouts stay. Inside a GPU's attention kernel, split heads draw masks unlike one device's.
SETTINGS: dict[str, Any] = {"attn_pdrop": 0.0}
TOLERANCE = 1e-2


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


class SmallModel(nn.Module):
    """Guesses each byte from the one before."""

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Embedding(256, 64), nn.Linear(64, 1024), nn.GELU(), nn.Linear(1024, 256))

    def forward(self, input_ids: Tensor, labels: Tensor, use_cache: bool) -> dict[str, Tensor]:
        logits = self.net(input_ids[:, :-1].flatten())
        return {"loss": nn.functional.cross_entropy(logits, labels[:, 1:].flatten())}


def load(name: str, text: str) -> tuple[Any, list[int]]:
    """The model and the text's tokens. Rank 0 decides for all whether the pretrained files can be had."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model: Any = None
    tokens: list[int] = []
    if dist.get_rank() == 0:
        try:
            model = transformers.AutoModelForCausalLM.from_pretrained(name, **SETTINGS)
            tokens = transformers.AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids
        except Exception as error:  # The hub's client raises many kinds, depending on how the network fails.
            say(f"Could not load {name} ({type(error).__name__}). Using random weights, and bytes as tokens.")
            config = transformers.GPT2Config.from_dict({"n_layer": 6, "vocab_size": 256, **SETTINGS})
            model, tokens = transformers.GPT2LMHeadModel(config), list(text.encode())
    config, tokens = Job("demo").first(lambda: (model.config, tokens))
    if dist.get_rank() != 0:  # parallelize gives this rank its part of rank 0's weights.
        model = transformers.AutoModelForCausalLM.from_config(config)
    return model.train(), tokens


def step(model: Any, optimizer: torch.optim.Optimizer, batch: Tensor) -> float:
    optimizer.zero_grad()
    loss = model(input_ids=batch, labels=batch, use_cache=False)["loss"]
    loss.backward()
    optimizer.step()
    return float(loss.item())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=MODEL, help="a GPT-2 model: a hub name or a folder")
    parser.add_argument("--steps", type=int, default=8)
    options = parser.parse_args()

    if torch.cuda.device_count() and not os.environ.get("SHARDWRIGHT_ALLOCATOR"):
        with contextlib.suppress(FileNotFoundError):  # It is built only with a CUDA toolkit.
            sw.allocator.install()
    mesh = sw.mesh(tp=-1)
    if mesh.device_type == "cuda":
        allocator = torch.cuda.get_allocator_backend()
        say(f"GPUs: {torch.cuda.get_device_name()}, over NCCL, with the {allocator} allocator")
    text = "\n".join(topics.values())[:100_000]
    if options.model != MODEL or importlib.util.find_spec("transformers"):
        model, tokens = load(options.model, text)
        plan, rate = PLAN, 5e-5
    else:
        say("transformers is not installed, so a small built-in model stands in for GPT-2.")
        model, tokens = SmallModel(), list(text.encode())
        plan, rate = SMALL_PLAN, 1e-3
    batches = torch.tensor(tokens[: len(tokens) // 128 * 128], device=mesh.device_type).view(-1, 2, 64)
    whole = sum(p.nbytes for p in model.parameters())
    reference = copy.deepcopy(model).to(mesh.device_type) if dist.get_rank() == 0 else None
    sw.parallelize(model, mesh, plan)
    held = sum(sw.local(p).nbytes for p in model.parameters())
    size = torch.ops.shardwright.format_bytes
    say(f"Parameters: {size(held)} on each of {mesh.size()} ranks, {size(whole)} on one device")

    optimizers = [torch.optim.AdamW(m.parameters(), rate, fused=True) for m in (model, reference) if m]
    say("step      loss  one device  received")
    worst = 0.0
    for number in range(options.steps):
        if number == (options.steps + 1) // 2:
            say("From here on compiled:")
            model = sw.compile(model, fullgraph=True)
        batch = batches[number % len(batches)]
        torch.manual_seed(number)
        with sw.traffic() as log:
            loss = step(model, optimizers[0], batch)
        if reference is not None:
            torch.manual_seed(number)
            expected = step(reference, optimizers[1], batch)
            worst = max(abs(loss - expected), worst)
            say(f"{number:4}  {loss:8.4f}  {expected:10.4f}  {size(log.bytes)}")
    dist.destroy_process_group()
    if not worst <= TOLERANCE:
        raise SystemExit(f"The losses differ by {worst:.3g}.")


if __name__ == "__main__":
    main()
