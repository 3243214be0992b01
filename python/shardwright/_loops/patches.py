"""The entries of the table of patches that concern training loops. They act only on parallelized models."""

from .._compat.patch import Patch, around
from . import accelerator, gathers, loader, trainer

SAVES = "Each rank writes or reads its own shards."

LOOP_PATCHES = (
    Patch(
        "torch.utils.data:DataLoader.__iter__",
        "A loader that a trainer has prepared reads this rank's rows, and yields the whole batch, sharded.",
        around(loader.iterate),
    ),
    *(
        Patch(
            f"accelerate.accelerator:Accelerator.{name}",
            "Given a parallelized model, it wraps nothing, and splits loaders by that model's mesh.",
            around(accelerator.preparing),
        )
        for name in ("prepare", "prepare_model")
    ),
    Patch(
        "accelerate.data_loader:DataLoaderShard.__iter__",
        "While such a loader runs, plain arguments of the model are whole.",
        around(accelerator.iterate),
    ),
    Patch("accelerate.accelerator:save_accelerator_state", SAVES, around(accelerator.save_shards)),
    Patch("accelerate.accelerator:load_accelerator_state", SAVES, around(accelerator.load_shards)),
    *(
        Patch(target, "What every rank has of the whole batch counts once.", around(replacement))
        for target, replacement in (
            ("accelerate.utils.operations:_gpu_gather", gathers.gather),
            ("accelerate.utils.operations:_gpu_gather_object", gathers.gather_objects),
            ("accelerate.utils:reduce", gathers.reduce),
            ("accelerate.accelerator:reduce", gathers.reduce),
            ("torchmetrics.metric:Metric.sync", gathers.sync_metric),
        )
    ),
    *(
        Patch(f"transformers.trainer:Trainer.{name}", reason, around(replacement))
        for name, reason, replacement in (
            ("__init__", "Its arguments describe one device with the batch of all ranks.", trainer.construct),
            ("_inner_training_loop", "Plain tensors in the loop are whole.", trainer.as_on_one_device),
            ("evaluation_loop", "Plain tensors in the loop are whole.", trainer.as_on_one_device),
            ("_save_checkpoint", "The ranks wait until the checkpoint is complete.", trainer.then_meet),
            (
                "_save_rng_state",
                "The first rank's random numbers serve any number of ranks.",
                trainer.on_first_rank,
            ),
            ("save_model", "Every rank takes part.", trainer.save_on_all_ranks),
            ("_save", "The weights are gathered one tensor at a time.", trainer.save_model),
            ("_load_from_checkpoint", SAVES, trainer.load_model),
            ("_load_best_model", SAVES, trainer.load_best_model),
            ("_save_optimizer_and_scheduler", SAVES, trainer.save_optimizer),
            ("_load_optimizer_and_scheduler", SAVES, trainer.load_optimizer),
        )
    ),
    Patch(
        "trl.kernels.chunked_logprob:ChunkedLogProbFunction.apply",
        "TRL's fused head takes raw pointers, so each rank runs it on its own rows.",
        around(trainer.log_probabilities),
    ),
)
