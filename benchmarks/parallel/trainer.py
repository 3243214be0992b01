"""A step of transformers' Trainer on a parallelized model, beside the same Trainer's with DDP."""

import copy
import statistics
import tempfile
import time

import torch
import transformers
from measure import report, start, synchronize
from torch import nn

import shardwright as sw

SIZES = {"vocab_size": 4096, "hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 4}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 4}
ROWS, LENGTH, PASSES = 4, 128, 2
#: The contenders take turns. The first steps of each turn are not counted.
TURNS, STEPS, WARM = 4, 10, 4


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *_: object, **__: object) -> None:
        synchronize()
        self.ends.append(time.perf_counter())


def turn(model: nn.Module, rows: list[dict], on_cpu: bool) -> tuple[list[float], float]:
    """The seconds of each step, with its loading and logging, and the mean loss."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=STEPS,
            per_device_train_batch_size=ROWS,
            gradient_accumulation_steps=PASSES,
            ddp_find_unused_parameters=False,
            use_cpu=on_cpu,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[clock := Clock()])
        trainer.remove_callback(transformers.PrinterCallback)
        loss = trainer.train().training_loss
    return [
        after - before for before, after in zip(clock.ends[WARM - 1 :], clock.ends[WARM:], strict=False)
    ], loss


def main() -> None:
    mesh = start()
    whole = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))
    tokens = torch.randint(SIZES["vocab_size"], (mesh.size() * ROWS * PASSES * STEPS, LENGTH))
    rows = [{"input_ids": ids, "labels": ids} for ids in tokens]
    seconds: dict[str, list[float]] = {"DDP": [], "shardwright": []}
    for _ in range(TURNS):
        losses = []
        for name, times in seconds.items():
            model = copy.deepcopy(whole)
            steps, loss = turn(
                model if name == "DDP" else sw.parallelize(model, mesh, inputs="S0"),
                rows,
                mesh.device_type == "cpu",
            )
            times += steps
            losses.append(loss)
        torch.testing.assert_close(*losses, rtol=1e-4, atol=0)
    report("Trainer step", {name: statistics.median(times) for name, times in seconds.items()}, "DDP")


if __name__ == "__main__":
    main()
