"""Strategies that run a parallelized model in Lightning's Trainer and in Fabric.

Importing this module imports Lightning, and registers both under the name "shardwright".
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.strategies import STRATEGY_REGISTRY, launchers, parallel
from lightning.fabric.utilities.distributed import _init_dist_connection
from lightning.fabric.utilities.rank_zero import rank_zero_only
from lightning.fabric.utilities.seed import pl_worker_init_function, reset_seed
from lightning.pytorch import strategies
from lightning.pytorch.strategies.launchers import _SubprocessScriptLauncher
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ._compat.writers import on_host
from ._core.errors import InputError
from ._core.job import Job
from ._core.mesh import WITH_NCCL, meshes
from ._core.tensors import full
from ._core.walker import map_tensors
from ._loops import gathers
from ._loops.feeding import Feeding, take_in
from ._loops.loader import for_whole_batches
from ._model.inputs import on_whole_batches
from ._model.state import ParallelState

__all__ = ["FabricStrategy", "Strategy"]


def _keep_seeds(worker: int) -> None:
    """Lightning adds its own function only to a loader that has none."""


class _Early:
    """A loader that Fabric is given before the model, whose mesh says how to split it."""

    def __init__(self, loader: DataLoader[Any], split: Callable[[DataLoader[Any]], Any]) -> None:
        vars(self).update(vars(loader))
        self._whole = functools.cache(lambda: split(loader))

    def __len__(self) -> int:
        return len(self._whole())

    def __iter__(self) -> Iterator[Any]:
        yield from self._whole()


class _OnMesh:
    """What the two strategies share. Every rank has the whole batch, so Lightning must add nothing up."""

    cluster_environment: Any
    parallel_devices: Any
    _launcher: Any
    launcher_class: Any
    checkpoint_io: Any
    is_distributed = False
    distributed_sampler_kwargs: Any = None
    num_nodes = _num_nodes = 1
    #: Those of the first model that is set up. Plain modules that follow become replicas on its mesh.
    state: ParallelState | None = None
    feeding: Feeding | None = None

    @property
    def global_rank(self) -> int:
        return dist.get_rank() if dist.is_initialized() else int(self.cluster_environment.global_rank())

    @property
    def world_size(self) -> int:
        return dist.get_world_size() if dist.is_initialized() else int(self.cluster_environment.world_size())

    @property
    def root_device(self) -> torch.device:
        device: torch.device = self.parallel_devices[0]
        if device.type == "cuda" and meshes:
            return torch.device("cuda", torch.cuda.current_device())
        return (
            device
            if dist.is_initialized() and device.type == "cpu"
            else self.parallel_devices[self.cluster_environment.local_rank()]
        )

    def set_world_ranks(self) -> None:
        if not dist.is_initialized():
            cluster, count = self.cluster_environment, len(self.parallel_devices)
            cluster.set_global_rank(cluster.node_rank() * count + cluster.local_rank())
            cluster.set_world_size(max(self.num_nodes, self._num_nodes) * count)
        vars(rank_zero_only)["rank"] = self.global_rank

    def _configure_launcher(self) -> None:
        """A program that has made its mesh already has all its processes."""
        if not dist.is_initialized():
            nodes = max(self.num_nodes, self._num_nodes)
            self._launcher = self.launcher_class(self.cluster_environment, len(self.parallel_devices), nodes)

    def setup_environment(self) -> None:
        super().setup_environment()  # type: ignore[misc]
        if not dist.is_initialized():
            reset_seed()
        self.set_world_ranks()
        _init_dist_connection(
            self.cluster_environment, WITH_NCCL if self.root_device.type == "cuda" else "gloo"
        )

    def take(self, module: nn.Module) -> None:
        if (state := ParallelState.within(module) or self.state) is None:
            raise InputError(
                "this strategy needs a parallelized model. Call sw.parallelize on it, or on a network in "
                "it, before you hand it over or in configure_model."
            )
        self.state, self.feeding = self.state or state, self.feeding or Feeding(state)
        remedy = "Build the mesh of all ranks, and pass the accelerator= that is its device."
        self.feeding.require_ranks(self.world_size, self.root_device, "Lightning", remedy)
        take_in(module, state)

    def loader_for(self, loader: Any, per_rank: bool) -> Any:
        if not isinstance(loader, DataLoader):
            return loader
        if self.feeding is None:
            raise InputError(
                "a loader is split by the model's mesh. Set the parallelized model up before you read the "
                "loader or ask for its length."
            )
        whole = for_whole_batches(loader, self.feeding, per_rank)
        # Lightning would seed each rank's workers apart, even where ranks read the same rows.
        if (
            whole.worker_init_fn is None
            or getattr(whole.worker_init_fn, "func", None) is pl_worker_init_function
        ):
            whole.worker_init_fn = _keep_seeds
        return whole

    def write(self, checkpoint: Any, path: Any, storage_options: Any) -> None:
        job = Job("saving a checkpoint")
        whole = on_host(job, checkpoint, keeps=job.rank == 0)
        job.first(lambda: self.checkpoint_io.save_checkpoint(whole, path, storage_options=storage_options))

    def barrier(self, *_: Any, **__: Any) -> None:
        Job("a barrier").gather(None)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        whole = map_tensors(full, obj)
        return Job("a broadcast").gather(whole if self.global_rank == src else None)[src]

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        decisions = Job("a decision").gather(bool(decision))
        return False not in decisions if all else True in decisions

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        stack = gathers.of_ranks(tensor, sync_grads)
        return stack if self.world_size > 1 else stack[0]

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        return gathers.reduced(tensor, reduce_op) if isinstance(tensor, Tensor) else tensor


class Strategy(_OnMesh, strategies.ParallelStrategy):
    """For `lightning.Trainer`. The LightningModule, or a network in it, must be parallelized.

    A loader's `batch_size` is that of each data-parallel rank. Every step gets the whole batch as sharded
    tensors. Checkpoints are Lightning's usual files, which open on any number of ranks.
    """

    strategy_name = "shardwright"
    launcher_class = _SubprocessScriptLauncher
    running: contextlib.ExitStack | None = None

    def setup(self, trainer: Any) -> None:
        super().setup(trainer)
        self.running = self.running or contextlib.ExitStack()
        self.running.enter_context(on_whole_batches())

    def model_to_device(self) -> None:
        assert self.model is not None
        self.take(self.model)
        self.model.to(self.root_device)

    def process_dataloader(self, dataloader: object) -> object:
        assert self.lightning_module is not None
        # Predictions are matched with the indices of the loader's own batches.
        return self.loader_for(dataloader, per_rank=not self.lightning_module.trainer.predicting)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        self.write(checkpoint, filepath, storage_options)

    def teardown(self) -> None:
        """The model stays on its mesh's device, where Lightning would move it to the CPU."""
        if self.running:
            self.running.close()
        for part in (self.cluster_environment, self.precision_plugin, self.accelerator, self.checkpoint_io):
            part.teardown()  # type: ignore[union-attr]


class FabricStrategy(_OnMesh, parallel.ParallelStrategy):
    """The same for `lightning.Fabric`. Parallelize the model before `fabric.setup`."""

    launcher_class = launchers._SubprocessScriptLauncher
    all_reduce = _OnMesh.reduce

    def module_to_device(self, module: nn.Module) -> None:
        module.to(self.root_device)

    def setup_module(self, module: nn.Module) -> nn.Module:
        self.take(module)
        return module

    def process_dataloader(self, dataloader: Any) -> Any:
        split = functools.partial(self.loader_for, per_rank=True)
        return split(dataloader) if self.feeding else _Early(dataloader, split)

    def save_checkpoint(self, path: Any, state: Any, storage_options: Any = None, filter: Any = None) -> None:
        self.write(self._convert_stateful_objects_in_state(state, filter or {}), path, storage_options)


strategies.StrategyRegistry.register(Strategy.strategy_name, Strategy, "A model from sw.parallelize")
STRATEGY_REGISTRY.register(Strategy.strategy_name, FabricStrategy, "A model from sw.parallelize")
