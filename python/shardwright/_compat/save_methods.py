"""The save_pretrained methods of transformers and peft, which are handed whole tensors."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .._checkpoint import replicas
from .._core.job import Job, progress, refusal, some
from .._core.ops import ops
from .._core.tensors import full, is_sharded
from .tensor_methods import Method


def _sharded(state: Mapping[str, Any]) -> dict[str, Tensor]:
    return {key: value for key, value in state.items() if isinstance(value, Tensor) and is_sharded(value)}


def _gathered(job: Job, state: Mapping[str, Any], keeps: bool = True) -> dict[str, Any]:
    """Sharded tensors become whole ones on the CPU, one at a time. Ties stay."""
    sharded = _sharded(state)

    def check() -> None:
        if blank := [k for k, t in sharded.items() if ops.is_blank(t) or ops.is_virtual(ops.mesh_of(t))]:
            raise refusal(f"{some(blank)} has no values yet. Initialise or load the model, on a real mesh.")

    job.together(check)
    parts = {key: replicas.parts_of(value) for key, value in state.items()}
    replicas.warn("save_pretrained", replicas.compare(job, parts))
    wholes: dict[object, Tensor | None] = {}
    result = dict(state)
    with progress("gathering", sum(tensor.nbytes for tensor in sharded.values())) as advance:
        for key, tensor in sharded.items():
            # A state_dict has a tied parameter as two aliases of one storage, which holds no data.
            place = (tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
            if place not in wholes:
                whole = full(tensor.detach())
                wholes[place] = whole.cpu() if keeps else None
            result[key] = wholes[place]
            advance(tensor.nbytes)
    return result


def gather_model(original: Method) -> Method:
    """On the class, since a model that was never parallelized may be given a sharded state_dict."""
    signature = inspect.signature(original)

    @functools.wraps(original)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = signature.bind(self, *args, **kwargs)
        state = call.arguments.get("state_dict")
        if state is None and not _sharded(dict(self.named_parameters())):
            return original(self, *args, **kwargs)
        state = self.state_dict() if state is None else state
        only_adapters = getattr(self, "_hf_peft_config_loaded", False)
        if not _sharded(self.get_adapter_state_dict(state_dict=state) if only_adapters else state):
            return original(self, *args, **kwargs)
        job = Job("save_pretrained")
        call.arguments["state_dict"] = _gathered(job, state, keeps=job.rank == 0)
        return job.first(lambda: original(*call.args, **call.kwargs))

    return save_pretrained


def gather_adapters(original: Method) -> Method:
    """Only the adapters are gathered, and only if they are sharded."""

    @functools.wraps(original)
    def adapters(*args: Any, **kwargs: Any) -> Any:
        state = original(*args, **kwargs)
        return _gathered(Job("save_pretrained"), state) if _sharded(state) else state

    return adapters
