"""accelerate's Accelerator, from the moment when it prepares a parallelized model."""

import contextlib
import functools
import importlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from .._checkpoint.load import load
from .._checkpoint.save import save
from .._checkpoint.stored import has_checkpoint
from .._compat.torch_private import steps_taken
from .._compat.writers import on_host
from .._core.errors import InputError
from .._core.job import Job
from .._core.mesh import meshes
from .._core.placements import Placements
from .._core.tensors import is_ours
from .._core.walker import tensors_in
from .._model.inputs import on_whole_batches
from .._model.parallelize import parallelize
from .._model.state import ParallelState
from .._optim.twin import parameters_of
from .feeding import Feeding, take_in
from .loader import Marked, for_whole_batches

#: The folder, within one that save_state writes, for the models and optimizers.
SHARDS = "shards"
OTHER_ENGINES = {"FSDP": "fsdp_plugin", "DEEPSPEED": "deepspeed_plugin", "MEGATRON_LM": "megatron_lm_plugin"}


def refuse_engine(setting: str) -> None:
    raise InputError(
        f"this model is parallelized already, so {setting} would split it a second time. Leave that setting "
        'out, here and in the config of `accelerate launch`. The plan {"*": "F0"} is ZeRO-3.'
    )


def preparing(original: Callable[..., Any], accelerator: Any, /, *objects: Any, **options: Any) -> Any:
    """For prepare and prepare_model."""
    models = [each for each in (*objects, options.get("model")) if isinstance(each, nn.Module)]
    if not isinstance(accelerator, Bound) and (model := next(filter(ParallelState.within, models), None)):
        bind(accelerator, model, in_trainer=False)
        return getattr(accelerator, original.__name__)(*objects, **options)
    return original(accelerator, *objects, **options)


def bind(accelerator: Any, model: nn.Module, in_trainer: bool) -> Feeding:
    state = ParallelState.within(model)
    assert state
    for kind, setting in OTHER_ENGINES.items():
        if accelerator.distributed_type == kind or getattr(accelerator.state, setting, None):
            refuse_engine(f"{setting}=")
    if (config := accelerator.parallelism_config) and config.total_size > 1:
        refuse_engine("parallelism_config=")
    if accelerator.use_stateful_dataloader:
        raise InputError(
            "use_stateful_dataloader=True keeps a position for each rank, but the ranks read one batch "
            "together. Leave it out, and resume with skip_first_batches."
        )
    if accelerator._dataloaders:
        raise InputError(
            "this Accelerator has already divided a data loader, without knowing the model's mesh. Pass the "
            "model and the loaders to one call of prepare, or the model first. For a Trainer, call "
            "sw.parallelize before you make it."
        )
    feeding, flag = Feeding(state), "use_cpu=True" if in_trainer else "cpu=True"
    remedy = (
        f"Launch with torchrun, build the mesh of all ranks, and pass {flag} if and only if it is on CPUs."
    )
    feeding.require_ranks(accelerator.num_processes, accelerator.device, "accelerate", remedy)
    accelerator.__class__ = _bound_class(accelerator.__class__)
    accelerator.feeding, accelerator.in_trainer, accelerator.lead_model = feeding, in_trainer, model
    return feeding


@functools.cache
def _bound_class(kind: type) -> type:
    return type(kind.__name__, (Bound, kind), {})


class Bound:
    """It comes before the Accelerator's own class. A Trainer sees one process, and a program's own loop one
    for each data-parallel rank: that is what the program scales its batch size and its schedule by."""

    feeding: Feeding
    in_trainer: bool
    lead_model: nn.Module

    @property
    def num_processes(self) -> int:
        return 1 if self.in_trainer else self.feeding.size

    @property
    def process_index(self) -> int:
        return 0 if self.in_trainer else self.feeding.coordinate

    def prepare_model(self: Any, model: nn.Module, *_: Any, **__: Any) -> Any:
        if state := ParallelState.within(model):
            take_in(model, state)
        elif not any(map(is_ours, model.parameters())):
            _parallelize_like(model, self.lead_model)
        return super().prepare_model(model, device_placement=False, evaluation_mode=True)  # type: ignore[misc]

    def prepare_optimizer(self: Any, optimizer: Any, *_: Any, **__: Any) -> Any:
        return super().prepare_optimizer(optimizer, device_placement=False)  # type: ignore[misc]

    def prepare_scheduler(self: Any, scheduler: Any) -> Any:
        prepared = super().prepare_scheduler(scheduler)  # type: ignore[misc]
        if not prepared.split_batches and prepared.step_with_optimizer:
            prepared.split_batches = True  # It would step once for each process, whatever its axis.
            prepared.step = functools.partial(_step_schedule, prepared, self.num_processes)
        return prepared

    def prepare_data_loader(self: Any, data_loader: DataLoader[Any], *_: Any, **__: Any) -> Any:
        if getattr(data_loader, "_is_accelerate_prepared", False):
            return super().prepare_data_loader(data_loader)  # type: ignore[misc]
        rows = data_loader.batch_size or getattr(data_loader.batch_sampler, "batch_size", None)
        if self.split_batches and rows and rows < self.feeding.size:
            setting = (
                "per_device_train_batch_size or per_device_eval_batch_size"
                if self.in_trainer
                else "batch_size"
            )
            raise InputError(
                f"with split_batches=True, a batch of {rows} leaves some of the {self.feeding.size} "
                f"data-parallel ranks without a row. Raise {setting}, or leave split_batches out."
            )
        per_rank = not (self.split_batches or self.in_trainer)
        prepared = importlib.import_module("accelerate.data_loader").prepare_data_loader(
            for_whole_batches(data_loader, self.feeding, per_rank),
            num_processes=1,
            process_index=0,
            use_seedable_sampler=self.use_seedable_sampler,
            data_seed=self.dataloader_config.data_seed,
        )
        self._dataloaders.append(prepared)
        return prepared

    @contextlib.contextmanager
    def split_between_processes(self, inputs: Any, *_: Any, **__: Any) -> Iterator[Any]:
        """The ranks run the model together, so all get all inputs, and the model's call divides them."""
        with on_whole_batches():
            yield inputs

    def get_state_dict(self: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        state = super().get_state_dict(model, *args, **kwargs)  # type: ignore[misc]
        return state if self.is_saving else on_host(Job("get_state_dict"), state)

    is_saving = False

    def save_state(self: Any, *args: Any, **kwargs: Any) -> Any:
        self.is_saving = True
        try:
            return super().save_state(*args, **kwargs)  # type: ignore[misc]
        finally:
            self.is_saving = False


def iterate(original: Callable[[Any], Iterator[Any]], loader: Any) -> Iterator[Any]:
    return (
        _whole_batches(original(loader), loader)
        if isinstance(loader.collate_fn, Marked)
        else original(loader)
    )


def _whole_batches(batches: Iterator[Any], loader: Any) -> Iterator[Any]:
    """The loader within this one is a batch ahead, and so has ended before the last step."""
    with on_whole_batches():
        for batch in batches:
            if (
                loader.end_of_dataloader
                and isinstance(loader.dataset, IterableDataset)
                and not loader.drop_last
            ):
                # gather_for_metrics trims the last results to this, as it does on one device.
                loader.remainder = next((len(t) for t in tensors_in(batch) if t.dim()), -1)
            yield batch


def _step_schedule(prepared: Any, count: int, *args: Any, **kwargs: Any) -> None:
    scheduler = prepared.scheduler
    for _ in range(count if prepared.gradient_state.sync_gradients else 1):
        if not hasattr(scheduler, "total_steps") or steps_taken(scheduler) <= scheduler.total_steps:
            type(prepared).step(prepared, *args, **kwargs)


def _parallelize_like(model: nn.Module, lead: nn.Module) -> None:
    """For a further model, such as DPO's reference. Parameters that the first model has too lie alike."""
    state = ParallelState.within(lead)
    assert state
    theirs = {name: p for name, p in lead.named_parameters() if is_ours(p) and not state.pipeline}
    plan = {
        name: Placements.of(theirs[name])
        for name, parameter in model.named_parameters()
        if name in theirs and theirs[name].shape == parameter.shape
    }
    storage, rule = state.storage, state.rules.placements.get("*")
    options = {"reduce_dtype": storage.reduce_dtype, "gather_dtype": storage.gather_dtype}
    parallelize(model, meshes[state.mesh], plan, rule, offload=storage.offload, **options)  # type: ignore[arg-type]


def save_shards(
    original: Callable[..., Any], folder: Any, weights: Any, optimizers: Any, *args: Any, **kwargs: Any
) -> Any:
    """For save_accelerator_state. A hook may have taken weights out of the list, to write them itself."""
    if not _has_shards(weights, optimizers):
        return original(folder, weights, optimizers, *args, **kwargs)
    save(_state(weights, optimizers), os.path.join(folder, SHARDS))
    result = original(folder, [], [], *args, **kwargs)
    Job("save_state").gather(None)
    return result


def load_shards(
    original: Callable[..., Any], folder: Any, models: Any, optimizers: Any, *args: Any, **kwargs: Any
) -> Any:
    if not has_checkpoint(shards := os.path.join(folder, SHARDS)):
        return original(folder, models, optimizers, *args, **kwargs)
    load(_state(models, optimizers), shards)
    schedulers, loaders, rank, *rest = args
    # A rank that the saving job lacked takes the first rank's random numbers.
    rank = rank if os.path.exists(os.path.join(folder, f"random_states_{rank}.pkl")) else 0
    return original(folder, [], [], schedulers, loaders, rank, *rest, **kwargs)


def _has_shards(weights: Any, optimizers: Any) -> bool:
    parameters = [parameter for optimizer in optimizers for parameter in parameters_of(optimizer)]
    return any(map(is_ours, [*parameters, *(value for state in weights for value in state.values())]))


def _state(models: Any, optimizers: Any) -> dict[str, Any]:
    """Optimizers go by their parameters' numbers, since a save has only the models' state_dicts."""
    state = {f"model_{k}": m.state_dict() if isinstance(m, nn.Module) else m for k, m in enumerate(models)}
    return state | {f"optimizer_{k}": optimizer.optimizer for k, optimizer in enumerate(optimizers)}
