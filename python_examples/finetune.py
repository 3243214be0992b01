"""A complete job: it streams a pretrained model into shards, trains, evaluates, saves and generates.

    torchrun --nproc-per-node 4 python_examples/finetune.py --tp 2 --out run

Stop it at any time and start it again, on any number of ranks: it goes on from the last checkpoint.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import transformers

import shardwright as sw


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    parser.add_argument("--text", type=Path, help="what to train on; by default, Python's own help")
    parser.add_argument("--out", type=Path, default=Path("run"), help="a folder that all ranks share")
    parser.add_argument(
        "--tp", type=int, default=1, help="ranks that share each layer; the rest split the batch"
    )
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--every", type=int, default=10, help="steps between evaluations and checkpoints")
    parser.add_argument("--batch", type=int, default=4, help="sequences in a step, over all ranks")
    parser.add_argument("--length", type=int, default=64)
    return parser.parse_args()


def say(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


def main():
    options = parse()
    mesh = sw.mesh(dp=-1, tp=options.tp)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    text = options.text.read_text("utf-8-sig") if options.text else "\n".join(topics.values())
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < 2 * options.batch * options.length:
        raise SystemExit(f"The text has only {len(tokens)} tokens. Give a longer one, or a smaller --batch.")
    sequences = tokens.unfold(0, options.length, options.length)
    held_out, training = sequences[: options.batch], sequences[options.batch :]

    # No rank ever holds the whole model. Layers are split over tp by its own plan, and stored over dp.
    config = transformers.AutoConfig.from_pretrained(options.model)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    plan = {name: f"F0,{style}" for name, style in (model.tp_plan or {}).items()} | {"*": "F0,R"}
    sw.parallelize(model, mesh, plan, inputs="S0,R")

    torch.manual_seed(0)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=5)
    sampler = torch.Generator().manual_seed(0)
    state = {"model": model, "optimizer": optimizer, "schedule": schedule, "sampler": sampler, "step": 0}
    state["dropout"] = torch.default_generator if mesh.device_type == "cpu" else gpu_generator()
    if sw.has_checkpoint(options.out / "checkpoint"):
        sw.load(state, options.out / "checkpoint")
        say(f"resumed after step {state['step']}")
    else:
        sw.load_pretrained(model, options.model)

    def loss_on(batch):
        # Every rank picks the same batch and keeps its own rows, so the number of ranks does not matter.
        own = batch[sw.local_slices(batch.shape, mesh, "S0,R")].to(mesh.device_type)
        return model(input_ids=own, labels=own, use_cache=False).loss

    while state["step"] < options.steps:
        model.train()
        loss = loss_on(training[torch.randint(len(training), (options.batch,), generator=sampler)])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        state["step"] += 1
        say(f"step {state['step']}: loss {loss.item():.4f}")
        if state["step"] % options.every == 0 or state["step"] == options.steps:
            model.eval()
            with torch.no_grad():
                say(f"held-out loss {loss_on(held_out).item():.4f}")
            sw.save(state, options.out / "checkpoint")

    sw.save_pretrained(model, options.out / "model")
    if dist.get_rank() == 0:
        tokenizer.save_pretrained(options.out / "model")
    prompt = held_out[:1, :8].to(mesh.device_type)
    written = model.eval().generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=20)
    say(tokenizer.decode(sw.full(written)[0]))
    dist.destroy_process_group()


def gpu_generator():
    return torch.cuda.default_generators[torch.cuda.current_device()]


if __name__ == "__main__":
    main()
