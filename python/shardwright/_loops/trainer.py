"""transformers' Trainer, and so TRL's trainers, around a parallelized model.

The Trainer runs as on one device: its batches, losses and metrics are those of all ranks together. Only its
loaders and its files know of the ranks. Each replacement is handed the original.
"""

import contextlib
import functools
import importlib
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._checkpoint.adapters import is_peft
from .._checkpoint.export import save_pretrained
from .._checkpoint.load import load
from .._checkpoint.pretrained import load_pretrained
from .._checkpoint.safetensors import INDEX, SINGLE
from .._checkpoint.save import save
from .._core.custom import local_map
from .._core.errors import InputError
from .._core.job import Job
from .._core.placements import Placements, Split
from .._core.tensors import is_ours
from .._model.inputs import on_whole_batches
from .._model.state import ParallelState, uncompiled
from .accelerator import Bound, bind, refuse_engine
from .feeding import take_in
from .gathers import in_trainer

Method = Callable[..., Any]

#: Within a checkpoint's folder.
OPTIMIZER, SCHEDULER, ARGUMENTS = "optimizer_shards", "scheduler.pt", "training_args.bin"


def construct(original: Method, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
    # Another Trainer's arguments describe that one's batch, and not this one's.
    args, kwargs = tuple(map(_as_given, args)), {name: _as_given(value) for name, value in kwargs.items()}
    model, arguments = [*args, kwargs.get("model")][0], [*args[1:], kwargs.get("args")][0]
    if isinstance(model, nn.Module) and ParallelState.within(model):
        _check(arguments)  # The original would set the other engine up.
    original(trainer, *args, **kwargs)
    if not (state := ParallelState.within(trainer.model)):
        return
    _check(trainer.args)
    feeding = bind(trainer.accelerator, trainer.model, in_trainer=True)
    take_in(trainer.model, state)
    view = object.__new__(
        _view_class(trainer.args.__class__, 1 if trainer.accelerator.split_batches else feeding.size)
    )
    view.__dict__ = vars(trainer.args)
    trainer.args, trainer._train_batch_size = view, view.train_batch_size
    if (group := getattr(view, "num_generations", 0)) and (
        rows := getattr(view, "generation_batch_size", 0)
    ) % group:
        raise InputError(
            f"{feeding.size} data-parallel ranks generate {rows} rows at a time, which "
            f"num_generations={group} does not divide. Change per_device_train_batch_size or "
            "steps_per_generation."
        )


def _check(arguments: Any) -> None:
    for setting in ("fsdp", "deepspeed", "parallelism_config"):
        if getattr(arguments, setting, None):
            refuse_engine(f"{setting}=")
    if getattr(arguments, "activation_offloading", False):
        raise InputError(
            "activation_offloading=True copies tensors by their data pointers, which sharded ones lack. Pass "
            'offload="activations" to sw.parallelize instead.'
        )
    if getattr(arguments, "use_vllm", False):
        raise InputError("use_vllm=True needs whole weights on each rank. Leave it out: the model generates.")


def _as_given(value: Any) -> Any:
    """For a view of training arguments, a copy of those that it shows."""
    if (kind := vars(type(value)).get("given_class")) is None:
        return value
    arguments = object.__new__(kind)
    vars(arguments).update(vars(value))
    return arguments


@functools.cache
def _view_class(kind: Any, ranks: int) -> Any:
    """Training arguments as one device would have them, for the batch of so many ranks."""

    def scaled(name: str) -> property:
        def divide(self: Any, rows: int) -> None:
            if rows % ranks:
                raise InputError(
                    f"trainer.args.{name} counts the rows of all {ranks} data-parallel ranks, so it cannot "
                    f"be {rows}. Set it to a multiple of {ranks}."
                )
            vars(self)[name] = rows // ranks

        return property(lambda self: vars(self)[name] * ranks, divide)

    members: dict[str, Any] = {
        "per_device_train_batch_size": scaled("per_device_train_batch_size"),
        "per_device_eval_batch_size": scaled("per_device_eval_batch_size"),
        "world_size": 1,
        "n_gpu": property(lambda self: min(vars(self)["_n_gpu"], 1)),
        "parallel_mode": importlib.import_module("transformers.training_args").ParallelMode.NOT_PARALLEL,
        "to_dict": lambda self: _as_given(self).to_dict(),
        "given_class": kind,
        "__reduce_ex__": lambda self, _: _as_given(self).__reduce_ex__(1),  # Later protocols check the class.
    }
    if hasattr(kind, "steps_per_generation"):
        members["generation_batch_size"] = property(
            lambda self: self.per_device_train_batch_size * self.steps_per_generation
        )
    return type(kind.__name__, (kind,), members)


def if_parallelized(replacement: Method) -> Method:
    def choose(original: Method, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(getattr(trainer, "accelerator", None), Bound):
            return replacement(original, trainer, *args, **kwargs)
        return original(trainer, *args, **kwargs)

    return choose


def as_on_one_device(original: Method, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Another Trainer in the same program, as under DDP, must still gather from every rank."""
    is_bound = isinstance(trainer.accelerator, Bound)
    with on_whole_batches() if is_bound else contextlib.nullcontext(), in_trainer(is_bound):
        return original(trainer, *args, **kwargs)


@if_parallelized
def then_meet(original: Method, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
    """No rank may read a checkpoint before the first has finished it."""
    original(trainer, *args, **kwargs)
    Job("Trainer").gather(None)


@if_parallelized
def on_first_rank(original: Method, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
    Job("Trainer").first(lambda: original(trainer, *args, **kwargs))


def _model_of(trainer: Any) -> Any:
    return uncompiled(trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False))


def _has_own_files(model: Any) -> bool:
    """Whether it has adapters that transformers itself loaded, or a class with another way to save."""
    writers = [kind for kind in type(model).__mro__ if "save_pretrained" in vars(kind)]
    is_usual = not writers or writers[0].__name__ in ("PreTrainedModel", "PeftModel")
    return bool(getattr(model, "_hf_peft_config_loaded", False)) or not is_usual


@if_parallelized
def save_on_all_ranks(
    _: Method, trainer: Any, output_dir: str | None = None, _internal_call: bool = False
) -> None:
    """Some releases of transformers leave the save to the first rank."""
    trainer._save(output_dir or trainer.args.output_dir)
    if trainer.args.push_to_hub and not _internal_call:
        trainer.push_to_hub(commit_message="Model save", revision=trainer.args.hub_revision)


@if_parallelized
def save_model(_: Method, trainer: Any, output_dir: str | None = None, state_dict: Any = None) -> None:
    folder, model = output_dir or trainer.args.output_dir, _model_of(trainer)
    if state_dict is not None or _has_own_files(model):
        model.save_pretrained(folder, state_dict=state_dict, is_main_process=trainer.args.should_save)
    else:
        save_pretrained(model, folder)

    def write_the_rest() -> None:
        processor = trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None)
        if processor is not None:
            processor.save_pretrained(folder)
        torch.save(_as_given(trainer.args), os.path.join(folder, ARGUMENTS))

    Job("Trainer").first(write_the_rest)


def _streams(trainer: Any, folder: str) -> bool:
    """Fills the model if the folder has all its weights. Adapters are small, and peft reads them whole."""
    found = any(os.path.isfile(os.path.join(folder, name)) for name in (SINGLE, INDEX))
    if not found or is_peft(model := _model_of(trainer)):
        return False
    load_pretrained(model, folder)
    return True


@if_parallelized
def load_model(original: Method, trainer: Any, resume_from_checkpoint: str, model: Any = None) -> None:
    if not _streams(trainer, resume_from_checkpoint):
        original(trainer, resume_from_checkpoint, model)


@if_parallelized
def load_best_model(original: Method, trainer: Any) -> None:
    if not _streams(trainer, trainer.state.best_model_checkpoint):
        original(trainer)


def _optimizer_of(trainer: Any) -> Any:
    optimizer = trainer.optimizer
    while type(optimizer).__name__ == "AcceleratedOptimizer":
        optimizer = optimizer.optimizer
    return optimizer


@if_parallelized
def save_optimizer(_: Method, trainer: Any, output_dir: str) -> None:
    save({"optimizer": _optimizer_of(trainer)}, os.path.join(output_dir, OPTIMIZER))
    schedule = trainer.lr_scheduler.state_dict()
    Job("Trainer").first(lambda: torch.save(schedule, os.path.join(output_dir, SCHEDULER)))


def load_optimizer(original: Method, trainer: Any, checkpoint: str | None) -> None:
    if checkpoint is None or not os.path.isdir(shards := os.path.join(checkpoint, OPTIMIZER)):
        original(trainer, checkpoint)
        return
    load({"optimizer": _optimizer_of(trainer)}, shards)
    trainer.lr_scheduler.load_state_dict(torch.load(os.path.join(checkpoint, SCHEDULER), weights_only=True))


def log_probabilities(original: Method, hidden: Tensor, weight: Tensor, bias: Any, *rest: Any) -> Any:
    """For TRL's fused head, whose kernels take raw pointers. Every axis splits its rows."""
    if not (is_ours(hidden) or is_ours(weight)):
        return original(hidden, weight, bias, *rest)
    now = Placements.of(hidden) if is_ours(hidden) else Placements.whole(len(Placements.of(weight)))
    rows = Placements(word if isinstance(word, Split) and word.dim == 0 else Split(0) for word in now)
    whole = Placements.whole(len(now))
    inputs = [rows, whole, whole, *(rows if isinstance(value, Tensor) else None for value in rest)]
    return local_map(original, inputs, [rows] * 6)(hidden, weight, bias, *rest)
