"""sw.load. It reads all that it needs twice: first to check it, and only then into the state."""

import contextlib
import os
from collections.abc import Callable, Mapping, MutableMapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._compat.dcp import blocks, chunk
from .._core.job import Job, progress, refusal, some
from .._core.ops import ops
from .._model.blank import finish_buffers, mark_filled
from .._model.moments import empty_like
from . import background, ties, tree
from .pickles import Reader
from .state import State, is_dense
from .stored import PER_RANK, RESTORE, Checkpoint


def load(
    state: MutableMapping[str, Any],
    path: str | os.PathLike[str],
    *,
    strict: bool = True,
    as_rank: int | None = None,
    group: dist.ProcessGroup | None = None,
) -> None:
    """Fills `state` in place from a folder that `sw.save` or `dcp.save` wrote. Every rank must call this.

    The plan and the number of ranks may differ from those that saved, and a plain process can load too. No
    code from the checkpoint runs: a class with behaviour of its own is used only if `state` already holds
    one of its instances, or if it is among `torch.serialization`'s safe globals.

    Args:
        state: A dict like the saved one. Modules, optimizers, generators and tensors are filled, and
            other values are replaced in the dict. Stored entries that it does not name are skipped.
        path: The checkpoint's folder.
        strict: Whether it is an error if, within an entry, only one side has a key.
        as_rank: Whose copy this rank gets of values that differed between the saving ranks, such as a
            data loader's position. By default its own, which needs the same number of ranks.
        group: The process group whose ranks take part. By default, all ranks do.

    Raises:
        CheckpointError: On every rank, if a file is missing or damaged or does not fit. `state` is unchanged.
    """
    job, folder = background.job_after_saves("sw.load", group), Path(path).expanduser()
    with contextlib.ExitStack() as stack:
        with job.together():
            checkpoint = Checkpoint(folder, stack)
            opened = State(state, checkpoint.forms())
            if _untie(opened, checkpoint, stack):
                opened = State(state, checkpoint.forms())
            keys = [s.name for steps in opened.paths.values() for s in steps if isinstance(s, tree.Key)]
            checkpoint.reader = Reader([*opened.values.values(), *keys])
            checkpoint.restore_keys(opened.entries)
        _fill(opened, checkpoint, job, strict, as_rank)


def _untie(state: State, checkpoint: Checkpoint, stack: contextlib.ExitStack) -> bool:
    """Unties what sw.load_pretrained or transformers had untied in the model that was saved."""
    stored, changed = set(checkpoint.manifest.get("untied", ())), False
    for key, module in state.modules.items() if stored else ():
        if names := [
            name for name, tied in ties.standing(module).items() if tied and f"{key}.{name}" in stored
        ]:
            stack.enter_context(ties.untied(module, names))
            changed = True
    return changed


def _fill(opened: State, checkpoint: Checkpoint, job: Job, strict: bool, as_rank: int | None) -> None:
    folder = checkpoint.folder
    crcs, listed = zip(*job.gather((checkpoint.crc, list(opened.values))), strict=True)
    if others := [rank for rank, crc in enumerate(crcs) if crc != crcs[0]]:
        raise refusal(
            f"ranks 0 and {others[0]} find different checkpoints, and this one looked in {folder}. Give all "
            "the same folder, or pass group= for those that belong together. If another job was saving "
            "there, load again."
        )
    held = {key for own in listed for key in own}
    with job.together():
        plan = _Reading(opened, checkpoint, job, held, strict, as_rank)
    keys = job.gather((list(plan.sources), plan.unplaced))
    placed = {key for own, _ in keys for key in own}
    if strict and (unused := sorted({key for _, own in keys for key in own} - placed)):
        raise refusal(
            f"{folder} holds {some(unused)}, which no rank's state has. Build the model that was saved, "
            "or pass strict=False."
        )
    for tensor in plan.tensors.values():
        ops.settle(tensor)
        ops.local(tensor)  # A view that reads from a copy may have to fetch it again, which is a collective.
    with job.together():
        plan.verify()
    with job.together(), torch.no_grad():
        plan.each_overlap("loading", lambda _, part, values: part.copy_(values))
    for tensor in plan.tensors.values():
        ops.mark_written(tensor)
        mark_filled(tensor)
    if plan.gpu_generator:
        torch.cuda.set_rng_state(torch.tensor(list(bytes.fromhex(plan.gpu_generator)), dtype=torch.uint8))
    opened.commit(plan.loaded | plan.tensors)
    for module in opened.modules.values():
        finish_buffers(module)


class _Reading:
    """What this rank reads, and where it goes."""

    def __init__(
        self,
        state: State,
        checkpoint: Checkpoint,
        job: Job,
        held: set[str],
        strict: bool,
        as_rank: int | None,
    ) -> None:
        self.state, self.checkpoint, self.job = state, checkpoint, job
        stored, paths, foreign = self._own_keys(as_rank)
        self.unplaced = state.reconcile(
            paths,
            {key for key in held if stored.get(key) == key},
            lambda key, like: _placeholder(checkpoint.kinds[stored[key]], like),
        )
        entries = state.entries
        if as_rank is None and job.size != checkpoint.ranks:
            foreign |= {key for key in stored if stored[key] != key}
            if apart := sorted(key for key in foreign if key in state.values or key.split(".")[0] in entries):
                raise refusal(
                    f"{some(apart)} differed between the {checkpoint.ranks} ranks that saved "
                    f"{checkpoint.folder}, and this job has {job.size}. Pass as_rank= to say whose value "
                    "each rank gets, or leave it out of the state."
                )
        if strict and (missing := [key for key in state.values if key not in stored]):
            raise refusal(
                f"{checkpoint.folder} lacks {some(missing)}. Build the state that was saved, "
                "or pass strict=False."
            )
        self.gpu_generator = self._gpu_generator(as_rank)
        self.sources = {key: stored[key] for key in state.values if key in stored}
        self.tensors: dict[str, Tensor] = {}
        self.loaded: dict[str, Any] = {}
        for key, source in self.sources.items():
            self._choose_target(key, checkpoint.kinds[source])

    def _gpu_generator(self, as_rank: int | None) -> str | None:
        """The GPU's default generator goes with the CPU's."""
        states: list[str | None] = self.checkpoint.manifest.get("gpu_generators", [])
        if not (any(states) and self.state.has_default_generator and torch.cuda.is_available()):
            return None
        if len(set(states)) == 1:
            return states[0]
        if as_rank is None and self.job.size != len(states):
            raise refusal(
                f"the GPUs' generators differed between the {len(states)} ranks that saved "
                f"{self.checkpoint.folder}, and this job has {self.job.size}. Pass as_rank= to say whose "
                "each rank gets, or leave torch.default_generator out of the state."
            )
        return states[self.job.rank if as_rank is None else as_rank]

    def _own_keys(self, as_rank: int | None) -> tuple[dict[str, str], dict[str, tree.Path], set[str]]:
        """The stored key and the path for each key that this rank may read; and the keys of other ranks."""
        ranks = self.checkpoint.ranks
        if as_rank is not None and ranks and not 0 <= as_rank < ranks:
            raise refusal(
                f"as_rank is {as_rank}, but {ranks} ranks saved {self.checkpoint.folder}. Name one."
            )
        own = str(self.job.rank if as_rank is None else as_rank)
        stored, paths, foreign = {}, {}, set()
        for source, path in self.checkpoint.paths.items():
            apart = ranks > 0 and path[0] == PER_RANK
            key = tree.key_of(path[2:]) if apart else source
            if apart and path[1] != own:
                foreign.add(key)
            else:
                stored[key], paths[key] = source, path[2:] if apart else path
        return stored, paths, foreign

    def _choose_target(self, key: str, kind: Any) -> None:
        value = self.state.values[key]
        if not hasattr(kind, "chunks"):
            if is_dense(value):
                raise refusal(
                    f"{key} is a tensor, but {self.checkpoint.folder} holds another kind of value there."
                )
            return
        if not is_dense(value):
            value = _placeholder(kind, {})
        if value.shape != kind.size:
            raise refusal(
                f"{key} has shape {list(value.shape)}, but {list(kind.size)} in {self.checkpoint.folder}. "
                "Build the model that was saved."
            )
        if not torch.can_cast(kind.properties.dtype, value.dtype):
            raise refusal(
                f"{key} is {value.dtype}, which cannot hold the stored {kind.properties.dtype}. Cast it."
            )
        self.tensors[key] = value

    def verify(self) -> None:
        from torch.distributed.checkpoint.metadata import MetadataIndex

        self.checkpoint.check_sizes(self.job)
        for key, source in self.sources.items():
            if key not in self.tensors:
                self.loaded[key] = self.checkpoint.read(MetadataIndex(source))
        self.state.check(self.loaded)
        tied = [[key for key in keys if key in self.tensors] for keys in self.state.ties()]
        hashes: dict[str, list[str]] = {key: [] for keys in tied for key in keys}

        def note(key: str, _: Tensor, values: Tensor) -> None:
            if key in hashes:
                hashes[key].append(ops.fingerprint(values))

        self.each_overlap("checking", note)
        for keys in tied:
            if apart := [key for key in keys if sorted(hashes[key]) != sorted(hashes[keys[0]])]:
                raise refusal(
                    f"{keys[0]} and {apart[0]} are one tied parameter, but differ in "
                    f"{self.checkpoint.folder}. Build the model without that tie, as it was saved."
                )

    def each_overlap(self, verb: str, use: Callable[[str, Tensor, Tensor], object]) -> None:
        from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

        total = sum(tensor.nbytes for tensor in self.tensors.values())
        with progress(f"{verb} {self.checkpoint.folder}", total) as advance:
            for key, tensor in self.tensors.items():
                parts, kind = blocks(tensor), self.checkpoint.kinds[self.sources[key]]
                own = [chunk(at, part.shape) for at, part in parts.items()]
                items = create_read_items_for_chunk_list(self.sources[key], kind, own)
                if sum(item.lengths.numel() for item in items) != sum(map(Tensor.numel, parts.values())):
                    raise refusal(f"{self.checkpoint.folder} holds only a part of {key}. {RESTORE}")
                index = block = None
                for item in sorted(items, key=lambda item: item.storage_index.index or 0):
                    if item.storage_index != index:
                        index, block = item.storage_index, None
                        block = self._block(index, kind)
                    part = parts[tuple(item.dest_index.offset or ())]
                    use(
                        key,
                        _cut(part, item.dest_offsets, item.lengths),
                        _cut(block, item.storage_offsets, item.lengths),
                    )
                advance(tensor.nbytes)

    def _block(self, index: Any, kind: Any) -> Tensor:
        block = self.checkpoint.read(index)
        if not isinstance(block, Tensor) or block.shape != kind.chunks[index.index].sizes:
            raise refusal(f"{self.checkpoint.folder} has a block of {index.fqn} that does not fit. {RESTORE}")
        return block


def _cut(tensor: Any, offsets: torch.Size, sizes: torch.Size) -> Any:
    for dim, (offset, size) in enumerate(zip(offsets, sizes, strict=True)):
        tensor = tensor.narrow(dim, offset, size)
    return tensor


def _placeholder(kind: Any, like: Mapping[torch.Size, Tensor]) -> Tensor | None:
    if not hasattr(kind, "chunks"):
        return None
    if kind.size and kind.size in like:
        return empty_like(like[kind.size], kind.properties.dtype)
    return torch.empty(kind.size, dtype=kind.properties.dtype, device="cpu")
