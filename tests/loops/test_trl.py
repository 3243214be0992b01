"""TRL's trainers on a parallelized model, beside themselves on one device."""

import copy

import pytest
import torch
from loops.rigs import (
    alone,
    assert_same_logs,
    assert_same_weights,
    launched,
    logged,
    settings,
    strategy,
    texts,
    tokenizer,
)
from tiny import transformer

import shardwright as sw

pytestmark = pytest.mark.cpu_only  # On CUDA their head is a Triton kernel, and the reference is on the CPU.


def compare(mesh, name, kind, columns, config=None, **options):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    single = transformer(eos_token_id=1)
    given, data_ranks = strategy(mesh, single, name)
    model = sw.parallelize(copy.deepcopy(single), mesh, **given)

    def trained(own, where, rows):
        batch = {"per_device_train_batch_size": rows, "per_device_eval_batch_size": rows}
        arguments = settings(
            getattr(trl, f"{kind}Config"), None, where, max_steps=2, **batch | (config or {})
        )
        data = datasets.Dataset.from_dict(columns)
        torch.manual_seed(1)
        extra = {key: copy.deepcopy(value) for key, value in options.items()}
        trainer = getattr(trl, f"{kind}Trainer")(
            own, args=arguments, train_dataset=data, eval_dataset=data, processing_class=tokenizer(), **extra
        )
        trainer.train()
        trainer.evaluate()
        return trainer

    with alone():
        reference = trained(single, None, 4)
    launched()
    trainer = trained(model, mesh, 4 // data_ranks)
    assert_same_logs(logged(trainer), logged(reference))
    assert_same_weights(trainer.model, reference.model)
    return trainer


@pytest.mark.mesh((2,), (2, 2))
def test_supervised_tuning_with_adapters_that_the_trainer_adds(mesh):
    lora = pytest.importorskip("peft").LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
    columns = {"prompt": texts(9, 0), "completion": [f" {text}" for text in texts(9, 1)]}
    compare(mesh, "zero3", "SFT", columns, {"gradient_accumulation_steps": 2}, peft_config=lora)


@pytest.mark.parametrize("name", ["zero3", "tensor"])
def test_preferences_with_a_reference_model_that_is_split_alike(mesh, name):
    answers = {key: [f" {text}" for text in texts(7, k)] for k, key in enumerate(("chosen", "rejected"), 1)}
    trainer = compare(mesh, name, "DPO", {"prompt": texts(7, 0), **answers}, ref_model=transformer())
    assert (
        sw.placements(trainer.ref_model.lm_head.weight) == sw.placements(trainer.model.lm_head.weight) != "R"
    )


def lengths(completions, **_):
    return [float(len(set(text))) for text in completions]


@pytest.mark.parametrize("name", ["zero3", "tensor"])
def test_group_relative_optimisation_samples_what_one_device_does(mesh, name):
    config = {"num_generations": 2, "max_completion_length": 4, "gradient_accumulation_steps": 2}
    compare(mesh, name, "GRPO", {"prompt": texts(8, 0)}, config, reward_funcs=lengths)
