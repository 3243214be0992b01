"""Saving one rank's share of a model for a program without Python."""

import os
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit._script import script
from torch.jit._serialization import save
from torch.utils._pytree import tree_leaves

from ._compile import front_end, twin_of, uncompiled
from ._compile_step import Compilation


class RankModule(nn.Module):
    def __init__(self, saved: Any) -> None:
        super().__init__()
        self.saved = saved

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        return self.saved.run(inputs)  # type: ignore[no-any-return]


def save_rank(model: nn.Module, path: str | os.PathLike[str], /, *args: Any, **kwargs: Any) -> None:
    """Saves this rank's pieces and its graph for model(*args, **kwargs) as a TorchScript module.

    Every rank must call this, each with its own path. The module takes a list of this rank's pieces of the
    tensor arguments, in order, and returns a list of the tensor results, whole.
    """
    model = uncompiled(model)
    compilation = Compilation(True, {"propagate": False})
    forward = front_end(model, compilation)
    replays: list[Any] = []
    compilation.on_replay = lambda *replay: replays.append(replay)
    seen: list[Tensor] = []

    # The model's hooks have joined the arguments by now.
    def spy(*args: Any, **kwargs: Any) -> Any:
        seen.extend(leaf for leaf in tree_leaves([args, kwargs]) if isinstance(leaf, Tensor))
        return forward(*args, **kwargs)

    with torch.no_grad():
        result = twin_of(model, spy, {})(*args, **kwargs)
    results = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
    step, inputs, outputs = replays[0] if len(replays) == 1 else (None, [], [])
    if len({id(tensor) for tensor in seen}) < len(seen):
        raise ValueError("[shardwright] save_rank got one tensor for two arguments. Pass a clone for one.")
    if not results or -1 in _positions(results, outputs):
        raise ValueError(
            "[shardwright] save_rank needs results that forward computes. "
            "Return at least one tensor, and none that is an argument or an attribute or comes from a hook."
        )
    saved = torch.classes.shardwright.SavedRank(
        step, inputs, _positions(seen, inputs), _positions(results, outputs)
    )
    # An earlier file stays whole if this one cannot be written.
    with tempfile.TemporaryDirectory(dir=Path(path).parent) as folder:
        save(script(RankModule(saved)), Path(folder, "module"))
        Path(folder, "module").replace(path)


def _positions(tensors: list[Tensor], among: list[Tensor]) -> list[int]:
    found = {id(tensor): k for k, tensor in enumerate(among)}
    return [found.get(id(tensor), -1) for tensor in tensors]
