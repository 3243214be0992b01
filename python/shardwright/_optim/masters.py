"""Steps with master weights, with a state that is split further than the weights, and with offloading.

The optimizer's own code runs on a twin, whose parameters have the state's placements and dtype. The optimizer
itself keeps the model's parameters and all the state, so schedulers, clipping and checkpoints see no change.
"""

import functools
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, SGD, Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from .._compat.torch_private import disable_dynamo, foreach_copy, step_hooks
from .._core.errors import InputError
from .._core.ops import ops
from .._core.placements import Placements
from .._core.walker import leaves_in
from .._model.host_memory import require_room
from .._model.moments import as_state, is_moment, laid_out
from .._model.storage import OPTIMIZER, PARAMETERS, Storage, piece_elements, storages
from .twin import IS_TWIN, parameters_of, take_counters, twin_of

#: The key of a parameter's master weights in the optimizer's state.
MASTER = "master"

_steps: "weakref.WeakKeyDictionary[Optimizer, _Steps]" = weakref.WeakKeyDictionary()


@functools.cache
def watch_optimizers() -> None:
    """Programs that use none of these options pay nothing at a step."""
    register_optimizer_step_pre_hook(_notice)


@disable_dynamo
def _notice(optimizer: Optimizer, *_: object) -> None:
    if IS_TWIN in vars(optimizer) or not any(p in storages for p in parameters_of(optimizer)):
        return
    if optimizer not in _steps:
        if _wraps_another(optimizer):
            return
        _steps[optimizer] = _Steps(optimizer)
    # The program's own hooks must see the parameters, and not their stand-ins.
    before, after = step_hooks(optimizer)
    before.move_to_end(_steps[optimizer].keys[0])
    after.move_to_end(_steps[optimizer].keys[1], last=False)


def _wraps_another(optimizer: Optimizer) -> bool:
    """As Lookahead does. The inner one steps the parameters themselves, and gets the hooks."""
    own = {name: value for name, value in vars(optimizer).items() if name not in ("state", "param_groups")}
    return bool(leaves_in(Optimizer, own))


class _Steps:
    """The hooks of one optimizer. It does not refer to that optimizer."""

    def __init__(self, optimizer: Optimizer) -> None:
        if isinstance(optimizer, LBFGS):
            raise InputError(
                "LBFGS calls the model within its step, so it cannot work on master weights or an offloaded "
                "state. Leave out master_dtype=, split_optimizer= and offload=, or use another optimizer."
            )
        _require_room(optimizer)
        #: How often each parameter had been written to when it last took its master's values.
        self.writes = WeakIdKeyDictionary()
        self.stand_ins: dict[Tensor, Tensor] = {}
        self.writes_before: list[int] = []
        self.offloads: set[str] = set()
        self.keys = (
            optimizer.register_step_pre_hook(self.before).id,
            optimizer.register_step_post_hook(self.after).id,
        )

    @disable_dynamo
    def before(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        if IS_TWIN in vars(optimizer):
            return None
        args, kwargs = _with_closure_run(args, kwargs)
        parameters = parameters_of(optimizer)
        self.offloads = {kind for p in parameters if p in storages for kind in storages[p].offload}
        self.offloads &= {PARAMETERS, OPTIMIZER}
        ops.offload_results(OPTIMIZER if OPTIMIZER in self.offloads else "")
        with torch.no_grad():
            self.stand_ins = {p: self._stand_in(p, optimizer.state) for p in parameters}
            twin = twin_of(optimizer, self.stand_ins)
            for key, state in optimizer.state.items():
                stand_in = self.stand_ins.get(key, key)
                twin.state[stand_in] = state if stand_in is key else _moments(state, key, stand_in)
        # A foreach step goes through all tensors about ten times, and would fetch each as often.
        for group in twin.param_groups if self.offloads else ():
            if "foreach" in group and not group.get("fused"):
                group["foreach"] = False
        self.writes_before = ops.writes_of(list(self.stand_ins))
        return (twin, *args[1:]), kwargs

    def _stand_in(self, parameter: Tensor, states: Mapping[Tensor, Any]) -> Tensor:
        storage: Storage | None = storages.get(parameter)
        if storage is None or parameter.grad is None:
            return parameter
        mesh, placements = ops.mesh_of(parameter), storage.state_placements(parameter)
        dtype = storage.state_dtype(parameter)
        if (placements, dtype) == (Placements.of(parameter), parameter.dtype):
            return parameter
        master = states.get(parameter, {}).get(MASTER) if dtype != parameter.dtype else None
        if master is None:
            master = laid_out(parameter.detach(), mesh, placements).to(dtype)
        elif self.writes.get(parameter) != ops.writes_of([parameter]):
            # The program has loaded or changed weights. The elements that it has left keep their precision.
            own = laid_out(parameter.detach(), mesh, placements)
            master = laid_out(torch.where(master.to(own.dtype) == own, master, own), mesh, placements)
        stand_in = master.detach().requires_grad_()
        stand_in.grad = laid_out(parameter.grad, mesh, placements).to(dtype)
        return stand_in

    @disable_dynamo
    def after(self, optimizer: Optimizer, args: Any, _: object) -> None:
        if IS_TWIN in vars(optimizer):
            return
        twin, stand_ins, self.stand_ins = args[0], self.stand_ins, {}
        take_counters(optimizer, twin)
        originals = {stand_in: parameter for parameter, stand_in in stand_ins.items()}
        for key, state in twin.state.items():
            optimizer.state[originals.get(key, key)] = state
        # A step that has reached a parameter by another way than its groups has left the stand-in behind.
        writes = zip(stand_ins.items(), self.writes_before, ops.writes_of(list(stand_ins)), strict=True)
        moved = {p: own.detach() for (p, own), before, now in writes if own is not p and before == now}
        if moved:
            with torch.no_grad():
                foreach_copy(list(moved), list(moved.values()))
        for parameter, master in moved.items():
            if master.dtype != parameter.dtype:
                optimizer.state[parameter][MASTER] = master
                self.writes[parameter] = ops.writes_of([parameter])
        ops.offload_results("")
        if self.offloads:
            ops.flush_offloaded()


def _with_closure_run(args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The stand-ins need the gradients that a closure makes, so the step gets only its result."""
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        return args, kwargs
    with torch.enable_grad():
        loss = closure()
    if len(args) > 1:
        return (args[0], lambda: loss, *args[2:]), kwargs
    return args, {**kwargs, "closure": lambda: loss}


def _moments(state: Mapping[str, Any], parameter: Tensor, stand_in: Tensor) -> dict[str, Any]:
    """An optimizer may have made these from the parameter itself, as Adagrad does at once."""

    def fitted(value: Tensor) -> Tensor:
        value = as_state(value, parameter)
        return value.to(stand_in.dtype) if value.dtype == parameter.dtype else value

    return {name: fitted(v) if is_moment(v, parameter) else v for name, v in state.items() if name != MASTER}


def _require_room(optimizer: Optimizer) -> None:
    """For the state that the first step will make. Any optimizer but SGD is taken to be like Adam."""
    sizes: list[int] = []
    mesh = None
    for group in optimizer.param_groups:
        count = int(bool(group["momentum"])) if isinstance(optimizer, SGD) else 2
        for parameter in group["params"]:
            storage: Storage | None = storages.get(parameter)
            if storage and OPTIMIZER in storage.offload and parameter.requires_grad:
                mesh, dtype = ops.mesh_of(parameter), storage.state_dtype(parameter)
                size = piece_elements(parameter, mesh, storage.state_placements(parameter)) * dtype.itemsize
                new = not optimizer.state.get(parameter)
                sizes += [size] * (count + (dtype != parameter.dtype)) * new
    if mesh:
        require_room(mesh, sizes, OPTIMIZER, "the optimizer's state")
