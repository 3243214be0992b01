"""Times six plans of each model on two CPU ranks, beside sw.plan's own choice and predictions.

    python benchmarks/autoplan/accuracy.py [--tuning] [HARDWARE.json]

Without a file it profiles the machine first. Run it with an idle core for each rank. Targets: the chosen plan
within 5% of the fastest; predicted time within 8% on average, and peak memory within 10%. Work on the time
model with the three models of --tuning alone, so that the five others stay a fair test.
"""

import argparse
import copy
import gc
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

COMMAND = os.environ.get("SHARDWRIGHT_COMMAND", str(Path(sys.executable).with_name("shardwright")))
WARM, TURNS = 3, 7
GATED = {f"*.{name}_proj.*": "S0" for name in ("q", "k", "v", "gate", "up")} | {"*_proj.*": "S1"}


def text(batch, length):
    import torch

    return dict.fromkeys(("input_ids", "labels"), torch.randint(2048, (batch, length)))


def images(batch, side):
    import torch

    return {"pixel_values": torch.randn(batch, 3, side, side), "labels": torch.randint(10, (batch,))}


def held_out():
    import transformers

    sizes = {"vocab_size": 2048, "num_hidden_layers": 3, "num_attention_heads": 6, "hidden_size": 384}
    bert = transformers.BertForMaskedLM(transformers.BertConfig(intermediate_size=1536, **sizes))
    split = {"*.intermediate.dense.*": "S0", "*.self.*": "S0", "*.output.dense.weight": "S1"}
    yield "BERT, 4 x 96 tokens", bert, text(4, 96), split

    qwen = transformers.Qwen3Config(intermediate_size=1024, num_key_value_heads=2, head_dim=64, **sizes)
    yield "Qwen3, 2 x 256 tokens", transformers.Qwen3ForCausalLM(qwen), text(2, 256), GATED

    sizes |= {"num_attention_heads": 10, "hidden_size": 640}
    neox = transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(intermediate_size=2560, **sizes))
    split = {"*.query_key_value.*": "S0", "*.dense_h_to_4h.*": "S0", "*.dense*.weight": "S1"}
    yield "GPT-NeoX, 6 x 32 tokens", neox, text(6, 32), split

    sizes |= {"num_attention_heads": 4, "hidden_size": 256, "num_hidden_layers": 6}
    vit = transformers.ViTConfig(intermediate_size=1024, image_size=128, num_labels=10, **sizes)
    split = {"*.fc1.*": "S0", "*.fc2.weight": "S1"}
    yield "ViT, 8 images", transformers.ViTForImageClassification(vit), images(8, 128), split

    stages = {"hidden_sizes": [64, 128, 256], "depths": [2, 2, 2], "num_stages": 3}
    convnext = transformers.ConvNextForImageClassification(
        transformers.ConvNextConfig(num_labels=10, **stages)
    )
    yield "ConvNeXt, 8 images", convnext, images(8, 96), {"*.pwconv1.*": "S0", "*.pwconv2.weight": "S1"}


def for_tuning():
    import transformers

    sizes = {"vocab_size": 2048, "num_hidden_layers": 4, "num_attention_heads": 8, "use_cache": False}
    llama = transformers.LlamaConfig(hidden_size=512, intermediate_size=1408, **sizes)
    yield "Llama, 2 x 64 tokens", transformers.LlamaForCausalLM(llama), text(2, 64), GATED

    gpt2 = transformers.GPT2Config(
        n_embd=256, n_positions=128, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, **sizes
    )
    split = {"*.c_attn.weight": "S1/3", "*.c_attn.bias": "S0/3", "*.c_fc.weight": "S1", "*.c_fc.bias": "S0"}
    yield (
        "GPT-2, 8 x 128 tokens",
        transformers.GPT2LMHeadModel(gpt2),
        text(8, 128),
        split | {"*.c_proj.weight": "S0"},
    )

    resnet = transformers.ResNetConfig(
        hidden_sizes=[64, 128, 256], depths=[2, 2, 2], layer_type="basic", num_labels=10
    )
    split = {"*.layer.0.*": "S0", "*.layer.1.convolution.*": "S1"}
    yield "ResNet, 8 images", transformers.ResNetForImageClassification(resnet), images(8, 96), split


def choices(batch, split):
    second = {"pixel_values": "S2", "labels": "R"} if "pixel_values" in batch else "S1"
    return {
        "chosen": {},
        "data": {"inputs": "S0", "pinned": {"*": "R"}},
        "ZeRO-2": {"inputs": "S0", "pinned": {"*": "F0"}, "keep_gathered": True},
        "ZeRO-3": {"inputs": "S0", "pinned": {"*": "F0"}, "keep_gathered": False},
        "tensor": {"inputs": "R", "pinned": split | {"*": "R"}},
        "sequence or height": {"inputs": second, "pinned": {"*": "R"}},
        "data, recomputed": {"inputs": "S0", "pinned": {"*": "R"}, "recompute": True},
    }


def measure(model, mesh, plans, batch):
    """Per plan, the median seconds of a step with AdamW, and its peak bytes. Plans take turns."""
    import torch
    import torch.distributed as dist

    import shardwright as sw

    def trainer(plan):
        own = sw.parallelize(copy.deepcopy(model), mesh, plan)
        optimizer = torch.optim.AdamW(own.parameters())
        return lambda: (sw.step(own, **batch), optimizer.step(), optimizer.zero_grad())

    steps, peaks, times = {}, {}, {name: [] for name in plans}
    for name, plan in plans.items():
        gc.collect()
        start, _ = torch.ops.shardwright.cpu_tensor_bytes()
        steps[name] = trainer(plan)
        for _ in range(WARM):
            torch.ops.shardwright.cpu_tensor_bytes()
            steps[name]()
        peak = torch.tensor(torch.ops.shardwright.cpu_tensor_bytes()[1] - start)
        dist.all_reduce(peak, dist.ReduceOp.MAX)
        peaks[name] = int(peak)
    for _, (name, step) in itertools.product(range(TURNS), steps.items()):
        dist.barrier()
        began = time.perf_counter()
        step()
        dist.barrier()
        times[name].append(time.perf_counter() - began)
    return {name: statistics.median(seconds) for name, seconds in times.items()}, peaks


def on_each_rank(profile, workloads):
    import torch

    import shardwright as sw

    mesh = sw.mesh(x=2, device="cpu")
    say = print if mesh.get_local_rank() == 0 else lambda *_: None
    torch.manual_seed(0)
    gaps, time_errors, memory_errors = [], [], []
    for title, model, batch, split in workloads():
        plans = {
            name: sw.plan(model, mesh, kwargs=batch, hardware=profile, **options)
            for name, options in choices(batch, split).items()
        }
        # The chosen plan is timed once, even if it is one of the others.
        same = [name for name in list(plans)[1:] if plans[name] == plans["chosen"]]
        chosen = same[0] if same else "chosen"
        seconds, peaks = measure(
            model, mesh, {k: v for k, v in plans.items() if k != "chosen" or not same}, batch
        )
        say(f"{title:24}{'ms':>8}{'÷ fastest':>11}{'time error':>12}{'peak MB':>9}{'memory error':>14}")
        fastest = min(seconds.values())
        for name, taken in seconds.items():
            time_errors.append(plans[name].predicted.step_seconds / taken - 1)
            memory_errors.append(plans[name].predicted.peak_bytes / peaks[name] - 1)
            row = f"{'*' * (name == chosen):2}{name:22}{taken * 1e3:8.1f}{taken / fastest:11.2f}"
            say(f"{row}{time_errors[-1]:+12.0%}{peaks[name] / 1e6:9.1f}{memory_errors[-1]:+14.0%}")
        gaps.append(seconds[chosen] / fastest - 1)
    say("The chosen plans (*) are slower than the fastest by " + ", ".join(f"{gap:.1%}" for gap in gaps))
    for name, errors in (("time", time_errors), ("peak memory", memory_errors)):
        say(f"{name} error: mean {statistics.mean(map(abs, errors)):.1%}, worst {max(map(abs, errors)):.1%}")
    torch.distributed.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("profile", nargs="?", type=Path)
    parser.add_argument("--tuning", action="store_true")
    options = parser.parse_args()
    if "RANK" in os.environ:
        on_each_rank(options.profile, for_tuning if options.tuning else held_out)
        return
    # With few cores, gloo's threads otherwise preempt each other and its times scatter.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "TRANSFORMERS_VERBOSITY": "error"}
    with tempfile.TemporaryDirectory() as folder:
        profile = options.profile or Path(folder, "hardware.json")
        if not profile.exists():
            subprocess.run(
                [COMMAND, "profile", "hardware", "--backend=gloo", "--ranks=2", f"--output={profile}"],
                check=True,
            )
        loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *loopback]
        subprocess.run(
            [*torchrun, __file__, profile, *["--tuning"] * options.tuning], check=True, timeout=1800
        )


if __name__ == "__main__":
    main()
