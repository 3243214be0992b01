"""transformers' Trainer on a parallelized model, beside the same Trainer on one device."""

import copy
import dataclasses
import os
import pickle

import pytest
import ranks
import torch
from loops.rigs import (
    alone,
    assert_same_logs,
    assert_same_weights,
    launched,
    logged,
    settings,
    strategy,
    token_rows,
    tokenizer,
)
from tiny import transformer

import shardwright as sw

transformers = pytest.importorskip("transformers")
ROWS = 6


def trainer_of(model, mesh=None, data_ranks=1, folder=None, **changes):
    """A step has twelve rows, on any number of ranks. The last batch of each dataset is short."""
    rows = {
        "per_device_train_batch_size": ROWS // data_ranks,
        "per_device_eval_batch_size": ROWS // data_ranks,
    }
    arguments = settings(
        transformers.TrainingArguments, folder, mesh, gradient_accumulation_steps=2, **rows | changes
    )

    def metrics(prediction):
        hits = prediction.predictions.argmax(-1)[:, :-1] == prediction.label_ids[:, 1:]
        return {
            "hits": int(hits.sum()),
            "rows": len(hits),
            "spread": float(prediction.predictions[:, 0].std()),
        }

    collator = transformers.DataCollatorForSeq2Seq(tokenizer())
    return transformers.Trainer(
        model, arguments, collator, token_rows(19), token_rows(7), compute_metrics=metrics
    )


def with_lora(model):
    peft = pytest.importorskip("peft")
    torch.manual_seed(1)
    return peft.get_peft_model(
        model, peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
    )


def compare(mesh, name, **options):
    single, changes = transformer(), {"eval_strategy": "steps", "eval_steps": 2, "max_grad_norm": 0.5}
    changes |= {"include_num_input_tokens_seen": "all"}
    given, data_ranks = strategy(mesh, single, name)
    model = sw.parallelize(copy.deepcopy(single), mesh, **given, **options)
    with alone():
        (reference := trainer_of(single, **changes)).train()
        predicted = reference.predict(token_rows(7))
    launched()
    (trainer := trainer_of(model, mesh, data_ranks, **changes)).train()
    assert_same_logs(logged(trainer), logged(reference))
    assert_same_weights(model, single)
    assert trainer.predict(token_rows(7)).predictions == pytest.approx(predicted.predictions, abs=2e-3)


@pytest.mark.parametrize("name", ["data", "zero3", "tensor"])
def test_losses_norms_metrics_and_weights_are_one_devices(mesh, name):
    compare(mesh, name)


@pytest.mark.mesh((2, 2))
def test_on_two_axes_with_all_options_of_storage(mesh):
    compare(mesh, "both", offload=["parameters", "optimizer", "activations"], split_optimizer=["dp", "tp"])


def run_in_parts(mesh, folder, name, lora, resumes):
    single = transformer(tie_word_embeddings=True)
    given, data_ranks = strategy(mesh, single, name)
    model = sw.parallelize(copy.deepcopy(single), mesh, **given)
    single, model = (with_lora(single), with_lora(model)) if lora else (single, model)
    launched()
    trainer = trainer_of(model, mesh, data_ranks, folder, max_steps=5, save_strategy="steps", save_steps=3)
    trainer.train(resume_from_checkpoint=resumes and f"{folder}/checkpoint-3")
    trainer.save_model(f"{folder}/final")
    with alone():
        (reference := trainer_of(single, max_steps=5)).train()
    assert_same_logs(logged(trainer)[:-1], logged(reference)[:-1])
    assert_same_weights(model, single)
    if lora:
        opened = pytest.importorskip("peft").PeftModel.from_pretrained(
            transformer(tie_word_embeddings=True), f"{folder}/final", is_trainable=True
        )
        pairs = zip(opened.parameters(), single.parameters(), strict=True)
        assert all(torch.allclose(got, want, atol=2e-4) for got, want in pairs if want.requires_grad)
    else:
        assert_same_weights(type(single).from_pretrained(f"{folder}/final"), single)


@pytest.mark.parametrize(("first", "then", "lora"), [("zero3", "tensor", False), ("tensor", "zero3", True)])
def test_a_job_resumes_on_other_ranks_under_another_plan(tmp_path, first, then, lora):
    for size, name, resumes in ((2, first, False), (3, then, True)):
        assert not ranks.job(run_in_parts, size, folder=tmp_path, name=name, lora=lora, resumes=resumes)


@pytest.mark.cpu_only
def test_the_best_model_comes_back_and_the_arguments_stay_the_users(mesh, tmp_path):
    launched()
    model = sw.parallelize(transformer(), mesh, {"*": "F0"}, inputs="S0")
    changes = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 1, "save_steps": 1}
    changes |= {"load_best_model_at_end": True, "greater_is_better": True, "save_total_limit": 1}
    trainer = trainer_of(model, mesh, 2, tmp_path, metric_for_best_model="loss", **changes)
    trainer.train()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(trainer.state.best_metric, rel=1e-5)
    stored = torch.load(
        os.path.join(trainer.state.best_model_checkpoint, "training_args.bin"), weights_only=False
    )
    for arguments in (stored, pickle.loads(pickle.dumps(trainer.args))):
        assert type(arguments) is transformers.TrainingArguments
        assert (
            arguments.per_device_train_batch_size
            == 3
            == trainer.args.to_dict()["per_device_train_batch_size"]
        )
    again = transformers.Trainer(model, dataclasses.replace(trainer.args, learning_rate=0.5), eval_dataset=[])
    assert again.args.train_batch_size == ROWS


@pytest.mark.cpu_only
def test_settings_that_cannot_work_are_refused_by_name(mesh):
    launched()
    model = sw.parallelize(transformer(), mesh, inputs="S0")
    for name, value in (
        ("fsdp", True),
        ("deepspeed", {"zero_optimization": {}}),
        ("activation_offloading", True),
    ):
        arguments = settings(transformers.TrainingArguments, mesh=mesh)
        setattr(arguments, name, value)
        with pytest.raises(sw.InputError, match=f"{name}="):
            transformers.Trainer(model, arguments)
    trainer = trainer_of(model, mesh, ROWS, accelerator_config={"split_batches": True})
    with pytest.raises(sw.InputError, match="per_device_train_batch_size"):
        trainer.train()
    with alone(), pytest.raises(sw.InputError, match=r"on 2 ranks .* runs on 1 .*torchrun.*use_cpu"):
        trainer_of(model)


@pytest.mark.cpu_only
def test_a_trainer_with_ddp_in_the_same_program_is_left_alone(mesh):
    launched()
    single, rows = transformer(), [{"input_ids": ids, "labels": ids} for ids in torch.randint(2, 67, (4, 5))]
    models = sw.parallelize(copy.deepcopy(single), mesh, inputs="S0"), single
    arguments = settings(transformers.TrainingArguments, mesh=mesh, per_device_train_batch_size=2)
    trainers = [transformers.Trainer(model, arguments, train_dataset=rows) for model in models]
    assert trainers[1].train().training_loss == pytest.approx(trainers[0].train().training_loss, rel=1e-4)
