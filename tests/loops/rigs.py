"""A rank of a pool as torchrun would have started it, or as a process of its own; and data for trainers."""

import contextlib
import gc
import os
import tempfile

import pytest
import torch
import torch.distributed as dist

import shardwright as sw

LAUNCHERS = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
WORDS = ["<pad>", "<eos>", *(f"w{k}" for k in range(65))]


def forget_accelerate():
    state = pytest.importorskip("accelerate.state")
    state.AcceleratorState._reset_state(reset_partial_state=True)
    state.GradientState._reset_state()
    gc.collect()


@contextlib.contextmanager
def alone():
    """Libraries take this process for the only one."""
    before = {name: os.environ.pop(name) for name in LAUNCHERS if name in os.environ}
    forget_accelerate()
    try:
        yield
    finally:
        os.environ.update(before)
        forget_accelerate()


def launched():
    """The pool restores the environment after each test."""
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size, OMP_NUM_THREADS="1")
    os.environ.setdefault("LOCAL_RANK", rank)
    forget_accelerate()


def settings(kind, folder=None, mesh=None, **changes):
    """Training arguments: for the mesh's ranks, or else for one CPU."""
    options = {
        "report_to": [],
        "disable_tqdm": True,
        "save_strategy": "no",
        "logging_steps": 1,
        "bf16": False,
    }
    options |= {"use_cpu": mesh is None or mesh.device_type == "cpu", "learning_rate": 1e-2, "max_steps": 3}
    # Adam would magnify the rounding of gradients that are nearly zero.
    options |= {"adam_epsilon": 1e-4, "dataloader_pin_memory": False}
    return kind(output_dir=str(folder or tempfile.mkdtemp()), **options | changes)


def logged(trainer, skipped=("runtime", "second", "time", "flos")):
    return [
        {key: value for key, value in entry.items() if not any(word in key for word in skipped)}
        for entry in trainer.state.log_history
    ]


def assert_same_logs(got, want, tolerance=2e-4):
    assert len(got) == len(want) > 0
    for ours, theirs in zip(got, want, strict=True):
        assert ours == pytest.approx(theirs, rel=tolerance, abs=tolerance, nan_ok=True)


def assert_same_weights(model, reference, tolerance=2e-4):
    for (name, got), want in zip(model.named_parameters(), reference.parameters(), strict=True):
        whole = sw.full(got.detach()).cpu()
        torch.testing.assert_close(
            whole, want.detach().cpu(), rtol=0, atol=tolerance, msg=f"{name}: ".__add__
        )


def tokenizer():
    tokenizers, transformers = pytest.importorskip("tokenizers"), pytest.importorskip("transformers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: k for k, w in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")


def token_rows(count):
    """Of unlike lengths, and with unlike numbers of labels."""
    generator, rows = torch.Generator().manual_seed(count), []
    for k in range(count):
        ids = torch.randint(2, 67, (4 + k * 5 % 7,), generator=generator).tolist()
        rows.append({"input_ids": ids, "labels": [-100] * (k % 3) + ids[k % 3 :]})
    return rows


def texts(count, seed):
    return [
        " ".join(WORDS[2 + (seed + 7 * k + j * j) % 65] for j in range(2 + (k + seed) % 4))
        for k in range(count)
    ]


def strategy(mesh, model, name):
    """The plan and `inputs=` of that name, and the number of data-parallel ranks."""
    if mesh.ndim == 2:
        plan = {glob: f"F0,{style}" for glob, style in model.tp_plan.items()}
        return {"plan": plan, "inputs": "S0,R"}, mesh.size(0)
    if name == "tensor":
        return {"plan": model.tp_plan}, 1
    return {"plan": {"*": "F0"} if name == "zero3" else {}, "inputs": "S0"}, mesh.size()
