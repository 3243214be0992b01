"""torchao's low-bit optimizers on sharded parameters.

They quantize their state in blocks of consecutive elements. Each rank steps whole blocks of the one tensor,
so the values are one device's on any number of ranks. The state holds each quantized moment as two sharded
tensors with a row per block, such as `exp_avg.codes` and `exp_avg.scale`.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._core.draws import draws_of_shard
from .._core.ops import ops
from .._core.placements import Placements, Replicate, Split
from .._core.tensors import is_ours
from .._model.moments import laid_out
from .twin import parameters_of, twin_of

#: torchao leaves the state of a smaller parameter as it is.
LEAST_ELEMENTS = 4096
PARTS = (".codes", ".scale")


def step(original: Callable[..., Any], optimizer: Any, closure: Callable[[], Any] | None = None) -> Any:
    parameters = parameters_of(optimizer)
    if not any(map(is_ours, parameters)):
        return original(optimizer, closure)
    with torch.enable_grad():
        loss = closure() if closure else None
    plain = twin_of(optimizer, {p: p for p in parameters if not is_ours(p)})
    plain.state = optimizer.state
    original(plain)
    with torch.no_grad():
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if is_ours(parameter) and parameter.grad is not None:
                    _step_blocks(original, optimizer, group, parameter, parameter.grad)
    return loss


def _step_blocks(
    original: Callable[..., Any], optimizer: Any, group: dict[str, Any], parameter: Tensor, gradient: Tensor
) -> None:
    mesh, state, count = ops.mesh_of(parameter), optimizer.state[parameter], parameter.numel()
    quantized = count >= LEAST_ELEMENTS and count % optimizer.block_size == 0
    shape = (count // optimizer.block_size, optimizer.block_size) if quantized else parameter.shape
    rows = parameter.detach().reshape(shape)
    placements = Placements(
        Split(0) if quantized and isinstance(word, Split) and word.dim else word
        for word in Placements.of(rows)
    )
    rows = ops.shard(rows, mesh, str(placements))
    piece = ops.local(rows)
    piece.grad = ops.local(laid_out(gradient.reshape(shape), mesh, placements))

    def stored(key: str, like: Tensor, sizes: Any) -> Tensor:
        """A loaded state may be whole, or lie as another plan had it."""
        if key not in state:
            state[key] = _zeros(rows, sizes, like.dtype)
        state[key] = laid_out(state[key], mesh, placements).to(piece.device)
        return ops.local(state[key])

    own = {"step": state.setdefault("step", torch.tensor(0.0, device="cpu"))}
    for name in ("exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * group["amsgrad"]):
        if not quantized:
            own[name] = stored(name, piece, shape)
            continue
        form = _form(
            optimizer._subclass_zeros, name == "exp_avg", optimizer.block_size, piece.dtype, piece.device
        )
        likes = {part[1:]: getattr(form, part[1:]) for part in PARTS}
        parts = {part: stored(f"{name}.{part}", t, (shape[0], t.numel())) for part, t in likes.items()}
        if piece.numel():
            own[name] = _moment(form, parts, piece.shape)

    twin = twin_of(optimizer, {})
    twin.param_groups, twin.state[piece] = [{**group, "params": [piece]}], own
    apart = [word != Replicate() for word in placements]
    rounds = optimizer.bf16_stochastic_round and piece.dtype == torch.bfloat16
    with draws_of_shard(mesh, apart, piece.is_cuda) if rounds else contextlib.nullcontext():
        if piece.numel():
            original(twin)
        else:
            own["step"] += 1
    parameter.copy_(rows.view(parameter.shape))


def _zeros(rows: Tensor, shape: Any, dtype: torch.dtype) -> Tensor:
    """With the placements of `rows`, whose last dim may be longer."""
    narrow = rows if tuple(shape) == rows.shape else rows[:, : shape[1]]
    return torch.zeros_like(narrow, dtype=dtype, memory_format=torch.contiguous_format)


@functools.cache
def _form(zeros: Any, signed: bool, block: int, dtype: torch.dtype, device: torch.device) -> Any:
    """The quantized state of one block."""
    return zeros(torch.empty(1, block, dtype=dtype, device=device), signed, block)


def _moment(form: Any, parts: dict[str, Tensor], shape: torch.Size) -> Any:
    names, attributes = form.__tensor_flatten__()
    tensors = {name: getattr(form, name) for name in names}
    tensors |= {name: part.view(-1) if tensors[name].dim() == 1 else part for name, part in parts.items()}
    attributes = [shape if isinstance(each, torch.Size) else each for each in attributes]
    return type(form).__tensor_unflatten__(tensors, attributes)
