"""Streaming pretrained safetensors into a model's pieces."""

import fnmatch
import importlib
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._core.job import Job, progress, refusal, some
from .._core.ops import ops
from .._model.blank import finish_buffers, named_tensors
from .renames import follow
from .safetensors import INDEX, SINGLE, Stored, read_headers, read_index, same_share
from .state import lacks_memory

HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def load_pretrained(
    model: nn.Module,
    source: str | os.PathLike[str],
    *,
    rename: Mapping[str, str] | Callable[[str], str] | None = None,
    keep: Sequence[str] = (),
    revision: str | None = None,
    group: dist.ProcessGroup | None = None,
) -> list[str]:
    """Fills a model from safetensors files. Each rank reads only its own shards, and all must call this.

    Values are cast to the model's dtypes. Nothing is written until all names and shapes have been checked.

    Args:
        model: The model. If it was built on the meta device, call `sw.parallelize` first.
        source: A safetensors file, an index, a folder with either, or a model's name on the Hugging Face hub.
        rename: Turns stored keys into the model's: a function, or a dict of substrings to replace.
        keep: Globs for tensors that keep their values, such as a new head. Call `sw.initialize` first.
        revision: The hub's branch, tag or commit.
        group: The process group whose ranks take part. By default, all ranks do.

    Returns:
        The stored keys that were not used.

    Raises:
        CheckpointError: On every rank, if a file is missing or damaged or does not fit the model.
    """
    job = Job("sw.load_pretrained", group)
    globs = [keep] if isinstance(keep, str) else keep
    with job.together():
        stream = _Stream(model, source, _locate(source, revision), _renamer(rename), globs)
    with job.together():
        stream.check_ties(job)
    unused = job.each(stream.run)
    finish_buffers(model)
    return sorted(set.intersection(*unused))


def _renamer(rename: Mapping[str, str] | Callable[[str], str] | None) -> Callable[[str], str]:
    if callable(rename):
        return rename

    def replace(key: str) -> str:
        for old, new in (rename or {}).items():
            key = key.replace(old, new)
        return key

    return replace


def _locate(source: str | os.PathLike[str], revision: str | None) -> Path:
    path = Path(source).expanduser()
    if path.exists():
        return path
    if (
        not isinstance(source, str)
        or not HUB_NAME.fullmatch(source)
        or source.lower().endswith(".safetensors")
    ):
        raise refusal(f"{source} does not exist. Name a safetensors file, a folder or a model on the hub.")
    try:
        hub = importlib.import_module("huggingface_hub")
    except ImportError:
        raise refusal(f"{source} is no folder. To look for it on the hub, install huggingface_hub.") from None

    def fetch(name: str) -> Path:
        return Path(hub.hf_hub_download(source, name, revision=revision))

    try:
        try:
            return fetch(SINGLE)
        except hub.errors.EntryNotFoundError:
            index = fetch(INDEX)
        for name in sorted(set(read_index(index).values())):
            fetch(name)
    except Exception as error:  # The hub's client raises many kinds, depending on how the network fails.
        raise refusal(
            f"{source} is no folder, and the hub gave no safetensors for it: {error}\n"
            "Check the name, or download the model and pass its folder."
        ) from error
    return index


def _whole(stored: Stored, device: str) -> Tensor:
    tensor = torch.empty(stored.shape, dtype=stored.dtype, device=device)
    if device != "meta":
        ops.read_piece(tensor, str(stored.path), stored.offset, stored.dtype)
    return tensor


class _Stream:
    """Making one checks all that can be wrong, and changes nothing."""

    def __init__(
        self, model: nn.Module, source: object, path: Path, rename: Callable[[str], str], keep: Sequence[str]
    ) -> None:
        self.source, self.stored = source, read_headers(path)
        self.tensors = {n: t for n, t in model.state_dict(keep_vars=True).items() if isinstance(t, Tensor)}
        for name, tensor in self.tensors.items():
            if lacks_memory(tensor):
                raise refusal(
                    f"{name} has no memory to load into. Call sw.parallelize with a real mesh first."
                )
        kept = set()
        for glob in keep:
            if not (names := fnmatch.filter(self.tensors, glob)):
                raise refusal(f"keep={glob!r} matches no key of the model's state_dict. Correct it.")
            kept |= {self.tensors[name] for name in names}
        self.tensors = {name: tensor for name, tensor in self.tensors.items() if tensor not in kept}
        self.direct, self.conversions = follow(model, self.stored, self.tensors, rename)

        for name, key in self.direct.items():
            self._check(name, key, self.stored[key].shape, self.stored[key].dtype)
        names = list(self.direct)
        for conversion in self.conversions:
            for name, value in conversion.run(lambda key: _whole(self.stored[key], "meta")).items():
                if name in self.tensors:
                    self._check(name, next(iter(conversion.sources)), value.shape, value.dtype)
                    names.append(name)
        used = {*self.direct.values(), *(key for c in self.conversions for key in c.sources)}
        self.unused = self.stored.keys() - used
        self._check_complete(model, {self.tensors[name] for name in names})

    def _check(self, name: str, key: str, shape: Sequence[int], dtype: torch.dtype) -> None:
        tensor = self.tensors[name]
        quantized = (
            tensor.is_floating_point()
            and (dtype.itemsize == 1 or not dtype.is_floating_point)
            and dtype not in (tensor.dtype, torch.bool)
        )
        unfit = quantized or not torch.can_cast(dtype, tensor.dtype)
        if tuple(shape) != tensor.shape or (unfit and isinstance(tensor, nn.Parameter)):
            raise refusal(
                f"{name} is {tensor.dtype} {list(tensor.shape)}, but {key} in {self.stored[key].path} gives "
                f"{dtype} {list(shape)}. Build the model from that checkpoint's config, or name it in keep=."
            )

    def _check_complete(self, model: nn.Module, filled: set[Tensor]) -> None:
        wanted = set(self.tensors.values())
        optional = ["num_batches_tracked$", *(getattr(model, "_keys_to_ignore_on_load_missing", None) or ())]
        missing, blank = [], []
        for name, tensor in named_tensors(model):
            if tensor in filled:
                continue
            if tensor in wanted and (ops.is_blank(tensor) or not any(re.search(p, name) for p in optional)):
                missing.append(name)
            elif ops.is_blank(tensor):
                blank.append(name)
        if missing:
            hint = f" It has these, which are not used: {some(sorted(self.unused))}." if self.unused else ""
            raise refusal(
                f"{self.source} has nothing for {some(missing)}.{hint} Map other names with rename=; "
                "for new layers, call sw.initialize first and name them in keep=."
            )
        if blank:
            raise refusal(
                f"{some(blank)} would be left without values. Call sw.initialize first; or, for buffers, "
                "build the model under sw.meta_parameters(), which keeps them."
            )

    def check_ties(self, job: Job) -> None:
        first: dict[Tensor, str] = {}
        for name, key in self.direct.items():
            other = first.setdefault(self.tensors[name], name)
            if other != name and not same_share(
                self.stored[self.direct[other]], self.stored[key], job.rank, job.size
            ):
                raise refusal(
                    f"{other} and {name} are one tied parameter, but differ in {self.source}. Before "
                    "sw.parallelize, untie them: give the output layer a new nn.Parameter of that shape."
                )

    def run(self) -> set[str]:
        # A tied tensor is read once.
        reads = {self.tensors[name]: self.stored[key] for name, key in self.direct.items()}
        total = sum(tensor.numel() for tensor in set(self.tensors.values()))
        with torch.no_grad(), progress(f"loading {self.source}", total) as advance:
            for tensor, stored in reads.items():
                ops.read_piece(tensor, str(stored.path), stored.offset, stored.dtype)
                advance(tensor.numel())
            for conversion in self.conversions:
                for name, value in conversion.run(lambda key: _whole(self.stored[key], "cpu")).items():
                    if name in self.tensors:
                        self.tensors[name].copy_(value)
                        advance(value.numel())
        return self.unused
