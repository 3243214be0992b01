"""Twenty steps of Trainer on a pretrained model: on one device, on two ranks, and resumed on three.

Run it with python. It prints each plan's largest difference from one device's losses, and fails above 1e-4.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

import shardwright as sw

STEPS, STOP, ROWS, LENGTH = 20, 10, 6, 24
PLANS = ("data", "zero3", "tensor")


def train(name: str, plan: str, folder: Path, resumes: bool) -> None:
    if plan == "one":
        model, data_ranks, on_cpu = (
            transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
            1,
            True,
        )
    else:
        mesh = sw.mesh(**{"tp" if plan == "tensor" else "dp": -1})
        options = {"plan": {"*": "F0"} if plan == "zero3" else {}, "inputs": "S0"}
        model = sw.from_pretrained(name, mesh, dtype=torch.float32, **{} if plan == "tensor" else options)
        data_ranks, on_cpu = 1 if plan == "tensor" else mesh.size(), mesh.device_type == "cpu"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    lines = [line for line in "\n".join(topics.values()).splitlines() if len(line.split()) > 4][
        : ROWS * STEPS
    ]
    rows = [{"input_ids": ids} for ids in tokenizer(lines, truncation=True, max_length=LENGTH).input_ids]
    arguments = transformers.TrainingArguments(
        str(folder / plan),
        max_steps=STEPS,
        per_device_train_batch_size=ROWS // data_ranks,
        logging_steps=1,
        save_strategy="no",
        use_cpu=on_cpu,
        report_to=[],
        disable_tqdm=True,
    )

    class SaveOnce(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_save = state.global_step == STOP and plan != "one"

    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    trainer = transformers.Trainer(model, arguments, collator, rows, callbacks=[SaveOnce()])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(str(folder / plan / f"checkpoint-{STOP}") if resumes else None)
    if trainer.is_world_process_zero():
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        (folder / "losses.json").write_text(json.dumps(losses))


def losses_of(name: str, plan: str, folder: str, ranks: int) -> list[float]:
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
    command = [sys.executable, *launcher * (ranks > 1), __file__, "--model", name, "--job", plan, folder]
    subprocess.run(command, check=True, timeout=3600)
    return json.loads((Path(folder) / "losses.json").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--job", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        train(options.model, options.job[0], Path(options.job[1]), os.environ.get("WORLD_SIZE") == "3")
        return
    with tempfile.TemporaryDirectory() as folder:
        expected, worst = losses_of(options.model, "one", folder, 1), 0.0
    for plan in PLANS:
        with tempfile.TemporaryDirectory() as folder:
            for ranks in (2, 3):
                pairs = zip(losses_of(options.model, plan, folder, ranks), expected, strict=True)
                difference = max(abs(got - want) for got, want in pairs)
                worst = max(worst, difference)
                print(json.dumps({"plan": plan, "ranks": ranks, "difference": difference}), flush=True)
    sys.exit(worst > 1e-4)


if __name__ == "__main__":
    main()
