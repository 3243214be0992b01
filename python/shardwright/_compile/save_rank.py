"""Saving one rank's share of a model for a program without Python."""

import os
import shutil
import warnings
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._compat.torch_private import (
    forward_hooks,
    forward_pre_hooks,
    save_script,
    script_module,
    set_forward_hooks,
    tree_leaves,
    versions,
)
from .._core.errors import PREFIX, InputError
from .._core.ops import ops
from .._core.tensors import local
from .._core.walker import tensors_in
from .._model.dry_run import dry_run
from .._model.state import uncompiled
from .api import front_end, twin_of
from .compilation import Compilation
from .inductor import first_fault
from .package import package_of
from .rank_files import RankFiles
from .sized import sized_graphs

#: The first call may fill a cache.
MAX_CALLS = 3
MAX_DEPTH = 4


class RankModule(nn.Module):
    def __init__(self, saved: Any) -> None:
        super().__init__()
        self.saved = saved

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        return self.saved.run(inputs)  # type: ignore[no-any-return]


class Call(NamedTuple):
    """One call of a model as one graph."""

    step: Any
    inputs: list[Tensor]
    #: The positions of the call's tensors among the graph's inputs and outputs, or -1.
    arguments: list[int]
    results: list[int]

    def repeats(self, earlier: "Call") -> bool:
        pairs = enumerate(zip(self.inputs, earlier.inputs, strict=False))
        return self.step is earlier.step and all(a is b or k in self.arguments for k, (a, b) in pairs)


def save_rank(model: Any, path: str | os.PathLike[str], /, *args: Any, **kwargs: Any) -> None:
    """Saves this rank's shards and its graph for `model(*args, **kwargs)`, for inference without Python.

    The file takes a list of this rank's shards of the tensor arguments, in order, and returns a list of the
    whole results. It takes any batch size and length. It is a TorchScript module, or, if `path` ends in
    `.pt2`, an AOTInductor package. Every rank must call this.
    If the ranks share a file system, their files replace the earlier ones all at once, even under a kill.

    Args:
        model: A module or an exported program.
        path: The file to write, which must be another on each rank.
        *args: Example arguments.
        **kwargs: Example keyword arguments.

    Raises:
        InputError: If the results depend on Python state or on hooks, which the file cannot hold.
        OSError: On every rank, if one cannot write its file, or if two name the same file.
    """
    model = model.module() if isinstance(model, torch.export.ExportedProgram) else uncompiled(model)
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"[shardwright] save_rank cannot save a {type(model).__name__}. "
            "Pass a module or an exported program, and then the path."
        )
    given = _reachable([args, kwargs])
    if len({id(tensor) for tensor in given}) < len(given):
        raise InputError("save_rank got one tensor for two arguments. Pass a clone for one.")
    is_package = Path(path).suffix == ".pt2"
    with torch.no_grad(), dry_run(model):
        call, arguments = _steady_call(model, args, kwargs)
        given, mesh = _reachable(arguments), call.step.mesh()
        if ops.first_difference([str(is_package)], mesh) >= 0:
            raise InputError("only some ranks' paths end in .pt2. Save the same kind of file on all ranks.")
        texts, stored = _for_other_sizes(model, arguments, mesh)
    saved = torch.classes.shardwright.SavedRank(*call, texts, given, stored)
    files = RankFiles(Path(path), saved.save_id(), saved.from_all_ranks)
    if is_package:
        with package_of(saved, [local(tensor).detach() for tensor in given], mesh) as package:
            return files.replace(lambda file: shutil.copyfile(package, file))
    with warnings.catch_warnings():  # The caller has not chosen TorchScript.
        warnings.filterwarnings("ignore", r"`torch\.jit\.\w+` is deprecated")
        return files.replace(lambda file: save_script(script_module(RankModule(saved)), file))


def _for_other_sizes(model: nn.Module, arguments: Any, mesh: str) -> tuple[list[str], list[Tensor]]:
    if isinstance(model, torch.jit.ScriptModule):
        return [], []
    found: tuple[list[str], list[Tensor]] = [], []
    fault = ""
    try:
        found = sized_graphs(model, arguments, _reachable)
    except Exception as error:
        fault = " ".join(str(error).split("\n\n")[0].split())[:300].rstrip(".") or repr(error)
    if fault := first_fault(fault, mesh):
        warnings.warn(f"{PREFIX}the saved rank takes only the example's shapes: {fault}.", stacklevel=3)
    return ([], []) if fault else found


def _steady_call(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Call, Any]:
    """Calls the model until two calls do the same, since the file will do that every time.

    Returns the arguments too, as forward got them.
    """
    compilation = Compilation(True, {"propagate": False, "inductor": False})
    forward = front_end(model, compilation)
    replays: list[Any] = []
    compilation.on_replay = lambda *replay: replays.append(replay)
    seen: list[Tensor] = []
    joined: list[Any] = []

    # The model's hooks have joined the arguments by now.
    def spy(*args: Any, **kwargs: Any) -> Any:
        seen[:], joined[:] = _reachable([args, kwargs]), (args, kwargs)
        return forward(*args, **kwargs)

    twin, earlier = twin_of(model, spy, {}), None
    object.__setattr__(twin, "__dict__", dict(vars(model)))
    set_forward_hooks(twin, _watched(forward_pre_hooks(model)), _watched(forward_hooks(model)))
    for _ in range(MAX_CALLS):
        replays.clear()
        results = tensors_in(twin(*args, **kwargs))
        step, inputs, outputs = replays[0] if len(replays) == 1 else (None, [], [])
        call = Call(step, inputs, _positions(seen, inputs), _positions(results, outputs))
        if not results or -1 in call.results:
            raise InputError(
                "save_rank needs results that forward computes. Return at least one tensor, "
                "and none that is an argument or an attribute or comes from a hook."
            )
        if earlier and call.repeats(earlier):
            return call, joined
        earlier = call
    raise InputError(
        "the model changes Python state at every call, which a saved graph cannot do. "
        "Keep that state in a buffer, and update it in place."
    )


def _watched(hooks: dict[int, Any]) -> dict[int, Any]:
    """The model's own hooks stay outside the graph, so a user's may only look."""

    def watch(hook: Any, module: nn.Module, *values: Any) -> Any:
        tensors = _reachable(values)
        before = versions(tensors)
        result = hook(module, *values)
        if -1 in _positions(_reachable(result), tensors) or versions(tensors) != before:
            raise InputError(
                "a hook of the model changes its arguments or results, which would not be "
                "saved. Move that code into forward, or the hook to a submodule."
            )
        return result

    return {
        key: hook if str(getattr(hook, "__module__", "")).startswith("shardwright.") else partial(watch, hook)
        for key, hook in hooks.items()
    }


def _reachable(value: Any, depth: int = 0) -> list[Tensor]:
    """Unlike tensors_in, this looks into any object, whose tensors would otherwise be saved as constants."""
    found = []
    for leaf in tree_leaves(value):
        if isinstance(leaf, Tensor):
            found.append(leaf)
        elif depth < MAX_DEPTH and not callable(leaf) and not isinstance(leaf, ModuleType):
            slots = (getattr(leaf, name, None) for name in getattr(leaf, "__slots__", ()))
            found += _reachable([*getattr(leaf, "__dict__", {}).values(), *slots], depth + 1)
    return found


def _positions(tensors: list[Tensor], among: list[Tensor]) -> list[int]:
    found = {id(tensor): k for k, tensor in enumerate(among)}
    return [found.get(id(tensor), -1) for tensor in tensors]
