"""Plans Llama 3 8B for 64 H100s in one process. Targets: under 5 s after capture, and under 2 GB.

python benchmarks/autoplan/llama_8b.py
"""

import resource
import time

import torch
import transformers

import shardwright as sw
from shardwright._plan import search as _planning

CONFIG = transformers.LlamaConfig(
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
    use_cache=False,
)


def main():
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16)
    captures, capture_step = [], _planning.capture_step

    def timed(*arguments):
        began = time.process_time()
        answer = capture_step(*arguments)
        captures.append(time.process_time() - began)
        return answer

    _planning.capture_step = timed
    for samples, options in ((64, {}), (256, {"micro_batches": 8})):
        batch = dict.fromkeys(("input_ids", "labels"), torch.zeros(samples, 8192, dtype=torch.long))
        began = time.process_time()
        plan = sw.plan(model, 64, kwargs=batch, hardware="H100", **options)
        search = time.process_time() - began - captures[-1]
        print(
            plan,
            f"\n\n{samples} x 8192 tokens, CPU time: capture {captures[-1]:.1f} s, search {search:.2f} s\n",
        )
    print(f"Most memory of this process: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB")


if __name__ == "__main__":
    main()
