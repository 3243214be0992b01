"""Direct preference optimisation with TRL, with the model and its reference fully sharded.

    torchrun --nproc-per-node 2 python_examples/trl_dpo.py --out dpo

By default it teaches the model to answer sums with the number alone.
"""

import argparse

import datasets
import torch
import transformers
import trl

import shardwright as sw


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    parser.add_argument(
        "--pairs", help="a file of JSON lines, each with a prompt, a chosen and a rejected answer"
    )
    parser.add_argument("--out", default="dpo", help="a folder that all ranks share")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch", type=int, default=2, help="pairs in a step, for each rank")
    parser.add_argument("--rate", type=float, default=1e-5, help="the learning rate")
    return parser.parse_args()


def sums():
    return datasets.Dataset.from_list(
        [
            {
                "prompt": f"What is {a} plus {b} ?",
                "chosen": f" {a + b}",
                "rejected": f" I think it may be {a + b}",
            }
            for a in range(10)
            for b in range(10)
        ]
    )


def main():
    options = parse()
    mesh = sw.mesh(dp=-1)
    model, reference = (
        sw.from_pretrained(options.model, mesh, {"*": "F0"}, inputs="S0", dtype=torch.float32)
        for _ in range(2)
    )

    # From here on, nothing is particular to shardwright.
    arguments = trl.DPOConfig(
        options.out,
        max_steps=options.steps,
        per_device_train_batch_size=options.batch,
        learning_rate=options.rate,
        logging_steps=1,
        save_strategy="no",
        use_cpu=mesh.device_type == "cpu",
        bf16=mesh.device_type == "cuda",
        report_to=[],
        disable_tqdm=True,
    )
    pairs = datasets.Dataset.from_json(options.pairs) if options.pairs else sums()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    trainer = trl.DPOTrainer(model, reference, arguments, train_dataset=pairs, processing_class=tokenizer)
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
