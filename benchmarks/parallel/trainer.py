"""A step of transformers' Trainer on a parallelized model, beside the same Trainer's with DDP."""

import copy
import statistics
import tempfile
import time

import torch
import transformers
from measure import report, start, synchronize
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

import shardwright as sw

NAMES = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
NAMES += ["num_key_value_heads", "tie_word_embeddings"]
#: The sizes by those names, and the rows and tokens of a rank's batch. The second has SmolLM2-135M's sizes.
WORKLOADS = {
    "a Llama of 5 million parameters": ((4096, 256, 704, 4, 8, 4, False), 4, 128),
    "a Llama of 135 million parameters": ((49152, 576, 1536, 30, 9, 3, True), 1, 64),
}
PASSES = 2
#: The contenders take turns. The first steps of each turn are not counted.
TURNS, STEPS, WARM = 5, 9, 4


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *_: object, **__: object) -> None:
        synchronize()
        self.ends.append(time.perf_counter())


def turn(model: nn.Module, rows: list[dict], batch: int, on_cpu: bool) -> tuple[list[float], float]:
    """The seconds of each step, with its loading and logging, and the mean loss."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=STEPS,
            logging_steps=STEPS,  # Under DDP, a loss that is not logged stays each rank's own.
            per_device_train_batch_size=batch,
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


def measure(mesh: DeviceMesh, sizes: tuple[int, ...], batch: int, length: int) -> dict[str, float]:
    config = transformers.LlamaConfig(**dict(zip(NAMES, sizes, strict=True)))
    whole = transformers.LlamaForCausalLM(config)
    tokens = torch.randint(config.vocab_size, (mesh.size() * batch * PASSES * STEPS, length))
    rows = [{"input_ids": ids, "labels": ids} for ids in tokens]
    seconds: dict[str, list[float]] = {"DDP": [], "shardwright": []}
    for _ in range(TURNS):
        losses = []
        for name, times in seconds.items():
            model = copy.deepcopy(whole)
            if name != "DDP":
                sw.parallelize(model, mesh, inputs="S0")
            steps, loss = turn(model, rows, batch, mesh.device_type == "cpu")
            times += steps
            losses.append(loss)
        torch.testing.assert_close(*losses, rtol=1e-4, atol=0)
    return {name: statistics.median(times) for name, times in seconds.items()}


def main() -> None:
    mesh = start()
    for name, workload in WORKLOADS.items():
        report(f"Trainer step of {name}", measure(mesh, *workload), "DDP")


if __name__ == "__main__":
    main()
