"""Fine-tunes SmolLM2 with LoRA in transformers' Trainer. It needs transformers, accelerate and peft.

    torchrun --nproc-per-node 2 python_examples/trainer_lora.py --out lora

Start it again with more --steps, on any number of ranks: it goes on from the last checkpoint.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import peft
import torch
import transformers

import shardwright as sw


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    parser.add_argument("--text", type=Path, help="what to train on; by default, Python's own help")
    parser.add_argument("--out", default="lora", help="a folder that all ranks share")
    parser.add_argument(
        "--tp", type=int, default=1, help="ranks that share each layer; the rest split the batch"
    )
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument(
        "--batch", type=int, default=2, help="paragraphs in a step, for each data-parallel rank"
    )
    parser.add_argument("--length", type=int, default=64)
    return parser.parse_args()


def main():
    options = parse()
    mesh = sw.mesh(dp=-1, tp=options.tp)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    text = options.text.read_text("utf-8-sig") if options.text else "\n\n".join(topics.values())
    paragraphs = [part for part in text.split("\n\n") if len(part.split()) > 3]
    if len(paragraphs) < 10:
        raise SystemExit(f"The text has only {len(paragraphs)} paragraphs. Give one with at least 10.")
    rows = [
        {"input_ids": ids}
        for ids in tokenizer(paragraphs, truncation=True, max_length=options.length).input_ids
    ]

    model = sw.from_pretrained(options.model, mesh, dtype=torch.float32)
    model = peft.get_peft_model(
        model, peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
    )

    # From here on, nothing is particular to shardwright.
    arguments = transformers.TrainingArguments(
        options.out,
        max_steps=options.steps,
        per_device_train_batch_size=options.batch,
        learning_rate=1e-3,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=10,
        save_steps=10,
        use_cpu=mesh.device_type == "cpu",
        report_to=[],
        disable_tqdm=True,
    )
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    trainer = transformers.Trainer(model, arguments, collator, rows[8:], rows[:8], processing_class=tokenizer)
    trainer.train(
        resume_from_checkpoint=transformers.trainer_utils.get_last_checkpoint(options.out)
        if Path(options.out).is_dir()
        else None
    )
    trainer.save_model()


if __name__ == "__main__":
    main()
