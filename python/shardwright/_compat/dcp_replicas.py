"""torch.distributed.checkpoint takes each block from any rank that has it, and so would mix replicas."""

import contextlib
import functools
import inspect
from typing import Any

import torch.distributed as dist
from torch import Tensor

from .._checkpoint import replicas as _replicas
from .._core.job import Job
from .._core.mesh import meshes
from .dcp import Offsets
from .dcp_writers import DCP, Snapshot
from .imports import when_loaded


def _parts(value: Any) -> dict[Offsets, Tensor]:
    if isinstance(value, Snapshot):
        return {} if value.blank else value.parts
    return _replicas.parts_of(value)


def _adapt_saver(module: Any) -> None:
    original = module._save_state_dict
    signature = inspect.signature(original)

    @functools.wraps(original)
    def save_state_dict(*args: Any, **kwargs: Any) -> Any:
        from torch.distributed.checkpoint._nested_dict import flatten_state_dict

        call = signature.bind(*args, **kwargs)
        given = call.arguments
        alone = given.get("no_dist") or not given.get("use_collectives", True) or not dist.is_initialized()
        if alone or not meshes or (job := Job("dcp.save", given.get("process_group"))).size == 1:
            return original(*args, **kwargs)
        values: dict[str, Any] = {}
        with contextlib.suppress(ValueError):  # Keys that collide are for the planner to report.
            values = flatten_state_dict(given["state_dict"])[0]
        drift = _replicas.compare(job, {key: _parts(value) for key, value in values.items()})
        planner = given["planner"] = given.get("planner") or module.DefaultSavePlanner()
        if not drift or not isinstance(planner, module.DefaultSavePlanner):
            return original(*args, **kwargs)
        before, planner.dedup_save_to_lowest_rank = planner.dedup_save_to_lowest_rank, True
        try:
            metadata = original(*call.args, **call.kwargs)
        finally:
            planner.dedup_save_to_lowest_rank = before
        _replicas.warn("dcp.save", drift)
        return metadata

    module._save_state_dict = save_state_dict


def install() -> None:
    when_loaded(f"{DCP}.state_dict_saver", _adapt_saver)
